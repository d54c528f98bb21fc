"""What it means for a workload to be `near` another, which is called its anchor here."""

from typing import Dict, Iterator, List, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import listed
from tuned_epyc.workloads.model import Placed, Workload

Anchors = Dict[str, str]  # From the name of each workload that has an anchor to the name of the anchor.

SAME_NODE = 2  # The index of that circle in `circles`.


def anchors(topology: Topology, workloads: Sequence[Workload]) -> Anchors:
    """A device outranks a workload of the same name, as a section is often named after its NIC."""
    names = {workload.name for workload in workloads}
    return {w.name: w.near for w in workloads if w.near in names and w.near != w.name and not topology.device(w.near)}


def refuse_cycles(workloads: Sequence[Workload], found: Anchors) -> None:
    reached = {each.name for family in families(workloads, found) for each in family}
    stuck = [workload for workload in workloads if workload.name not in reached]
    if stuck:
        problem = f"`near` leads in a circle from {listed([workload.name for workload in stuck], 8)}"
        raise UserError(f"{stuck[0].place_of('near')}: {problem}", "Take `near` out of one workload in the circle.")


def families(workloads: Sequence[Workload], found: Anchors) -> List[List[Workload]]:
    """Each workload whose anchor is not among these, followed by all that are near it, the direct ones first."""
    followers: Dict[str, List[Workload]] = {workload.name: [] for workload in workloads}
    result = []
    for workload in workloads:
        if found.get(workload.name) in followers:
            followers[found[workload.name]].append(workload)
        else:
            result.append([workload])
    for family in result:
        for member in family:  # The list grows as it is walked.
            family.extend(followers[member.name])
    return result


def circles(topology: Topology, anchor: Placed) -> List[CpuSet]:
    """The CPUs of the anchor's CCXs, its dies, its node within its socket, its node, its socket, and the machine."""
    levels = (topology.ccxs, dies.of(topology), [node.cpus for node in topology.nodes], topology.sockets)
    ccx, die, node, socket = (union(part for part in parts if part & anchor.cpus) for parts in levels)
    return [ccx, die, node & socket, node, socket, topology.online]


def circle_of(around: List[CpuSet], cpus: CpuSet) -> int:
    return [cpus <= circle for circle in around].index(True)


def misses(topology: Topology, placed: Placed, anchor: Placed) -> Tuple[bool, bool]:
    """Whether the workload is off the anchor's node, and whether it is outside a CCX that both would share."""
    would_share = placed.workload.share_l3 and anchor.workload.share_l3
    return placed.node != anchor.node, would_share and not placed.cpus <= topology.whole_ccxs(anchor.cpus)


def warnings(topology: Topology, workloads: Sequence[Placed]) -> Iterator[str]:
    named = {placed.name: placed for placed in workloads}
    for placed in workloads:
        anchor = named.get(placed.workload.near, placed)
        if anchor is placed:
            continue
        off_node, off_ccx = misses(topology, placed, anchor)
        if topology.device(anchor.name):
            yield f"{placed.name} is near the device {anchor.name}. If you mean the workload of that name, rename it."
        elif off_node:
            yield f"{placed.name} found no room on the node of {anchor.name}, so it is on node {placed.node}."
        elif off_ccx:
            fix = " To share one, give both a count of `cores`." if placed.workload.ccxs or anchor.workload.ccxs else ""
            yield f"{placed.name} found no room in the CCX of {anchor.name}, so it is only on the same node.{fix}"
