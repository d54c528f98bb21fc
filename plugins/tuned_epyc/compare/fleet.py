"""Gathers the facts of many machines, and finds the values that stand out.

Only the values are kept, packed in arrays by topic, so thousands of files take a few megabytes.
"""

import math
import statistics
from array import array
from typing import Dict, Hashable, Iterator, List, NamedTuple, Sequence, Tuple

from tuned_epyc.compare.facts import ABSENT, MEMORY, Kind, Machine, Topic, Value
from tuned_epyc.measure.figures import Quantity
from tuned_epyc.units import MIB

# For normal noise, the standard deviation is this many times the median deviation.
_DEVIATIONS = 1.4826
# The limit grows with the count of figures. Normal noise alone then names a machine in about one fleet in a hundred.
_CHANCE = 0.02
# However much a few machines differ, a loss of this share is no noise.
_MOST_NOISE = 0.25
# The kernel and its initrd land on another node at each boot.
_MEMORY_SLACK = 256 * MIB


class Outlier(NamedTuple):
    file: int  # Its place among the files.
    topic: Topic
    value: Value
    usual: Value


class _Column:
    """One topic's values: the figures with their files, or each text with the files that have it."""

    def __init__(self) -> None:
        self.files, self.values, self.widest_spread = array("I"), array("d"), 0.0
        self.texts: Dict[Value, "array[int]"] = {}


class Group:
    """Machines that should be alike."""

    def __init__(self) -> None:
        self.files: List[int] = []
        self._columns: Dict[Topic, _Column] = {}
        self._knowers: Dict[Kind, List[int]] = {kind: [] for kind in Kind}

    def add(self, file: int, machine: Machine) -> None:
        self.files.append(file)
        for kind in machine.whole_kinds | {fact.topic.kind for fact in machine.facts}:
            self._knowers[kind].append(file)
        for topic, value, spread in {fact.topic: fact for fact in machine.facts}.values():
            column = self._columns.get(topic) or self._columns.setdefault(topic, _Column())
            if topic.quantity:
                column.files.append(file)
                column.values.append(float(value))
                column.widest_spread = max(column.widest_spread, spread)
            else:
                column.texts.setdefault(value, array("I")).append(file)

    def values(self, topic: Topic) -> Dict[int, Value]:
        """By file, for the files that know the topic."""
        column = self._columns[topic]
        if topic.quantity:
            return dict(zip(column.files, column.values))
        known: Dict[int, Value] = {}
        if topic.kind in ABSENT:
            known = dict.fromkeys(self._knowers[topic.kind], ABSENT[topic.kind])
        return {**known, **{file: value for value, files in column.texts.items() for file in files}}

    def gaps(self) -> Dict[int, List[Kind]]:
        """By file, the kinds of fact that it lacks though most files have them."""
        found: Dict[int, List[Kind]] = {}
        for kind, files in self._knowers.items():
            for file in set(self.files).difference(files) if 2 * len(files) > len(self.files) else ():
                found.setdefault(file, []).append(kind)
        return found

    def outliers(self) -> Iterator[Outlier]:
        """A measured figure stands out only if it is worse. In a tie of texts, the earliest file's is the usual one."""
        noise = self._noise()
        for topic in self._columns:
            values = self.values(topic)
            if topic.quantity is None:
                usual: Value = _commonest(values)
                odd = [file for file, value in values.items() if value != usual]
            else:
                column, quantity = self._columns[topic], topic.quantity
                # Of two machines, the better one is taken to be right.
                middle = statistics.median_high if quantity.more_is_better else statistics.median_low
                usual = middle(column.values)
                limit = min(noise[topic], _MOST_NOISE) if len(values) > 2 else column.widest_spread
                is_worse = quantity is not MEMORY
                odd = [f for f, v in zip(column.files, column.values) if _differs(quantity, v, usual, limit, is_worse)]
            yield from (Outlier(file, topic, values[file], usual) for file in odd)

    def changes(self) -> Iterator[Tuple[Outlier, bool]]:
        """For two files: each topic that both know, and whether it has changed beyond the noise, either way."""
        for topic, column in self._columns.items():
            values = self.values(topic)
            if len(values) == 2:
                before, after = (values[file] for file in self.files)
                changed = before != after
                if topic.quantity:
                    changed = _differs(topic.quantity, float(after), float(before), column.widest_spread, False)
                yield Outlier(self.files[1], topic, after, before), changed

    def _noise(self) -> Dict[Topic, float]:
        """The share by which each figure may differ by chance. A small group says little about one figure's noise, so
        the noise of its like figures, such as all CCXs' bandwidth, is the least that a figure is taken to have."""
        figures = {topic: column for topic, column in self._columns.items() if topic.quantity}
        own = {topic: _spread_of(column.values, topic.quantity) for topic, column in figures.items() if topic.quantity}
        alike: Dict[Hashable, List[float]] = {}
        for topic, deviation in own.items():
            alike.setdefault((topic.quantity, topic.shape), []).append(deviation)
        count = sum(len(column.values) for column in figures.values())
        times = math.sqrt(2 * math.log(max(count, 1) / _CHANCE))
        return {topic: times * max(own[topic], statistics.median(alike[topic.quantity, topic.shape])) for topic in own}


def _commonest(values: Dict[int, Value]) -> Value:
    counts: Dict[Value, int] = {}
    for file in sorted(values):
        counts[values[file]] = counts.get(values[file], 0) + 1
    return max(counts, key=counts.__getitem__)


def _spread_of(values: Sequence[float], quantity: Quantity) -> float:
    """If half of the machines are faulty, even a median is widened. The better half is then the healthy one, and of
    healthy machines the better half has more than half of their deviation."""
    better = sorted(values, reverse=quantity.more_is_better)[: max((len(values) + 1) // 2, 2)]
    return min(_deviation(values), 2 * _deviation(better))


def _deviation(values: Sequence[float]) -> float:
    """The standard deviation as a share of the median, in a form that a few faulty machines do not widen."""
    middle = statistics.median_low(values)
    gaps = sorted(abs(value - middle) for value in values)[1:]  # The median's own gap is zero, and says nothing.
    return _DEVIATIONS * statistics.median_low(gaps) / middle if gaps and middle else 0


def _differs(quantity: Quantity, value: float, usual: float, noise: float, only_if_worse: bool) -> bool:
    gap = quantity.loss(value, usual)
    limit = max(usual * quantity.floor, usual * noise, _MEMORY_SLACK if quantity is MEMORY else 0)
    return (gap if only_if_worse else abs(gap)) > limit
