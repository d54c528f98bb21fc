"""Sizes to offer in place of a guest that fits badly, or does not fit. Each size has been tried."""

from collections import Counter
from typing import List, Optional

from tuned_epyc.vm import choices, equal_shares, sharing
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request


def nearest_exact(pool: Pool, request: Request, cells: int) -> List[int]:
    """The nearest counts of vCPUs, below and above, that fill whole CCXs in equal cells.

    A guest that is small, and yet needs several `cells`, is offered equal parts of a CCX in each.
    """
    threads = request.wishes.threads or pool.topology.threads_per_core
    step = max(len(slot.cores) for slot in pool.slots) * threads
    is_small = cells > 1 and request.vcpus < step * cells
    step = threads * cells if is_small else step
    counts = range(step, sum(map(len, pool.free)) * threads + 1, step)
    sides = ([n for n in reversed(counts) if n < request.vcpus], [n for n in counts if n > request.vcpus])
    found = (next((n for n in side if _is_exact(pool, request._replace(vcpus=n), is_small)), 0) for side in sides)
    return [count for count in found if count]


def _is_exact(pool: Pool, request: Request, is_small: bool) -> bool:
    claim = equal_shares.best_claim(pool, request)
    if claim is None or not _is_good(pool, claim) or choices.cost(pool, claim).unequal_cells:
        return False
    return is_small or all(cores == pool.slots[slot].cores for slot, cores in claim.parts)


def _is_good(pool: Pool, claim: Claim) -> bool:
    """Whether the guest would see its true sockets and L3 caches."""
    sockets = Counter(pool.slots[slot].socket for slot, _ in claim.parts)
    return claim.is_even and len(set(sockets.values())) == 1


def largest(pool: Pool, request: Request) -> Optional[Request]:
    """The good guest with the same wishes and the most vCPUs, and then with all the memory that it can have."""
    room = pool.room(request)
    if request.wishes.is_shared:
        shared = [(len(c.cpus), room[c.zones[0]]) for c in sharing.claims(pool, request) if room[c.zones[0]]]
        return request._replace(vcpus=max(shared)[0], memory=max(shared)[1]) if shared else None
    threads = request.wishes.threads or pool.topology.threads_per_core
    usable = pool.usable(request._replace(vcpus=threads))
    free = [len(cores) for slot, cores in zip(pool.slots, usable) if room[slot.zone]]
    counts = {share * n for share in range(1, max(free, default=0) + 1) for n in range(1, _having(free, share) + 1)}
    for cores in sorted(counts, reverse=True):
        small = equal_shares.best_claim(pool, request._replace(vcpus=cores * threads, memory=1))
        if small and _is_good(pool, small):
            # A guest's cells have equal memory, so the node with the least free memory limits every cell.
            filled = small.request._replace(memory=len(small.zones) * min(room[zone] for zone in small.zones))
            claim = equal_shares.best_claim(pool, filled)
            if claim and _is_good(pool, claim):
                return filled
    return None


def _having(free: List[int], share: int) -> int:
    return sum(cores >= share for cores in free)
