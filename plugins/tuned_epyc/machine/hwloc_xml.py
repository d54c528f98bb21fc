"""Builds the model from the XML that lstopo writes."""

from collections import defaultdict
from typing import Dict, Iterator, List, Optional, Tuple
from xml.etree.ElementTree import Element, fromstring

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.machine.model import CpuSets, Device, DeviceKind, Distance, Node, Processor, Topology, in_order, within

_PCI_CLASSES = {DeviceKind.STORAGE: ("01",), DeviceKind.NETWORK: ("02", "0c06"), DeviceKind.GPU: ("03", "12")}
# PCI classes that the model leaves out: bridges, system peripherals, USB, SMBus, AMD's security processor and its
# dummy functions.
_CHIPSET_CLASSES = ("06", "08", "0c03", "0c05", "10", "13")
# NVIDIA, AMD and Intel. Any other maker's display chip is the console of a management controller or a hypervisor.
_GPU_MAKERS = ("10de", "1002", "8086")
_NETWORK_OS_DEVICE, _RDMA_OS_DEVICE = "2", "3"


def parse(xml: str) -> Topology:
    root = fromstring(xml)
    objects: Dict[str, List[Element]] = defaultdict(list)
    for element in root.iter("object"):
        objects[element.attrib["type"]].append(element)
    machine = objects["Machine"][0]
    present = _cpus(machine, "complete_cpuset")
    order = tuple(int(pu.attrib["os_index"]) for pu in objects["PU"])
    online = frozenset(order)
    if max(present | online) > cpulist.MAX_CPU:
        raise cpulist.too_high(str(max(present | online)))
    sockets = _partition(objects["Package"], (online,))
    ccxs = _partition(objects["L3Cache"], sockets)
    return Topology(
        sockets=sockets,
        dies=_partition(objects["Die"], sockets) if objects["Die"] else (),
        ccxs=ccxs,
        cores=_partition(objects["Core"], tuple(frozenset([cpu]) for cpu in order)),
        nodes=_nodes(objects["NUMANode"], sockets, ccxs),
        logical_order=order,
        offline=present - online,
        l3_bytes=max((int(l3.get("cache_size", 0)) for l3 in objects["L3Cache"]), default=0) or None,
        distances=_distances(root),
        devices=tuple(sorted(_devices(machine, online), key=lambda device: (device.address, device.names))),
        processor=_processor((objects["Package"] or [machine])[0]),
    )


def _cpus(element: Element, attribute: str = "cpuset") -> CpuSet:
    # hwloc writes a mask as 32-bit hex words, and leaves a word of zero empty.
    words = element.attrib[attribute].split(",")
    return cpulist.from_mask("".join(word[2:].zfill(8) for word in words))


def _members(element: Element) -> CpuSet:
    return frozenset(int(pu.attrib["os_index"]) for pu in element.iter("object") if pu.get("type") == "PU")


def _partition(elements: List[Element], fallback: CpuSets) -> CpuSets:
    """One set of CPUs for each element. CPUs that belong to no element are grouped by the `fallback` sets."""
    found = [_members(element) for element in elements]
    covered = union(found)
    return in_order(found + [part - covered for part in fallback])


def _nodes(elements: List[Element], sockets: CpuSets, ccxs: CpuSets) -> Tuple[Node, ...]:
    sizes_known = any(element.get("local_memory") for element in elements)
    unclaimed = union(sockets)
    nodes = []
    # hwloc lists the nearby CPUs under a memory-only node too. Give each CPU to the node that lists the fewest CPUs,
    # and on a tie to the lowest node number.
    for element in sorted(elements, key=lambda e: (len(_cpus(e)), int(e.attrib["os_index"]))):
        memory = int(element.get("local_memory", 0)) if sizes_known else None
        nodes.append(Node(int(element.attrib["os_index"]), _cpus(element) & unclaimed, memory))
        unclaimed -= nodes[-1].cpus
    size = max((len(node.cpus) for node in nodes), default=0) or len(unclaimed)
    for socket in within(sockets, unclaimed):
        nodes.extend(Node(None, cpus, 0) for cpus in _dropped_nodes(within(ccxs, socket), size))
    return tuple(sorted(nodes, key=lambda node: (min(node.cpus, default=cpulist.MAX_CPU + 1), node.id)))


def _dropped_nodes(ccxs: CpuSets, size: int) -> List[CpuSet]:
    """Rebuilds the nodes without memory that hwloc 2 can drop. Each is assumed to have `size` CPUs, like the rest."""
    nodes = [NO_CPUS]
    for ccx in ccxs:
        if len(nodes[-1]) >= size:
            nodes.append(NO_CPUS)
        nodes[-1] |= ccx
    return nodes


def _distances(root: Element) -> Tuple[Distance, ...]:
    for matrix in root.iter("distances2"):
        if matrix.get("type") == "NUMANode" and matrix.get("name", "NUMALatency") == "NUMALatency":
            ids, values = _numbers(matrix, "indexes"), iter(_numbers(matrix, "u64values"))
            return tuple(Distance(source, target, next(values)) for source in ids for target in ids)
    return ()


def _numbers(matrix: Element, tag: str) -> List[int]:
    return [int(word) for part in matrix.iter(tag) for word in (part.text or "").split()]


def _devices(parent: Element, near: CpuSet) -> Iterator[Device]:
    for element in parent.findall("object"):
        kind = element.get("type")
        if kind == "PCIDev":
            device = _pci_device(element, near)
            if device.names or not device.pci_class.startswith(_CHIPSET_CLASSES):
                yield device
        elif kind == "OSDev" and element.get("osdev_type") == _NETWORK_OS_DEVICE:
            yield Device("", DeviceKind.NETWORK, (element.attrib["name"],), near)
        elif kind == "Bridge":
            yield from _devices(element, near)
        elif kind != "Core" and len(element):
            yield from _devices(element, _members(element) or near)


def _pci_device(element: Element, near: CpuSet) -> Device:
    # hwloc writes the class and the ids as in "0207 [15b3:1021] [15b3:0041] 00".
    text = element.get("pci_type", "")
    types = {e.attrib["name"]: e.get("osdev_type") for e in element.findall("object") if e.get("type") == "OSDev"}
    rdma = min((name for name, kind in types.items() if kind == _RDMA_OS_DEVICE), default="")
    label = next((kind for kind, classes in _PCI_CLASSES.items() if text.startswith(classes)), DeviceKind.OTHER)
    label = DeviceKind.OTHER if text.startswith("03") and text[6:10] not in _GPU_MAKERS else label
    return Device(element.get("pci_busid", ""), label, tuple(sorted(types)), near, text[:4], text[6:15], rdma)


def _processor(element: Element) -> Processor:
    info = {entry.get("name"): entry.get("value", "") for entry in element.findall("info")}

    def number(name: str) -> Optional[int]:
        return int(info[name]) if info.get(name, "").isdecimal() else None

    return Processor(" ".join(info.get("CPUModel", "").split()), number("CPUFamilyNumber"), number("CPUModelNumber"))
