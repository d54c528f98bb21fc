"""Sizes to offer in place of a guest that fits badly, or does not fit, and the refusal. Each size has been tried."""

from collections import Counter
from typing import Iterator, List, NamedTuple, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm import choices
from tuned_epyc.vm.memory import UNKNOWN_BYTES
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request


class _Left(NamedTuple):
    """What one zone has left."""

    memory: int
    vcpus: int
    node: int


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
    claim = choices.best_claim(pool, request)
    if claim is None or not _is_good(pool, claim) or choices.cost(pool, claim).unequal_cells:
        return False
    return is_small or all(cores == pool.slots[slot].cores for slot, cores in claim.parts)


def _is_good(pool: Pool, claim: Claim) -> bool:
    """Whether the guest would see its true sockets and L3 caches."""
    sockets = Counter(pool.slots[slot].socket for slot, _ in claim.parts)
    return claim.is_even and len(set(sockets.values())) == 1


def _largest(pool: Pool, request: Request) -> Optional[Request]:
    """The good guest with the same wishes and the most vCPUs, and then with all the memory that it can have."""
    memory = pool.memory_for(request)
    if request.wishes.is_shared:
        sizes = ((len(claim.cpus), memory[claim.zones[0]]) for claim in choices.shared_claims(pool, request))
        cpus, size = max(((cpus, size) for cpus, size in sizes if size), default=(0, 0))
        return request._replace(vcpus=cpus, memory=size) if size else None
    threads = request.wishes.threads or pool.topology.threads_per_core
    usable = pool.usable(request._replace(vcpus=threads))
    free = [len(cores) for slot, cores in zip(pool.slots, usable) if memory[slot.zone]]
    # The n largest CCXs can each give as many cores as the smallest of them has.
    counts = {share * n for n, most in enumerate(sorted(free, reverse=True), 1) for share in range(1, most + 1)}
    for cores in sorted(counts, reverse=True):
        small = choices.best_claim(pool, request._replace(vcpus=cores * threads, memory=1))
        if small and _is_good(pool, small):
            # A guest's cells have equal memory, so the node with the least free memory limits every cell.
            filled = small.request._replace(memory=len(small.zones) * min(memory[zone] for zone in small.zones))
            claim = choices.best_claim(pool, filled)
            if claim and _is_good(pool, claim):
                return filled
    return None


def refusal(pool: Pool, request: Request, placed: int) -> UserError:
    """`pool` is what remains after `placed` other guests of the same command."""
    left, nodes = _left(pool, request), request.wishes.node
    size = units.count(request.vcpus, "vCPU")
    size += f", {units.human_size(request.memory)}" if request.memory >= units.MIB else ""  # Less stands for any.
    where = f" in node {cpulist.to_text(nodes)}" if nodes else ""
    where += f" beside {units.count(placed, 'other new guest')}" if placed else ""
    free = "; ".join(f"node {zone.node} has {units.count(zone.vcpus, 'CPU')}{_memory(request, zone)}" for zone in left)
    problem = f"the guest {quoted(request.name)} ({size}) does not fit{where}. Free: {free}"
    return UserError(problem, " ".join([_what_would_fit(pool, request, left), *_hints(pool, request, left)]))


def _left(pool: Pool, request: Request) -> List[_Left]:
    threads = pool.topology.threads_per_core
    cpus = [0] * len(pool.zones)
    for slot, cores in zip(pool.slots, pool.free):
        cpus[slot.zone] += sum(threads for core in cores if len(core) == threads)
        cpus[slot.zone] += len(slot.cpus & pool.shareable) if request.wishes.is_shared else 0
    found = (_Left(memory, count, zone.id) for zone, memory, count in zip(pool.zones, pool.memory_for(request), cpus))
    return [zone for zone in found if request.wishes.allows(zone.node)]


def _is_known(memory: int) -> bool:
    return memory < UNKNOWN_BYTES // 2


def _memory(request: Request, zone: _Left) -> str:
    page = request.wishes.page_size
    pages = f" of {units.exact_size(page)} huge pages" if page else ""
    return f" and {units.human_size(zone.memory) if zone.memory else '0 GiB'}{pages}" if _is_known(zone.memory) else ""


def _what_would_fit(pool: Pool, request: Request, left: List[_Left]) -> str:
    widest = _largest(pool, request)
    if widest is None:
        return "No further guest would fit."
    able = sorted((zone for zone in left if zone.memory and zone.vcpus), reverse=True)
    _, count = max(((zone.memory * count, count) for count, zone in enumerate(able, 1)), default=(0, 0))
    richest = frozenset(zone.node for zone in able[:count])
    other = _largest(pool, request._replace(wishes=request.wishes._replace(node=richest)))
    has_more = other and _is_known(other.memory) and other.memory > widest.memory
    alternative = f", or for the most memory {_options(other)}" if other and has_more else ""
    return f"The largest guest that would fit is {_options(widest)}{alternative}."


def _options(request: Request) -> str:
    memory = f" --memory {units.exact_size(request.memory)}" if _is_known(request.memory) else ""
    return f"--vcpus {request.vcpus}{memory}"


def _hints(pool: Pool, request: Request, left: List[_Left]) -> Iterator[str]:
    wishes, memory = request.wishes, [zone.memory for zone in left]
    if request.idles_threads(pool.topology):
        better = f"a multiple of {pool.topology.threads_per_core} would use every thread"
        yield f"{request.vcpus} vCPUs take {units.count(pool.cores_for(request), 'whole core')}; {better}."
    if wishes.threads == 1 < pool.topology.threads_per_core:
        yield "With one thread on each core, as for a real-time guest, every vCPU takes a whole core."
    if wishes.exclusive_l3:
        yield "With exclusive-l3, a guest gets only CCXs that are wholly free."
    if wishes.is_shared:
        yield "A shared guest stays in one node, and has no more vCPUs than it has CPUs."
    elif pool.cores_for(request) * max(memory) < request.memory <= sum(memory):
        yield "Memory comes only from nodes in which the guest has a core."
    if wishes.page_size and request.memory > sum(memory):
        yield "For more huge pages, raise the hugepages setting and apply the profile; 1G pages need a reboot."
    if wishes.sev == Sev.SNP and request.memory > sum(memory):
        yield "An SEV-SNP guest cannot use huge pages, so reserve fewer of them."
