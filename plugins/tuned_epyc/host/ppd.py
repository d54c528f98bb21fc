"""tuned-ppd serves a desktop's power menu. Whenever it starts, it switches TuneD to a profile of its own."""

from typing import List

from tuned_epyc.errors import FAULTS
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host

UNIT = "tuned-ppd.service"
PROBLEM = "tuned-ppd switches TuneD to its own profile each time it starts, as at a boot"
FIX = "Run `systemctl mask --now tuned-ppd`; if it is only disabled, D-Bus still starts it."


def can_switch(host: Host) -> bool:
    """False also if systemd cannot be asked."""
    try:
        unit = systemd.show(host, [UNIT], "LoadState", "ActiveState", "Job")[0]
    except FAULTS:
        return False
    return unit["LoadState"] == "loaded" or systemd.is_running(unit)


def warning(host: Host) -> List[str]:
    return [f"{PROBLEM}. {FIX}"] if can_switch(host) else []
