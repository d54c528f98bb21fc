"""What a run or a watch found. The field names are those of the JSON."""

import math
from typing import List, NamedTuple, Optional, Sequence, Tuple, Union

IRQ, SOFTIRQ, TASK, UNEXPLAINED = "irq", "softirq", "task", "unexplained"
WATCH = "watch"
BINS_PER_DECADE = 5


class Cause(NamedTuple):
    kind: str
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
    # The time of day and the cause of the longest gap. A field with a default is missing from runs saved by 1.3.0.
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
    warnings: List[str]
    blame: Optional[Blame] = None
    mode: str = "spin"

    @property
    def duration_ns(self) -> int:
        return max((cpu.duration_ns for cpu in self.cpus), default=0)

    @property
    def max_ns(self) -> int:
        return max((cpu.max_ns for cpu in self.cpus), default=0)


class Period(NamedTuple):
    at_ns: int
    time: str
    interrupts: int
    softirqs: int
    preemptions: int
    cause: str


class Sighting(NamedTuple):
    time: str
    times: int
    cause: str


class WatchedCpu(NamedTuple):
    cpu: int
    workload: Optional[str]
    interrupts: int
    softirqs: int
    preemptions: int
    first: Optional[str]  # The start of the first and of the last second in which anything was counted.
    last: Optional[str]
    causes: List[Cause]
    timeline: List[Period]
    events: List[Sighting]


class Watch(NamedTuple):
    started: str
    hostname: str
    kernel: str
    profile: Optional[str]
    stopped_early: bool
    duration_ns: int
    cpus: List[WatchedCpu]
    unmeasured: List[Failure]
    warnings: List[str]
    blame: Optional[Blame]
    mode: str = WATCH


Result = Union[Run, Watch]


def who(process: str, thread: str, pids: Sequence[int], unit: str) -> str:
    if not process:
        return "the kernel"
    facts = [f"pid{'s' * (len(pids) > 1)} {' '.join(map(str, pids))}", *([unit] if unit else [])]
    return f"{f'the thread {thread} of ' if thread else ''}{process} ({', '.join(facts)})"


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
    bins: List[Bin] = []
    for length, count in sorted(buckets):
        start = bin_start(bin_number(length))
        earlier = bins.pop().interruptions if bins and bins[-1].from_ns == start else 0
        bins.append(Bin(start, earlier + count))
    return bins
