"""What a run or a watch found, and how that is saved and loaded. The field names are those of the JSON."""

import math
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

from tuned_epyc import files, stored_json
from tuned_epyc.errors import Warnings
from tuned_epyc.words import Word

SCHEMA_VERSION = 1
LIMIT_MB = 256
BINS_PER_DECADE = 5
LONGEST_NS = 10**9  # A trace gives this length to every interruption that lasted as long or longer.


class Mode(Word):
    SPIN = "spin"
    WATCH = "watch"
    RECORD = "record"


class CauseKind(Word):
    IRQ = "irq"
    SOFTIRQ = "softirq"
    TASK = "task"
    UNEXPLAINED = "unexplained"


class Cause(NamedTuple):
    kind: CauseKind
    source: str  # The row of /proc/interrupts or /proc/softirqs, or the task's name.
    name: str
    times: int
    total_ns: Optional[int]  # Known for tasks only.
    remedy: str


class Bin(NamedTuple):
    from_ns: int
    interruptions: int


class Slot(NamedTuple):
    at_ns: int
    interruptions: int
    max_ns: int
    # The time of day and the cause of the longest gap. These have defaults because runs saved by 1.3.0 lack them.
    time: str = ""
    cause: str = ""


class Event(NamedTuple):
    at_ns: int
    length_ns: int
    time: str = ""
    cause: str = ""


class Culprit(NamedTuple):
    process: str  # Empty where the kernel acted by itself.
    thread: str
    pids: List[int]
    unit: str
    id: str
    reason: str
    function: str
    interrupts: int
    preemptions: int
    cpus: List[int]
    first: str
    last: str
    remedy: str
    more_pids: bool = False


class Sibling(NamedTuple):
    cpu: int
    sibling: int
    busy_ns: int
    first: str
    last: str
    tasks: List[str]


class Blame(NamedTuple):
    culprits: List[Culprit]
    siblings: List[Sibling]
    cost_interrupts: int
    lost_records: int
    unparsed_lines: int = 0


class CpuResult(NamedTuple):
    cpu: int
    duration_ns: int
    samples: int
    threshold_ns: int
    interruptions: int
    median_ns: int
    p99_ns: int
    p999_ns: int
    max_ns: int
    total_ns: int
    preemptions: int
    causes: List[Cause]
    histogram: List[Bin]
    timeline: List[Slot]
    events: List[Event]

    @property
    def per_second(self) -> float:
        return self.interruptions * 1e9 / max(self.duration_ns, 1)

    @property
    def lost_percent(self) -> float:
        return self.total_ns * 100 / max(self.duration_ns, 1)

    @property
    def loop_ns(self) -> float:
        return (self.duration_ns - self.total_ns) / max(self.samples, 1)


class Failure(NamedTuple):
    cpu: int
    reason: str


class Run(NamedTuple):
    started: str
    hostname: str
    kernel: str
    profile: Optional[str]
    fifo: bool
    stopped_early: bool
    cpus: List[CpuResult]
    unmeasured: List[Failure]
    warnings: Warnings
    blame: Optional[Blame] = None
    mode: Mode = Mode.SPIN

    @property
    def duration_ns(self) -> int:
        return max((cpu.duration_ns for cpu in self.cpus), default=0)

    @property
    def max_ns(self) -> int:
        return max((cpu.max_ns for cpu in self.cpus), default=0)


class WatchSlot(NamedTuple):
    at_ns: int
    time: str
    interrupts: int
    softirqs: int
    preemptions: int
    cause: str


class WatchEvent(NamedTuple):
    time: str
    times: int
    cause: str
    # The rest is known only from a trace.
    length_ns: Optional[int] = None
    last: Optional[str] = None  # For the sum of a storm: the time of its last interruption.
    workload: Optional[str] = None
    process: str = ""
    pid: int = 0
    unit: str = ""
    id: str = ""


class WatchedCpu(NamedTuple):
    cpu: int
    workload: Optional[str]
    interrupts: int
    softirqs: int
    preemptions: int
    first: Optional[str]  # The start of the first and of the last second in which anything was counted.
    last: Optional[str]
    causes: List[Cause]
    timeline: List[WatchSlot]
    events: List[WatchEvent]
    events_left_out: int = 0
    longest: Optional[WatchEvent] = None

    @property
    def max_ns(self) -> int:
        return (self.longest.length_ns or 0) if self.longest else 0


class Gap(NamedTuple):
    """A stretch of time for which the record is not whole."""

    since: str
    until: str
    cpus: Optional[List[int]]  # None for all that were asked for.
    lost_records: int


class Watch(NamedTuple):
    """A live watch, or a stretch of the recorder's record."""

    started: str
    hostname: str
    kernel: str
    profile: Optional[str]
    stopped_early: bool
    duration_ns: int
    cpus: List[WatchedCpu]
    unmeasured: List[Failure]
    warnings: Warnings
    blame: Optional[Blame]
    mode: Mode = Mode.WATCH
    gaps: List[Gap] = []  # noqa: RUF012

    @property
    def has_lengths(self) -> bool:
        """A watch that release 1.5.0 has saved has culprits, but no lengths."""
        return bool(self.blame and (not self.blame.culprits or any(cpu.longest for cpu in self.cpus)))

    @property
    def max_ns(self) -> int:
        return max((cpu.max_ns for cpu in self.cpus), default=0)


Result = Union[Run, Watch]


def to_json(run: Result, limit_ns: Optional[int], passed: bool) -> Dict[str, Any]:
    data = stored_json.plain(run)
    for cpu, entry in zip(run.cpus, data["cpus"]) if isinstance(run, Run) else ():
        entry.update({name: round(getattr(cpu, name), 6) for name in ("per_second", "lost_percent", "loop_ns")})
    max_ns = run.max_ns if isinstance(run, Run) or run.has_lengths else None
    return {"schema_version": SCHEMA_VERSION, "passed": passed, "limit_ns": limit_ns, "max_ns": max_ns, **data}


def load(path: str) -> Result:
    fix = "Save one with `epyc-tune jitter --format json > FILE`."
    return stored_json.load(files.read_limited(path, "saved run", LIMIT_MB), _from_json, path, "saved jitter run", fix)


def _from_json(data: Any) -> Result:
    stored_json.check_version(data, SCHEMA_VERSION)
    is_watch = data.get("mode") in (Mode.WATCH, Mode.RECORD)
    run: Result = stored_json.typed(data, "run", Watch if is_watch else Run, defaults=True)
    return run


def who(process: str, thread: str, pids: Sequence[int], unit: str, more_pids: bool = False) -> str:
    if not process:
        return "the kernel"
    numbers = f"{'pids' if len(pids) > 1 else 'pid'} {' '.join(map(str, pids))}{' and more' if more_pids else ''}"
    named = f"{process} ({numbers}, {unit})" if unit else f"{process} ({numbers})"
    return f"the thread {thread} of {named}" if thread else named


def percentile(buckets: Sequence[Tuple[int, int]], per_mille: int) -> int:
    """The nearest-rank percentile of (length, count) pairs in ascending order. Returns 0 if there are no pairs."""
    rank = -(-sum(count for _, count in buckets) * per_mille // 1000)
    for length, count in buckets:
        rank -= count
        if rank <= 0:
            return length
    return 0


def bin_number(length_ns: int) -> int:
    """The bin that holds a length. bin_start rounds the edges, so the logarithm alone can be one bin off."""
    near = round(math.log10(max(length_ns, 1)) * BINS_PER_DECADE)
    return near if bin_start(near) <= max(length_ns, 1) else near - 1


def bin_start(number: int) -> int:
    return round(math.pow(10, number / BINS_PER_DECADE))


def binned(buckets: Sequence[Tuple[int, int]]) -> List[Bin]:
    """Merges the sampler's buckets into coarser bins, whose edges are the same in every run so that runs compare."""
    counts: Dict[int, int] = {}
    for length, count in sorted(buckets):
        start = bin_start(bin_number(length))
        counts[start] = counts.get(start, 0) + count
    return [Bin(*item) for item in counts.items()]
