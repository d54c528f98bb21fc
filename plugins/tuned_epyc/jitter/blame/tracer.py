"""One run of --blame: turns tracing on, sums the attributed interruptions by culprit, and turns it off."""

import contextlib
import math
from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock, counters, facts
from tuned_epyc.jitter.blame import instance, reasons
from tuned_epyc.jitter.blame.actors import Actor, Actors
from tuned_epyc.jitter.blame.attribution import Attributor, Interruption, Listener, MeasuredTasks, Origin
from tuned_epyc.jitter.blame.records import Reader
from tuned_epyc.jitter.blame.siblings import Siblings
from tuned_epyc.jitter.result import Blame, Culprit

# A record is attributed this long after its time. By then a new task or module has shown its name in the trace.
_DELAY_NS = clock.SECOND
_MOST_BYTES = 1 << 19
# How often to call update(). The sooner we look, the more culprits are still alive.
STEP_S = 0.1
# These limits bound the memory of a long run.
MOST_CULPRITS, MOST_PIDS = 1000, 5

_CANNOT_TELL = {
    "ipi_send_cpu": "who sent a function call or a TLB shootdown, or who queued delayed work (Linux 6.4 can)",
    "local_timer_entry": "when the CPU's timer or another CPU interrupted",
    "tick_stop": "what kept the tick running",
}


class _Sum:
    """The interruptions of one culprit. A program that runs again and again is one culprit, with several pids."""

    def __init__(self, origin: Origin, first: str) -> None:
        self.origin, self.first, self.last_ns = origin, first, 0
        self.pids: List[int] = []
        self.cpus: Set[int] = set()
        self.interrupts = self.preemptions = 0

    def add(self, seen: Interruption, pid: int) -> None:
        self.last_ns = max(self.last_ns, seen.at_ns)
        self.cpus.add(seen.cpu)
        if seen.is_preemption:
            self.preemptions += 1
        else:
            self.interrupts += 1
        if pid and pid not in self.pids and len(self.pids) < MOST_PIDS:
            self.pids.append(pid)

    def culprit(self, calendar: clock.Calendar) -> Culprit:
        actor, reason = self.origin
        return Culprit(
            process=actor.process,
            thread=actor.thread,
            pids=self.pids,
            unit=actor.unit,
            id=reason.id,
            reason=reason.text,
            function=reason.function,
            interrupts=self.interrupts,
            preemptions=self.preemptions,
            cpus=sorted(self.cpus),
            first=self.first,
            last=calendar.text(self.last_ns),
            remedy=reason.remedy,
        )


class Tracer:
    def __init__(self, host: Host, cpus: CpuSet, trace: instance.Instance) -> None:
        self._host, self._trace = host, trace
        self._facts = facts.read(host, cpus)
        self._calendar, self._reader, self._actors = clock.Calendar(), Reader(), Actors(host)
        self._sums: Dict[Tuple[str, ...], _Sum] = {}
        self.cost = 0

    def begin(self, measured: MeasuredTasks, pairs: Sequence[Tuple[int, int]], listener: Listener) -> None:
        """Starts recording. Each pair is a measured CPU and its SMT sibling."""
        self._listener, self._siblings = listener, Siblings(self._host, pairs, self._calendar)
        sees_ipis = "ipi_send_cpu" in self._trace.enabled
        self._attributor = Attributor(self._actors, self._facts, measured, sees_ipis, self._report)
        self._trace.record(True)

    def update(self) -> bool:
        """Reads a bounded amount, so that a storm cannot hold up the run. Returns whether more is waiting."""
        self._calendar.update()
        self._siblings.update(clock.SECOND)
        return self._read()

    def _read(self) -> bool:
        now, data = clock.now(), self._trace.read(_MOST_BYTES)
        records = self._reader.parse(data)
        for record in records:
            self._actors.learn(record)
        is_behind = len(data) >= _MOST_BYTES
        for record in self._reader.release((records[-1].at_ns if is_behind and records else now) - _DELAY_NS):
            self._attributor.take(record)
        return is_behind

    def stop(self) -> None:
        self._trace.record(False)
        self._siblings.update(0)

    def drain(self) -> None:
        while self._read():
            pass
        for record in self._reader.release(math.inf):
            self._attributor.take(record)
        self._attributor.finish()

    def result(self) -> Blame:
        culprits = [total.culprit(self._calendar) for total in self._sums.values()]
        culprits.sort(key=lambda culprit: (-culprit.interrupts - culprit.preemptions, culprit.first))
        return Blame(culprits, self._siblings.result(), self.cost, self._reader.lost)

    def warnings(self) -> Warnings:
        missing = [what for event, what in _CANNOT_TELL.items() if event not in self._trace.enabled]
        lost = (
            f"The kernel traced faster than we could read, and {self._reader.lost:,} records were lost. "
            "The culprits' counts are too low, and may be mixed up; the counts of each CPU are exact."
        )
        return Warnings((f"This kernel cannot tell {what}." for what in missing), lost if self._reader.lost else None)

    def _report(self, seen: Interruption) -> None:
        origin, key = seen.origin, _key(seen.origin)
        if len(self._sums) >= MOST_CULPRITS and key not in self._sums:
            origin, key = Origin(Actor(), reasons.MANY), ()
        if key not in self._sums:
            self._sums[key] = _Sum(origin, self._calendar.text(seen.at_ns))
        self._sums[key].add(seen, origin.actor.pid)
        self._listener(seen)


def _key(origin: Origin) -> Tuple[str, ...]:
    return origin.actor.process, origin.actor.thread, origin.actor.unit, origin.reason.text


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
