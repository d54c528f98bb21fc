"""Finds free cores in the narrowest span of the machine, for workloads, guests and jobs alike.

A caller makes an `Offer` for each CCX that it may use, and gets back the offers that together cost least.
"""

import functools
import itertools
from typing import Dict, Iterable, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import CpuSets, Topology, index_of
from tuned_epyc.machine.zones import zones_of

Scores = Tuple[int, ...]  # Scores add up and compare item by item, and lower is better. A missing item counts as 0.


class Slot(NamedTuple):
    """A CCX or, where an L3 spans several zones, the part of the CCX that lies in one zone."""

    number: int  # The index in `slots_of`. The next four are indexes into the machine's lists, not the kernel's ids.
    zone: int
    socket: int
    node: int
    die: int
    cores: CpuSets
    cpus: CpuSet
    ccx: CpuSet
    far: bool  # The slot's node has no memory.


class Cost(NamedTuple):
    """How widely some cores are spread. Costs compare field by field, so the first field matters most."""

    sockets: int = 0
    nodes: int = 0
    dies: int = 0
    ccxs: int = 0


class Offer(NamedTuple):
    """What one slot can give, and how the caller rates it."""

    slot: Slot
    size: int  # The count of its cores that the caller may use, or 1 if the caller counts whole CCXs.
    tie_break: Scores = ()  # Decides between picks of equal cost.
    die_tie_break: Scores = ()  # Added to the tie-break once for each die. All offers of a die have the same.
    penalty: Scores = ()  # Outranks the cost, for what is worse than a wider span, such as sharing a core.


class Pick(NamedTuple):
    """Some offers, and their totals. Picks compare field by field, so of equally good picks the first slots win."""

    penalty: Scores = ()
    cost: Cost = Cost()
    tie_break: Scores = ()
    offers: Tuple[Offer, ...] = ()


def slots_of(topology: Topology) -> Tuple[Slot, ...]:
    """Ordered by zone, socket, die and CCX."""
    levels, found = (topology.sockets, tuple(node.cpus for node in topology.nodes), dies.of(topology)), []
    for index, zone in enumerate(zones_of(topology)):
        for cpus in topology.ccxs_in(zone.cpus):
            socket, node, die = (index_of(parts, cpus) for parts in levels)
            ccx, far = topology.whole_ccxs(cpus), cpus.isdisjoint(zone.node.cpus)
            found.append(Slot(0, index, socket, node, die, topology.cores_in(cpus), cpus, ccx, far))
    found.sort(key=lambda slot: (slot.zone, slot.socket, slot.die))
    return tuple(slot._replace(number=number) for number, slot in enumerate(found))


def cost(slots: Sequence[Slot]) -> Cost:
    return Cost(len({s.socket for s in slots}), len({s.node for s in slots}), len({s.die for s in slots}), len(slots))


def total(*scores: Scores) -> Scores:
    return tuple(map(sum, itertools.zip_longest(*scores, fillvalue=0)))


def joined(picks: Iterable[Pick]) -> Pick:
    """The sum of the picks. A socket, node or die that several of them use is counted for each."""
    penalties, costs, tie_breaks, offers = zip(*picks)
    return Pick(total(*penalties), Cost(*total(*costs)), total(*tie_breaks), sum(offers, ()))


def narrowest(offers: Iterable[Offer], size: int) -> Optional[Pick]:
    """The best pick of at least that size, or None if all the offers together are too small."""
    return narrowest_up_to(tuple(offers), size).get(size)


@functools.lru_cache(maxsize=4096)
def narrowest_up_to(offers: Tuple[Offer, ...], limit: int) -> Dict[int, Pick]:
    """What `narrowest` gives for each size from 1 to the limit. The result is cached, so do not change it."""
    # The firmware decides which parts lie inside which: a node can span the sockets (NPS0), or be one CCX of a die.
    widest_first = sorted(("socket", "node", "die"), key=lambda level: len({getattr(o.slot, level) for o in offers}))
    best = _knapsack(offers, [*widest_first, "number"], limit)
    for size in range(max(best, default=0) - 1, 0, -1):
        best[size] = min(best[size + 1], best.get(size, best[size + 1]))
    return best


_COST_OF_ONE = {"socket": Cost(sockets=1), "node": Cost(nodes=1), "die": Cost(dies=1), "number": Cost(ccxs=1)}


def _knapsack(offers: Sequence[Offer], levels: Sequence[str], limit: int) -> Dict[int, Pick]:
    """The best pick for each exact size. Sizes above the limit count as the limit. `levels` are fields of Slot."""
    if not levels:
        return {min(o.size, limit): Pick(o.penalty, Cost(), o.tie_break, (o,)) for o in offers}
    level, best = levels[0], {0: Pick()}
    for part in dict.fromkeys(getattr(offer.slot, level) for offer in offers):
        inside = [offer for offer in offers if getattr(offer.slot, level) == part]
        own = Pick((), _COST_OF_ONE[level], inside[0].die_tie_break if level == "die" else ())
        options = _knapsack(inside, levels[1:], limit).items()
        for (had, earlier), (more, pick) in itertools.product(best.items(), options):
            size, both = min(had + more, limit), joined([earlier, own, pick])
            best[size] = min(best.get(size, both), both)
    del best[0]
    return best
