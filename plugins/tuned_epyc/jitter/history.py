"""What a watch has seen on one CPU, and when. Its size does not depend on the length of the watch."""

from collections import Counter
from typing import Dict, List, Optional, Tuple

from tuned_epyc.jitter import causes, counters
from tuned_epyc.jitter.clock import SECOND, Calendar
from tuned_epyc.jitter.result import Period, Sighting

SLOTS = 256


class History:
    def __init__(self, began_ns: int, calendar: Calendar, most_events: int, is_blamed: bool) -> None:
        self._began_ns, self._calendar = began_ns, calendar
        self._most_events, self._is_blamed = most_events, is_blamed
        self._width_ns = SECOND
        self._slots: Dict[int, Period] = {}
        self.irqs: "Counter[str]" = Counter()
        self.softirqs: "Counter[str]" = Counter()
        self.preemptions = 0
        self.first: Optional[str] = None
        self.last: Optional[str] = None
        self.events: List[Sighting] = []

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
        seen = [(count, causes.irq_name(row, names[row])) for row, count in causes.apart(irqs).items()]
        seen = sorted(seen, reverse=True) + [(count, f"softirq {row}") for row, count in softirqs.items()]
        seen += [(preemptions, "preemption")] if preemptions else []
        cause = "" if self._is_blamed else seen[0][1]
        self._add(at_ns, (counters.total(irqs), sum(softirqs.values()), preemptions), cause)
        for count, name in () if self._is_blamed else seen:
            self._list(at_ns, count, name)

    def blame(self, at_ns: int, cause: str) -> None:
        self._add(at_ns, (0, 0, 0), cause)
        self._list(at_ns, 1, cause)

    def timeline(self) -> List[Period]:
        return [slot for _, slot in sorted(self._slots.items()) if slot.interrupts or slot.softirqs or slot.preemptions]

    def _list(self, at_ns: int, count: int, cause: str) -> None:
        if len(self.events) < self._most_events:
            self.events.append(Sighting(self._calendar.text(at_ns), count, cause))

    def _add(self, at_ns: int, counts: Tuple[int, int, int], cause: str) -> None:
        since_ns = max(at_ns - self._began_ns, 0)
        while since_ns >= self._width_ns * SLOTS:
            self._width_ns *= 2
            narrow, self._slots = sorted(self._slots.items()), {}
            for _, slot in narrow:
                self._merge(slot)
        earlier = self._slots.get(since_ns // self._width_ns)
        # A storm calls this for every interruption, and only a slot's first cause is kept.
        if any(counts) or not (earlier and earlier.cause):
            self._merge(Period(since_ns, self._calendar.text(at_ns), *counts, cause))

    def _merge(self, new: Period) -> None:
        """A slot keeps the time and the text of its first cause."""
        number = new.at_ns // self._width_ns
        old = self._slots.get(number, new._replace(interrupts=0, softirqs=0, preemptions=0))
        self._slots[number] = (new if new.cause and not old.cause else old)._replace(
            at_ns=number * self._width_ns,
            interrupts=old.interrupts + new.interrupts,
            softirqs=old.softirqs + new.softirqs,
            preemptions=old.preemptions + new.preemptions,
        )
