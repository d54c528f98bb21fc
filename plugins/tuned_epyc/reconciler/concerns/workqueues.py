"""Unbound workqueues, writeback and the lockup watchdog stay on housekeeping CPUs."""

from typing import List

from tuned_epyc import cpulist
from tuned_epyc.reconciler.concerns.masks import mask_want
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want, files_statement

_UNBOUND = "/sys/devices/virtual/workqueue/cpumask"
_WRITEBACK = "/sys/bus/workqueue/devices/writeback"
_WATCHDOG = "/proc/sys/kernel/watchdog_cpumask"


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    found = [
        _mask(context, "workqueue.unbound", "unbound workqueues", _UNBOUND),
        _mask(context, "workqueue.writeback", "writeback", _WRITEBACK + "/cpumask"),
    ]
    numa = context.host.glob(_WRITEBACK + "/numa")  # Gone from Linux 6.6.
    if numa:
        found.append(files_statement(context, "workqueue.writeback_numa", "one writeback pool", numa, "0", ""))
    # A shared hypervisor keeps the tick everywhere, and so may keep the watchdog.
    return [*found, _watchdog(context)] if context.plan.boot_cpus("nohz_full") else found


def _mask(context: Context, check_id: str, what: str, path: str) -> Statement:
    expected = f"{what} {context.on_housekeeping}"
    if not context.host.exists(path):
        return Statement(check_id, expected, [], f"the kernel has no {path}")
    return Statement(check_id, expected, [mask_want(context, path)])


def _watchdog(context: Context) -> Statement:
    """Not left to TuneD's sysctl plugin, which would start it on isolated CPUs at each restart."""
    expected = f"the lockup watchdog {context.on_housekeeping}"
    actual = context.host.get(_WATCHDOG)
    if actual is None:
        return Statement("kernel.watchdog", expected, [], "the kernel has no lockup watchdog")
    complies = context.is_housekeeping(cpulist.parse(actual))
    want = Want(FileKnob(_WATCHDOG), actual, complies, [cpulist.to_text(context.targets)])
    return Statement("kernel.watchdog", expected, [want])
