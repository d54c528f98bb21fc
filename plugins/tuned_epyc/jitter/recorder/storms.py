"""Sums storms of interruptions, so that the record grows by at most about ten rows a second, whatever happens.

Each culprit may have a burst of rows, and then one every ten seconds. Beyond that it is a storm. All storms together
get four rows a second, so a slow one still has a row for each interruption.
"""

from typing import Dict, List, Tuple

from tuned_epyc.jitter.blame.actors import Recent
from tuned_epyc.jitter.blame.attribution import MANY, Interruption
from tuned_epyc.jitter.clock import SECOND

BURST, _RATE = 1000, 0.1  # The rows of one culprit: at once, and each second.
ALL_BURST, ALL_RATE = 200000, 6  # The rows of all culprits.
STORM_RATE = 4
LONGEST_SUM_NS = 3600 * SECOND


class _Allowance:
    def __init__(self, burst: int, rate: float) -> None:
        self._burst, self._rate, self.left, self._at_ns = burst, rate, float(burst), 0

    def take(self, at_ns: int) -> bool:
        gained = max(at_ns - self._at_ns, 0) * self._rate / SECOND
        self.left, self._at_ns = min(self.left + gained, self._burst), at_ns
        is_granted = self.left >= 1
        self.left -= is_granted
        return is_granted


class Row:
    """An interruption, or a sum that is still growing. The store gives it its id."""

    def __init__(self, seen: Interruption, workload: str) -> None:
        self.seen, self.workload, self.id, self.saved = seen, workload, 0, 0

    def add(self, later: Interruption) -> None:
        seen, lengths = self.seen, [each.length_ns for each in (self.seen, later) if each.length_ns is not None]
        span_ns = max(seen.span_ns, later.at_ns - seen.at_ns)
        self.seen = seen._replace(times=seen.times + 1, span_ns=span_ns, length_ns=max(lengths, default=None))


class Storms:
    def __init__(self) -> None:
        self._all = _Allowance(ALL_BURST, ALL_RATE)
        self._allowances: Recent[Tuple[str, ...], _Allowance] = Recent()
        self._sums: Dict[Tuple[object, ...], Row] = {}
        self._finished: List[Row] = []

    def add(self, seen: Interruption, workload: str) -> None:
        allowance = self._allowances.get(seen.origin.culprit) or _Allowance(BURST, _RATE)
        self._allowances.set(seen.origin.culprit, allowance)
        if not allowance.take(seen.at_ns):
            allowance.left = 0  # A storm stays a storm until it slackens.
        elif self._all.take(seen.at_ns):
            self._finished.append(Row(seen, workload))
            return
        else:
            seen = seen._replace(origin=MANY)  # This is a storm of ever new culprits.
        key = seen.cpu, workload, seen.is_preemption, seen.origin.culprit
        if key in self._sums and self._is_over(self._sums[key], seen.at_ns):
            self._finished.append(self._sums.pop(key))
        if key in self._sums:
            self._sums[key].add(seen)
        else:
            self._sums[key] = Row(seen, workload)

    def _is_over(self, row: Row, at_ns: int) -> bool:
        return not 0 <= at_ns - row.seen.at_ns < min(len(self._sums) * SECOND // STORM_RATE, LONGEST_SUM_NS)

    def unsaved(self, at_ns: int) -> List[Row]:
        """The rows that are new or have grown since they were saved."""
        rows = [row for row in (*self._finished, *self._sums.values()) if row.saved != row.seen.times]
        self._finished = []
        self._sums = {key: row for key, row in self._sums.items() if not self._is_over(row, max(at_ns, row.seen.at_ns))}
        return rows
