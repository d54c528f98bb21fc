"""Unbound workqueues, writeback and the lockup watchdog stay on housekeeping CPUs."""

from typing import List, Optional

from tuned_epyc import cpulist
from tuned_epyc.message import say
from tuned_epyc.reconciler.concerns.masks import mask_statement
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want, files_statement

WATCHDOG = "/proc/sys/kernel/watchdog_cpumask"
_WRITEBACK = "/sys/bus/workqueue/devices/writeback"


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    masks = [
        ("workqueue.unbound", say("unbound workqueues"), "/sys/devices/virtual/workqueue/cpumask"),
        ("workqueue.writeback", say("writeback"), _WRITEBACK + "/cpumask"),
    ]
    found = context.each(lambda row: mask_statement(context, *row), masks)
    numa = context.host.glob(_WRITEBACK + "/numa")  # Linux 6.6 removed this file.
    if numa:
        found.append(files_statement(context, "workqueue.writeback_numa", say("one writeback pool"), numa, "0", ""))
    return found + context.each(_watchdog, [context])


def _watchdog(context: Context) -> Optional[Statement]:
    """TuneD's sysctl plugin could set this mask, but each restart would then start the watchdog on isolated CPUs."""
    if not context.plan.boot_cpus("nohz_full"):
        return None  # A shared hypervisor keeps the tick on every CPU, so the watchdog can stay there too.
    expected, knob = say("the lockup watchdog {}", context.on_housekeeping), FileKnob(WATCHDOG)
    actual = knob.read(context.host)
    if actual is None:
        return Statement("kernel.watchdog", expected, [], say("the kernel has no lockup watchdog"))
    complies = context.is_placed(knob, actual, cpulist.parse(actual), context.targets)
    return Statement("kernel.watchdog", expected, [Want(knob, actual, complies, [cpulist.to_text(context.targets)])])
