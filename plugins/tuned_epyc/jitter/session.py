"""One measurement: the sampler, with the kernel's counters read just before and just after."""

import os
import time
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, clock, counters, facts, gaps, result, stops
from tuned_epyc.jitter.blame.judge import Tenants
from tuned_epyc.jitter.blame.tracer import STEP_S, Tracer, tracing
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.residents import Residents
from tuned_epyc.jitter.result import CpuResult, Event, Failure, Run, Slot
from tuned_epyc.jitter.sampler import FIFO_PRIORITY, Request, Sampler, Team
from tuned_epyc.jitter.switches import Tracker

Progress = Callable[[float], None]

# On a nohz_full CPU the tick goes on for a few periods after a task starts. Those ticks must not count as jitter.
_WAIT_FOR_TICK_STOP_S = 0.2


class Snapshot(NamedTuple):
    irqs: counters.Counters
    softirqs: counters.Counters
    threads: Dict[int, Dict[str, str]]  # For each CPU, the fields of /proc/PID/task/TID/status of our thread there.


def measure(host: Host, program: str, request: Request, places: Places, progress: Progress, blame: bool = False) -> Run:
    # Opening and closing perf events and tracepoints interrupts every CPU, so both happen outside the run.
    tracker, log = Tracker(host, request.cpus, places.isolated), gaps.Log(request.cpus)
    team = Team(_samplers(host, program, request, places))
    pinned = Residents(host, request.cpus, places.isolated) if blame else None
    with stops.requests() as stopped, tracing(host, request.cpus, blame) as tracer:
        with team:
            host.sleep(_WAIT_FOR_TICK_STOP_S)
            started, calendar = clock.started(), clock.Calendar()
            tracker.begin(team.tids)
            before = _snapshot(host, team)
            if tracer and pinned:
                tracer.begin(Tenants(set(team.tids.values()), pinned.includes), places.siblings, log.note)
            stopped_early = _sample(team, tracker, tracer, stopped, progress)
            if tracer:
                tracer.stop()
            after = _snapshot(host, team)
            calendar.update()
            tracker.end()
            tallies = team.tallies()
        if tracer:
            tracer.drain()
    moved = {**_unpinned(before), **_unpinned(after)}
    errors = {**dict.fromkeys(places.offline, "it is offline"), **team.errors, **moved}
    known = facts.read(host, request.cpus)
    cpus = [
        _cpu_result(
            tally,
            _evidence(tally, before, after, tracker, known[tally["cpu"]]),
            *gaps.placed(tally, calendar, log if tracer else None),
        )
        for tally in tallies
        if tally["cpu"] not in errors
    ]
    return Run(
        started=started,
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        profile=places.profile,
        fifo=request.fifo,
        stopped_early=stopped_early,
        cpus=cpus,
        unmeasured=[Failure(*item) for item in sorted(errors.items())],
        warnings=([tracker.problem] if tracker.problem else []) + (tracer.warnings() if tracer else []),
        blame=tracer.result() if tracer else None,
    )


def _samplers(host: Host, program: str, request: Request, places: Places) -> List[Sampler]:
    found = [Sampler(program, request._replace(cpus=places.outside))] if places.outside else []
    # A sampler's main thread may share a CPU with a spinning thread here, and must outrank it to end the run.
    priority = ["chrt", "--fifo", str(FIFO_PRIORITY + 1)] if request.fifo else []
    for unit, measured, home in places.partitions:
        launcher = [*scope.launcher(host, unit), *priority, "taskset", "--cpu-list", str(home)]
        found.append(Sampler(program, request._replace(cpus=measured), launcher))
    return found


def _sample(sampler: Team, tracker: Tracker, tracer: Optional[Tracer], stopped: List[int], progress: Progress) -> bool:
    """Runs the measurement, and returns whether a signal stopped it early."""
    sampler.start()
    began, is_behind = time.monotonic(), False
    while sampler.tids and not stopped:
        progress(time.monotonic() - began)
        if sampler.is_done(0 if is_behind else STEP_S):
            return False
        tracker.update()
        is_behind = bool(tracer and tracer.update())
    sampler.stop()
    sampler.is_done(None)
    return bool(stopped)


def _snapshot(host: Host, sampler: Team) -> Snapshot:
    """Reads every file before parsing any, so that the counters cover little more than the run itself."""
    texts = {cpu: host.get(f"/proc/{sampler.pids[cpu]}/task/{tid}/status") or "" for cpu, tid in sampler.tids.items()}
    return Snapshot(*counters.read(host), {cpu: _fields(t) for cpu, t in texts.items()})


def _fields(status: str) -> Dict[str, str]:
    return {name: value.strip() for name, _, value in (line.partition(":") for line in status.splitlines())}


def _unpinned(snapshot: Snapshot) -> Dict[int, str]:
    """An error for each CPU whose thread lost its affinity, and so may have measured another CPU."""
    return {
        cpu: "the thread was moved away, perhaps by a restart of stock TuneD, a cpuset, or the CPU going offline"
        for cpu, status in snapshot.threads.items()
        if cpulist.parse(status.get("Cpus_allowed_list", "")) != {cpu}
    }


def _cpu_result(tally: Dict[str, Any], seen: causes.Evidence, timeline: List[Slot], events: List[Event]) -> CpuResult:
    median, p99, p999 = (result.percentile(tally["histogram"], per_mille) for per_mille in (500, 990, 999))
    counted = ("cpu", "duration_ns", "samples", "threshold_ns", "interruptions", "max_ns", "total_ns")
    return CpuResult(
        median_ns=median,
        p99_ns=p99,
        p999_ns=p999,
        preemptions=seen.preemptions,
        causes=causes.explain(seen),
        histogram=result.binned(tally["histogram"]),
        timeline=timeline,
        events=events,
        **{name: tally[name] for name in counted},
    )


def _evidence(
    tally: Dict[str, Any], before: Snapshot, after: Snapshot, tracker: Tracker, known: facts.Facts
) -> causes.Evidence:
    cpu = tally["cpu"]
    irqs = counters.risen(before.irqs, after.irqs, cpu)
    first, last = (int(when.threads[cpu]["nonvoluntary_ctxt_switches"]) for when in (before, after))
    return causes.Evidence(
        seconds=tally["duration_ns"] / 1e9,
        interruptions=tally["interruptions"],
        irqs=irqs,
        descriptions={row: after.irqs.rows[row].description for row in irqs},
        softirqs=counters.risen(before.softirqs, after.softirqs, cpu),
        tasks=tracker.visits[cpu],
        preemptions=last - first,
        facts=known,
    )
