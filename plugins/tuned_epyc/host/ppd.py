"""tuned-ppd serves a desktop's power menu, by switching TuneD to profiles of its own. The package's drop-in keeps it
from starting under a profile of ours, but it may be running from before."""

from typing import List

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host

UNIT = "tuned-ppd.service"
PROBLEM = "tuned-ppd is running, and switches TuneD to its own profile when the desktop's power mode changes"
FIX = "Run `systemctl stop tuned-ppd`; it does not start again while an epyc profile is active."


def can_switch(host: Host) -> bool:
    """A start that is only queued, as during a boot, does not count, since the drop-in will stop it."""
    return systemd.is_active(host, UNIT)


def warning(host: Host) -> List[str]:
    return [f"{PROBLEM}. {FIX}"] if can_switch(host) else []
