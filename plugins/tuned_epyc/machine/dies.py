"""Which CCXs share a die (CCD). `Topology.dies` holds only what the kernel reports, which is often absent or wrong."""

from tuned_epyc.cpulist import union
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import CpuSets, Topology, in_order, within


def of(topology: Topology) -> CpuSets:
    """The reported dies if they are plausible. Otherwise each CCX, or each pair of neighbouring CCXs, is a die."""
    if not are_guessed(topology):
        return topology.dies if _are_reported(topology) else topology.ccxs
    runs = [topology.ccxs_in(part) for node in topology.nodes for part in within(topology.sockets, node.cpus)]
    return in_order(union(ccxs[first : first + 2]) for ccxs in runs for first in range(0, len(ccxs), 2))


def are_guessed(topology: Topology) -> bool:
    """Whether the processor has two CCXs on each die, and the kernel does not say which two."""
    known = generations.generation(topology.processor)
    return known is not None and known.ccxs_per_die > 1 and not _are_reported(topology)


def _are_reported(topology: Topology) -> bool:
    """Older kernels report a whole node as a die. No real die has more than two CCXs, so such a report is ignored."""
    return bool(topology.dies) and all(len(topology.ccxs_in(die)) <= 2 for die in topology.dies)
