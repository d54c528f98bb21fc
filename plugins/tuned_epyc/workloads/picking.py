"""Picks one workload's cores from those that are still open to it."""

from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.machine.model import CpuSets, in_order
from tuned_epyc.machine.zones import Zone
from tuned_epyc.workloads.model import Placed, Workload


class Opening(NamedTuple):
    """The cores of one CCX, in one zone, that a workload could have."""

    cores: CpuSets
    is_empty: bool  # No other workload has a core in the CCX.
    is_poor: bool  # Housekeeping CPUs share its L3, or its node has no memory.


class Pick(NamedTuple):
    zone: Zone
    cores: CpuSets
    irq_core: CpuSet
    cost: Tuple[int, ...] = ()  # The pick with the lowest cost wins. It starts with the count of CCXs.


def same_cores(workload: Workload, zone: Zone, openings: Sequence[Opening], earlier: Placed) -> Optional[Pick]:
    """The workload's earlier cores, if they are all still open. A core is the same core with or without a sibling."""
    had = union(earlier.cores)
    used = [opening for opening in openings if union(opening.cores) & had]
    cores = in_order(core for opening in used for core in opening.cores if workload.ccxs or core & had)
    irq_cores = [c for opening in openings for c in opening.cores if c & earlier.irq_core and c not in cores]
    size = sum(opening.is_empty for opening in used) if workload.ccxs else len(cores)
    is_whole = size == (workload.ccxs or workload.cores) and len(irq_cores) == bool(workload.irqs)
    return Pick(zone, cores, union(irq_cores)) if is_whole and len(cores) >= workload.fewest_cores else None


def picks(workload: Workload, zone: Zone, openings: Sequence[Opening], earlier: Optional[Placed]) -> Iterator[Pick]:
    """The best ways to place the workload in this zone. They keep as much as they can of its earlier cores."""
    had, had_irq = (union(earlier.cores), earlier.irq_core) if earlier else (NO_CPUS, NO_CPUS)
    named = {cpu for pattern, cpu in earlier.threads.items() if pattern in dict(workload.threads)} if earlier else set()
    ordered = sorted(openings, key=lambda opening: (-len(union(opening.cores) & had), opening.is_poor))
    for group in _whole(workload.ccxs, ordered) if workload.ccxs else _fewest(workload.cores, ordered):
        offered = [core for opening in group for core in opening.cores]
        ranked = sorted(offered, key=lambda core: (not core & named, not core & had, bool(core & had_irq)))
        cores = in_order(ranked[: workload.cores or None])
        left = [core for opening in ordered for core in opening.cores if core not in cores]
        irq_cores = sorted(left, key=lambda core: (core not in offered, not core & had_irq))[: bool(workload.irqs)]
        if len(cores) >= workload.fewest_cores and len(irq_cores) == bool(workload.irqs):
            count = len(group) + any(core not in offered for core in irq_cores)
            # The tightest fit leaves whole CCXs to later workloads. A workload of whole CCXs gets the largest.
            slack = -len(offered) if workload.ccxs else len(offered)
            cost = (count, -len(union(cores) & had), sum(opening.is_poor for opening in group), slack)
            yield Pick(zone, cores, union(irq_cores), cost)


def _whole(count: int, openings: List[Opening]) -> Iterator[List[Opening]]:
    empty = [opening for opening in openings if opening.is_empty]
    if len(empty) >= count:
        yield empty[:count]
        yield sorted(empty, key=lambda opening: -len(opening.cores))[:count]


def _fewest(cores: int, openings: List[Opening]) -> Iterator[List[Opening]]:
    """Takes the largest CCXs until one more will do, and then offers each CCX that can be that last one."""
    rest, taken = sorted(openings, key=lambda opening: -len(opening.cores)), []
    while rest and len(rest[0].cores) < cores:
        taken.append(rest.pop(0))
        cores -= len(taken[-1].cores)
    return ([*taken, last] for last in rest if len(last.cores) >= cores)
