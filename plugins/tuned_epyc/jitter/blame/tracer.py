"""One run of --blame: turns tracing on, sums the attributed interruptions by culprit, and turns it off."""

import contextlib
from typing import Dict, Iterator, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock, counters, facts
from tuned_epyc.jitter.blame import instance
from tuned_epyc.jitter.blame.attribution import Interruption, Listener, MeasuredTasks
from tuned_epyc.jitter.blame.culprits import Culprits
from tuned_epyc.jitter.blame.feed import Feed
from tuned_epyc.jitter.blame.siblings import Siblings
from tuned_epyc.jitter.result import Blame


class Tracer:
    def __init__(self, host: Host, cpus: CpuSet, trace: instance.Instance) -> None:
        self._host, self._trace = host, trace
        self._facts, self._calendar = facts.read(host, cpus), clock.Calendar()
        self._culprits = Culprits(self._calendar.text)
        self.cost = self._stopped_ns = 0

    def begin(self, measured: MeasuredTasks, pairs: Sequence[Tuple[int, int]], listener: Listener) -> None:
        """Starts recording. Each pair is a measured CPU and its SMT sibling."""
        self._listener, self._siblings = listener, Siblings(self._host, pairs, self._calendar)
        self._feed = Feed(self._host, self._trace, measured, self._report)
        self._feed.follow(self._facts)
        self._trace.record(True)

    def update(self) -> bool:
        """Returns whether more is waiting."""
        self._calendar.update()
        self._siblings.update(clock.SECOND)
        return self._feed.read()

    def stop(self) -> None:
        self._stopped_ns = clock.now()
        self._trace.record(False)
        self._siblings.update(0)

    def drain(self) -> None:
        self._feed.drain(self._stopped_ns)

    def result(self) -> Blame:
        return Blame(self._culprits.result(), self._siblings.result(), self.cost, self._feed.lost, self._feed.unparsed)

    def warnings(self) -> Warnings:
        outcome = "The culprits' counts are too low, and may be mixed up; the counts of each CPU are exact."
        lost = f"The kernel traced faster than we could read, and {self._feed.lost:,} records were lost. {outcome}"
        unparsed = f"Of the trace, {self._feed.unparsed:,} lines were not understood. {outcome}"
        return Warnings(
            self._feed.blind_spots(), lost if self._feed.lost else None, unparsed if self._feed.unparsed else None
        )

    def _report(self, seen: Interruption) -> None:
        self._culprits.add(seen)
        self._listener(seen)


@contextlib.contextmanager
def tracing(host: Host, cpus: CpuSet, wanted: bool) -> Iterator[Optional[Tracer]]:
    """Inside `with`, call the tracer's begin(), then update() every STEP_S, then stop(). Read its result afterwards.

    Turning a tracepoint on or off patches the kernel's code, which interrupts every CPU. The tracer's cost counts that.
    """
    if not wanted:
        yield None
        return
    before, _ = counters.read(host)
    with instance.opened(host) as trace:
        trace.set_up(cpus)
        turning_on = _calls_since(host, before, cpus)
        tracer = Tracer(host, cpus, trace)
        yield tracer
        tracer.drain()
        before, _ = counters.read(host)
    turning_off = _calls_since(host, before, cpus)
    tracer.cost = max((count + turning_on.get(cpu, 0) for cpu, count in turning_off.items()), default=0)


def _calls_since(host: Host, before: counters.Counters, cpus: CpuSet) -> Dict[int, int]:
    after, _ = counters.read(host)
    online = cpus & before.columns.keys() & after.columns.keys()
    return {cpu: counters.risen(before, after, cpu).get("CAL", 0) for cpu in online}
