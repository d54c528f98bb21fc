"""Watches CPUs beside their workload. Reading the kernel's counters interrupts no CPU."""

import os
from typing import Dict, List, Optional

from tuned_epyc.errors import NO_WARNINGS
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, clock, counters, facts, residents
from tuned_epyc.jitter.blame.attribution import Interruption, MeasuredTasks
from tuned_epyc.jitter.blame.feed import STEP_S
from tuned_epyc.jitter.blame.tracer import Tracer, tracing
from tuned_epyc.jitter.clock import SECOND, Calendar
from tuned_epyc.jitter.history import History
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.result import Failure, Watch, WatchedCpu
from tuned_epyc.render.progress import Progress

_SEARCH_EVERY_NS = 10 * SECOND


class _Watcher:
    def __init__(self, host: Host, places: Places, most_events: int, tracer: Optional[Tracer]) -> None:
        self._host, self._tracer = host, tracer
        self._threads = residents.Residents(host, places.measured, places.isolated)
        self._calendar, self.started = Calendar(), clock.started()
        self._descriptions: Dict[str, str] = {}  # These are kept for an IRQ that goes away during the watch.
        self._workloads = residents.workloads(host)
        if tracer:
            tracer.begin(MeasuredTasks(self._threads, self._threads.includes), places.siblings, self._blame)
        self._began_ns = self._read_ns = self._searched_ns = clock.now()
        self._irqs, self._softirqs = counters.read(host)
        self._histories = {
            cpu: History(self._began_ns, self._calendar.text, most_events, bool(tracer)) for cpu in places.measured
        }

    @property
    def duration_ns(self) -> int:
        return self._read_ns - self._began_ns

    def run(self, duration_ns: int, progress: Progress) -> None:
        while not progress.is_stopped:
            elapsed_ns = clock.now() - self._began_ns
            if elapsed_ns >= duration_ns:
                break
            progress.show(elapsed_ns / SECOND)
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

    def _read(self) -> None:
        since_ns, self._read_ns = self._read_ns, clock.now()
        irqs, softirqs = counters.read(self._host)
        preemptions = self._threads.risen()
        self._calendar.update()
        self._descriptions.update(irqs.descriptions)
        for cpu, history in list(self._histories.items()):
            if cpu in irqs.columns and cpu in self._irqs.columns:
                rises = counters.risen(self._irqs, irqs, cpu), counters.risen(self._softirqs, softirqs, cpu)
                history.count(since_ns, *rises, preemptions.get(cpu, 0), self._descriptions)
            else:
                del self._histories[cpu]
        self._irqs, self._softirqs = irqs, softirqs

    def _blame(self, seen: Interruption) -> None:
        if seen.cpu in self._histories:
            self._histories[seen.cpu].blame(seen, self._workloads.get(seen.cpu))

    def cpus(self) -> List[WatchedCpu]:
        known, workloads = facts.read(self._host, frozenset(self._histories)), residents.workloads(self._host)
        return [self._cpu(cpu, self._histories[cpu], known[cpu], workloads.get(cpu)) for cpu in sorted(known)]

    def _cpu(self, cpu: int, seen: History, known: facts.Facts, workload: Optional[str]) -> WatchedCpu:
        seconds, names = self.duration_ns / SECOND, self._descriptions
        evidence = causes.Evidence(seconds, None, seen.irqs, names, seen.softirqs, {}, seen.preemptions, known)
        return seen.result(cpu, workload, causes.explain(evidence))


def watch(host: Host, places: Places, duration_ns: int, most_events: int, blame: bool) -> Watch:
    with Progress(duration_ns) as progress, tracing(host, places.measured, blame) as tracer:
        watcher = _Watcher(host, places, most_events, tracer)
        watcher.run(duration_ns, progress)
    cpus = watcher.cpus()
    gone = (places.measured | places.offline) - {cpu.cpu for cpu in cpus}
    return Watch(
        started=watcher.started,
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        profile=places.profile,
        stopped_early=watcher.duration_ns < duration_ns,
        duration_ns=watcher.duration_ns,
        cpus=cpus,
        unmeasured=[Failure(cpu, "it is offline") for cpu in sorted(gone)],
        warnings=tracer.warnings() if tracer else NO_WARNINGS,
        blame=tracer.result() if tracer else None,
    )
