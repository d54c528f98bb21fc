"""Sums interruptions by culprit, in bounded memory."""

from typing import Callable, Dict, List, Set, Tuple

from tuned_epyc.jitter.blame.attribution import MANY, Interruption, Origin
from tuned_epyc.jitter.result import Culprit

MOST_CULPRITS, MOST_PIDS = 1000, 5


class _Sum:
    def __init__(self, origin: Origin, first: str) -> None:
        self.origin, self.first, self.last_ns = origin, first, 0
        self.pids: List[int] = []  # One more than is shown, which tells that there are more.
        self.cpus: Set[int] = set()
        self.interrupts = self.preemptions = 0

    def add(self, seen: Interruption, pid: int) -> None:
        self.last_ns = max(self.last_ns, seen.at_ns + seen.span_ns)
        self.cpus.add(seen.cpu)
        if seen.is_preemption:
            self.preemptions += seen.times
        else:
            self.interrupts += seen.times
        if pid and pid not in self.pids and len(self.pids) <= MOST_PIDS:
            self.pids.append(pid)

    def culprit(self, last: str) -> Culprit:
        actor, reason = self.origin
        return Culprit(
            process=actor.process,
            thread=actor.thread,
            pids=self.pids[:MOST_PIDS],
            unit=actor.unit,
            id=reason.id,
            reason=reason.text,
            function=reason.function,
            interrupts=self.interrupts,
            preemptions=self.preemptions,
            cpus=sorted(self.cpus),
            first=self.first,
            last=last,
            remedy=reason.remedy,
            more_pids=len(self.pids) > MOST_PIDS,
        )


class Culprits:
    def __init__(self, time_text: Callable[[int], str]) -> None:
        self._time_text = time_text
        self._sums: Dict[Tuple[str, ...], _Sum] = {}

    def add(self, seen: Interruption) -> None:
        origin = seen.origin if len(self._sums) < MOST_CULPRITS or seen.origin.culprit in self._sums else MANY
        if origin.culprit not in self._sums:
            self._sums[origin.culprit] = _Sum(origin, self._time_text(seen.at_ns))
        self._sums[origin.culprit].add(seen, origin.actor.pid)

    def result(self) -> List[Culprit]:
        found = [total.culprit(self._time_text(total.last_ns)) for total in self._sums.values()]
        return sorted(found, key=lambda culprit: (-culprit.interrupts - culprit.preemptions, culprit.first))
