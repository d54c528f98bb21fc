"""Reads a guest's pins, memory binding and topology from its libvirt domain XML."""

import re
from typing import Dict, FrozenSet, Iterator, List, Optional, Tuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors import wishes
from tuned_epyc.hypervisors.domain import MAX_COUNT, Bank, Domain, HypervisorName, Shape, number
from tuned_epyc.planning.settings import Sev

NAMESPACE = "urn:tuned-profiles-epyc:guest"
MARK = f"{{{NAMESPACE}}}guest"  # Our element in <metadata>.
# libvirt keeps one element for each namespace, and release 1.5.0 refuses an attribute of MARK that it does not know.
ADOPTED_NAMESPACE = "urn:tuned-profiles-epyc:adopted"
ADOPTED = f"{{{ADOPTED_NAMESPACE}}}adopted"

_MOST_LEVELS = 100
_ENCRYPTED_STATE = 0x4  # The bit of an SEV policy that makes it SEV-ES.

DUMP = "Save the domain with `virsh dumpxml --inactive --security-info NAME`."


_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"

# An argument of QEMU with its value, and what it overrides. libvirt puts such arguments after its own, so they win.
_OVERRIDES = (
    (r"-cpu .*|-global \S*x86_64-cpu\..*", "the CPU model, with its caches and SMT"),
    (r"-smp .*|-(machine|M) (.*,)?smp(-cache)?\..*", "the count of vCPUs and their topology"),
    (r"-numa .*", "the NUMA cells"),
    (r"-(m|mem-path) .*|-(machine|M) (.*,)?memory-backend=.*", "the memory and its binding"),
)

# libvirt spells out the model and the features of a running guest, so those cannot be compared with its definition.
_CPU_TRAITS = (
    "cpu[@mode='host-passthrough']",
    "cpu/cache",
    "features/kvm/hint-dedicated[@state='on']",
    "features/kvm/poll-control[@state='on']",
)

REALTIME = ("fifo", "rr")


def parse_xml(text: str, tag: str, source: str, fix: str) -> Element:
    """Refuses entity declarations: libvirt never writes any, and expanding them can exhaust memory."""
    try:
        if "<!ENTITY" in text:
            raise ParseError("it declares entities")
        root = fromstring(text.lstrip())
    except ParseError as error:
        raise UserError(f"{source} is not valid XML: {error}", fix) from None
    if root.tag != tag:
        raise UserError(f"{source} holds {quoted(root.tag)}, not a libvirt <{tag}>", fix)
    level = [root]
    for _ in range(_MOST_LEVELS):
        level = [child for element in level for child in element]
    if level:
        raise UserError(f"{source} nests its elements more than {_MOST_LEVELS} deep", "Flatten its <metadata>.")
    return root


def parse(text: str, source: str) -> Domain:
    return _checked(parse_xml(text, "domain", source, DUMP), source)


def parse_status(text: str, source: str) -> Domain:
    """A running guest, from the file in which libvirt keeps its state."""
    root = parse_xml(text, "domstatus", source, "Restart the guest.").find("domain")
    return _checked(Element("domain") if root is None else root, source)._replace(running=True)


def _checked(root: Element, source: str) -> Domain:
    try:
        return _domain(root)
    except UserError as error:
        raise error.at(source) from None
    except KeyError as error:
        raise UserError(f"{source}: an element lacks the attribute {error}", DUMP) from None
    except ValueError as error:
        raise UserError(f"{source}: a value is not valid ({error})", DUMP) from None


def _domain(root: Element) -> Domain:
    vcpus = number(root.findtext("vcpu", "1"), "<vcpu>")
    default = _cpus(root.find("vcpu"))
    pins = {int(pin.attrib["vcpu"]): _cpus(pin) for pin in root.findall("cputune/vcpupin")}
    io_pins = {int(pin.attrib["iothread"]): _cpus(pin) for pin in root.findall("cputune/iothreadpin")}
    helpers = [_cpus(root.find("cputune/emulatorpin")), *(io_pins.get(thread) for thread in iothread_ids(root))]
    banks = _banks(root, vcpus)
    if not root.findtext("name") or not sum(bank.memory for bank in banks):
        raise UserError("the domain needs a <name> and a <memory>", DUMP)
    # Refuse bad values now, since retuning will read them.
    for size in [*root.findall("memtune/hard_limit"), *root.findall("currentMemory")]:
        size_of(size.text or "0", size.get("unit"))
    bus_numbers(root)
    marks = next((mark.attrib for mark in root.findall("metadata/" + MARK)), {})
    devices = list(passed_through(root))
    cells = {address: bus.findtext("target/node") for address, _, bus in devices if bus is not None}
    realtime = [each for each in root.findall("cputune/vcpusched") if each.get("scheduler") in REALTIME]
    pages = (size_of(page.attrib["size"], page.get("unit")) for page in root.findall("memoryBacking/hugepages/page"))
    return Domain(
        hypervisor=HypervisorName.LIBVIRT,
        name=root.findtext("name", ""),
        memory=sum(bank.memory for bank in banks),
        allowed=tuple(pins.get(vcpu, default) for vcpu in range(vcpus)),
        unplugged=vcpus - min((int(each.attrib["current"]) for each in root.findall("vcpu[@current]")), default=vcpus),
        is_adopted=root.find("metadata/" + ADOPTED) is not None,
        cpu_traits=tuple(path for path in _CPU_TRAITS if root.find(path) is not None),
        emulator=union(cpus or default for cpus in helpers),
        emulator_pinned=all(cpus or default for cpus in helpers),
        shape=_shape(root.find("cpu/topology"), vcpus),
        banks=banks,
        page_bytes=None if root.find("memoryBacking/hugepages") is None else max([2 * units.MIB, *pages]),
        topoext=any(f.get("policy", "require") in ("require", "force") for f in root.findall("cpu/*[@name='topoext']")),
        cache_passthrough=root.find("cpu/cache[@mode='passthrough']") is not None,
        devices=tuple(address for address, _, _ in devices),
        default_pages=any(pages.find("page") is None for pages in root.findall("memoryBacking/hugepages")),
        wishes=wishes.parse(marks)._replace(sev=_sev(root)),
        realtime_vcpus=union(map(vcpus_of, realtime)) & frozenset(range(vcpus)),
        would_count_dies=is_windows(root) and "dies" not in marks,
        device_cells=tuple((address, int(cell)) for address, cell in cells.items() if cell),
        overrides=tuple(_overrides(root)),
        stale=tuple(_stale(root, vcpus)),
        unchecked=tuple(_unchecked(root)),
    )


def is_windows(root: Element) -> bool:
    """virt-install names the guest's system in <metadata>, and gives only Windows the Hyper-V features."""
    named = any("microsoft.com/win" in each.get("id", "") for each in root.findall("metadata/*/*"))
    return named or root.find("features/hyperv") is not None


def _sev(root: Element) -> Sev:
    if root.find("launchSecurity[@type='sev-snp']") is not None:
        return Sev.SNP
    for security in root.findall("launchSecurity[@type='sev']"):
        return Sev.ES if int(security.findtext("policy") or "0", 16) & _ENCRYPTED_STATE else Sev.SEV
    return Sev.OFF


def iothread_ids(root: Element) -> List[int]:
    """The ids of all I/O threads. libvirt gives the lowest free ids to threads that <iothreadids> does not list."""
    named = [int(thread.attrib["id"]) for thread in root.findall("iothreadids/iothread")]
    count = min(int(root.findtext("iothreads", "0")), MAX_COUNT)
    return sorted(named + sorted(set(range(1, count + 1)) - set(named))[: max(count - len(named), 0)])


def _cpus(element: Optional[Element], attribute: str = "cpuset") -> CpuSet:
    return NO_CPUS if element is None else cpulist.parse(element.get(attribute, ""))


def size_of(amount: str, unit: Optional[str]) -> int:
    """In bytes. libvirt, unlike the kernel, reads KB and MB as powers of 1,000."""
    name = (unit or "KiB").lower()
    if name in ("b", "byte", "bytes"):
        return int(amount)
    if name[0] not in "kmgtpe" or name[1:] not in ("", "b", "ib"):
        raise ValueError(f"unit {name!r}")
    scale: int = (1000 if name[1:] == "b" else 1024) ** ("kmgtpe".index(name[0]) + 1)
    return int(amount) * scale


def _shape(topology: Optional[Element], vcpus: int) -> Shape:
    if topology is None:
        return Shape(vcpus, 1, 1, 1)
    count: Dict[str, int] = {key: number(topology.get(key, "1"), key) for key in (*Shape._fields, "clusters")}
    return Shape(count["sockets"], count["dies"], count["cores"] * count["clusters"], count["threads"])


def _banks(root: Element, vcpus: int) -> Tuple[Bank, ...]:
    everywhere = _cpus(root.find("numatune/memory"), "nodeset")
    bound = {int(node.attrib["cellid"]): _cpus(node, "nodeset") for node in root.findall("numatune/memnode")}
    cells = {int(cell.get("id", place)): cell for place, cell in enumerate(root.findall("cpu/numa/cell"))}
    if not cells:
        memory = root.find("memory")
        size = 0 if memory is None else size_of(memory.text or "", memory.get("unit"))
        return (Bank(frozenset(range(vcpus)), max(size, 0), everywhere),)
    return tuple(
        Bank(
            _cpus(cell, "cpus") & frozenset(range(vcpus)),
            max(size_of(cell.attrib["memory"], cell.get("unit")), 0),
            bound.get(cell_id, everywhere),
            tuple((int(s.attrib["id"]), int(s.attrib["value"])) for s in cell.findall("distances/sibling")),
        )
        for cell_id, cell in sorted(cells.items())
    )


def _overrides(root: Element) -> Iterator[str]:
    words = [re.sub("^--", "-", arg.get("value", "")) for arg in root.findall(f"{_QEMU}commandline/{_QEMU}arg")]
    for option, value in zip(words, words[1:]):
        for pattern, what in _OVERRIDES:
            if re.fullmatch(pattern, f"{option} {value}", re.DOTALL):
                yield f"{option} in <qemu:commandline> overrides {what}"


def vcpus_of(element: Element) -> FrozenSet[int]:
    return cpulist.parse(element.get("vcpus", ""))


def allocations(root: Element) -> List[Element]:
    """The elements that give vCPUs a part of an L3, or of its memory bandwidth. Each names the L3 by the host's id."""
    return [*root.findall("cputune/cachetune"), *root.findall("cputune/memorytune")]


def _stale(root: Element, vcpus: int) -> Iterator[str]:
    for element in [*root.findall("cputune/vcpusched"), *allocations(root)]:
        if max(vcpus_of(element), default=0) >= vcpus:
            yield f"<{element.tag}> names vCPUs that the guest does not have"
    cells = len(root.findall("cpu/numa/cell"))
    for what, named in _cell_references(root):
        if max(named, default=-1) >= cells:
            yield f"{what} names a NUMA cell that the guest does not have"


def _unchecked(root: Element) -> Iterator[str]:
    for tag in sorted({element.tag for element in allocations(root)}):
        yield f"the ids in <{tag}> were not checked. Compare them with the L3 ids that `lscpu -e` shows for its CPUs."


def _cell_references(root: Element) -> Iterator[Tuple[str, FrozenSet[int]]]:
    """The devices that are tied to NUMA cells of the guest, with those cells."""
    for tag, what in (("controller", "a PCI expander bus"), ("memory", "a <memory> device")):
        yield from ((what, cpulist.parse(node.text or "")) for node in root.findall(f"devices/{tag}/target/node"))
    for acpi in root.findall("devices/*/acpi[@nodeset]"):
        yield "<acpi nodeset>", cpulist.parse(acpi.attrib["nodeset"])


def _pci_number(text: str) -> int:
    """A part of a PCI address, which libvirt reads as C does."""
    return int(text, 16 if "x" in text else 10)


def bus_numbers(root: Element) -> Tuple[int, int]:
    """The highest index of a PCI bus, and the lowest number that an expander bus has in the guest."""
    used = [bus.get("index", "0") for bus in root.findall("devices/controller[@type='pci']")]
    used += [address.get("bus", "0") for address in root.findall("devices/*/address[@type='pci']")]
    taken = [target.attrib["busNr"] for target in root.findall("devices/controller/target[@busNr]")]
    return max(map(_pci_number, used), default=0), min(map(_pci_number, taken), default=256)


def passed_through(root: Element) -> Iterator[Tuple[str, Element, Optional[Element]]]:
    """For each PCI device that is passed through: its address on the host, its element, and its expander bus."""
    buses = {int(bus.get("index", -1)): bus for bus in root.findall("devices/controller[@type='pci']")}
    for holder in [*root.findall("devices/hostdev[@type='pci']"), *root.findall("devices/interface[@type='hostdev']")]:
        address = holder.find("source/address")
        if address is not None:
            parts = (_pci_number(address.get(key, "0")) for key in ("domain", "bus", "slot", "function"))
            yield "{:04x}:{:02x}:{:02x}.{:x}".format(*parts), holder, _expander_above(holder, dict(buses))


def _expander_above(device: Optional[Element], buses: Dict[int, Element]) -> Optional[Element]:
    while device is not None and not device.get("model", "").endswith("expander-bus"):
        address = device.find("address")
        # Each bus is taken only once, so that a loop of buses ends.
        device = None if address is None else buses.pop(_pci_number(address.get("bus", "0")), None)
    return device
