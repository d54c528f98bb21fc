"""The tracepoints that we turn on, which of their records we want, and how the kernel prints their fields."""

from typing import NamedTuple, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet


class Event(NamedTuple):
    path: str
    pattern: str = ""
    # The first filter that the kernel accepts is used. A field in braces means "this field is a measured CPU".
    filters: Tuple[str, ...] = ("",)
    with_stack: bool = False

    @property
    def name(self) -> str:
        return self.path.partition("/")[2]


# Each interrupt vector's tracepoint, with its row in /proc/interrupts.
VECTORS = {
    "local_timer_entry": "LOC",
    "call_function_entry": "CAL",
    "call_function_single_entry": "CAL",
    "reschedule_entry": "RES",
    "irq_work_entry": "IWI",
}

_HERE = ("{CPU}",)
# Only Linux 6.4 and later can filter by function. Without the filter, a busy server's timers would flood the trace.
_HERE_OR_DELAYED_WORK = ("{CPU} || function.function == delayed_work_timer_fn", *_HERE)
_TIMER = r"(?:hr)?timer=(?P<timer>\S+) function=(?P<function>\w+)"
_WAKING = r"comm=(?P<name>.*) pid=(?P<tid>\d+) prio=\S+ target_cpu=(?P<cpu>\d+)$"
_CALLBACK = r" callsite=.* callback=(?P<function>\w+)"

EVENTS = (
    # What reaches a CPU.
    *(Event(f"irq_vectors/{name}", "", _HERE) for name in VECTORS),
    Event("irq/irq_handler_entry", r"irq=(?P<irq>\d+) name=(?P<device>.*)", _HERE),
    Event("nmi/nmi_handler", r"(?P<function>\w+)", ("{CPU} && handled != 0",)),
    Event("timer/tick_stop", r"success=\d dependency=(?P<dependency>\w+)", _HERE),
    Event("timer/hrtimer_expire_entry", _TIMER, _HERE),
    Event("timer/timer_expire_entry", _TIMER, _HERE_OR_DELAYED_WORK),
    Event(
        "sched/sched_switch",
        r"prev_comm=(?P<previous>.*) prev_pid=\d+ prev_prio=\S+ prev_state=(?P<state>\S+) "
        r"==> next_comm=(?P<name>.*) next_pid=(?P<tid>\d+) next_prio=\S+$",
        _HERE,
    ),
    # Who sends it. The first two came with Linux 6.4, and the filter for a mask of CPUs with 6.6.
    Event("ipi/ipi_send_cpu", r"cpu=(?P<cpu>\d+)" + _CALLBACK, ("{cpu}",), True),
    Event("ipi/ipi_send_cpumask", r"cpumask=(?P<mask>[0-9a-f,]+)" + _CALLBACK, ("cpumask & CPUS{{{list}}}", ""), True),
    Event("sched/sched_waking", _WAKING, ("{target_cpu}",), True),
    Event("sched/sched_wakeup_new", _WAKING, ("{target_cpu}",)),
    Event(
        "sched/sched_migrate_task",
        r"comm=(?P<name>.*) pid=(?P<tid>\d+) prio=\S+ orig_cpu=\d+ dest_cpu=(?P<cpu>\d+)",
        ("{dest_cpu}",),
    ),
    # For whom a timer or a kernel worker acts.
    Event("timer/hrtimer_start", _TIMER, _HERE),
    Event("timer/timer_start", _TIMER, _HERE_OR_DELAYED_WORK),
    Event("workqueue/workqueue_queue_work", r"work struct=(?P<work>\S+) function=(?P<function>\w+).* cpu=(?P<cpu>\S+)"),
    Event("workqueue/workqueue_execute_start", r"work struct (?P<work>\S+):"),
    # What a task is, even if it ends before we can look at it.
    Event("task/task_newtask", r"pid=(?P<child>\d+) comm=(?P<name>.*) clone_flags=(?P<flags>[0-9a-f]+) oom"),
    Event("task/task_rename", r"(?:pid=(?P<renamed>\d+) )?oldcomm=(?P<old>.*) newcomm=(?P<name>.*) oom_score_adj="),
    Event("cgroup/cgroup_attach_task", r"dst_root=0 .*? dst_path=(?P<path>.*) pid=(?P<moved>\d+) comm="),
    Event("cgroup/cgroup_notify_populated", r"root=0 .*? path=(?P<path>.*) val=1$"),
    Event("module/module_load", r"(?P<module>\S+)"),
    Event("module/module_free", r"(?P<module>\S+)"),
)


def filter_text(template: str, cpus: CpuSet) -> str:
    def among(field: str) -> str:
        return "(" + "||".join(f"({field}>={first}&&{field}<={last})" for first, last in cpulist.ranges(cpus)) + ")"

    fields = {field: among(field) for field in ("CPU", "cpu", "target_cpu", "dest_cpu")}
    return template.format(list=cpulist.to_text(cpus), **fields)
