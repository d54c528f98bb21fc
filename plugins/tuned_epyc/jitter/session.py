"""One measurement: the sampler, with the kernel's counters read just before and just after."""

import contextlib
import os
import signal
import time
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, counters, result
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.result import Cause, CpuResult, Event, Failure, Run, Slot
from tuned_epyc.jitter.sampler import FIFO_PRIORITY, Request, Sampler, Team
from tuned_epyc.jitter.switches import Tracker
from tuned_epyc.reconciler.concerns.scheduler import FAIR_SERVER

Progress = Callable[[float], None]

_STEP_S = 0.1
# On a nohz_full CPU the tick goes on for a few periods after a task starts. Those ticks must not count as jitter.
_WAIT_FOR_TICK_STOP_S = 0.2


class Snapshot(NamedTuple):
    irqs: counters.Counters
    softirqs: counters.Counters
    threads: Dict[int, Dict[str, str]]  # For each CPU, the fields of /proc/PID/task/TID/status of our thread there.


def measure(host: Host, program: str, request: Request, places: Places, progress: Progress) -> Run:
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    # Opening and closing perf events interrupts every CPU, so both happen outside the run.
    tracker = Tracker(host, request.cpus)
    with _stop_requests() as stops, Team(_samplers(host, program, request, places)) as sampler:
        host.sleep(_WAIT_FOR_TICK_STOP_S)
        tracker.begin(sampler.tids)
        before = _snapshot(host, sampler)
        stopped_early = _sample(sampler, tracker, stops, progress)
        after = _snapshot(host, sampler)
        tracker.end()
        tallies = sampler.tallies()
    moved = {**_unpinned(before), **_unpinned(after)}
    errors = {**dict.fromkeys(places.offline, "it is offline"), **sampler.errors, **moved}
    cpus = [_cpu_result(host, tally, before, after, tracker) for tally in tallies if tally["cpu"] not in errors]
    return Run(
        started=started,
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        profile=places.profile,
        fifo=request.fifo,
        stopped_early=stopped_early,
        cpus=cpus,
        unmeasured=[Failure(*item) for item in sorted(errors.items())],
        warnings=[tracker.problem] if tracker.problem else [],
    )


def _samplers(host: Host, program: str, request: Request, places: Places) -> List[Sampler]:
    found = [Sampler(program, request._replace(cpus=places.outside))] if places.outside else []
    # A sampler's main thread may share a CPU with a spinning thread here, and must outrank it to end the run.
    priority = ["chrt", "--fifo", str(FIFO_PRIORITY + 1)] if request.fifo else []
    for unit, measured, home in places.partitions:
        launcher = [*scope.launcher(host, unit), *priority, "taskset", "--cpu-list", str(home)]
        found.append(Sampler(program, request._replace(cpus=measured), launcher))
    return found


@contextlib.contextmanager
def _stop_requests() -> Iterator[List[int]]:
    stops: List[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    earlier = [signal.signal(number, lambda received, _: stops.append(received)) for number in numbers]
    try:
        yield stops
    finally:
        for number, handler in zip(numbers, earlier):
            signal.signal(number, handler)


def _sample(sampler: Team, tracker: Tracker, stops: List[int], progress: Progress) -> bool:
    """Runs the measurement, and returns whether a signal stopped it early."""
    sampler.start()
    began = time.monotonic()
    while sampler.tids and not stops:
        progress(time.monotonic() - began)
        if sampler.is_done(_STEP_S):
            return False
        tracker.update()
    sampler.stop()
    sampler.is_done(None)
    return bool(stops)


def _snapshot(host: Host, sampler: Team) -> Snapshot:
    """Reads every file before parsing any, so that the counters cover little more than the run itself."""
    irqs, softirqs = host.get("/proc/interrupts") or "", host.get("/proc/softirqs") or ""
    texts = {cpu: host.get(f"/proc/{sampler.pids[cpu]}/task/{tid}/status") or "" for cpu, tid in sampler.tids.items()}
    return Snapshot(counters.parse(irqs), counters.parse(softirqs), {cpu: _fields(t) for cpu, t in texts.items()})


def _fields(status: str) -> Dict[str, str]:
    return {name: value.strip() for name, _, value in (line.partition(":") for line in status.splitlines())}


def _unpinned(snapshot: Snapshot) -> Dict[int, str]:
    """An error for each CPU whose thread lost its affinity, and so may have measured another CPU."""
    return {
        cpu: "the thread was moved away, perhaps by a restart of stock TuneD, a cpuset, or the CPU going offline"
        for cpu, status in snapshot.threads.items()
        if cpulist.parse(status.get("Cpus_allowed_list", "")) != {cpu}
    }


def _cpu_result(host: Host, tally: Dict[str, Any], before: Snapshot, after: Snapshot, tracker: Tracker) -> CpuResult:
    first, last = (int(when.threads[tally["cpu"]]["nonvoluntary_ctxt_switches"]) for when in (before, after))
    median, p99, p999 = (result.percentile(tally["histogram"], per_mille) for per_mille in (500, 990, 999))
    return CpuResult(
        **{
            **tally,
            "median_ns": median,
            "p99_ns": p99,
            "p999_ns": p999,
            "preemptions": last - first,
            "causes": _causes(host, tally, before, after, tracker, last - first),
            "histogram": result.binned(tally["histogram"]),
            "timeline": [Slot(*slot) for slot in tally["timeline"]],
            "events": [Event(*event) for event in tally["events"]],
        }
    )


def _causes(
    host: Host, tally: Dict[str, Any], before: Snapshot, after: Snapshot, tracker: Tracker, preemptions: int
) -> List[Cause]:
    cpu = tally["cpu"]
    irqs = counters.risen(before.irqs, after.irqs, cpu)
    seen = causes.Evidence(
        seconds=tally["duration_ns"] / 1e9,
        interruptions=tally["interruptions"],
        irqs=irqs,
        descriptions={row: after.irqs.rows[row].description for row in irqs},
        softirqs=counters.risen(before.softirqs, after.softirqs, cpu),
        tasks=tracker.visits[cpu],
        preemptions=preemptions,
        tickless=cpu in host.cpus("nohz_full"),
        fair_server=fair_server(host, cpu),
    )
    return causes.explain(seen)


def fair_server(host: Host, cpu: int) -> Optional[bool]:
    """Whether the fair server is on for the CPU. None if unknown: without root or debugfs, or under lockdown."""
    runtime = host.get(f"{FAIR_SERVER}/cpu{cpu}/runtime")
    if runtime is not None:
        return runtime != "0"
    return False if host.exists(os.path.dirname(FAIR_SERVER)) and not host.exists(FAIR_SERVER) else None
