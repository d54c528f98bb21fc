"""The tracepoints that we turn on, and the parser that turns their lines in trace_pipe into ordered records."""

import re
from typing import Dict, List, NamedTuple, Optional, Tuple


class Event(NamedTuple):
    path: str
    pattern: str = ""
    # The first filter that the kernel accepts is used. A field in braces means "this field is a measured CPU".
    filters: Tuple[str, ...] = ("",)
    with_stack: bool = False
    is_choosy: bool = False  # The pattern matches only the records that we need.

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
    Event("nmi/nmi_handler", r"(?P<function>\w+)(?:.* delta_ns: (?P<ns>\d+))?", ("{CPU} && handled != 0",)),
    Event("timer/tick_stop", r"success=\d dependency=(?P<dependency>\w+)", _HERE),
    Event("timer/hrtimer_expire_entry", _TIMER, _HERE),
    Event("timer/timer_expire_entry", _TIMER, _HERE_OR_DELAYED_WORK),
    Event(
        "sched/sched_switch",
        r"prev_comm=(?P<previous>.*) prev_pid=\d+ prev_prio=\S+ prev_state=(?P<state>\S+) "
        r"==> next_comm=(?P<name>.*) next_pid=(?P<tid>\d+) next_prio=\S+$",
        _HERE,
    ),
    # When it is over.
    *(Event(f"irq_vectors/{name.replace('_entry', '_exit')}", "", _HERE) for name in VECTORS),
    *(Event(f"irq/{name}", "", _HERE) for name in ("irq_handler_exit", "softirq_entry", "softirq_exit")),
    # Who sends it. The first two came with Linux 6.4, and the filter for a mask of CPUs with 6.6.
    Event("ipi/ipi_send_cpu", r"cpu=(?P<cpu>\d+)" + _CALLBACK, ("{cpu}",), True),
    Event("ipi/ipi_send_cpumask", r"cpumask=(?P<mask>[0-9a-f,]+)" + _CALLBACK, ("cpumask & CPUS{{{list}}}", ""), True),
    Event("sched/sched_waking", _WAKING, ("{target_cpu}",), True),
    Event("sched/sched_wakeup_new", _WAKING, ("{target_cpu}",)),
    Event(
        "sched/sched_migrate_task",
        r"comm=(?P<name>.*) pid=(?P<tid>\d+) prio=\S+ orig_cpu=\d+ dest_cpu=(?P<cpu>\d+)",
        ("{dest_cpu} || {orig_cpu}",),
    ),
    # For whom a timer or a kernel worker acts.
    Event("timer/hrtimer_start", _TIMER, _HERE),
    Event("timer/timer_start", _TIMER, _HERE_OR_DELAYED_WORK),
    Event("workqueue/workqueue_queue_work", r"work struct=(?P<work>\S+) function=(?P<function>\w+).* cpu=(?P<cpu>\S+)"),
    Event("workqueue/workqueue_execute_start", r"work struct (?P<work>\S+):"),
    # What a task is, even if it ends before we can look at it.
    Event("task/task_newtask", r"pid=(?P<child>\d+) comm=(?P<name>.*) clone_flags=(?P<flags>[0-9a-f]+) oom"),
    Event("task/task_rename", r"(?:pid=(?P<renamed>\d+) )?oldcomm=(?P<old>.*) newcomm=(?P<name>.*) oom_score_adj="),
    Event("cgroup/cgroup_attach_task", r"dst_root=0 .*? dst_path=(?P<path>.*) pid=(?P<moved>\d+) comm", is_choosy=True),
    Event("cgroup/cgroup_notify_populated", r"root=0 .*? path=(?P<path>.*) val=1$", is_choosy=True),
    Event("module/module_load", r"(?P<module>\S+)"),
    Event("module/module_free", r"(?P<module>\S+)"),
)

_LINE = re.compile(r" *(.*?)-(\d+) +\[(\d{3,})\] (\S{4,8}) +(\d+)\.(\d{6}): (?:(\w+): ?(.*)|<stack trace>)$")
_FRAME = re.compile(r" => (\w*)")
_LOST = re.compile(r"CPU:\d+ \[LOST (?:(\d+) )?EVENTS\]")
_CHOOSY = {event.name for event in EVENTS if event.is_choosy}
_PATTERNS = {event.name: re.compile(event.pattern) for event in EVENTS}
_WITH_STACK = {event.name for event in EVENTS if event.with_stack}
_MOST_HELD = 10000


class Record(NamedTuple):
    at_ns: int
    cpu: int
    tid: int  # The task that was running. In an interrupt, that task is a bystander.
    comm: str  # The kernel looks this name up when we read, so it can be `<...>` or a later name.
    in_interrupt: bool
    event: str
    fields: Dict[str, str]
    stack: List[str]  # The innermost function comes first.
    ends: List[int]  # For an interrupt or a preemption: when it, and each softirq that followed, was over.


class Reader:
    def __init__(self) -> None:
        self.lost = self.unparsed = 0
        self._rest = b""
        self._held: List[Record] = []
        self._awaiting_stack: Dict[int, Record] = {}
        self._stack: List[str] = []

    def parse(self, data: bytes) -> List[Record]:
        """Returns the new records, and holds them for `release`. A record's stack may arrive with the next call."""
        whole, _, self._rest = (self._rest + data).rpartition(b"\n")
        found = [record for record in map(self._line, whole.decode("utf-8", "replace").split("\n")) if record]
        self._held += found
        return found

    def release(self, until_ns: float) -> List[Record]:
        """The kernel merges its CPUs' buffers as we read, so a sender's record can arrive after the receiver's."""
        self._held.sort(key=lambda record: record.at_ns)
        count = max(sum(record.at_ns <= until_ns for record in self._held), len(self._held) - _MOST_HELD)
        due, self._held = self._held[:count], self._held[count:]
        return due

    def _line(self, line: str) -> Optional[Record]:
        frame = _FRAME.match(line)
        if frame:
            self._stack += filter(None, frame.groups())
            return None
        self._stack = []
        match, lost = _LINE.match(line), _LOST.match(line)
        if not match:
            self.lost += int(lost.group(1) or 1) if lost else 0
            self.unparsed += bool(line and not lost)
            return None
        comm, tid, cpu, flags, seconds, microseconds, event, text = match.groups()
        if event is None:
            owner = self._awaiting_stack.pop(int(cpu), None)
            self._stack = owner.stack if owner else []
            return None
        fields = _PATTERNS[event].match(text) if event in _PATTERNS else None
        if not fields:
            self.unparsed += event not in _CHOOSY
            return None
        at_ns = int(seconds + microseconds) * 1000
        # A kernel with lazy preemption, such as RHEL 9's, has two more flags, and one of them comes before this one.
        in_interrupt = flags[3 if len(flags) > 5 else 2] != "."
        record = Record(at_ns, int(cpu), int(tid), comm, in_interrupt, event, fields.groupdict(), [], [])
        if event in _WITH_STACK:
            self._awaiting_stack[record.cpu] = record
        return record
