"""Watches CPUs beside their workload. Reading the kernel's counters interrupts no CPU."""

import os
from collections import Counter
from typing import Dict, List, Optional

from tuned_epyc.errors import NO_WARNINGS
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import causes, clock, counters, facts, residents
from tuned_epyc.jitter.blame.attribution import Interruption, MeasuredTasks
from tuned_epyc.jitter.blame.tracer import STEP_S, Tracer, tracing
from tuned_epyc.jitter.clock import SECOND, Calendar
from tuned_epyc.jitter.preflight import Places
from tuned_epyc.jitter.progress import Progress
from tuned_epyc.jitter.result import Failure, Watch, WatchedCpu, WatchEvent, WatchSlot

SLOTS = 256
_SEARCH_EVERY_NS = 10 * SECOND


class History:
    """What a watch has seen on one CPU, and when. Its size does not depend on the length of the watch."""

    def __init__(self, began_ns: int, calendar: Calendar, most_events: int, is_blamed: bool) -> None:
        self._began_ns, self._calendar = began_ns, calendar
        self._most_events, self._is_blamed = most_events, is_blamed
        self._width_ns = SECOND
        self._slots: Dict[int, WatchSlot] = {}
        self.irqs: "Counter[str]" = Counter()
        self.softirqs: "Counter[str]" = Counter()
        self.preemptions = 0
        self.first: Optional[str] = None
        self.last: Optional[str] = None
        self.events: List[WatchEvent] = []

    def count(
        self, at_ns: int, irqs: Dict[str, int], softirqs: Dict[str, int], preemptions: int, names: Dict[str, str]
    ) -> None:
        """Adds what rose in the second from `at_ns`. `names` has the description of each row of /proc/interrupts."""
        if not (irqs or softirqs or preemptions):
            return
        self.irqs.update(irqs)
        self.softirqs.update(softirqs)
        self.preemptions += preemptions
        self.last = self._calendar.text(at_ns)
        self.first = self.first or self.last
        seen = [(count, causes.irq_name(row, names[row])) for row, count in causes.without_double_count(irqs).items()]
        seen = sorted(seen, reverse=True) + [(count, f"softirq {row}") for row, count in softirqs.items()]
        seen += [(preemptions, "preemption")] if preemptions else []
        # With --blame, the causes and the events come from the trace instead.
        listed = [] if self._is_blamed else seen
        self._add(at_ns, listed[0][1] if listed else "", counters.total(irqs), sum(softirqs.values()), preemptions)
        for count, name in listed:
            self._list(at_ns, count, name)

    def blame(self, at_ns: int, cause: str) -> None:
        self._add(at_ns, cause)
        self._list(at_ns, 1, cause)

    def timeline(self) -> List[WatchSlot]:
        return [slot for _, slot in sorted(self._slots.items()) if slot.interrupts or slot.softirqs or slot.preemptions]

    def _list(self, at_ns: int, count: int, cause: str) -> None:
        if len(self.events) < self._most_events:
            self.events.append(WatchEvent(self._calendar.text(at_ns), count, cause))

    def _add(self, at_ns: int, cause: str, interrupts: int = 0, softirqs: int = 0, preemptions: int = 0) -> None:
        since_ns = max(at_ns - self._began_ns, 0)
        # When the watch outgrows its slots, each slot becomes twice as wide.
        while since_ns >= self._width_ns * SLOTS:
            self._width_ns *= 2
            narrow, self._slots = sorted(self._slots.items()), {}
            for _, slot in narrow:
                self._merge(slot)
        earlier = self._slots.get(since_ns // self._width_ns)
        # A slot keeps only its first cause. Skipping the later causes saves time in a storm of interruptions.
        if interrupts or softirqs or preemptions or not (earlier and earlier.cause):
            self._merge(WatchSlot(since_ns, self._calendar.text(at_ns), interrupts, softirqs, preemptions, cause))

    def _merge(self, new: WatchSlot) -> None:
        """A slot keeps the time and the text of its first cause."""
        number = new.at_ns // self._width_ns
        old = self._slots.get(number, new._replace(interrupts=0, softirqs=0, preemptions=0))
        self._slots[number] = (new if new.cause and not old.cause else old)._replace(
            at_ns=number * self._width_ns,
            interrupts=old.interrupts + new.interrupts,
            softirqs=old.softirqs + new.softirqs,
            preemptions=old.preemptions + new.preemptions,
        )


class _Watcher:
    def __init__(self, host: Host, places: Places, most_events: int, tracer: Optional[Tracer]) -> None:
        self._host, self._tracer = host, tracer
        self._threads = residents.Residents(host, places.measured, places.isolated)
        self._calendar, self.started = Calendar(), clock.started()
        self._descriptions: Dict[str, str] = {}  # These are kept for an IRQ that goes away during the watch.
        if tracer:
            tracer.begin(MeasuredTasks(self._threads, self._threads.includes), places.siblings, self._blame)
        self._began_ns = self._read_ns = self._searched_ns = clock.now()
        self._irqs, self._softirqs = counters.read(host)
        self._histories = {
            cpu: History(self._began_ns, self._calendar, most_events, bool(tracer)) for cpu in places.measured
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
            self._histories[seen.cpu].blame(seen.at_ns, seen.cause)

    def cpus(self) -> List[WatchedCpu]:
        known, workloads = facts.read(self._host, frozenset(self._histories)), residents.workloads(self._host)
        return [self._cpu(cpu, self._histories[cpu], known[cpu], workloads.get(cpu)) for cpu in sorted(known)]

    def _cpu(self, cpu: int, seen: History, known: facts.Facts, workload: Optional[str]) -> WatchedCpu:
        seconds, names = self.duration_ns / SECOND, self._descriptions
        evidence = causes.Evidence(seconds, None, seen.irqs, names, seen.softirqs, {}, seen.preemptions, known)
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
