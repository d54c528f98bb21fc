"""Gives each gap that the sampler saw its time of day and, with --blame, its cause."""

import bisect
from array import array
from typing import Any, Dict, List, Optional, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jitter.clock import Calendar
from tuned_epyc.jitter.result import Event, Slot

UNTRACED = "nothing that the kernel traced"
MOST_NOTED = 1000000
# The trace prints whole microseconds, and the sampler's clock is matched to it within about another.
_SLACK_NS = 2000


class Log:
    """The first interruptions of each CPU that the trace explained."""

    def __init__(self, cpus: CpuSet) -> None:
        self._times: Dict[int, "array[int]"] = {cpu: array("q") for cpu in cpus}
        self._causes: Dict[int, List[str]] = {cpu: [] for cpu in cpus}
        self._shared: Dict[str, str] = {}
        self._room = MOST_NOTED // max(len(cpus), 1)

    def note(self, cpu: int, at_ns: int, cause: str) -> None:
        if len(self._times[cpu]) < self._room:
            self._times[cpu].append(at_ns)
            self._causes[cpu].append(self._shared.setdefault(cause, cause))

    def cause(self, cpu: int, from_ns: int, to_ns: int) -> str:
        """A gap is put down to the interruption that began it."""
        times = self._times[cpu]
        index = bisect.bisect_left(times, from_ns - _SLACK_NS)
        if index == self._room:
            return f"not kept: this came after the CPU's first {self._room:,} interruptions"
        return self._causes[cpu][index] if index < len(times) and times[index] <= to_ns + _SLACK_NS else UNTRACED


def placed(tally: Dict[str, Any], calendar: Calendar, log: Optional[Log]) -> Tuple[List[Slot], List[Event]]:
    start, end = tally["clock"]

    def place(at_ns: int, length_ns: int) -> Tuple[str, str]:
        raw_ns = start + at_ns * (end - start) // max(tally["duration_ns"], 1)
        return calendar.text(raw_ns), log.cause(tally["cpu"], raw_ns, raw_ns + length_ns) if log else ""

    timeline = [Slot(at, count, longest, *place(when, longest)) for at, count, longest, when in tally["timeline"]]
    return timeline, [Event(at, length, *place(at, length)) for at, length in tally["events"]]
