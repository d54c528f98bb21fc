"""What a watch or a query of the record has seen on one CPU, and when."""

from collections import Counter
from typing import Callable, Dict, List, Optional

from tuned_epyc.jitter import causes, counters
from tuned_epyc.jitter.blame.attribution import Interruption
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.result import Cause, WatchedCpu, WatchEvent, WatchSlot

SLOTS = 256


class History:
    """Its size does not depend on the length of time that it covers."""

    def __init__(self, began_ns: int, time_text: Callable[[int], str], most_events: int, is_blamed: bool) -> None:
        self._began_ns, self._time_text = began_ns, time_text
        self._most_events, self._is_blamed = most_events, is_blamed
        self._width_ns = SECOND
        self._slots: Dict[int, WatchSlot] = {}
        self.irqs: "Counter[str]" = Counter()
        self.softirqs: "Counter[str]" = Counter()
        self.interrupts = self.preemptions = self._left_out = 0
        self._longest: Optional[WatchEvent] = None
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
        self.interrupts += counters.total(irqs)
        self.preemptions += preemptions
        self.last = self._time_text(at_ns)
        self.first = self.first or self.last
        seen = [(count, causes.irq_name(row, names[row])) for row, count in causes.without_double_count(irqs).items()]
        seen = sorted(seen, reverse=True) + [(count, f"softirq {row}") for row, count in softirqs.items()]
        seen += [(preemptions, "preemption")] if preemptions else []
        # With --blame, the causes and the events come from the trace instead.
        listed = [] if self._is_blamed else seen
        self._add(at_ns, listed[0][1] if listed else "", counters.total(irqs), sum(softirqs.values()), preemptions)
        for count, name in listed:
            if self._has_room():
                self.events.append(WatchEvent(self._time_text(at_ns), count, name))

    def blame(self, seen: Interruption, workload: Optional[str]) -> None:
        self._add(seen.at_ns, seen.cause)
        if self._has_room():
            self.events.append(self._event(seen, workload))
        if seen.length_ns is not None and (self._longest is None or seen.length_ns > (self._longest.length_ns or 0)):
            self._longest = self._event(seen, workload)

    def recorded(self, seen: Interruption, workload: Optional[str]) -> None:
        """Adds an interruption that no counter of the kernel has counted."""
        interrupts, preemptions = (0, seen.times) if seen.is_preemption else (seen.times, 0)
        self.interrupts += interrupts
        self.preemptions += preemptions
        self.first = self.first or self._time_text(seen.at_ns)
        self.last = max(self.last or "", self._time_text(seen.at_ns + seen.span_ns))
        self.blame(seen, workload)
        self._add(seen.at_ns, "", interrupts, 0, preemptions)

    def result(self, cpu: int, workload: Optional[str], explained: List[Cause]) -> WatchedCpu:
        return WatchedCpu(
            cpu=cpu,
            workload=workload,
            interrupts=self.interrupts,
            softirqs=sum(self.softirqs.values()),
            preemptions=self.preemptions,
            first=self.first,
            last=self.last,
            causes=explained,
            timeline=self.timeline(),
            events=self.events,
            events_left_out=self._left_out,
            longest=self._longest,
        )

    def timeline(self) -> List[WatchSlot]:
        return [slot for _, slot in sorted(self._slots.items()) if slot.interrupts or slot.softirqs or slot.preemptions]

    def _has_room(self) -> bool:
        """Counts each event that was asked for, and for which the list has no room."""
        has_room = len(self.events) < self._most_events
        self._left_out += bool(self._most_events and not has_room)
        return has_room

    def _event(self, seen: Interruption, workload: Optional[str]) -> WatchEvent:
        actor, reason = seen.origin
        last = self._time_text(seen.at_ns + seen.span_ns) if seen.times > 1 else None
        facts = seen.length_ns, last, workload, actor.process, actor.pid, actor.unit, reason.id
        return WatchEvent(self._time_text(seen.at_ns), seen.times, seen.cause, *facts)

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
            self._merge(WatchSlot(since_ns, self._time_text(at_ns), interrupts, softirqs, preemptions, cause))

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
