"""A guest that is already defined, whichever hypervisor it belongs to."""

import re
from typing import FrozenSet, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors.wishes import NONE, Wishes
from tuned_epyc.machine.model import CpuSets

MAX_COUNT = cpulist.MAX_CPU + 1

_MOST_XAPIC_ID = 254


class Shape(NamedTuple):
    """QEMU gives each die an L3, and numbers vCPUs by thread, then core, die and socket."""

    sockets: int
    dies: int
    cores: int
    threads: int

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


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not 1 <= int(text) <= MAX_COUNT:
        raise UserError(f"{what} cannot be {quoted(text)}", f"Write a whole number from 1 to {MAX_COUNT:,}.")
    return int(text)
