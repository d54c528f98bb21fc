"""Picks the best CCXs inside one zone for a given count of cores."""

import functools
import itertools
import operator
from typing import Dict, Iterator, List, NamedTuple, Sequence, Tuple, TypeVar

from tuned_epyc.vm.pool import Pool, Shares


class Cost(NamedTuple):
    """How widely a guest is spread. Costs compare field by field, so the first field matters most. Lower is better."""

    nodes: int = 0  # Beyond one, or beyond one for each of the nodes that the guest's devices are on.
    device_distance: int = 0
    unequal_cells: int = 0  # 1 for a guest whose NUMA cells differ in their count of vCPUs.
    far_ccxs: int = 0  # CCXs in nodes without memory.
    dies: int = 0
    ccxs: int = 0
    sockets: int = 0


class Fit(NamedTuple):
    """Decides between picks of equal cost. Lower is better: fewer neighbours, then the smallest gap that will do."""

    shared_ccxs: int = 0
    shared_dies: int = 0
    free_cores_in_ccxs: int = 0
    free_cores_in_dies: int = 0


_Counts = TypeVar("_Counts", Cost, Fit)


class Offer(NamedTuple):
    """The cores that one slot can give to a guest."""

    slot: int
    cores: int
    far: bool
    shared: bool  # The host or another guest already has cores in this CCX.
    die: int
    die_shared: bool


class Pick(NamedTuple):
    """A set of CCXs for a guest. Picks compare field by field, and the lowest is best."""

    cost: Cost = Cost()
    fit: Fit = Fit()
    offers: Tuple[Offer, ...] = ()


def add(one: _Counts, other: _Counts) -> _Counts:
    return type(one)(*map(operator.add, one, other))


def offers(pool: Pool, counts: Sequence[int], slots: Sequence[int]) -> Iterator[Offer]:
    """`counts` holds the usable cores of every slot in the pool. Each of `slots` must have at least one."""
    for index in slots:
        slot, free = pool.slots[index], pool.free[index]
        yield Offer(index, counts[index], slot.far, len(free) < len(slot.cores), slot.die, slot.die in pool.guest_dies)


@functools.lru_cache(maxsize=4096)
def best_picks(offered: Tuple[Offer, ...], keep_apart: bool) -> Dict[int, Pick]:
    """The best pick for each count of cores that the offers can supply, found by a knapsack over dies.

    With `keep_apart`, a pick avoids the CCXs and dies that others use. Without it, a pick fills the gaps beside
    other guests, which leaves whole CCXs free.
    """
    exact = {0: Pick()}
    for _, die in itertools.groupby(offered, lambda offer: offer.die):
        for (had, pick), (more, part) in itertools.product(list(exact.items()), _picks_in_die(list(die), keep_apart)):
            both = Pick(add(pick.cost, part.cost), add(pick.fit, part.fit), pick.offers + part.offers)
            exact[had + more] = min(exact.get(had + more, both), both)
    most = max(exact)
    best = {most: exact[most]}
    for cores in range(most - 1, 0, -1):
        best[cores] = min(best[cores + 1], exact.get(cores, best[cores + 1]))
    return best if most else {}


def _picks_in_die(die: List[Offer], keep_apart: bool) -> Iterator[Tuple[int, Pick]]:
    for size in range(1, len(die) + 1):
        for some in itertools.combinations(die, size):
            cores = sum(offer.cores for offer in some)
            shared = (sum(offer.shared for offer in some), int(die[0].die_shared)) if keep_apart else (0, 0)
            fit = Fit(*shared, cores, sum(offer.cores for offer in die))
            yield cores, Pick(Cost(far_ccxs=sum(offer.far for offer in some), dies=1, ccxs=size), fit, some)


def shares(pick: Pick, cores: int, keep_apart: bool) -> Shares:
    """Divides the cores among the pick's CCXs: equally if it can with `keep_apart`, else the smallest gaps first."""
    each, rest = divmod(cores, len(pick.offers))
    least = each if keep_apart and not rest and all(offer.cores >= each for offer in pick.offers) else 1
    left = cores - least * len(pick.offers)
    found = []
    for offer in sorted(pick.offers, key=lambda offer: offer.cores):
        extra = min(left, offer.cores - least)
        found.append((offer.slot, least + extra))
        left -= extra
    return tuple(found)
