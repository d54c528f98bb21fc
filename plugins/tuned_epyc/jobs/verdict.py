"""Which layouts are best, given the noise between runs."""

import math
import statistics
from typing import List, NamedTuple, Sequence

from tuned_epyc.jobs.layout import Layout
from tuned_epyc.jobs.trial import Outcome

# Means within this fraction are a tie even if the runs are steady, because a machine drifts by as much between runs.
MARGIN = 0.01
# Student's t for 99 % confidence, two-sided, by degrees of freedom.
_CRITICAL = {1: 63.66, 2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 8: 3.355, 10: 3.169, 15: 2.947, 30: 2.75}


class Series(NamedTuple):
    """The runs of one layout."""

    layout: Layout
    outcomes: List[Outcome]

    @property
    def figures(self) -> List[float]:
        return [outcome.figure for outcome in self.outcomes if outcome.figure is not None]

    @property
    def failures(self) -> List[str]:
        return [outcome.failure for outcome in self.outcomes if outcome.figure is None]

    @property
    def mean(self) -> float:
        return statistics.mean(self.figures)


def by_mean(results: Sequence[Series], higher: bool) -> List[Series]:
    """Sorts the best mean first.

    Leaves out layouts with fewer than two figures, whose noise is unknown, and any that ever gave a wrong result.
    """
    sound = [s for s in results if len(s.figures) > 1 and not any(outcome.is_wrong for outcome in s.outcomes)]
    return sorted(sound, key=lambda series: series.mean, reverse=higher)


def leaders(results: Sequence[Series], higher: bool) -> List[Series]:
    """The layout with the best mean and all that tie with it, sorted by their count of threads."""
    ranked = by_mean(results, higher)
    if len(ranked) < 2:
        return []  # There is nothing to compare.
    tied = [series for series in ranked if not differ(ranked[0].figures, series.figures)]
    return sorted(tied, key=lambda series: (len(series.layout.threads), series.layout.request.smt))


def differ(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the means differ by more than MARGIN, and significantly by Welch's t-test."""
    means = statistics.mean(one), statistics.mean(other)
    gap = abs(means[0] - means[1])
    if gap <= MARGIN * max(map(abs, means)):
        return False
    parts = [(statistics.variance(figures) / len(figures), len(figures) - 1) for figures in (one, other)]
    total = sum(error for error, _ in parts)
    if not total:
        return True
    freedom = 1 / sum((error / total) ** 2 / degrees for error, degrees in parts)
    return gap > math.sqrt(total) * _CRITICAL[max(degrees for degrees in _CRITICAL if degrees <= freedom + 1e-6)]
