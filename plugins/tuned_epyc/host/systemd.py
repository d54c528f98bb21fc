"""Asks and tells systemd."""

import time
from typing import Dict, List, Sequence, Set

from tuned_epyc.host.system import Host

UNIT = "epyc-tune.service"
LINK_WATCH = "epyc-tune-link.path"
TUNED = "tuned.service"
AFTER_TUNED = "epyc-tune-wait.target"

# Each folder of systemd's search path for units, its generators' too, lies directly under one of these.
_UNIT_TREES = ("/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd", "/lib/systemd")
_REEXECUTION_SECONDS = 30

Properties = Dict[str, str]


def control(host: Host, *arguments: str) -> str:
    result = host.run("systemctl", *arguments)
    if result.status:
        raise OSError(f"`systemctl {' '.join(arguments)}` failed: {result.err}")
    return result.out


def show(host: Host, units: Sequence[str], *names: str) -> List[Properties]:
    """The properties of each unit, in one call. One that is printed twice is joined by a line end."""
    if not units:
        return []
    text = control(host, "show", "--property=" + ",".join(("Id", *names)), "--", *units)
    blocks = [block for block in text.strip().split("\n\n") if block]
    if len(blocks) != len(units):
        raise OSError("systemd is not running")
    return [_properties(block, names) for block in blocks]


def show_by_name(host: Host, units: Sequence[str], *names: str) -> Dict[str, Properties]:
    return dict(zip(units, show(host, units, *names)))


def _properties(block: str, names: Sequence[str]) -> Properties:
    found = dict.fromkeys(names, "")
    for line in block.splitlines():
        name, _, value = line.partition("=")
        found[name] = f"{found[name]}\n{value}" if found.get(name) else value
    return found


def unit_files(host: Host) -> Set[str]:
    """The name of every unit that has a file, and some other names. Far quicker than `show` for an absent unit."""
    return {name for tree in _UNIT_TREES for folder in host.names(tree) for name in host.names(f"{tree}/{folder}")}


def has_job(unit: Properties) -> bool:
    return unit["Job"] not in ("", "0")


def is_running(unit: Properties) -> bool:
    """A unit that is only queued, as during boot, counts."""
    return unit["ActiveState"] in ("active", "activating", "reloading") or has_job(unit)


def is_starting(host: Host, name: str) -> bool:
    """One that is only queued counts."""
    unit = show(host, [name], "ActiveState", "Job")[0]
    return has_job(unit) and unit["ActiveState"] not in ("active", "deactivating")


def wait_for_tuned(host: Host) -> None:
    """Until it has no job. A re-execution of systemd, or our limit on one command, can cut a try short."""
    # In the default mode, the start could cancel a shutdown.
    start = ("systemctl", "start", "--job-mode=fail", AFTER_TUNED)
    while host.run(*start).status:
        host.sleep(1)
        if not has_job(_show_when_back(host, TUNED, "Job")):
            host.run(*start)  # The order at shutdown still needs the target.
            return


def _show_when_back(host: Host, unit: str, name: str) -> Properties:
    """From version 257, systemctl fails at once while systemd re-executes."""
    deadline = time.monotonic() + _REEXECUTION_SECONDS
    for _ in range(_REEXECUTION_SECONDS):
        try:
            return show(host, [unit], name)[0]
        except OSError:
            if time.monotonic() > deadline:  # A hung systemd makes each try slow.
                raise
            host.sleep(1)
    return show(host, [unit], name)[0]


def is_active(host: Host, unit: str) -> bool:
    """By the answer, not the status, which is 0 in a chroot."""
    return host.run("systemctl", "is-active", unit).out.strip() == "active"
