"""Finds room for the memory that a job says it needs, beside what other jobs have said."""

import contextlib
import os
from itertools import accumulate
from typing import Dict, FrozenSet, List, NamedTuple, Tuple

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

Room = Dict[int, int]  # Bytes, by node.


class Rooms(NamedTuple):
    """Unused memory counts first, since the kernel would rather use another node than evict page cache."""

    unused: Room
    with_cache: Room
    outer: int = 0  # The need of a job inside which we run.


NO_ROOMS = Rooms({}, {})


class Home(NamedTuple):
    """Where a job's memory goes."""

    policy: Policy
    nodes: FrozenSet[int]
    warnings: Warnings = NO_WARNINGS


def rooms(host: Host, topology: Topology) -> Rooms:
    """What each node can spare, less the part of other jobs' needs that they have not yet taken."""
    both = [node_memory.available(host, topology, kinds) for kinds in (node_memory.UNUSED, node_memory.WITH_CACHE)]
    outer = 0
    for pid, need in claims.needs(host).items():
        family = _with_descendants(host, pid)
        if os.getpid() in family:
            outer = max(outer, need.size)
            continue
        rest = max(need.size - sum(_resident(host, each) for each in family), 0)
        for room in both:
            _book(room, need.nodes, rest)
    return Rooms(both[0], both[1], outer)


def _book(room: Room, nodes: FrozenSet[int], size: int) -> None:
    """Each node bears an equal share. What a full node cannot bear goes to the others."""
    fullest_first = sorted(nodes.intersection(room), key=room.__getitem__)
    for done, node in enumerate(fullest_first):
        share = min(room[node], size // (len(nodes) - done))
        room[node] -= share
        size -= share


def _with_descendants(host: Host, pid: int) -> List[int]:
    """A job is often a script that starts the tool."""
    found = [pid]
    for each in found:
        for thread in host.names(f"/proc/{each}/task"):
            with contextlib.suppress(OSError):
                found += map(int, host.read(f"/proc/{each}/task/{thread}/children").split())
    return found


def _resident(host: Host, pid: int) -> int:
    return KIB * node_memory.total(host.get(f"/proc/{pid}/status") or "", "RssAnon|RssShmem")


def pools(topology: Topology, pool: CpuSet, count: int, size: int, free: Rooms) -> List[CpuSet]:
    """The parts of the pool that have `count` cores, with the best for the job's memory first, and the whole last."""
    groups = [[node for node, room in free.unused.items() if room >= size], _fewest(size, free.with_cache)[1]]
    parts = [pool & union(node.cpus for node in topology.nodes if node.id in group) for group in groups]
    return list(dict.fromkeys([*(part for part in parts if size and len(topology.cores_in(part)) >= count), pool]))


def _fewest(size: int, room: Room) -> Tuple[int, List[int]]:
    """The least count of nodes that together hold the size, and the nodes that can be among them."""
    largest = sorted(room, key=room.__getitem__, reverse=True)
    count = min(sum(total < size for total in accumulate(room[node] for node in largest)) + 1, len(room))
    even = [node for node in largest if room[node] * count >= size]
    return count, even if len(even) >= count else largest[:count]


def home(topology: Topology, cpus: CpuSet, size: int, free: Rooms, asked: str = "") -> Home:
    """The job's own nodes, or else the nearest node with room, or else the fewest nodes. `asked` is --memory."""
    policy, room = (memory.interleaved if asked == "interleave" else memory.local)(topology, cpus), free.with_cache
    own = policy.nodes or memory.nodes_with_memory(topology, cpus)
    if not size or (own and _hold(own, size, room)):
        return Home(policy, own)
    need = f"the {units.human_size(size)} that the job needs"
    if asked or not room:
        return Home(policy, own, Warnings(f"The nodes of --memory {asked or 'local'} do not have {need} free."))
    (count, suitable), total = _fewest(size, room), sum(room.values())
    nodes = frozenset([node for node in _nearest_first(topology, cpus, room) if node in suitable][:count])
    named = cpulist.to_text(nodes)
    lack = f"Only {units.human_size(total)} is free in all, against {need}, so it may swap or be killed."
    short = lack if total < size else None
    if count > 1:
        spread = f"No node has {need} free, so its memory is spread over nodes {named}."
        return Home(Policy(Mode.INTERLEAVE, nodes), nodes, Warnings(spread, short))
    away = f"Only another node than its cores' has {need} free, so its memory goes to node {named}."
    return Home(Policy(Mode.PREFERRED, nodes), nodes, Warnings(short or (None if nodes <= own else away)))


def _hold(nodes: FrozenSet[int], size: int, free: Room) -> bool:
    return all(free.get(node, 0) >= size / len(nodes) for node in nodes)


def _nearest_first(topology: Topology, cpus: CpuSet, free: Room) -> List[int]:
    own, by_id = topology.nodes_of(cpus), {node.id: node for node in topology.nodes}
    return sorted(free, key=lambda n: (min(topology.distance(node, by_id[n]) for node in own), -free[n]))
