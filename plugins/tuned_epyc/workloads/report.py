"""Placed workloads in words, and as groups on a map."""

from typing import Iterator, List, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, union
from tuned_epyc.render import layout
from tuned_epyc.render.layout import Group
from tuned_epyc.workloads.model import OtherThreads, Placed, Placement


def describe(placed: Placed, threads: Optional[List[str]] = None) -> str:
    """`threads` says where its threads really are, in place of where they belong."""
    parts = [f"CPUs {cpulist.to_text(placed.cpus)}, node {placed.node}"]
    parts += _planned_threads(placed) if threads is None else threads
    parts += [f"IRQs on {min(placed.irq_core)}"] if placed.irq_core else []
    parts += [units.count(placed.pages, "huge page")] if placed.pages else []
    return "; ".join(parts)


def _planned_threads(placed: Placed) -> Iterator[str]:
    for pattern, priority, _ in placed.workload.threads:
        yield f"{pattern} on {cpulist.to_text(placed.reserved(pattern))}" + (f" at FIFO {priority}" if priority else "")
    if placed.threads or placed.workload.other_threads == OtherThreads.HOUSEKEEPING:
        yield f"other threads on {cpulist.to_text(placed.start_cpus(NO_CPUS)) or 'housekeeping CPUs'}"


def groups(placement: Placement) -> List[Group]:
    found = layout.lettered((placed.name, placed.occupied) for placed in placement.workloads)
    found = [group._replace(detail=describe(placed)) for group, placed in zip(found, placement.workloads)]
    return found + layout.kept_empty(placement.held - union(group.cpus for group in found))
