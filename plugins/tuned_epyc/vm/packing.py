"""Places a set of guests together, so that an early guest does not take the cores that a later guest needs."""

import functools
import math
from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.vm import choices, equal_shares, sharing, shortage
from tuned_epyc.vm.picking import Cost, add
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request

# Packing is NP-hard. The search is limited by steps rather than by time, so that its result is reproducible.
_STEPS = 20000
_STEPS_OF_A_KNAPSACK = 10
_MOST_GUESTS_TO_SEARCH = 64
_MOST_WAYS_TO_LIST = 5000


class _Score(NamedTuple):
    """Ranks whole layouts. After the cost, each field is a count of guests. Lower is better."""

    cost: Cost
    sharing_l3: int
    sharing_die: int
    uneven_ccxs: int  # The guest has more cores in some CCXs than in others, so its L3 layout cannot be exact.


def pack(pool: Pool, requests: Sequence[Request]) -> List[Claim]:
    """Returns a claim for each request, in the same order. Raises UserError if the guests do not all fit."""
    queue = sorted(requests, key=lambda request: (not _is_choosy(request), -pool.cores_for(request), -request.memory))
    claims = _dedicated(pool, [request for request in queue if not request.wishes.is_shared])
    # A shared guest may take every free core of a node, so shared guests come after all others.
    left = pool.after(claims)
    for request in (request for request in queue if request.wishes.is_shared):
        claims.append(_shared(left, request, len(claims)))
        left = left.after(claims[-1:])
    return _in_request_order(claims, requests)


def _is_choosy(request: Request) -> bool:
    return bool(request.devices or request.wishes.node or request.wishes.exclusive_l3)


def _shared(pool: Pool, request: Request, placed: int, present: CpuSet = NO_CPUS) -> Claim:
    claim = sharing.best_claim(pool, request, present)
    if claim is None:
        raise shortage.refusal(pool, request, placed)
    return claim


def _dedicated(pool: Pool, queue: Sequence[Request]) -> List[Claim]:
    apart, tight = _one_by_one(pool, queue, keep_apart=True), _one_by_one(pool, queue, keep_apart=False)
    complete = [claims for claims in (apart, tight) if len(claims) == len(queue)]
    best = min(complete, key=lambda claims: _score(pool, claims), default=None)
    if 1 < len(queue) <= _MOST_GUESTS_TO_SEARCH:
        best = _Search(pool, queue, best).run()
    if best is None:
        placed = max(apart, tight, key=len)
        raise shortage.refusal(pool.after(placed), queue[len(placed)], len(placed))
    return equal_shares.all_evened(pool, best if best is apart else _moved_apart(pool, best))


def repack(pool: Pool, request: Request, present: CpuSet) -> Claim:
    """Places a defined guest again. The guest stays on its `present` cores unless another placement costs less."""
    if request.wishes.is_shared:
        return _shared(pool, request, 0, present)
    (best,) = pack(pool, [request])
    if request.wishes.exclusive_l3:
        present = pool.topology.whole_ccxs(present)
    staying = [equal_shares.evened(pool, c) for c in choices.good_claims(pool.only(present), request, keep_apart=True)]
    return min([*staying[:1], best], key=lambda claim: _rank(pool, claim))


def _rank(pool: Pool, claim: Claim) -> Tuple[Cost, bool, Cost]:
    """Equal shares of two cores or more outrank the fewest dies and CCXs."""
    cost = choices.cost(pool, claim)
    shows_l3s = claim.is_even and (cost.ccxs == 1 or len(claim.parts[0][1]) > 1)
    return cost._replace(dies=0, ccxs=0, sockets=0), claim.request.wishes.dies and not shows_l3s, cost


def _one_by_one(pool: Pool, queue: Sequence[Request], keep_apart: bool) -> List[Claim]:
    """Gives each guest in turn its cheapest claim, and stops at the first guest that does not fit."""
    claims = []
    for request in queue:
        options = choices.good_claims(pool, request, keep_apart)
        if not options:
            break
        claims.append(options[0])
        pool = pool.after(options[:1])
    return claims


def _total_cost(pool: Pool, claims: Sequence[Claim]) -> Cost:
    return functools.reduce(add, (choices.cost(pool, claim) for claim in claims), Cost())


def _score(pool: Pool, claims: Sequence[Claim]) -> _Score:
    dies = [{pool.slots[slot].die for slot, _ in claim.parts} for claim in claims]
    users = Counter([*pool.guest_dies, *(die for own in dies for die in own)])
    left = pool.after(claims).free
    return _Score(
        _total_cost(pool, claims),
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


class _Search:
    """Branch and bound for a cheaper layout. Tries every claim in a small pool, and only good_claims otherwise."""

    def __init__(self, pool: Pool, queue: Sequence[Request], known: Optional[List[Claim]]) -> None:
        self.pool, self.queue, self.best = pool, queue, known
        self.bound: Tuple[float, ...] = _total_cost(pool, known) if known else (math.inf,)
        self.steps = _STEPS
        self.small = functools.reduce(lambda ways, cores: ways * (len(cores) + 1), pool.free, 1) <= _MOST_WAYS_TO_LIST
        self.alone = [claim for request in queue for claim in choices.good_claims(pool, request, keep_apart=True)[:1]]
        # A guest never costs less beside other guests than it does alone, which bounds the cost of those still to come.
        self.lower_bounds = [_total_cost(pool, self.alone[done:]) for done in range(len(queue) + 1)]

    def run(self) -> Optional[List[Claim]]:
        cores_fit = sum(map(self.pool.cores_for, self.queue)) <= sum(map(len, self.pool.free))
        memory_fits = sum(request.memory for request in self.queue) <= sum(
            max(size, 0) for sizes in self.pool.free_bytes.values() for size in sizes
        )
        if cores_fit and memory_fits and len(self.alone) == len(self.queue) and self.lower_bounds[0] < self.bound:
            self._extend(self.pool, [], Cost())
        return self.best

    def _extend(self, pool: Pool, claims: List[Claim], cost: Cost) -> None:
        if len(claims) == len(self.queue):
            self.best, self.bound = claims, cost
            return
        for claim in self._options(pool, self.queue[len(claims)]):
            total = add(cost, choices.cost(pool, claim))
            if self.steps > 0 and add(total, self.lower_bounds[len(claims) + 1]) < self.bound:
                self._extend(pool.after([claim]), [*claims, claim], total)

    def _options(self, pool: Pool, request: Request) -> List[Claim]:
        if self.small:
            options = choices.all_claims(pool, request)
            self.steps -= 1 + len(options) // 4
            return options
        options = choices.good_claims(pool, request, keep_apart=False)
        self.steps -= _STEPS_OF_A_KNAPSACK * (len(options[0].zones) ** 2 if options else 1)
        return list({claim.parts: claim for claim in options}.values())
