"""Places a guest that shares its CPUs with other such guests: those of one CCX or, if none will do, of one node."""

from typing import Iterator, List, Optional, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.vm import choices
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Request


def best_claim(pool: Pool, request: Request, present: CpuSet = NO_CPUS) -> Optional[Claim]:
    """A guest that is retuned stays on its `present` CPUs, unless others are nearer to its devices."""
    memory, need = pool.memory_for(request), pool.cell_bytes(request, 1)
    able = [c for c in claims(pool, request) if len(c.cpus) >= request.vcpus and memory[c.zones[0]] >= need]
    return min(able, key=lambda claim: _rank(pool, claim, present), default=None)


def claims(pool: Pool, request: Request) -> Iterator[Claim]:
    """A claim on each CCX and on each zone, with every core there that is free or already shared."""
    parts = [
        (index, tuple(core for core in slot.cores if core in pool.free[index] or core <= pool.shareable))
        for index, slot in enumerate(pool.slots)
    ]
    for zone in range(len(pool.zones)):
        inside = tuple((index, cores) for index, cores in parts if cores and pool.slots[index].zone == zone)
        for scope in [*((part,) for part in inside), inside] if inside else []:
            yield Claim(request, scope, (zone,), pool.cell_bytes(request, 1))


def load(pool: Pool, cpus: CpuSet) -> float:
    """How many vCPUs of shared guests there are for each of the CPUs."""
    return sum(vcpus * len(cpus & theirs) / len(theirs) for theirs, vcpus in pool.sharers) / len(cpus)


def _rank(pool: Pool, claim: Claim, present: CpuSet) -> Tuple[int, bool, bool, int, List[float]]:
    cost, after = choices.cost(pool, claim), load(pool.after([claim]), claim.cpus)
    # Dense packing fills a CCX to one vCPU for each CPU before it starts on the next.
    crowding = [max(after, 1), -after] if claim.request.wishes.is_dense else [after]
    return cost.device_distance, cost.ccxs > 1, claim.cpus != present, cost.far_ccxs, crowding
