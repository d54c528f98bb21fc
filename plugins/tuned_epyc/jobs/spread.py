"""Takes some of many cores or ranks, so that the parts of the machine are loaded alike."""

from typing import Dict, List, Sequence, TypeVar

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import CpuSets, Topology, in_order, index_of

T = TypeVar("T")


def levels(topology: Topology) -> Dict[str, CpuSets]:
    """The parts of the machine by the names that --ranks-per takes, narrowest first."""
    nodes = in_order(node.cpus for node in topology.nodes)
    return {"l3": topology.ccxs, "die": dies.of(topology), "node": nodes, "socket": topology.sockets}


def strided(items: Sequence[T], count: int) -> List[T]:
    """Picks at an even stride, as AMD's tables do: 3 cores of 8 are cores 0, 2 and 4."""
    return list(items[:: len(items) // count][:count])


def evenly(topology: Topology, sets: Sequence[CpuSet], count: int) -> List[CpuSet]:
    """Balances the sockets first, then the nodes, dies, CCXs and cores. The sets keep their order."""
    chosen = set(_evenly(sets, count, [topology.cores, *levels(topology).values()]))
    return [cpus for cpus in sets if cpus in chosen]


def _evenly(sets: Sequence[CpuSet], count: int, narrowest_first: List[CpuSets]) -> List[CpuSet]:
    if not narrowest_first or count in (0, len(sets)):
        return list(sets[:count])
    *narrower, parts = narrowest_first
    groups: Dict[int, List[CpuSet]] = {}
    for cpus in sets:
        groups.setdefault(index_of(parts, cpus), []).append(cpus)
    shares = dict.fromkeys(groups, 0)
    while count:
        with_room = [part for part, members in groups.items() if shares[part] < len(members)]
        for part in strided(with_room, min(count, len(with_room))):
            shares[part] += 1
            count -= 1
    return [cpus for part, members in groups.items() for cpus in _evenly(members, shares[part], narrower)]
