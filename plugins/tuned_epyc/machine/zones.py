"""Which node's memory each CPU uses. The CPUs of a node without memory use the nearest node that has some."""

from typing import NamedTuple, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine.model import Node, Topology, index_of


class Zone(NamedTuple):
    """A node with memory, and all the CPUs for which that memory is the nearest."""

    node: Node
    cpus: CpuSet

    @property
    def id(self) -> int:
        return self.node.id or 0


def zones_of(topology: Topology) -> Tuple[Zone, ...]:
    """Ordered by socket, then by node number. A guest's NUMA cells follow this order."""
    with_cpus = [node for node in topology.nodes if node.cpus]
    homes = [node for node in with_cpus if node.id is not None and node.memory != 0] or with_cpus
    members = {home: home.cpus for home in homes}
    for node in with_cpus:
        if node not in homes:
            members[min(homes, key=lambda home: (topology.distance(node, home), len(members[home])))] |= node.cpus
    found = (Zone(home, cpus) for home, cpus in members.items())
    return tuple(sorted(found, key=lambda zone: (index_of(topology.sockets, zone.node.cpus), zone.id)))
