"""The cores and the memory that are still free for guests."""

from typing import FrozenSet, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import CpuSets, Topology, index_of
from tuned_epyc.machine.zones import Zone, zones_of
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.request import Request

UNKNOWN_BYTES = 1 << 80  # Stands for a node of unknown size, and is large enough for any guest.

# Without reserved huge pages, a cell's size is still rounded up to whole transparent huge pages.
_GRAIN = 2 * units.MIB

Shares = Tuple[Tuple[int, int], ...]  # Pairs of a slot's index and the number of cores to take from that slot.


class Slot(NamedTuple):
    """A CCX or, where an L3 spans several nodes, the part of the CCX that lies in one node."""

    cores: CpuSets
    cpus: CpuSet
    zone: int  # Zone, socket and die are indexes into the machine's lists, not the kernel's ids.
    socket: int
    die: int
    far: bool  # The slot's node has no memory.


class Claim(NamedTuple):
    """The cores and the memory that one guest takes from the pool."""

    request: Request
    parts: Tuple[Tuple[int, CpuSets], ...]  # Pairs of a slot's index and the cores taken from it, in slot order.
    zones: Tuple[int, ...]
    cell_bytes: int  # The memory taken from each of the zones.

    @property
    def cpus(self) -> CpuSet:
        return union(core for _, cores in self.parts for core in cores)


class Pool(NamedTuple):
    topology: Topology
    zones: Tuple[Zone, ...]
    slots: Tuple[Slot, ...]
    reserved: CpuSet  # The CPUs that are kept for the host.
    page_bytes: Optional[int]  # The size of the huge pages that back guests; None for ordinary memory.
    free: Tuple[CpuSets, ...]  # The free cores of each slot.
    free_bytes: Tuple[int, ...]  # The free memory of each zone.
    guest_dies: FrozenSet[int]  # The dies on which some guest already has a core.

    def usable(self, request: Request) -> List[CpuSets]:
        """The free cores of each slot, less those that lack a sibling which the guest needs."""
        threads = request.threads(self.topology)
        return [tuple(core for core in cores if len(core) >= threads) for cores in self.free]

    def cores_for(self, request: Request) -> int:
        return request.vcpus // request.threads(self.topology)

    def cell_bytes(self, request: Request, cells: int) -> int:
        grain = self.page_bytes or _GRAIN
        return -(-request.memory // (cells * grain)) * grain

    def claim(self, request: Request, shares: Shares) -> Claim:
        usable = self.usable(request)
        parts = tuple((slot, usable[slot][:count]) for slot, count in sorted(shares))
        zones = tuple(sorted({self.slots[slot].zone for slot, _ in shares}))
        return Claim(request, parts, zones, self.cell_bytes(request, len(zones)))

    def after(self, claims: Iterable[Claim]) -> "Pool":
        free, free_bytes, guest_dies = list(self.free), list(self.free_bytes), set(self.guest_dies)
        for claim in claims:
            for slot, cores in claim.parts:
                free[slot] = tuple(core for core in free[slot] if core not in cores)
                guest_dies.add(self.slots[slot].die)
            for zone in claim.zones:
                free_bytes[zone] -= claim.cell_bytes
        return self._replace(free=tuple(free), free_bytes=tuple(free_bytes), guest_dies=frozenset(guest_dies))

    def only(self, cpus: CpuSet) -> "Pool":
        """A copy of the pool that keeps only the free cores that overlap `cpus`."""
        return self._replace(free=tuple(tuple(core for core in cores if core & cpus) for cores in self.free))


def _slots(topology: Topology, zones: Sequence[Zone]) -> Tuple[Slot, ...]:
    """Ordered as a guest's vCPUs are numbered: by zone, socket, die and CCX."""
    all_dies, found = dies.of(topology), []
    for index, zone in enumerate(zones):
        for node in topology.nodes_of(zone.cpus):
            for cpus in topology.ccxs_in(node.cpus):
                socket, die = index_of(topology.sockets, cpus), index_of(all_dies, cpus)
                found.append(Slot(topology.cores_in(cpus), cpus, index, socket, die, node != zone.node))
    return tuple(sorted(found, key=lambda slot: (slot.zone, slot.socket, slot.die, min(slot.cpus))))


def make(plan: Plan, page_bytes: Optional[int], free_bytes: Mapping[int, int], taken: CpuSet = NO_CPUS) -> Pool:
    """`free_bytes` is keyed by node number. `taken` holds the CPUs of guests that are already defined."""
    zones = zones_of(plan.topology)
    slots = _slots(plan.topology, zones)
    busy, grain = plan.reserved | taken, page_bytes or _GRAIN
    free = tuple(tuple(core for core in slot.cores if core.isdisjoint(busy)) for slot in slots)
    rounded = tuple(max(free_bytes[zone.id], 0) // grain * grain for zone in zones)
    guest_dies = frozenset(slot.die for slot in slots if slot.cpus & (taken - plan.reserved))
    return Pool(plan.topology, zones, slots, plan.reserved, page_bytes, free, rounded, guest_dies)
