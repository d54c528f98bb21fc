"""Watches CPUs beside their workload. Reading the kernel's counters interrupts no CPU."""

import os
from typing import Callable, Dict, List, NamedTuple, Optional

from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, clock, counters, facts, residents, stops
from tuned_epyc.jitter.blame.judge import Tenants
from tuned_epyc.jitter.blame.tracer import STEP_S, Tracer, tracing
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.history import History
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.result import Failure, Watch, WatchedCpu

_SEARCH_EVERY_NS = 10 * SECOND


class Request(NamedTuple):
    duration_ns: int
    events: int
    blame: bool


class _Watcher:
    def __init__(self, host: Host, places: Places, request: Request, tracer: Optional[Tracer]) -> None:
        self._host, self._places, self._tracer = host, places, tracer
        self._threads = residents.Residents(host, places.measured, places.isolated)
        self._calendar, self.started = clock.Calendar(), clock.started()
        self._descriptions: Dict[str, str] = {}
        if tracer:
            tracer.begin(Tenants(self._threads, self._threads.includes), places.siblings, self._blame)
        self._began_ns = self._read_ns = self._searched_ns = clock.now()
        self._irqs, self._softirqs = counters.read(host)
        self._histories = {
            cpu: History(self._began_ns, self._calendar, request.events, request.blame) for cpu in places.measured
        }

    @property
    def duration_ns(self) -> int:
        return self._read_ns - self._began_ns

    def run(self, duration_ns: int, stopped: List[int], progress: Callable[[float], None]) -> None:
        while not stopped:
            elapsed_ns = clock.now() - self._began_ns
            if elapsed_ns >= duration_ns:
                break
            progress(elapsed_ns / SECOND)
            next_ns = (self.duration_ns // SECOND + 1) * SECOND
            if elapsed_ns >= next_ns:
                self._read()
            if self._read_ns - self._searched_ns >= _SEARCH_EVERY_NS:
                self._searched_ns = self._read_ns
                self._threads.search()
            if not (self._tracer and self._tracer.update()) and elapsed_ns < next_ns:
                self._host.sleep(min(STEP_S, (min(next_ns, duration_ns) - elapsed_ns) / SECOND))
        self._read()
        if self._tracer:
            self._tracer.stop()
            self._tracer.drain()

    def _read(self) -> None:
        since_ns, self._read_ns = self._read_ns, clock.now()
        irqs, softirqs = counters.read(self._host)
        preemptions = self._threads.risen()
        self._calendar.update()
        self._descriptions.update((label, row.description) for label, row in irqs.rows.items())
        for cpu, history in list(self._histories.items()):
            if cpu in irqs.columns and cpu in self._irqs.columns:
                rises = counters.risen(self._irqs, irqs, cpu), counters.risen(self._softirqs, softirqs, cpu)
                history.count(since_ns, *rises, preemptions.get(cpu, 0), self._descriptions)
            else:
                del self._histories[cpu]
        self._irqs, self._softirqs = irqs, softirqs

    def _blame(self, cpu: int, at_ns: int, cause: str) -> None:
        if cpu in self._histories:
            self._histories[cpu].blame(at_ns, cause)

    def cpus(self) -> List[WatchedCpu]:
        cpus = frozenset(self._histories)
        known, workloads = facts.read(self._host, cpus), residents.workloads(self._host, cpus)
        return [self._cpu(cpu, self._histories[cpu], known[cpu], workloads[cpu]) for cpu in sorted(cpus)]

    def _cpu(self, cpu: int, seen: History, known: facts.Facts, workload: Optional[str]) -> WatchedCpu:
        seconds = self.duration_ns / SECOND
        evidence = causes.Evidence(
            seconds, None, seen.irqs, self._descriptions, seen.softirqs, {}, seen.preemptions, known
        )
        return WatchedCpu(
            cpu=cpu,
            workload=workload,
            interrupts=counters.total(seen.irqs),
            softirqs=sum(seen.softirqs.values()),
            preemptions=seen.preemptions,
            first=seen.first,
            last=seen.last,
            causes=causes.explain(evidence),
            timeline=seen.timeline(),
            events=seen.events,
        )


def watch(host: Host, places: Places, request: Request, progress: Callable[[float], None]) -> Watch:
    with stops.requests() as stopped, tracing(host, places.measured, request.blame) as tracer:
        watcher = _Watcher(host, places, request, tracer)
        watcher.run(request.duration_ns, stopped, progress)
    cpus = watcher.cpus()
    gone = (places.measured | places.offline) - {cpu.cpu for cpu in cpus}
    return Watch(
        started=watcher.started,
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        profile=places.profile,
        stopped_early=watcher.duration_ns < request.duration_ns,
        duration_ns=watcher.duration_ns,
        cpus=cpus,
        unmeasured=[Failure(cpu, "it is offline") for cpu in sorted(gone)],
        warnings=tracer.warnings() if tracer else [],
        blame=tracer.result() if tracer else None,
    )
