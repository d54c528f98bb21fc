"""Places a set of guests together, so that an early guest does not take the cores that a later guest needs."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.machine import allocation
from tuned_epyc.vm import choices, sizes
from tuned_epyc.vm.choices import GuestCost
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request

_LEAST_COST = GuestCost(dies=1, ccxs=1, sockets=1)


class _Score(NamedTuple):
    """Ranks whole layouts. After the cost, each field is a count of guests. Lower is better."""

    cost: allocation.Scores  # The sum of the guests' costs.
    blocking_gpus: int
    sharing_l3: int
    sharing_die: int
    uneven_ccxs: int  # The guest has more cores in some CCXs than in others, so its L3 layout cannot be exact.


def pack(pool: Pool, requests: Sequence[Request]) -> List[Claim]:
    """Returns a claim for each request, in the same order. Raises UserError if the guests do not all fit."""
    queue = sorted(requests, key=lambda request: turn(pool, request))
    claims = _dedicated(pool, [request for request in queue if not request.wishes.is_shared])
    left = pool.after(claims)
    for request in (request for request in queue if request.wishes.is_shared):
        claims.append(_shared(left, request, len(claims)))
        left = left.after(claims[-1:])
    return _in_request_order(claims, requests)


def turn(pool: Pool, request: Request) -> Tuple[bool, bool, int, int]:
    """Orders guests for placing. A shared guest may take every free core of a node, so those come last."""
    is_restricted = request.devices or request.wishes.node or request.wishes.exclusive_l3
    return request.wishes.is_shared, not is_restricted, -pool.cores_for(request), -request.memory


def _shared(pool: Pool, request: Request, placed: int, present: CpuSet = NO_CPUS) -> Claim:
    claim = choices.best_shared_claim(pool, request, present)
    if claim is None:
        raise sizes.refusal(pool, request, placed)
    return claim


def _dedicated(pool: Pool, queue: Sequence[Request]) -> List[Claim]:
    """The best of a few greedy layouts. Packing is NP-hard, so a better layout can exist."""
    apart, tight = _one_by_one(pool, queue, keep_apart=True), _one_by_one(pool, queue, keep_apart=False)
    layouts = [apart, tight]
    if len(tight) < len(queue) or any(len(claim.zones) > 1 for claim in tight):
        # Another order of nodes, or of guests, may leave the gaps where they are needed.
        layouts.append(_one_by_one(pool, queue, keep_apart=False, emptiest_first=True))
        layouts.append(_one_by_one(pool, queue[::-1], keep_apart=False))
    complete = [claims for claims in layouts if len(claims) == len(queue)]
    if not complete:
        placed = max(apart, tight, key=len)
        raise sizes.refusal(pool.after(placed), queue[len(placed)], len(placed))
    best = min(complete, key=lambda claims: _score(pool, claims))
    best = best if best is apart else _moved_apart(pool, best)
    # Shares are evened only once every guest has its cores, so that none takes a further CCX that another needs.
    for index, claim in enumerate(best):
        if not claim.is_even:
            best[index] = choices.evened(pool.after(best[:index] + best[index + 1 :]), claim)
    return best


def repack(pool: Pool, request: Request, present: CpuSet) -> Claim:
    """Places a defined guest again. The guest stays on its `present` cores, or else in their nodes, unless another
    placement costs less."""
    if request.wishes.is_shared:
        return _shared(pool, request, 0, present)
    here = staying(pool, request, present)
    if here and choices.cost(pool, here) == _LEAST_COST:
        return here
    (best,) = pack(pool, [request])
    nodes = union(zone.cpus for zone in pool.zones if zone.cpus & present)
    near = choices.best_claim(pool.only(nodes), request)
    return min(filter(None, [here, near, best]), key=lambda claim: rank(pool, claim))


def staying(pool: Pool, request: Request, present: CpuSet) -> Optional[Claim]:
    """The best claim that starts from the guest's `present` cores."""
    if request.wishes.is_shared:
        claim = choices.best_shared_claim(pool, request, present)
        return claim if claim and claim.cpus == present else None
    if request.wishes.exclusive_l3:
        present = pool.topology.whole_ccxs(present)
    claims = choices.good_claims(pool.only(present), request, keep_apart=True)
    return choices.evened(pool, claims[0]) if claims else None


def rank(pool: Pool, claim: Claim) -> Tuple[GuestCost, bool, GuestCost]:
    """Equal shares of two cores or more outrank the fewest dies and CCXs."""
    cost = choices.cost(pool, claim)
    shows_l3s = claim.is_even and (cost.ccxs == 1 or len(claim.parts[0][1]) > 1)
    return cost._replace(dies=0, ccxs=0, sockets=0), claim.request.wishes.dies and not shows_l3s, cost


def _one_by_one(pool: Pool, queue: Sequence[Request], keep_apart: bool, emptiest_first: bool = False) -> List[Claim]:
    """Gives each guest in turn its cheapest claim, and stops at the first guest that does not fit."""
    claims = []
    for request in queue:
        options = choices.good_claims(pool, request, keep_apart)
        if not options:
            break
        claims.append(_in_emptiest_nodes(pool, options) if emptiest_first else options[0])
        pool = pool.after(claims[-1:])
    return claims


def _in_emptiest_nodes(pool: Pool, options: Sequence[Claim]) -> Claim:
    free = Counter(slot.zone for slot, cores in zip(pool.slots, pool.free) for _ in cores)
    return min(options, key=lambda claim: (choices.cost(pool, claim), -sum(free[zone] for zone in claim.zones)))


def _score(pool: Pool, claims: Sequence[Claim]) -> _Score:
    dies = [{pool.slots[slot].die for slot, _ in claim.parts} for claim in claims]
    users = Counter([*pool.guest_dies, *(die for own in dies for die in own)])
    left = pool.after(claims).free
    return _Score(
        allocation.total(*(choices.cost(pool, claim) for claim in claims)),
        sum(choices.blocks_gpu(pool, claim.request, claim.cpus) for claim in claims),
        sum(any(len(own) + len(left[s]) < len(pool.slots[s].cores) for s, own in claim.parts) for claim in claims),
        sum(any(users[die] > 1 for die in own) for own in dies),
        sum(not claim.is_even for claim in claims),
    )


def _moved_apart(pool: Pool, claims: List[Claim]) -> List[Claim]:
    """After tight packing, each guest in turn moves away from its neighbours if there is room."""
    score = _score(pool, claims)
    for index in (index for index, claim in enumerate(claims) if not claim.request.wishes.is_dense):
        before, request, behind = claims[:index], claims[index].request, claims[index + 1 :]
        moved = [*before, choices.good_claims(pool.after(before + behind), request, keep_apart=True)[0], *behind]
        new_score = _score(pool, moved)
        if new_score < score:
            claims, score = moved, new_score
    return claims


def _in_request_order(claims: List[Claim], requests: Sequence[Request]) -> List[Claim]:
    """Guests of the same size are interchangeable, so the first one requested gets the lowest CPUs."""
    alike: Dict[Request, List[Claim]] = {}
    for claim in sorted(claims, key=lambda claim: (claim.parts[0][0], min(claim.cpus)), reverse=True):
        alike.setdefault(claim.request._replace(name=""), []).append(claim)
    return [alike[request._replace(name="")].pop()._replace(request=request) for request in requests]
