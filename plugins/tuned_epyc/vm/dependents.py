"""The parts of a libvirt domain that depend on its placement, but that its owner writes and we do not."""

import re
from typing import Dict, FrozenSet, Iterator, List, Optional, Tuple
from xml.etree.ElementTree import Element

from tuned_epyc import cpulist
from tuned_epyc.cpulist import union

_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"

# An argument of QEMU with its value, and what it overrides. libvirt puts such arguments after its own, so they win.
_OVERRIDES = (
    (r"-cpu .*|-global \S*x86_64-cpu\..*", "the CPU model, with its caches and SMT"),
    (r"-smp .*|-(machine|M) (.*,)?smp(-cache)?\..*", "the count of vCPUs and their topology"),
    (r"-numa .*", "the NUMA cells"),
    (r"-(m|mem-path) .*|-(machine|M) (.*,)?memory-backend=.*", "the memory and its binding"),
)

REALTIME = ("fifo", "rr")


def overrides(root: Element) -> Iterator[str]:
    words = [re.sub("^--", "-", arg.get("value", "")) for arg in root.findall(f"{_QEMU}commandline/{_QEMU}arg")]
    for option, value in zip(words, words[1:]):
        for pattern, what in _OVERRIDES:
            if re.fullmatch(pattern, f"{option} {value}", re.DOTALL):
                yield f"{option} in <qemu:commandline> overrides {what}"


def vcpus_of(element: Element) -> FrozenSet[int]:
    return cpulist.parse(element.get("vcpus", ""))


def realtime_vcpus(root: Element) -> FrozenSet[int]:
    return union(vcpus_of(each) for each in root.findall("cputune/vcpusched") if each.get("scheduler") in REALTIME)


def allocations(root: Element) -> List[Element]:
    """The elements that give vCPUs a part of an L3, or of its memory bandwidth. Each names the L3 by the host's id."""
    return [*root.findall("cputune/cachetune"), *root.findall("cputune/memorytune")]


def faults(root: Element, vcpus: int) -> Iterator[Tuple[str, str]]:
    """The audit's faults that the file shows by itself, each with its kind."""
    yield from (("override", text) for text in overrides(root))
    for element in [*root.findall("cputune/vcpusched"), *allocations(root)]:
        if max(vcpus_of(element), default=0) >= vcpus:
            yield "stale", f"<{element.tag}> names vCPUs that the guest does not have"
    cells = len(root.findall("cpu/numa/cell"))
    for what, named in cell_references(root):
        if max(named, default=-1) >= cells:
            yield "stale", f"{what} names a NUMA cell that the guest does not have"


def unchecked(root: Element) -> Iterator[str]:
    """What the audit cannot judge."""
    for tag in sorted({element.tag for element in allocations(root)}):
        yield f"the ids in <{tag}> were not checked. Compare them with the L3 ids that `lscpu -e` shows for its CPUs."


def cell_references(root: Element) -> Iterator[Tuple[str, FrozenSet[int]]]:
    """The devices that are tied to NUMA cells of the guest, with those cells."""
    for tag, what in (("controller", "a PCI expander bus"), ("memory", "a <memory> device")):
        yield from ((what, cpulist.parse(node.text or "")) for node in root.findall(f"devices/{tag}/target/node"))
    for acpi in root.findall("devices/*/acpi[@nodeset]"):
        yield "<acpi nodeset>", cpulist.parse(acpi.attrib["nodeset"])


def number(text: str) -> int:
    """A part of a PCI address, which libvirt reads as C does."""
    return int(text, 16 if "x" in text else 10)


def bus_numbers(root: Element) -> Tuple[int, int]:
    """The highest index of a PCI bus, and the lowest number that an expander bus has in the guest."""
    used = [bus.get("index", "0") for bus in root.findall("devices/controller[@type='pci']")]
    used += [address.get("bus", "0") for address in root.findall("devices/*/address[@type='pci']")]
    taken = [target.attrib["busNr"] for target in root.findall("devices/controller/target[@busNr]")]
    return max(map(number, used), default=0), min(map(number, taken), default=256)


def holders(root: Element) -> List[Element]:
    """The devices that pass a PCI device of the host through."""
    found = [*root.findall("devices/hostdev[@type='pci']"), *root.findall("devices/interface[@type='hostdev']")]
    return [holder for holder in found if holder.find("source/address") is not None]


def passed_through(root: Element) -> Iterator[Tuple[str, Optional[Element]]]:
    """The host's address of each PCI device that is passed through, and the expander bus that it is behind."""
    buses = {int(bus.get("index", -1)): bus for bus in root.findall("devices/controller[@type='pci']")}
    for holder in holders(root):
        address = holder.findall("source/address")[0]
        parts = (number(address.get(key, "0")) for key in ("domain", "bus", "slot", "function"))
        yield "{:04x}:{:02x}:{:02x}.{:x}".format(*parts), _expander_above(holder, dict(buses))


def _expander_above(device: Optional[Element], buses: Dict[int, Element]) -> Optional[Element]:
    while device is not None and not device.get("model", "").endswith("expander-bus"):
        address = device.find("address")
        # Each bus is taken only once, so that a loop of buses ends.
        device = None if address is None else buses.pop(number(address.get("bus", "0")), None)
    return device
