"""Sums the verdicts by culprit, in bounded memory."""

from typing import Dict, List, Set, Tuple

from tuned_epyc.jitter.blame import reasons
from tuned_epyc.jitter.blame.actors import Actor
from tuned_epyc.jitter.blame.scene import Origin, Verdict
from tuned_epyc.jitter.clock import Calendar
from tuned_epyc.jitter.result import Culprit

MOST_CULPRITS, MOST_PIDS = 1000, 5

_Key = Tuple[str, str, str, str]


class _Account:
    def __init__(self, origin: Origin, first: str) -> None:
        self.origin, self.first, self.last_ns = origin, first, 0
        self.pids: List[int] = []
        self.cpus: Set[int] = set()
        self.interrupts = self.preemptions = 0


class Ledger:
    """A program that runs again and again is one culprit, with several pids."""

    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._accounts: Dict[_Key, _Account] = {}

    def add(self, verdict: Verdict) -> None:
        origin = verdict.origin
        if len(self._accounts) >= MOST_CULPRITS and _key(origin) not in self._accounts:
            origin = Origin(Actor(), reasons.MANY)
        key, pid = _key(origin), origin.actor.pid
        if key not in self._accounts:
            self._accounts[key] = _Account(origin, self._calendar.text(verdict.at_ns))
        account = self._accounts[key]
        account.last_ns = max(account.last_ns, verdict.at_ns)
        account.cpus.add(verdict.cpu)
        account.preemptions += verdict.is_preemption
        account.interrupts += not verdict.is_preemption
        if pid and pid not in account.pids and len(account.pids) < MOST_PIDS:
            account.pids.append(pid)

    def culprits(self) -> List[Culprit]:
        found = [self._culprit(account) for account in self._accounts.values()]
        return sorted(found, key=lambda culprit: (-culprit.interrupts - culprit.preemptions, culprit.first))

    def _culprit(self, account: _Account) -> Culprit:
        actor, reason = account.origin
        return Culprit(
            process=actor.process,
            thread=actor.thread,
            pids=account.pids,
            unit=actor.unit,
            id=reason.id,
            reason=reason.text,
            function=reason.function,
            interrupts=account.interrupts,
            preemptions=account.preemptions,
            cpus=sorted(account.cpus),
            first=account.first,
            last=self._calendar.text(account.last_ns),
            remedy=reason.remedy,
        )


def _key(origin: Origin) -> _Key:
    return origin.actor.process, origin.actor.thread, origin.actor.unit, origin.reason.text
