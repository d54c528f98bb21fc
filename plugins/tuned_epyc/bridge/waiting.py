"""The one way to wait for TuneD, and for the unit that it starts. Each wait gives up quietly when its time is over."""

from typing import Callable, Sequence

from tuned_epyc.bridge import published
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host

SECONDS = 90
_LOOK_SECONDS = 0.25


def until(host: Host, is_done: Callable[[], bool], seconds: float = SECONDS) -> None:
    """Goes by the clock, since a busy systemd can take seconds to answer one look."""
    deadline = host.clock() + seconds
    while host.clock() < deadline and not is_done():
        host.sleep(_LOOK_SECONDS)


def for_jobs(host: Host, units: Sequence[str] = (systemd.UNIT, systemd.TUNED), seconds: float = SECONDS) -> None:
    """Waits until systemd is neither starting nor stopping any of the units."""
    until(host, lambda: not _has_job(host, units), seconds)


def for_first_plan(host: Host, seconds: float) -> None:
    """Some versions of TuneD count as started before they have applied the profile, so this waits for the plan."""
    deadline, answers = host.clock() + seconds, (published.PLAN, published.REFUSED)
    until(host, lambda: any(map(host.exists, answers)) or not _has_just_started(host), seconds)
    if host.exists(published.PLAN):
        host.sleep(1)  # The plugin queues the unit just after it has published the plan.
        for_jobs(host, seconds=deadline - host.clock())


def _has_job(host: Host, units: Sequence[str]) -> bool:
    try:
        return any(map(systemd.has_job, systemd.show(host, units, "Job")))
    except OSError:
        return False  # There is no systemd to wait for, as in a chroot.


def _has_just_started(host: Host) -> bool:
    try:
        tuned = systemd.show(host, [systemd.TUNED], "ActiveState", "ActiveEnterTimestampMonotonic")[0]
        age = host.uptime() - int(tuned["ActiveEnterTimestampMonotonic"] or 0) / 1e6
    except OSError:
        return False
    return tuned["ActiveState"] == "active" and age < SECONDS
