"""The facts of a machine's build: from its topology, and from the parts of hwloc's XML that planning has no use for."""

import re
from collections import Counter
from typing import Dict, Iterable, Iterator, List, Sequence, Tuple
from xml.etree.ElementTree import Element, fromstring

from tuned_epyc import units
from tuned_epyc.compare.facts import MEMORY, Fact, Kind, Machine, Topic, text
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import DeviceKind, Topology
from tuned_epyc.verify.report import machine
from tuned_epyc.verify.report.machine import Dimm
from tuned_epyc.verify.report.scrub import Scrubber

_NO_HOST = Scrubber([])


def of_export(xml: str, name: str) -> Machine:
    topology, root = hwloc.from_export(xml, name), fromstring(xml)
    about = _info(next(root.iter("object")))
    links = dict(_links(root, ()))
    facts = [
        *of_topology(topology),
        *of_dimms(list(_dimms(root))),
        *_devices(topology, links),
        *text(Kind.BIOS, "BIOS", about.get("DMIBIOSVersion")),
        *of_kernel(about.get("OSRelease", "")),
    ]
    whole = frozenset([Kind.DEVICE] if links else [])
    return Machine(topology.processor.name, about.get("DMIProductName", ""), facts, whole)


def of_topology(topology: Topology) -> Iterator[Fact]:
    sockets, cores, threads = len(topology.sockets), len(topology.cores), topology.threads_per_core
    yield from text(Kind.PROCESSOR, "sockets", sockets)
    yield from text(Kind.PROCESSOR, "CCXs", len(topology.ccxs), sockets)
    yield from text(Kind.PROCESSOR, "cores", cores, sockets)
    yield from text(Kind.PROCESSOR, "online CPUs", len(topology.online), (cores, threads))
    yield from text(Kind.SMT, "SMT", "on" if threads > 1 else "off")
    nodes = len(topology.nodes_of(topology.online))
    yield from text(Kind.NPS, "NUMA nodes per socket (NPS)", f"{nodes / sockets:g}")
    sizes = [node.memory for node in topology.nodes if node.memory is not None]
    if len(sizes) == len(topology.nodes):
        yield Fact(Topic(Kind.MEMORY, "memory", sockets, MEMORY), sum(sizes))
        # hwloc may leave out a node that has lost all its memory, and the node's place then stands for its number.
        for place, (node, size) in enumerate(zip(topology.nodes, sizes) if len(sizes) > 1 else ()):
            what = f"memory of node {place if node.id is None else node.id}"
            yield Fact(Topic(Kind.MEMORY, what, (sockets, nodes), MEMORY), size)


def of_dimms(dimms: Sequence[Dimm]) -> Iterator[Fact]:
    if dimms and all(dimm.bytes for dimm in dimms):
        sizes = sorted(Counter(dimm.bytes for dimm in dimms).items())
        yield from text(Kind.DIMMS, "DIMMs", " and ".join(f"{n} x {units.human_size(size)}" for size, n in sizes))
    for what, values in (("rank", [d.rank for d in dimms]), ("speed in MT/s", [d.speed for d in dimms])):
        yield from text(Kind.DIMMS, f"DIMM {what}", " and ".join(map(str, sorted(set(values) - {0}))))


def of_kernel(release: str) -> List[Fact]:
    """A report hides a site's own words in the kernel's name, so they are hidden in every kind of file."""
    return text(Kind.KERNEL, "kernel", machine.release(release, _NO_HOST))


def _info(element: Element) -> Dict[str, str]:
    return {entry.get("name", ""): entry.get("value", "").strip() for entry in element.findall("info")}


def _dimms(root: Element) -> Iterator[Dimm]:
    """Only a recent hwloc gives the size, in KiB, and the rank; and it needs root."""
    for about in (_info(element) for element in root.iterfind(".//object[@subtype='MemoryModule']")):
        size, rank = (int(about[key]) if about.get(key, "").isdecimal() else 0 for key in ("Size", "Rank"))
        if about.get("Size") != "0":  # Some boards list their empty slots.
            yield Dimm(size * units.KIB, rank, 0)


def _links(parent: Element, above: Tuple[float, ...]) -> Iterable[Tuple[str, Tuple[float, ...]]]:
    """For each PCI device that has a link, the GB/s of that link, and then of each bridge above the device."""
    for element in parent.findall("object"):
        speed = re.match(r"[0-9]+(\.[0-9]*)?", element.get("pci_link_speed", ""))
        own = (float(speed.group()),) if speed and float(speed.group()) else ()
        if element.get("type") == "PCIDev" and own:
            yield element.get("pci_busid", ""), own + above
        elif element.get("type") != "Core":
            yield from _links(element, own + above)


def _devices(topology: Topology, links: Dict[str, Tuple[float, ...]]) -> Iterator[Fact]:
    """A virtual function has no link, and so is left out."""
    for device in topology.devices:
        way = links.get(device.address)
        if not way or device.kind not in (DeviceKind.NETWORK, DeviceKind.GPU):
            continue
        yield from text(Kind.DEVICE, f"device at {device.address}", device.pci_id)
        # An idle GPU drops to 2.5 or 5 GT/s. Only those two rates give whole quarters of a GB/s, up to 8 GB/s.
        if not (device.kind == DeviceKind.GPU and any(speed <= 8 and speed % 0.25 == 0 for speed in way)):
            further = f", and {min(way):.1f} GB/s further up" if min(way) < way[0] * 0.9 else ""
            yield from text(Kind.LINK, f"PCIe link of {device.address}", f"{way[0]:.1f} GB/s{further}", device.pci_id)
