"""One spinning run: the sampler, with the kernel's counters read just before and just after."""

import bisect
import os
import time
from array import array
from contextlib import ExitStack
from typing import Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, clock, counters, facts, result
from tuned_epyc.jitter.blame.attribution import Interruption, MeasuredTasks
from tuned_epyc.jitter.blame.feed import STEP_S
from tuned_epyc.jitter.blame.tracer import Tracer, tracing
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.residents import Residents
from tuned_epyc.jitter.result import CpuResult, Event, Failure, Run, Slot
from tuned_epyc.jitter.sampler import FIFO_PRIORITY, Request, Sampler, Tally
from tuned_epyc.jitter.switches import Tracker
from tuned_epyc.render.progress import Progress

UNTRACED = "nothing that the kernel traced"
MOST_LOGGED = 1000000
_MOVED = "the thread was moved away, perhaps by a restart of stock TuneD, a cpuset, or the CPU going offline"
# The trace prints whole microseconds, and the sampler's clock can differ from the trace's by about one more.
_SLACK_NS = 2000
# On a nohz_full CPU the tick goes on for a few periods after a task starts. Those ticks must not count as jitter.
_WAIT_FOR_TICK_STOP_S = 0.2


class Snapshot(NamedTuple):
    irqs: counters.Counters
    softirqs: counters.Counters
    threads: Dict[int, Dict[str, str]]  # For each CPU, the fields of /proc/PID/task/TID/status of our thread there.

    def is_pinned(self, cpu: int) -> bool:
        """A thread that lost its affinity may have measured another CPU."""
        return cpulist.parse(self.threads[cpu].get("Cpus_allowed_list", "")) == {cpu}


class BlameLog:
    """The time and the cause of the first interruptions of each CPU, from the trace."""

    def __init__(self, cpus: CpuSet) -> None:
        self._times: Dict[int, "array[int]"] = {cpu: array("q") for cpu in cpus}
        self._causes: Dict[int, List[str]] = {cpu: [] for cpu in cpus}
        self._texts: Dict[str, str] = {}  # Equal causes share one string, to save memory.
        self._limit = MOST_LOGGED // max(len(cpus), 1)

    def add(self, seen: Interruption) -> None:
        if len(self._times[seen.cpu]) < self._limit:
            self._times[seen.cpu].append(seen.at_ns)
            self._causes[seen.cpu].append(self._texts.setdefault(seen.cause, seen.cause))

    def cause(self, cpu: int, from_ns: int, to_ns: int) -> str:
        """The cause of a gap is the interruption that began it."""
        times = self._times[cpu]
        index = bisect.bisect_left(times, from_ns - _SLACK_NS)
        if index == self._limit:
            return f"not kept: this came after the CPU's first {self._limit:,} interruptions"
        return self._causes[cpu][index] if index < len(times) and times[index] <= to_ns + _SLACK_NS else UNTRACED


def measure(host: Host, program: str, request: Request, places: Places, blame: bool = False) -> Run:
    # Opening and closing perf events and tracepoints interrupts every CPU, so both happen outside the run.
    tracker, log = Tracker(host, request.cpus, places.isolated), BlameLog(request.cpus)
    samplers = _samplers(host, program, request, places)
    pinned = Residents(host, request.cpus, places.isolated) if blame else None
    with Progress(request.duration_ns) as progress, tracing(host, request.cpus, blame) as tracer, ExitStack() as stack:
        for sampler in samplers:
            stack.enter_context(sampler)
        tids = {cpu: tid for sampler in samplers for cpu, tid in sampler.tids.items()}
        host.sleep(_WAIT_FOR_TICK_STOP_S)
        started, calendar = clock.started(), clock.Calendar()
        tracker.begin(tids)
        before = _snapshot(host, samplers)
        if tracer and pinned:
            tracer.begin(MeasuredTasks(set(tids.values()), pinned.includes), places.siblings, log.add)
        stopped_early = _sample(samplers, tracker, tracer, progress)
        if tracer:
            tracer.stop()
        after = _snapshot(host, samplers)
        calendar.update()
        tracker.end()
        tallies = [tally for sampler in samplers for tally in sampler.tallies()]
    errors = dict.fromkeys(places.offline, "it is offline")
    errors.update(error for sampler in samplers for error in sampler.errors.items())
    errors.update((cpu, _MOVED) for cpu in tids if not (before.is_pinned(cpu) and after.is_pinned(cpu)))
    known = facts.read(host, request.cpus)
    cpus = []
    for tally in tallies:
        if tally["cpu"] not in errors:
            seen = _evidence(tally, before, after, tracker, known[tally["cpu"]])
            cpus.append(_cpu_result(tally, seen, *dated_gaps(tally, calendar, log if tracer else None)))
    return Run(
        started=started,
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        profile=places.profile,
        fifo=request.fifo,
        stopped_early=stopped_early,
        cpus=sorted(cpus),
        unmeasured=[Failure(*item) for item in sorted(errors.items())],
        warnings=Warnings(tracker.warnings(), tracer.warnings() if tracer else None),
        blame=tracer.result() if tracer else None,
    )


def _samplers(host: Host, program: str, request: Request, places: Places) -> List[Sampler]:
    """All threads of a process share a cpuset, so each partition needs a sampler of its own."""
    found = [Sampler(program, request._replace(cpus=places.outside))] if places.outside else []
    # A sampler's main thread may share a CPU with a spinning thread here, and must outrank it to end the run.
    priority = ["chrt", "--fifo", str(FIFO_PRIORITY + 1)] if request.fifo else []
    for unit, measured, home in places.partitions:
        launcher = [*scope.launcher(host, unit), *priority, "taskset", "--cpu-list", str(home)]
        found.append(Sampler(program, request._replace(cpus=measured), launcher))
    return found


def _sample(samplers: List[Sampler], tracker: Tracker, tracer: Optional[Tracer], progress: Progress) -> bool:
    """Runs the measurement, and returns whether a signal stopped it early."""
    for sampler in samplers:
        sampler.start()
    running, began, is_behind = list(samplers), time.monotonic(), False
    while any(sampler.tids for sampler in samplers) and not progress.is_stopped:
        progress.show(time.monotonic() - began)
        while running and running[0].is_done(0 if is_behind else STEP_S):
            del running[0]
        if not running:
            return False
        tracker.update()
        is_behind = bool(tracer and tracer.update())
    for sampler in running:
        sampler.stop()
    for sampler in running:
        sampler.is_done(None)
    return progress.is_stopped


def _snapshot(host: Host, samplers: List[Sampler]) -> Snapshot:
    """Reads every file before parsing any, so that the counters cover little more than the run itself."""
    paths = {cpu: f"/proc/{each.pid}/task/{tid}/status" for each in samplers for cpu, tid in each.tids.items()}
    texts = {cpu: host.get(path) or "" for cpu, path in paths.items()}
    return Snapshot(*counters.read(host), {cpu: _fields(text) for cpu, text in texts.items()})


def _fields(status: str) -> Dict[str, str]:
    return {name: value.strip() for name, _, value in (line.partition(":") for line in status.splitlines())}


def _cpu_result(tally: Tally, seen: causes.Evidence, timeline: List[Slot], events: List[Event]) -> CpuResult:
    counted = ("cpu", "duration_ns", "samples", "threshold_ns", "interruptions", "max_ns", "total_ns")
    return CpuResult(
        median_ns=result.percentile(tally["histogram"], 500),
        p99_ns=result.percentile(tally["histogram"], 990),
        p999_ns=result.percentile(tally["histogram"], 999),
        preemptions=seen.preemptions,
        causes=causes.explain(seen),
        histogram=result.binned(tally["histogram"]),
        timeline=timeline,
        events=events,
        **{name: tally[name] for name in counted},
    )


def _evidence(tally: Tally, before: Snapshot, after: Snapshot, tracker: Tracker, known: facts.Facts) -> causes.Evidence:
    cpu = tally["cpu"]
    first, last = (int(when.threads[cpu]["nonvoluntary_ctxt_switches"]) for when in (before, after))
    return causes.Evidence(
        seconds=tally["duration_ns"] / 1e9,
        interruptions=tally["interruptions"],
        irqs=counters.risen(before.irqs, after.irqs, cpu),
        descriptions=after.irqs.descriptions,
        softirqs=counters.risen(before.softirqs, after.softirqs, cpu),
        tasks=tracker.visits[cpu],
        preemptions=last - first,
        facts=known,
    )


def dated_gaps(tally: Tally, calendar: clock.Calendar, log: Optional[BlameLog]) -> Tuple[List[Slot], List[Event]]:
    """Gives each gap that the sampler saw its time of day and, with --blame, its cause."""
    start, end = tally["clock"]

    def time_and_cause(at_ns: int, length_ns: int) -> Tuple[str, str]:
        raw_ns = start + at_ns * (end - start) // max(tally["duration_ns"], 1)
        return calendar.text(raw_ns), log.cause(tally["cpu"], raw_ns, raw_ns + length_ns) if log else ""

    timeline = [Slot(at, count, ns, *time_and_cause(when, ns)) for at, count, ns, when in tally["timeline"]]
    return timeline, [Event(at, length, *time_and_cause(at, length)) for at, length in tally["events"]]
