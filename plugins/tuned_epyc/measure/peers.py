"""Names a CCX, node or socket that is slower than its peers in the same machine."""

import statistics
from collections import Counter
from typing import Any, Dict, Hashable, Iterator, List, NamedTuple, Tuple

from tuned_epyc import cpulist
from tuned_epyc.machine import dies
from tuned_epyc.measure import figures, result
from tuned_epyc.measure.figures import Figure
from tuned_epyc.measure.result import Measurement

# The range of three passes is about 1.7 standard deviations, so this asks for more than three.
_TIMES_SPREAD = 2


class Slow(NamedTuple):
    figure: Figure
    usual: float

    def __str__(self) -> str:
        quantity, value = self.figure.quantity, self.figure.value
        against = f"{quantity.show(value)}, against {quantity.show(self.usual)}"
        return f"{self.figure.where} is slower than its peers: its {quantity.name} is {against}."

    def to_json(self) -> Dict[str, Any]:
        figure = self.figure
        return {"what": figure.what, "cpus": cpulist.to_text(figure.cpus), "value": figure.value, "usual": self.usual}


def groups(found: Measurement) -> List[List[Figure]]:
    """The figures that can be judged, with their peers. It takes three passes to outvote a disturbed one."""
    by_kind: Dict[Hashable, List[Figure]] = {}
    all_dies, apart = dies.of(found.topology), found.about.housekeeping_apart
    for figure in figures.of(found):
        if figure.cpus and figure.spread is not None:
            # The CCXs of a die share its link to the memory, and a boost limit slows some cores on purpose.
            links = sum(not die.isdisjoint(figure.cpus) for die in all_dies)
            kind = (figure.quantity, figure.shape, links, round(len(figure.cpus & apart) / len(figure.cpus), 1))
            by_kind.setdefault(kind, []).append(figure)
    return [peers for peers in by_kind.values() if len(peers) > 1]


def slow(found: Measurement) -> List[Slow]:
    """The same CPUs are named once for each unit, though they may be a node and a socket, and slow in each kernel."""
    named: Dict[Tuple[cpulist.CpuSet, str], Slow] = {}
    for each in (each for peers in groups(found) for each in _among(peers)):
        named.setdefault((each.figure.cpus, each.figure.quantity.unit), each)
    return list(named.values())


def unjudged(found: Measurement) -> List[str]:
    """The figures that have others of their kind in the run, and could not be set beside any of them."""
    parts = [each for each in figures.of(found) if each.cpus and each.quantity not in (figures.READ, figures.COPY)]
    counts = Counter((each.quantity, each.shape[0]) for each in parts)
    judged = {(each.quantity, each.cpus) for peers in groups(found) for each in peers}
    return [e.what for e in parts if counts[e.quantity, e.shape[0]] > 1 and (e.quantity, e.cpus) not in judged]


def to_json(found: Measurement) -> Dict[str, Any]:
    """The measurement with its verdict, which is worked out again whenever the file is read."""
    return result.to_json(found, [each.to_json() for each in slow(found)], unjudged(found))


def _among(peers: List[Figure]) -> Iterator[Slow]:
    for figure in peers:
        others = [other for other in peers if other is not figure]
        usual = statistics.median(other.value for other in others)
        noise = _TIMES_SPREAD * statistics.median(other.spread or 0 for other in others)
        if figure.quantity.loss(figure.value, usual) > usual * max(figure.quantity.floor, noise):
            yield Slow(figure, usual)
