"""Takes some of many cores or ranks, so that the parts of the machine are loaded alike."""

from typing import Callable, Dict, List, Sequence, TypeVar

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import CpuSets, Topology, in_order, index_of
from tuned_epyc.words import Word

T = TypeVar("T")


class Level(Word):
    """What --ranks-per takes."""

    L3 = "l3"
    DIE = "die"
    NODE = "node"
    SOCKET = "socket"
    GPU = "gpu"


def levels(topology: Topology) -> Dict[Level, CpuSets]:
    """The parts of the machine, narrowest first."""
    nodes = in_order(node.cpus for node in topology.nodes)
    return {Level.L3: topology.ccxs, Level.DIE: dies.of(topology), Level.NODE: nodes, Level.SOCKET: topology.sockets}


def strided(items: Sequence[T], count: int) -> List[T]:
    """Picks at an even stride, as AMD's tables do: 3 cores of 8 are cores 0, 2 and 4."""
    return list(items[:: len(items) // count][:count])


def evenly(topology: Topology, items: Sequence[T], count: int, cpus: Callable[[T], CpuSet]) -> List[T]:
    """Balances the sockets first, then the nodes, dies, CCXs and cores. The items keep their order."""
    places = dict(enumerate(map(cpus, items)))
    return [items[index] for index in sorted(_evenly(places, count, [topology.cores, *levels(topology).values()]))]


def _evenly(places: Dict[int, CpuSet], count: int, narrowest_first: List[CpuSets]) -> List[int]:
    if not narrowest_first or count in (0, len(places)):
        return list(places)[:count]
    *narrower, parts = narrowest_first
    groups: Dict[int, Dict[int, CpuSet]] = {}
    for index, cpus in places.items():
        groups.setdefault(index_of(parts, cpus), {})[index] = cpus
    shares = dict.fromkeys(groups, 0)
    while count:
        with_room = [part for part, members in groups.items() if shares[part] < len(members)]
        for part in strided(with_room, min(count, len(with_room))):
            shares[part] += 1
            count -= 1
    return [index for part, members in groups.items() for index in _evenly(members, shares[part], narrower)]
