"""The best CCXs inside one zone for a count of cores."""

import functools
import itertools
import operator
from typing import Dict, Iterator, List, NamedTuple, Sequence, Tuple, TypeVar

from tuned_epyc.vm.pool import Pool, Shares


class Cost(NamedTuple):
    """How widely a guest is spread. Costs compare field by field, so the first field matters most. Lower is better."""

    nodes: int = 0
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
    slot: int
    cores: int
    far: bool
    shared: bool  # The host or a guest has some of this L3.
    die: int
    die_shared: bool


class Pick(NamedTuple):
    """Picks compare field by field, and the lowest is best."""

    cost: Cost = Cost()
    fit: Fit = Fit()
    offers: Tuple[Offer, ...] = ()


def add(one: _Counts, other: _Counts) -> _Counts:
    return type(one)(*map(operator.add, one, other))


def offers(pool: Pool, counts: Sequence[int], slots: Sequence[int]) -> Tuple[Offer, ...]:
    places = ((index, pool.slots[index]) for index in slots if counts[index])
    return tuple(
        Offer(index, counts[index], s.far, len(pool.free[index]) < len(s.cores), s.die, s.die in pool.guest_dies)
        for index, s in places
    )


@functools.lru_cache(maxsize=4096)
def best_picks(offered: Tuple[Offer, ...], keep_apart: bool) -> Dict[int, Pick]:
    """For each count of cores that the offers can meet: a knapsack over dies.

    A keep_apart pick keeps away from neighbours. Otherwise it fills the gaps beside them, and leaves whole CCXs.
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
    """Roomy shares are multiples of the largest possible step, because a guest's dies are all of one size."""
    sizes = [offer.cores for offer in pick.offers]
    steps = range(min(cores // len(sizes), *sizes) if keep_apart else 1, 0, -1)
    step = next(s for s in steps if cores % s == 0 and sum(size // s * s for size in sizes) >= cores)
    left = cores - step * len(sizes)
    found = []
    for offer in sorted(pick.offers, key=lambda offer: offer.cores):
        extra = min(left, offer.cores // step * step - step)
        found.append((offer.slot, step + extra))
        left -= extra
    return tuple(found)
