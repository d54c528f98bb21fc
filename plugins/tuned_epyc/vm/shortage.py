"""Tells a user whose guest does not fit what is free, and what would fit."""

from typing import Iterator, List, NamedTuple

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.vm import sizes
from tuned_epyc.vm.pool import UNKNOWN_BYTES, Pool
from tuned_epyc.vm.request import Request


class _Left(NamedTuple):
    memory: int
    vcpus: int
    node: int


def refusal(pool: Pool, request: Request, placed: int) -> UserError:
    """`pool` is what remains after `placed` other guests of the same command."""
    left, nodes = _left(pool, request), request.wishes.node
    size = f"{units.count(request.vcpus, 'vCPU')}, {units.human_size(request.memory)}"
    where = f" in node {cpulist.to_text(nodes)}" if nodes else ""
    where += f" beside {units.count(placed, 'other new guest')}" if placed else ""
    free = "; ".join(f"node {zone.node} has {units.count(zone.vcpus, 'CPU')}{_memory(request, zone)}" for zone in left)
    problem = f"the guest {quoted(request.name)} ({size}) does not fit{where}. Free: {free}"
    return UserError(problem, " ".join([_largest(pool, request, left), *_hints(pool, request, left)]))


def _left(pool: Pool, request: Request) -> List[_Left]:
    threads = pool.topology.threads_per_core
    cpus = [0] * len(pool.zones)
    for slot, cores in zip(pool.slots, pool.free):
        cpus[slot.zone] += sum(threads for core in cores if len(core) == threads)
        cpus[slot.zone] += len(slot.cpus & pool.shareable) if request.wishes.is_shared else 0
    found = (_Left(memory, count, zone.id) for zone, memory, count in zip(pool.zones, pool.room(request), cpus))
    return [zone for zone in found if request.wishes.allows(zone.node)]


def _is_known(memory: int) -> bool:
    return memory < UNKNOWN_BYTES // 2


def _memory(request: Request, zone: _Left) -> str:
    page = request.wishes.page_size
    pages = f" of {units.exact_size(page)} huge pages" if page else ""
    return f" and {units.human_size(zone.memory) if zone.memory else '0 GiB'}{pages}" if _is_known(zone.memory) else ""


def _largest(pool: Pool, request: Request, left: List[_Left]) -> str:
    widest = sizes.largest(pool, request)
    if widest is None:
        return "No further guest would fit."
    able = sorted((zone for zone in left if zone.memory and zone.vcpus), reverse=True)
    _, count = max(((zone.memory * count, count) for count, zone in enumerate(able, 1)), default=(0, 0))
    richest = frozenset(zone.node for zone in able[:count])
    other = sizes.largest(pool, request._replace(wishes=request.wishes._replace(node=richest)))
    has_more = other and _is_known(other.memory) and other.memory > widest.memory
    alternative = f", or for the most memory {_options(other)}" if other and has_more else ""
    return f"The largest guest that would fit is {_options(widest)}{alternative}."


def _options(request: Request) -> str:
    return f"--vcpus {request.vcpus}" + f" --memory {units.exact_size(request.memory)}" * _is_known(request.memory)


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
    if wishes.sev == "snp" and request.memory > sum(memory):
        yield "An SEV-SNP guest cannot use huge pages, so reserve fewer of them."
