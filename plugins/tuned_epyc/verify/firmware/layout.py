"""How the firmware divides sockets into NUMA nodes, and whether all sockets and all nodes are alike."""

from typing import List, NamedTuple, Sequence

from tuned_epyc import units
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import counted, safe, say, sized
from tuned_epyc.verify.firmware.rule import Finding, Unseen

_NPS_SETTINGS = (1, 2, 4)
# The firmware and the kernel take a few GiB from some nodes; a missing DIMM takes more.
_SLACK_BYTES, _SLACK_SHARE = 4 * units.GIB, 0.04


class _Part(NamedTuple):
    """A socket or a node."""

    name: str
    cores: int
    memory: int


def _nodes_per_socket(topology: Topology) -> int:
    if topology.parked_cores:
        raise Unseen(say("offline cores hide part of the machine"))
    return len(topology.nodes_of(topology.sockets[0]))


def _node_for_each_l3(topology: Topology) -> bool:
    return len(topology.ccxs) > len(topology.sockets) and set(topology.ccxs) <= {node.cpus for node in topology.nodes}


def nps_setting(topology: Topology) -> int:
    count = _nodes_per_socket(topology)
    known = generations.generation(topology.processor)
    if known and known.name == "Naples":
        raise Unseen(say("Naples has no NPS setting"))
    if len(topology.sockets) > 1 and len(topology.nodes_of(topology.online)) == 1:
        return 0
    if count not in _NPS_SETTINGS and _node_for_each_l3(topology):
        raise Unseen(say("L3 as NUMA hides the NPS setting"))
    return count


def nps(topology: Topology, wanted: Sequence[str]) -> Finding:
    count = nps_setting(topology)
    if not count:
        return Finding(False, say("one NUMA node spans the sockets (NPS0, or NUMA is off)"))
    return Finding(str(count) in wanted, say("{} per socket", counted(count, "NUMA node")))


def l3_as_numa(topology: Topology) -> Finding:
    count = _nodes_per_socket(topology)
    if not _node_for_each_l3(topology):
        return Finding(True, say("L3 as NUMA is off"))
    if count in _NPS_SETTINGS:
        raise Unseen(say("with {} CCXs in a socket, L3 as NUMA looks like NPS{}", count, count))
    return Finding(False, say("each L3 is a NUMA node"))


def symmetry(topology: Topology) -> Finding:
    if _nodes_per_socket(topology) == len(topology.sockets) == 1:
        raise Unseen(say("one socket with one node has nothing to be compared with"))
    nodes = topology.nodes_of(topology.online)
    sockets = [_Part(say("socket {}", i), len(topology.cores_in(cpus)), 0) for i, cpus in enumerate(topology.sockets)]
    parts = [_Part(safe(node.name), len(topology.cores_in(node.cpus)), node.memory or 0) for node in nodes]
    faults = _smaller(sockets) + _smaller(parts)
    return Finding(not faults, faults[0] if faults else say("sockets are alike, and so are nodes"), tuple(faults))


def _smaller(parts: Sequence[_Part]) -> List[str]:
    """Names the sockets or nodes that are smaller than the largest."""
    most_cores, most_memory = max(part.cores for part in parts), max(part.memory for part in parts)
    faults: List[str] = []
    for name, cores, memory in parts:
        if cores < most_cores:
            faults.append(say("{} has {}, against {}", name, counted(cores, "core"), most_cores))
        if most_memory - memory > max(_SLACK_BYTES, most_memory * _SLACK_SHARE):
            size = sized(memory) if memory else say("no memory")
            faults.append(say("{} has {}, against {}", name, size, sized(most_memory)))
    return faults
