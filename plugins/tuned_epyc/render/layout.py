"""What the text map and the SVG map share: the nesting of a machine, its captions, and groups of CPUs to mark."""

import itertools
import string
from typing import Iterable, List, NamedTuple, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine import generations, gpus
from tuned_epyc.machine.model import Device, DeviceKind, Node, Topology
from tuned_epyc.planning.plan import Plan

# H and i stand for housekeeping and isolated cores.
_GLYPHS = [glyph for glyph in string.ascii_lowercase + string.digits + string.ascii_uppercase if glyph not in "Hi"]


class Group(NamedTuple):
    """CPUs that the map marks alike, such as the isolated CPUs. A group's index in the list picks its colour."""

    label: str
    glyph: str  # The ASCII character that the text map shows for each core of the group.
    cpus: CpuSet
    detail: str = ""  # What the legend says of the group, in place of its CPU list.
    shares: bool = False  # It is meant to have CPUs in common with other such groups.


class Area(NamedTuple):
    """The part of a NUMA node that is on one socket."""

    socket: int
    caption: str
    ccxs: List[Tuple[int, CpuSet]]  # Pairs of an index into Topology.ccxs and that CCX's CPUs in this area.


def plan_groups(plan: Plan, owned: Sequence[Group] = ()) -> List[Group]:
    """`owned` are groups of isolated CPUs, which are then marked as theirs."""
    rest = plan.isolated.difference(*(group.cpus for group in owned))
    return [Group("housekeeping", "H", plan.housekeeping), Group("free" if owned else "isolated", "i", rest), *owned]


def lettered(owners: Iterable[Tuple[str, CpuSet]]) -> List[Group]:
    return [Group(label, glyph, cpus) for (label, cpus), glyph in zip(owners, itertools.cycle(_GLYPHS))]


def kept_empty(cpus: CpuSet) -> List[Group]:
    return [Group("kept empty", "-", cpus)] if cpus else []


def groups_on(cpus: CpuSet, groups: Sequence[Group]) -> List[int]:
    return [index for index, group in enumerate(groups) if not group.cpus.isdisjoint(cpus)]


def areas(topology: Topology) -> List[Area]:
    found = []
    for number, socket in enumerate(topology.sockets):
        for node in topology.nodes_of(socket):
            here = node.cpus & socket
            ccxs = [(index, ccx & here) for index, ccx in enumerate(topology.ccxs) if not ccx.isdisjoint(here)]
            found.append(Area(number, node_caption(node), ccxs))
    return found


def node_caption(node: Node) -> str:
    if node.memory is None:
        return node.name
    return f"{node.name}, {units.human_size(node.memory) if node.memory else 'no memory'}"


def title(topology: Topology) -> str:
    known = generations.generation(topology.processor)
    name = (topology.processor.name or "Unnamed processor") + (f" ({known.name})" if known else "")
    return f"{name}, made up" if topology.is_made_up else name


def shape(topology: Topology) -> str:
    levels = {"socket": topology.sockets, "NUMA node": topology.nodes, "CCX": topology.ccxs, "core": topology.cores}
    counts = [units.count(len(parts), noun) for noun, parts in levels.items()]
    cache = [f"{units.human_size(topology.l3_bytes)} of L3 per CCX"] if topology.l3_bytes else []
    return ", ".join([*counts, units.count(len(topology.online), "CPU"), *cache])


def device_rows(topology: Topology) -> List[str]:
    """Skips devices that have no driver, except NICs and GPUs, which may be passed through to a guest."""
    shown = (d for d in topology.devices if d.names or d.kind in (DeviceKind.NETWORK, DeviceKind.GPU))
    return [_device_row(topology, device) for device in shown]


def _device_row(topology: Topology, device: Device) -> str:
    nodes = topology.nodes_of(device.cpus)
    ids = cpulist.to_text(node.id for node in nodes if node.id is not None)
    where = nodes[0].name if len(nodes) == 1 else f"nodes {ids}"
    kind = "display" if gpus.is_display(device) else device.kind
    return f"{device.address or '-':<12}  {kind:<7}  {where:<9}  {' '.join(device.names)}".rstrip()
