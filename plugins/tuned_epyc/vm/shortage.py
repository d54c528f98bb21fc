"""Tells a user whose guest does not fit what is free, and what would fit."""

from typing import Iterator, List, NamedTuple

from tuned_epyc import units
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.vm.pool import UNKNOWN_BYTES, Pool
from tuned_epyc.vm.request import Request


class _Left(NamedTuple):
    memory: int
    vcpus: int
    node: int


def refusal(pool: Pool, request: Request, placed: int) -> UserError:
    """`pool` is what remains after `placed` other guests of the same command."""
    left = _left(pool)
    size = f"{units.count(request.vcpus, 'vCPU')}, {units.human_size(request.memory)}"
    beside = f" beside {units.count(placed, 'other new guest')}" if placed else ""
    free = "; ".join(f"node {zone.node} has {units.count(zone.vcpus, 'CPU')}{_memory(pool, zone)}" for zone in left)
    problem = f"the guest {quoted(request.name)} ({size}) does not fit{beside}. Free: {free}"
    return UserError(problem, " ".join([_largest(left), *_hints(pool, request, left)]))


def _left(pool: Pool) -> List[_Left]:
    threads = pool.topology.threads_per_core
    cpus = [0] * len(pool.zones)
    for slot, cores in zip(pool.slots, pool.free):
        cpus[slot.zone] += sum(threads for core in cores if len(core) == threads)
    return [_Left(memory, count, zone.id) for zone, memory, count in zip(pool.zones, pool.free_bytes, cpus)]


def _is_known(memory: int) -> bool:
    return memory < UNKNOWN_BYTES // 2


def _memory(pool: Pool, zone: _Left) -> str:
    pages = f" of {units.exact_size(pool.page_bytes)} huge pages" if pool.page_bytes else ""
    return f" and {units.human_size(zone.memory) if zone.memory else '0 GiB'}{pages}" if _is_known(zone.memory) else ""


def _largest(left: List[_Left]) -> str:
    able = sorted((zone for zone in left if zone.memory and zone.vcpus), reverse=True)
    if not able:
        return "No further guest would fit."
    # A guest's cells have equal memory, so the node with the least free memory limits every cell.
    _, nodes = max((zone.memory * count, count) for count, zone in enumerate(able, 1))
    other = "" if nodes == len(able) else f", or for the most memory {_options(able[:nodes])}"
    return f"The largest guest that would fit is {_options(able)}{other}."


def _options(zones: List[_Left]) -> str:
    memory = f" --memory {units.exact_size(zones[-1].memory * len(zones))}" if _is_known(zones[-1].memory) else ""
    return f"--vcpus {sum(zone.vcpus for zone in zones)}{memory}"


def _hints(pool: Pool, request: Request, left: List[_Left]) -> Iterator[str]:
    if request.idles_threads(pool.topology):
        better = f"a multiple of {pool.topology.threads_per_core} would use every thread"
        yield f"{request.vcpus} vCPUs take {units.count(pool.cores_for(request), 'whole core')}; {better}."
    if (
        pool.cores_for(request) * max(zone.memory for zone in left)
        < request.memory
        <= sum(zone.memory for zone in left)
    ):
        yield "Memory comes only from nodes in which the guest has a core."
    if pool.page_bytes and request.memory > sum(zone.memory for zone in left):
        yield "For more huge pages, raise the hugepages setting and apply the profile; 1G pages need a reboot."
