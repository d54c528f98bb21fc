"""A guest that is already defined, whichever hypervisor it belongs to."""

import re
from typing import FrozenSet, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors.wishes import Wishes
from tuned_epyc.machine.model import CpuSets, Topology
from tuned_epyc.words import Word

MAX_COUNT = cpulist.MAX_CPU + 1

_MOST_XAPIC_ID = 254


class HypervisorName(Word):
    LIBVIRT = "libvirt"
    QEMU = "qemu"
    PROXMOX = "proxmox"
    NOVA = "nova"
    XEN = "xen"


class Shape(NamedTuple):
    """QEMU gives each die an L3, and numbers vCPUs by thread, then core, die and socket."""

    sockets: int
    dies: int
    cores: int
    threads: int

    @property
    def in_words(self) -> str:
        return " x ".join(units.count(count, key[:-1]) for key, count in self._asdict().items())

    @property
    def needs_x2apic(self) -> bool:
        """Each level takes whole bits of the APIC id, so ids can exceed 254 with far fewer vCPUs than that."""
        highest = 0
        for count in self:
            highest = highest << (count - 1).bit_length() | (count - 1)
        return highest > _MOST_XAPIC_ID


class Bank(NamedTuple):
    """One NUMA cell of a guest. A guest without cells has a single bank, with all its vCPUs and memory."""

    vcpus: FrozenSet[int]
    memory: int
    nodes: FrozenSet[int]  # The host nodes that the memory is bound to; empty if it is not bound.
    distances: Tuple[Tuple[int, int], ...] = ()  # Pairs of a cell id and the distance to that cell.


class Domain(NamedTuple):
    hypervisor: HypervisorName
    name: str
    memory: int
    allowed: CpuSets  # The host CPUs of each vCPU; an empty set for a vCPU that is not pinned.
    shape: Shape
    banks: Tuple[Bank, ...]
    devices: Tuple[str, ...]  # PCI addresses.
    wishes: Wishes  # The marks in the file, and its mode of SEV.
    page_bytes: Optional[int] = None
    running: bool = False
    unplugged: int = 0  # How many of the vCPUs the guest starts without.
    is_adopted: bool = False  # `vm --apply` has marked the guest, so our hooks may place it again.
    is_container: bool = False  # It only holds its CPUs. We never place it.
    cpu_traits: Tuple[str, ...] = ()  # What a retune may change of the guest's CPU, apart from its topology.
    # Only libvirt's XML can express the rest.
    emulator: CpuSet = NO_CPUS  # The host CPUs of those emulator and I/O threads that are pinned.
    emulator_pinned: bool = True  # The emulator and every I/O thread are pinned.
    topoext: bool = False
    cache_passthrough: bool = False
    default_pages: bool = False  # <hugepages/> names no size, so the guest gets the host's default size.
    realtime_vcpus: FrozenSet[int] = frozenset()
    would_count_dies: bool = False  # The guest is Windows, and its owner has not asked to show it dies.
    device_cells: Tuple[Tuple[str, int], ...] = ()  # The cell that an expander bus puts a device in.
    overrides: Tuple[str, ...] = ()  # A sentence for each argument of QEMU that undoes a part of the placement.
    stale: Tuple[str, ...] = ()  # A sentence for each element that names a vCPU or a cell which the guest lacks.
    unchecked: Tuple[str, ...] = ()  # A sentence for each setting that the audit cannot judge.

    @property
    def cpus(self) -> CpuSet:
        return union(self.allowed)

    @property
    def view(self) -> object:
        """What the guest sees of its placement."""
        cells = [bank._replace(nodes=frozenset()) for bank in self.banks]
        return self.shape, len(self.allowed), cells, self.cache_passthrough

    @property
    def set_at_start(self) -> object:
        """What a running guest keeps, whatever its definition says by now."""
        return self.view, self.banks, self.page_bytes, self.cpu_traits

    def cpus_of(self, bank: Bank) -> CpuSet:
        return union(self.allowed[vcpu] for vcpu in bank.vcpus)

    def is_pinned(self, topology: Topology) -> bool:
        """A vCPU that may use every CPU counts as unpinned, because that is how `virsh vcpupin` undoes a pin.
        A shared guest may have been given every CPU on purpose."""
        online = topology.online
        return all(cpus and (self.wishes.is_shared or not cpus >= online) for cpus in self.allowed)


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not 1 <= int(text) <= MAX_COUNT:
        raise UserError(f"{what} cannot be {quoted(text)}", f"Write a whole number from 1 to {MAX_COUNT:,}.")
    return int(text)
