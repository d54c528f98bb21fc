"""Reads a guest's size, pins and devices from its xl.cfg, as xl_parse.c does."""

import re
from typing import Any, Iterator, List, NamedTuple, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors import domain, wishes
from tuned_epyc.hypervisors.devices import functions
from tuned_epyc.hypervisors.domain import Bank, Domain, HypervisorName, Shape
from tuned_epyc.hypervisors.xen_file import File
from tuned_epyc.machine.model import CpuSets, Topology
from tuned_epyc.machine.zones import zones_of

POOL_PREFIX = "epyc-node"
MOST_HVM_VCPUS = 128  # Xen's HVM_MAX_VCPUS, which also holds for PVH.

_PCI = re.compile(r"(?:^|(?:^|,)bdf=)(?:([0-9a-f]{1,4}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7*])(?:$|[@,])", re.I)
_CELL = 'Write each cell as ["pnode=0", "size=1024", "vcpus=0-3", "vdistances=10,32"].'


class Size(NamedTuple):
    """A guest can start with fewer vCPUs, or less memory, than it may later grow to."""

    start: int
    most: int


def string(value: Any) -> str:
    if not isinstance(value, str):
        raise UserError("a list is not allowed here", "Write a number or a string.")
    return value


def _list(value: Any) -> List[Any]:
    if not isinstance(value, list):
        raise UserError(f"{quoted(value)} is not a list", "Put it in square brackets.")
    return value


def number(value: Any) -> int:
    text = string(value).strip()
    for pattern, base in (("0[0-7]{0,12}", 8), ("0x[0-9a-fA-F]{1,10}", 16), ("[1-9][0-9]{0,11}", 10)):
        if re.fullmatch(pattern, text):
            return int(text, base)
    raise UserError(f"{quoted(text)} is not a number", "Write a whole number, without a unit. Memory is in MiB.")


def _count(value: Any) -> int:
    """xl takes a count of 0 as no count at all."""
    return number(value) and domain.number(str(number(value)), "the count")


def _range(text: str) -> CpuSet:
    if not re.fullmatch(r" *[0-9]+(-[0-9]+)?", text):
        raise UserError(f"{quoted(text)} is not a number or a range", "Write a list such as 0-3,8.")
    return cpulist.parse(text)


def _cpus(text: str, topology: Topology) -> CpuSet:
    """xl applies the items in order, so a later item can bring back a CPU that ^ took out."""
    cpus = NO_CPUS
    for item in filter(None, text.split(",")):
        word, by_node = re.subn("^nodes?:", "", item[1:] if item[0] == "^" else item)
        part = topology.online if word == "all" else _range(word)
        if by_node and word != "all":
            _require_nodes(part, topology)
            part = union(node.cpus for node in topology.nodes if node.id in part)
        cpus = cpus - part if item[0] == "^" else cpus | part
    if not cpus:
        raise UserError(f"{quoted(text)} leaves no CPU", "Write a list such as 8-15,^9, or node:1, or all.")
    return cpus


def _require_nodes(nodes: CpuSet, topology: Topology) -> None:
    absent = nodes - {node.id for node in topology.nodes}
    if absent:
        raise UserError(f"the host has no node {min(absent)}", "Check the number, and give that host's --topology.")


def affinity(file: File, key: str, vcpus: int, topology: Topology) -> CpuSets:
    """The CPUs of each vCPU. A string is for every vCPU; a short list leaves the last vCPUs with an empty set."""

    def read(value: Any) -> List[CpuSet]:
        if isinstance(value, str):
            return [_cpus(value, topology)] * vcpus
        return [_cpus(string(item), topology) for item in value[:vcpus]]

    found: List[CpuSet] = file.get(key, read, [])
    return tuple(found + [NO_CPUS] * (vcpus - len(found)))


def _cell(value: Any) -> Bank:
    options = {key.strip(): text for key, _, text in (string(item).partition("=") for item in _list(value))}
    for key in ("pnode", "size", "vcpus"):
        if key not in options:
            raise UserError(f"a cell has no {key}", _CELL)
    vcpus = union(_range(item.strip()) for item in options["vcpus"].split(",") if item.strip())
    distances = [number(item) for item in options.get("vdistances", "").split(",") if item.strip()]
    node = _range(str(number(options["pnode"])))
    return Bank(vcpus, number(options["size"]) * units.MIB, node, tuple(enumerate(distances)))


def cells(file: File) -> Tuple[Bank, ...]:
    return file.get("vnuma", lambda value: tuple(map(_cell, _list(value))), ())


def vcpus(file: File) -> Size:
    start = file.get("vcpus", _count, 0) or 1
    return _size(file, "vcpus", start, file.get("maxvcpus", _count, 0), len(union(c.vcpus for c in cells(file))))


def memory(file: File) -> Size:
    """In MiB."""
    in_cells = sum(cell.memory for cell in cells(file)) // units.MIB
    return _size(file, "memory", file.get("memory", number, 0), file.get("maxmem", number, 0), in_cells)


def _size(file: File, key: str, start: int, limit: int, in_cells: int) -> Size:
    most = limit or in_cells or start
    if in_cells and in_cells != most:
        problem = f"the cells add up to {in_cells}, but the maximum for {key} is {most}"
        raise UserError(problem, "Make them equal, or remove the maximum.").at(file.place_of("vnuma"))
    if start > most:
        problem = f"{start} is more than the guest's maximum of {most}"
        raise UserError(problem, "Lower it, or raise maxvcpus, maxmem or vnuma.").at(file.place_of(key))
    return Size(start or most, most)


def pci(file: File) -> List[str]:
    return file.get("pci", lambda value: [string(item).strip() for item in _list(value)], [])


def is_named(device: str) -> bool:
    """Whether an item of `pci` uses a name from `xl pci-assignable-add -n`, which only the running host knows."""
    return any(option.startswith("name=") for option in device.split(","))


def devices(file: File, topology: Topology) -> Iterator[str]:
    for item in pci(file):
        match = _PCI.search(item)
        if match:
            card = "{:04x}:{:02x}:{:02x}".format(*(int(part or "0", 16) for part in match.groups()[:3]))
            yield from functions(topology, card) if match.group(4) == "*" else [f"{card}.{match.group(4)}"]
        elif not is_named(item):
            fix = "Write an address from `lspci -D`, such as 0000:c1:00.0."
            raise UserError(f"{quoted(item)} names no device", fix).at(file.place_of("pci"))


def kind(file: File) -> str:
    """pv, pvh or hvm. The key `builder` is the older way to ask for hvm."""
    return file.get("type", string, "hvm" if file.get("builder", string, "") == "hvm" else "pv").lower()


def pool(file: File) -> str:
    return file.get("pool", string, "Pool-0")


def in_our_pool(file: File) -> bool:
    return bool(re.fullmatch(POOL_PREFIX + "[0-9]+", pool(file)))


def in_foreign_pool(file: File) -> bool:
    """Whether the guest is in a cpupool that the administrator made."""
    return pool(file) not in ("Pool-0", "0") and not in_our_pool(file)


def parse(text: str, source: str, topology: Topology) -> Domain:
    file = File(text, source)
    name, count, size = file.get("name", string, ""), vcpus(file).most, memory(file).most * units.MIB
    if not name or not size:
        raise UserError(f"{source}: the guest needs a name and a memory", 'Add name = "NAME" and memory = MIB.')
    kind(file)  # Refuse a bad type now, since retuning will read it.
    hard, soft = (affinity(file, key, count, topology) for key in ("cpus", "cpus_soft"))
    banks = cells(file) or (Bank(frozenset(range(count)), size, _memory_nodes(hard, soft, topology)),)
    if union(bank.vcpus for bank in banks) != frozenset(range(count)):
        raise UserError(f"the cells do not hold vCPUs 0 to {count - 1}", _CELL).at(file.place_of("vnuma"))
    return Domain(
        hypervisor=HypervisorName.XEN,
        name=name,
        memory=size,
        # Our cpupools hold only the CPUs of shared guests, so there the soft affinity stands for the pins.
        allowed=soft if in_our_pool(file) and not any(hard) else hard,
        shape=Shape(1, 1, count, 1),
        banks=banks,
        devices=tuple(devices(file, topology)),
        wishes=file.comments(wishes.is_comment, wishes.from_comment),
        unplugged=count - vcpus(file).start,
    )


def _memory_nodes(hard: CpuSets, soft: CpuSets, topology: Topology) -> CpuSet:
    """Xen takes memory from the nodes where hard and soft affinity meet or, if they do not, those of the hard one."""
    may, prefers = (union(cpus or topology.online for cpus in set(sets)) for sets in (hard, soft))
    cpus = may & prefers or may
    return NO_CPUS if cpus >= topology.online else frozenset(z.id for z in zones_of(topology) if z.cpus & cpus)
