"""A placed guest: its vCPU pins, its NUMA cells, and the topology that it sees."""

import functools
import math
from collections import Counter
from typing import Hashable, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.machine.model import CpuSets, Device
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.wishes import NONE, Wishes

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


class Cell(NamedTuple):
    node: int  # The host node that holds the cell's memory.
    vcpus: range
    memory: int
    distances: Tuple[int, ...]  # To each cell.


class Guest(NamedTuple):
    name: str
    pins: Tuple[int, ...]  # The host CPU of each vCPU.
    allowed: CpuSets  # Where each vCPU may run: its pin or, when floating, the guest's pins in that CCX.
    cpus: CpuSet  # Every CPU of the guest's cores, including siblings that have no vCPU.
    emulator: CpuSet  # For emulator and I/O threads; empty if the host has no CPU to spare.
    shape: Shape
    cells: Tuple[Cell, ...]
    page_bytes: Optional[int]
    whole_ccxs: bool  # Each guest die is a whole host CCX, so the host's cache layout can be passed through.
    floating: bool
    devices: Tuple[Device, ...]
    wishes: Wishes = NONE

    @property
    def memory(self) -> int:
        return sum(cell.memory for cell in self.cells)


def common_size(groups: Iterable[Hashable]) -> int:
    """The greatest common divisor of the groups' sizes. `groups` has one entry per member, naming its group."""
    return functools.reduce(math.gcd, Counter(groups).values())


def from_claims(pool: Pool, claims: Sequence[Claim], floating: bool) -> List[Guest]:
    left = pool.after(claims)
    return [_guest(left, claim, floating) for claim in claims]


def _guest(pool: Pool, claim: Claim, floating: bool) -> Guest:
    threads = claim.request.threads(pool.topology)
    vcpus = [(pool.slots[s], cpu) for s, cores in claim.parts for core in cores for cpu in sorted(core)[:threads]]
    pins = tuple(cpu for _, cpu in vcpus)
    own = frozenset(pins)
    per_die, per_socket = common_size(s.cpus for s, _ in vcpus), common_size((s.socket for s, _ in vcpus))
    told_threads = 1 if floating else threads
    return Guest(
        name=claim.request.name,
        pins=pins,
        allowed=tuple(slot.cpus & own if floating else frozenset([cpu]) for slot, cpu in vcpus),
        cpus=claim.cpus,
        emulator=claim.cpus - own or _emulator_cpus(pool, claim),
        shape=Shape(len(pins) // per_socket, per_socket // per_die, per_die // told_threads, told_threads),
        cells=_cells(pool, claim, [slot.zone for slot, _ in vcpus]),
        page_bytes=pool.page_bytes,
        whole_ccxs=not floating and all(len(ccx) == per_die for ccx in pool.topology.ccxs if ccx & own),
        floating=floating,
        devices=claim.request.devices,
    )


def _emulator_cpus(pool: Pool, claim: Claim) -> CpuSet:
    """The housekeeping CPUs nearest to the guest. If the host reserves none, a nearby core that no guest uses."""
    idle = [core for cores in pool.free for core in cores]
    near = union(pool.topology.nearest(pool.zones[zone].id, pool.reserved or union(idle)) for zone in claim.zones)
    return near if pool.reserved else next((core for core in reversed(idle) if core & near), near)


def _cells(pool: Pool, claim: Claim, zone_of_vcpu: List[int]) -> Tuple[Cell, ...]:
    nodes = [pool.zones[zone].node for zone in claim.zones]
    cells = []
    for zone, node in zip(claim.zones, nodes):
        first = zone_of_vcpu.index(zone)
        distances = tuple(pool.topology.distance(node, other) for other in nodes)
        vcpus = range(first, first + zone_of_vcpu.count(zone))
        cells.append(Cell(pool.zones[zone].id, vcpus, claim.cell_bytes, distances))
    return tuple(cells)
