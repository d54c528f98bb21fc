"""What the host still has to give: whole cores, and memory in each zone."""

from typing import FrozenSet, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.machine.model import CpuSets, Topology
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import geography
from tuned_epyc.vm.geography import Slot, Zone
from tuned_epyc.vm.request import Request

UNKNOWN_ROOM = 1 << 80

# Without huge pages, cells still end where a transparent huge page does.
_GRAIN = 2 * units.MIB

Shares = Tuple[Tuple[int, int], ...]  # A slot, and a count of its cores.


class Claim(NamedTuple):
    """What one guest takes."""

    request: Request
    parts: Tuple[Tuple[int, CpuSets], ...]  # A slot and the cores in it, in the order of the slots.
    zones: Tuple[int, ...]
    cell_bytes: int  # In each zone.

    @property
    def cpus(self) -> CpuSet:
        return union(core for _, cores in self.parts for core in cores)


class Pool(NamedTuple):
    topology: Topology
    zones: Tuple[Zone, ...]
    slots: Tuple[Slot, ...]
    host: CpuSet  # Kept for the host.
    page_bytes: Optional[int]  # Of the huge pages that back guests.
    free: Tuple[CpuSets, ...]  # The cores of each slot.
    room: Tuple[int, ...]  # The bytes of each zone.
    guest_dies: FrozenSet[int]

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
        free, room, dies = list(self.free), list(self.room), set(self.guest_dies)
        for claim in claims:
            for slot, cores in claim.parts:
                free[slot] = tuple(core for core in free[slot] if core not in cores)
                dies.add(self.slots[slot].die)
            for zone in claim.zones:
                room[zone] -= claim.cell_bytes
        return self._replace(free=tuple(free), room=tuple(room), guest_dies=frozenset(dies))

    def only(self, cpus: CpuSet) -> "Pool":
        """With just the free cores that have one of the CPUs."""
        return self._replace(free=tuple(tuple(core for core in cores if core & cpus) for cores in self.free))


def host_cpus(plan: Plan) -> CpuSet:
    return plan.reserved


def make(plan: Plan, page_bytes: Optional[int], room: Mapping[int, int], taken: CpuSet = NO_CPUS) -> Pool:
    """`room` is in bytes by node number, and `taken` is the CPUs of other guests."""
    zones, slots, host = geography.zones(plan.topology), geography.slots(plan.topology), host_cpus(plan)
    busy = host | taken
    grain = page_bytes or _GRAIN
    free = tuple(tuple(core for core in slot.cores if core.isdisjoint(busy)) for slot in slots)
    rooms: Sequence[int] = [max(room[zone.id], 0) // grain * grain for zone in zones]
    dies = frozenset(slot.die for slot in slots if slot.cpus & (taken - host))
    return Pool(plan.topology, zones, slots, host, page_bytes, free, tuple(rooms), dies)
