"""Placed workloads in words, and as groups on a map."""

from typing import List

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, union
from tuned_epyc.render import layout
from tuned_epyc.render.layout import Group
from tuned_epyc.workloads.model import OtherThreads, Placed, Placement


def describe(placed: Placed) -> str:
    parts = [f"CPUs {cpulist.to_text(placed.cpus)}, node {placed.node}"]
    for pattern, priority, _ in placed.workload.threads:
        cpus = cpulist.to_text(placed.reserved(pattern))
        parts.append(f"{pattern} on {cpus}" + (f" at FIFO {priority}" if priority else ""))
    if placed.threads or placed.workload.other_threads == OtherThreads.HOUSEKEEPING:
        parts.append(f"other threads on {cpulist.to_text(placed.start_cpus(NO_CPUS)) or 'housekeeping CPUs'}")
    parts += [f"IRQs on {min(placed.irq_core)}"] if placed.irq_core else []
    parts += [units.count(placed.pages, "huge page")] if placed.pages else []
    return "; ".join(parts)


def groups(placement: Placement) -> List[Group]:
    found = layout.lettered((placed.name, placed.occupied) for placed in placement.workloads)
    found = [group._replace(detail=describe(placed)) for group, placed in zip(found, placement.workloads)]
    return found + layout.kept_empty(placement.held - union(group.cpus for group in found))
