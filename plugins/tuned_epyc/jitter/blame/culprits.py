"""Sums the interruptions by culprit, in bounded memory."""

from typing import Dict, List, Set, Tuple

from tuned_epyc.jitter.blame import reasons
from tuned_epyc.jitter.blame.actors import Actor
from tuned_epyc.jitter.blame.attribution import Interruption, Origin
from tuned_epyc.jitter.clock import Calendar
from tuned_epyc.jitter.result import Culprit

MOST_CULPRITS, MOST_PIDS = 1000, 5

_Key = Tuple[str, str, str, str]


class _Sum:
    def __init__(self, origin: Origin, first: str) -> None:
        self.origin, self.first, self.last_ns = origin, first, 0
        self.pids: List[int] = []
        self.cpus: Set[int] = set()
        self.interrupts = self.preemptions = 0


class Culprits:
    """A program that runs again and again is one culprit, with several pids."""

    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._sums: Dict[_Key, _Sum] = {}

    def add(self, seen: Interruption) -> None:
        origin = seen.origin
        if len(self._sums) >= MOST_CULPRITS and _key(origin) not in self._sums:
            origin = Origin(Actor(), reasons.MANY)
        key, pid = _key(origin), origin.actor.pid
        if key not in self._sums:
            self._sums[key] = _Sum(origin, self._calendar.text(seen.at_ns))
        total = self._sums[key]
        total.last_ns = max(total.last_ns, seen.at_ns)
        total.cpus.add(seen.cpu)
        if seen.is_preemption:
            total.preemptions += 1
        else:
            total.interrupts += 1
        if pid and pid not in total.pids and len(total.pids) < MOST_PIDS:
            total.pids.append(pid)

    def result(self) -> List[Culprit]:
        found = [self._culprit(total) for total in self._sums.values()]
        return sorted(found, key=lambda culprit: (-culprit.interrupts - culprit.preemptions, culprit.first))

    def _culprit(self, total: _Sum) -> Culprit:
        actor, reason = total.origin
        return Culprit(
            process=actor.process,
            thread=actor.thread,
            pids=total.pids,
            unit=actor.unit,
            id=reason.id,
            reason=reason.text,
            function=reason.function,
            interrupts=total.interrupts,
            preemptions=total.preemptions,
            cpus=sorted(total.cpus),
            first=total.first,
            last=self._calendar.text(total.last_ns),
            remedy=reason.remedy,
        )


def _key(origin: Origin) -> _Key:
    return origin.actor.process, origin.actor.thread, origin.actor.unit, origin.reason.text
