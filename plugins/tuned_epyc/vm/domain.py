"""Reads a guest's pins, memory binding and topology from its libvirt domain XML."""

from typing import Dict, FrozenSet, List, NamedTuple, Optional, Tuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from tuned_epyc import cpulist, files, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.vm import dependents, request, wishes
from tuned_epyc.vm.guest import Shape
from tuned_epyc.vm.wishes import NONE, Wishes

LIMIT_MB = 4
NAMESPACE = "urn:tuned-profiles-epyc:guest"
MARK = f"{{{NAMESPACE}}}guest"  # Our element in <metadata>.

_MOST_LEVELS = 100
_ENCRYPTED_STATE = 0x4  # The bit of an SEV policy that makes it SEV-ES.

DUMP = "Save the domain with `virsh dumpxml --inactive --security-info NAME`."


class Bank(NamedTuple):
    """One NUMA cell of a guest. A guest without cells has a single bank, with all its vCPUs and memory."""

    vcpus: FrozenSet[int]
    memory: int
    nodes: FrozenSet[int]  # The host nodes that the memory is bound to; empty if it is not bound.
    distances: Tuple[Tuple[int, int], ...] = ()  # Pairs of a cell id and the distance to that cell.


class Domain(NamedTuple):
    name: str
    memory: int
    allowed: CpuSets  # The host CPUs of each vCPU; an empty set for a vCPU that is not pinned.
    emulator: CpuSet  # The host CPUs of those emulator and I/O threads that are pinned.
    emulator_pinned: bool  # The emulator and every I/O thread are pinned.
    shape: Shape
    banks: Tuple[Bank, ...]
    page_bytes: Optional[int]
    topoext: bool
    cache_passthrough: bool
    devices: Tuple[str, ...]  # PCI addresses.
    default_pages: bool = False  # <hugepages/> names no size, so the guest gets the host's default size.
    running: bool = False
    hypervisor: str = "libvirt"  # Or proxmox, or xen: the format of the guest's file.
    wishes: Wishes = NONE  # The marks in the file, and its mode of SEV.
    realtime_vcpus: FrozenSet[int] = frozenset()
    would_count_dies: bool = False  # The guest is Windows, and has not been shown dies on purpose.
    device_cells: Tuple[Tuple[str, int], ...] = ()  # The cell that an expander bus puts a device in.
    faults: Tuple[Tuple[str, str], ...] = ()  # The kind and message of each fault that the file shows by itself.
    unchecked: Tuple[str, ...] = ()  # What the audit cannot judge.

    @property
    def cpus(self) -> CpuSet:
        return union(self.allowed)


def read_text(path: str, what: str = "domain file") -> str:
    try:
        return files.read_limited(path, what, LIMIT_MB).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"the {what} {path} is not UTF-8 text", "Save it as UTF-8.") from None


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
    root = parse_xml(text, "domain", source, DUMP)
    try:
        return _domain(root)
    except UserError as error:
        raise error.at(source) from None
    except KeyError as error:
        raise UserError(f"{source}: an element lacks the attribute {error}", DUMP) from None
    except ValueError as error:
        raise UserError(f"{source}: a value is not valid ({error})", DUMP) from None


def _domain(root: Element) -> Domain:
    vcpus = request.number(root.findtext("vcpu", "1"), "<vcpu>")
    default = _cpus(root.find("vcpu"))
    pins = {int(pin.attrib["vcpu"]): _cpus(pin) for pin in root.findall("cputune/vcpupin")}
    io_pins = {int(pin.attrib["iothread"]): _cpus(pin) for pin in root.findall("cputune/iothreadpin")}
    helpers = [_cpus(root.find("cputune/emulatorpin")), *(io_pins.get(number) for number in iothread_ids(root))]
    banks = _banks(root, vcpus)
    if not root.findtext("name") or not sum(bank.memory for bank in banks):
        raise UserError("the domain needs a <name> and a <memory>", DUMP)
    # Refuse bad values now, since retuning will read them.
    for size in [*root.findall("memtune/hard_limit"), *root.findall("currentMemory")]:
        size_of(size.text or "0", size.get("unit"))
    dependents.bus_numbers(root)
    marks = next((mark.attrib for mark in root.findall("metadata/" + MARK)), {})
    devices = list(dependents.passed_through(root))
    cells = {address: bus.findtext("target/node") for address, bus in devices if bus is not None}
    return Domain(
        name=root.findtext("name", ""),
        memory=sum(bank.memory for bank in banks),
        allowed=tuple(pins.get(vcpu, default) for vcpu in range(vcpus)),
        emulator=union(cpus or default for cpus in helpers),
        emulator_pinned=all(cpus or default for cpus in helpers),
        shape=_shape(root.find("cpu/topology"), vcpus),
        banks=banks,
        page_bytes=_page_bytes(root),
        topoext=any(f.get("policy", "require") in ("require", "force") for f in root.findall("cpu/*[@name='topoext']")),
        cache_passthrough=root.find("cpu/cache[@mode='passthrough']") is not None,
        devices=tuple(address for address, _ in devices),
        default_pages=any(pages.find("page") is None for pages in root.findall("memoryBacking/hugepages")),
        wishes=wishes.parse(marks)._replace(sev=sev_mode(root)),
        realtime_vcpus=dependents.realtime_vcpus(root) & frozenset(range(vcpus)),
        would_count_dies=is_windows(root) and "dies" not in marks,
        device_cells=tuple((address, int(cell)) for address, cell in cells.items() if cell),
        faults=tuple(dependents.faults(root, vcpus)),
        unchecked=tuple(dependents.unchecked(root)),
    )


def is_windows(root: Element) -> bool:
    """virt-install names the guest's system in <metadata>, and gives only Windows the Hyper-V features."""
    named = any("microsoft.com/win" in each.get("id", "") for each in root.findall("metadata/*/*"))
    return named or root.find("features/hyperv") is not None


def sev_mode(root: Element) -> str:
    if root.find("launchSecurity[@type='sev-snp']") is not None:
        return "snp"
    for security in root.findall("launchSecurity[@type='sev']"):
        return "sev-es" if int(security.findtext("policy") or "0", 16) & _ENCRYPTED_STATE else "sev"
    return "off"


def iothread_ids(root: Element) -> List[int]:
    """The ids of all I/O threads. libvirt gives the lowest free ids to threads that <iothreadids> does not list."""
    named = [int(thread.attrib["id"]) for thread in root.findall("iothreadids/iothread")]
    count = min(int(root.findtext("iothreads", "0")), request.MAX_COUNT)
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
    count: Dict[str, int] = {key: request.number(topology.get(key, "1"), key) for key in (*Shape._fields, "clusters")}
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
            bound.get(number, everywhere),
            tuple((int(s.attrib["id"]), int(s.attrib["value"])) for s in cell.findall("distances/sibling")),
        )
        for number, cell in sorted(cells.items())
    )


def _page_bytes(root: Element) -> Optional[int]:
    if root.find("memoryBacking/hugepages") is None:
        return None
    pages = root.findall("memoryBacking/hugepages/page")
    return max([2 * units.MIB, *(size_of(page.attrib["size"], page.get("unit")) for page in pages)])
