"""Finds room for the memory that a job says it needs, beside what other jobs have said."""

import contextlib
import re
from typing import Dict, FrozenSet, List, NamedTuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.host import node_memory
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import memory
from tuned_epyc.jobs.memory import Mode, Policy
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import claims
from tuned_epyc.units import KIB

Rooms = Dict[int, int]  # Bytes, by node.


class Home(NamedTuple):
    """Where a job's memory goes."""

    policy: Policy
    nodes: FrozenSet[int]
    warnings: Warnings = NO_WARNINGS


def rooms(host: Host, topology: Topology) -> Rooms:
    """What each node can spare, less the part of other jobs' needs that they have not yet taken."""
    found = node_memory.available(host, topology)
    for pid, need in claims.needs(host).items():
        for node in need.nodes.intersection(found):
            found[node] -= max(need.size - _taken(host, pid), 0) // len(need.nodes)
    return {node: max(room, 0) for node, room in found.items()}


def _taken(host: Host, pid: int) -> int:
    """The memory of a process and its descendants, since a job is often a script that starts the tool."""
    size, waiting = 0, [pid]
    while waiting:
        folder = f"/proc/{waiting.pop()}"
        size += KIB * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*([0-9]+)", host.get(f"{folder}/status") or "")))
        for thread in host.names(f"{folder}/task"):
            with contextlib.suppress(OSError):
                waiting += map(int, host.read(f"{folder}/task/{thread}/children").split())
    return size


def roomy(topology: Topology, pool: CpuSet, count: int, size: int, free: Rooms) -> CpuSet:
    """The part of the pool on nodes that have the room, if that part has `count` cores. Otherwise the whole pool."""
    cpus = pool & union(node.cpus for node in topology.nodes if node.id in free and free[node.id] >= size)
    return cpus if len(topology.cores_in(cpus)) >= count else pool


def home(topology: Topology, cpus: CpuSet, size: int, free: Rooms, asked: str = "") -> Home:
    """The job's own nodes, or else the nearest node with room, or else the fewest nodes. `asked` is --memory."""
    policy = (memory.interleaved if asked == "interleave" else memory.local)(topology, cpus)
    own = policy.nodes or memory.nodes_with_memory(topology, cpus)
    if not size or (own and _hold(own, size, free)):
        return Home(policy, own)
    need = f"the {units.human_size(size)} that the job needs"
    if asked or not free:
        return Home(policy, own, Warnings(f"The nodes of --memory {asked or 'local'} do not have {need} free."))
    nearest = _nearest_first(topology, cpus, free)
    for node in (node for node in nearest if free[node] >= size):
        only = frozenset([node])
        away = f"Only another node than its cores' has {need} free, so its memory goes to node {node}."
        return Home(Policy(Mode.PREFERRED, only), only, Warnings(None if node in own else away))
    spans = (frozenset([node for node in nearest if free[node] >= size / n][:n]) for n in range(2, len(free) + 1))
    nodes = next((span for span in spans if len(span) > 1 and _hold(span, size, free)), frozenset(free))
    spread = f"No node has {need} free, so its memory is spread over nodes {cpulist.to_text(nodes)}."
    total = sum(free.values())
    short = f"Only {units.human_size(total)} is free in all, against {need}, so it may swap or be killed."
    if len(nodes) == 1:
        return Home(policy, nodes, Warnings(short))
    return Home(Policy(Mode.INTERLEAVE, nodes), nodes, Warnings(spread, short if total < size else None))


def _hold(nodes: FrozenSet[int], size: int, free: Rooms) -> bool:
    return all(free.get(node, 0) >= size / len(nodes) for node in nodes)


def _nearest_first(topology: Topology, cpus: CpuSet, free: Rooms) -> List[int]:
    own, by_id = topology.nodes_of(cpus), {node.id: node for node in topology.nodes}
    return sorted(free, key=lambda n: (min(topology.distance(node, by_id[n]) for node in own), -free[n]))
