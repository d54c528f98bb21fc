"""Gives a guest the same number of cores in each of its CCXs. Only then can its dies show its L3 caches."""

import itertools
from typing import List, Optional, Sequence

from tuned_epyc.vm import choices
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request


def best_claim(pool: Pool, request: Request) -> Optional[Claim]:
    """Where a guest would go if it were the only new one."""
    return next((evened(pool, claim) for claim in choices.good_claims(pool, request, keep_apart=True)), None)


def all_evened(pool: Pool, claims: Sequence[Claim]) -> List[Claim]:
    """Runs once every guest has its cores, so that no guest takes a further CCX that another guest needs."""
    done = list(claims)
    for index, claim in enumerate(claims):
        if not claim.is_even:
            done[index] = evened(pool.after(done[:index] + done[index + 1 :]), claim)
    return done


def evened(pool: Pool, claim: Claim) -> Claim:
    """The claim with the largest equal shares in the same nodes. One core in each CCX is worse than unequal shares."""
    if claim.is_even or not claim.request.wishes.dies:
        return claim
    cores, usable = pool.cores_for(claim.request), pool.usable(claim.request)
    offered = [_candidates(pool, claim, zone) for zone in claim.zones]
    unequal = choices.cost(pool, claim).unequal_cells
    for share in (share for share in range(max(map(len, usable)), 1, -1) if cores % share == 0):
        able = [[slot for slot in slots if len(usable[slot]) >= share] for slots in offered]
        in_turn = [slot for row in itertools.zip_longest(*able) for slot in row if slot is not None]
        if len(in_turn) * share >= cores:
            even = pool.claim(claim.request, tuple((slot, share) for slot in in_turn[: cores // share]))
            if even.zones == claim.zones and choices.cost(pool, even).unequal_cells <= unequal:
                return even
    return claim


def _candidates(pool: Pool, claim: Claim, zone: int) -> List[int]:
    """The guest's own CCXs in the zone and then, unless it packs densely, the empty ones. The best come first."""
    own = {slot for slot, _ in claim.parts}
    dies, sockets = {pool.slots[slot].die for slot in own}, {pool.slots[slot].socket for slot in own}
    ranked = []
    for index, slot in enumerate(pool.slots):
        is_empty = pool.free[index] == slot.cores and slot.socket in sockets and not slot.far
        if slot.zone == zone and (index in own or (is_empty and not claim.request.wishes.is_dense)):
            ranked.append((index not in own, slot.die not in dies, slot.die in pool.guest_dies, index))
    return [entry[-1] for entry in sorted(ranked)]
