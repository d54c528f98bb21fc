"""A placed guest: its vCPU pins, its NUMA cells, and the topology that it sees."""

from collections import Counter
from typing import Dict, FrozenSet, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain, Shape
from tuned_epyc.hypervisors.wishes import Mode, Wishes
from tuned_epyc.machine.allocation import Slot
from tuned_epyc.machine.model import CpuSets, Device, Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.vm import memory
from tuned_epyc.vm.pool import Claim, Pool


class Cell(NamedTuple):
    node: int  # The host node that holds the cell's memory.
    vcpus: Sequence[int]
    memory: int
    distances: Tuple[int, ...]  # To each cell.


class Guest(NamedTuple):
    name: str
    pins: Tuple[int, ...]  # The host CPU of each vCPU; only nominal unless the mode is pinned.
    allowed: CpuSets  # Where each vCPU may run: its pin, the guest's pins in that CCX, or all the CPUs that it shares.
    cpus: CpuSet  # Every CPU of the guest's cores, including siblings that have no vCPU.
    emulator: CpuSet  # For emulator and I/O threads; empty if the host has no CPU to spare.
    shape: Shape
    cells: Tuple[Cell, ...]
    whole_ccxs: bool  # Each guest die is a whole host CCX, so the host's cache layout can be passed through.
    devices: Tuple[Device, ...]
    wishes: Wishes

    @property
    def page_bytes(self) -> Optional[int]:
        return self.wishes.page_size

    @property
    def floating(self) -> bool:
        """Also true for a shared guest."""
        return self.wishes.mode != Mode.PINNED

    @property
    def memory(self) -> int:
        return sum(cell.memory for cell in self.cells)

    @property
    def device_cells(self) -> Dict[str, int]:
        """The cell of each device that is nearer to some cells than to others."""
        near = {
            device.address: [n for n, cell in enumerate(self.cells) if self.pins[cell.vcpus[0]] in device.cpus]
            for device in self.devices
        }
        return {address: cells[0] for address, cells in near.items() if 0 < len(cells) < len(self.cells)}


def from_claims(pool: Pool, claims: Sequence[Claim]) -> List[Guest]:
    left = pool.after(claims)
    return [_guest(left, claim) for claim in claims]


def _guest(pool: Pool, claim: Claim) -> Guest:
    request, wishes = claim.request, claim.request.wishes
    threads = pool.topology.threads_per_core if wishes.is_shared else request.threads(pool.topology)
    vcpus = [(pool.slots[s], cpu) for s, cores in claim.parts for core in cores for cpu in sorted(core)[:threads]]
    slots, pins = zip(*vcpus[: request.vcpus])
    own, floating = frozenset(pins), wishes.mode != Mode.PINNED
    if wishes.is_shared:
        shape, allowed = Shape(1, 1, len(pins), 1), (claim.cpus,) * len(pins)
    else:
        shape = _shape(slots, 1 if floating else threads, wishes.dies)
        allowed = tuple(slot.cpus & own if floating else frozenset([cpu]) for slot, cpu in vcpus)
    return Guest(
        name=request.name,
        pins=pins,
        allowed=allowed,
        cpus=claim.cpus,
        emulator=emulator_cpus(pool, union(allowed), bool(wishes.threads)),
        shape=shape,
        cells=_cells(pool, claim, [slot.zone for slot in slots]),
        whole_ccxs=not floating and all(s.ccx <= own and len(s.ccx) == shape.cores * threads for s in slots),
        devices=request.devices,
        wishes=wishes,
    )


def _shape(slots: Sequence[Slot], threads: int, with_dies: bool) -> Shape:
    """`slots` has an entry for each vCPU. All sockets of a guest must have one size, and so must all dies.

    If the CCXs hold unequal shares, a die stands for a cell, because Linux complains of an L3 that spans nodes.
    """
    ccxs = len({slot.ccx for slot in slots})
    sockets = _equal_groups(slot.socket for slot in slots)
    sockets = sockets if 0 < sockets <= ccxs else 1
    options = [_equal_groups(slot.cpus for slot in slots), _equal_groups(slot.zone for slot in slots)]
    dies = next((count for count in options if with_dies and 0 < count <= ccxs and count % sockets == 0), sockets)
    return Shape(sockets, dies // sockets, len(slots) // dies // threads, threads)


def _equal_groups(members: Iterable[Hashable]) -> int:
    """How many groups there are, or 0 if their sizes differ. Each of the `members` names its group."""
    sizes = Counter(members).values()
    return len(sizes) if len(set(sizes)) == 1 else 0


def emulator_cpus(pool: Pool, vcpus: CpuSet, idles_siblings: bool) -> CpuSet:
    """The unused siblings of the vCPUs, or else the nearest housekeeping CPUs. If the host reserves none, a nearby
    core that no guest uses. Whoever asks for one thread on each core wants the siblings idle."""
    topology = pool.topology
    spare = NO_CPUS if idles_siblings and pool.reserved else topology.whole_cores(vcpus) - vcpus
    idle = [core for cores in pool.free for core in cores if not pool.reserved and core.isdisjoint(vcpus)]
    near = union(topology.nearest(zone.id, pool.reserved or union(idle)) for zone in pool.zones if zone.cpus & vcpus)
    return spare or next((core for core in reversed(idle) if core & near), near)


def _cells(pool: Pool, claim: Claim, zone_of_vcpu: List[int]) -> Tuple[Cell, ...]:
    nodes = [pool.zones[zone].node for zone in claim.zones]
    cells = []
    for zone, node in zip(claim.zones, nodes):
        first = zone_of_vcpu.index(zone)
        distances = tuple(pool.topology.distance(node, other) for other in nodes)
        vcpus = range(first, first + zone_of_vcpu.count(zone))
        cells.append(Cell(pool.zones[zone].id, vcpus, claim.cell_bytes, distances))
    return tuple(cells)


def of_domain(topology: Topology, domain: Domain) -> Guest:
    """A pinned guest as its definition has it. A cell that spans nodes counts as one cell for each."""
    pins = tuple(sorted(cpus)[vcpu % len(cpus)] for vcpu, cpus in enumerate(domain.allowed))
    cells, zones = [], {zone.id: zone for zone in zones_of(topology)}
    for bank in domain.banks:
        nodes, told = memory.nodes_of(topology, domain, bank), tuple(distance for _, distance in bank.distances)
        for node in sorted(nodes & zones.keys()):
            vcpus = [vcpu for vcpu in sorted(bank.vcpus) if len(nodes) == 1 or pins[vcpu] in zones[node].cpus]
            cells.append(Cell(node, vcpus, bank.memory // len(nodes), told))
    return Guest(
        name=domain.name,
        pins=pins,
        allowed=domain.allowed,
        cpus=topology.whole_cores(domain.cpus),
        emulator=domain.emulator,
        shape=domain.shape,
        cells=tuple(cells),
        whole_ccxs=domain.cache_passthrough,
        devices=devices.known(topology, domain.devices),
        wishes=domain.wishes._replace(page_size=domain.page_bytes),
    )


def is_renumbering(topology: Topology, old: Domain, allowed: CpuSets, cells: Iterable[Iterable[int]]) -> bool:
    """Whether `allowed` only deals out the same cores and CCXs in another order. The old pins can then stay."""

    def groups(pins: CpuSets, parts: CpuSets) -> Set[FrozenSet[int]]:
        used = (part for part in parts if not part.isdisjoint(cpus))
        return {frozenset(vcpu for vcpu, own in enumerate(pins) if not own.isdisjoint(part)) for part in used}

    cpus = old.cpus
    if Counter(old.allowed) != Counter(allowed):
        return False
    is_near = all(union(old.allowed[v] for v in vcpus) == union(allowed[v] for v in vcpus) for vcpus in cells)
    return is_near and all(groups(old.allowed, p) == groups(allowed, p) for p in (topology.cores, topology.ccxs))
