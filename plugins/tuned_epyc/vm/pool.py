"""The cores and the memory that are still free for guests."""

from typing import FrozenSet, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import allocation
from tuned_epyc.machine.allocation import Slot
from tuned_epyc.machine.model import CpuSets, Topology
from tuned_epyc.machine.zones import Zone, zones_of
from tuned_epyc.owners import guests, table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import memory
from tuned_epyc.vm.request import Request

# Without reserved huge pages, a cell's size is still rounded up to whole transparent huge pages.
_GRAIN = 2 * units.MIB

Shares = Tuple[Tuple[int, int], ...]  # Pairs of a slot's index and the number of cores to take from that slot.


class Claim(NamedTuple):
    """The cores and the memory that one guest takes from the pool."""

    request: Request
    parts: Tuple[Tuple[int, CpuSets], ...]  # Pairs of a slot's index and the cores taken from it, in slot order.
    zones: Tuple[int, ...]
    cell_bytes: int  # The memory taken from each of the zones.

    @property
    def cpus(self) -> CpuSet:
        return union(core for _, cores in self.parts for core in cores)

    @property
    def is_even(self) -> bool:
        return len({len(cores) for _, cores in self.parts}) == 1


class Pool(NamedTuple):
    topology: Topology
    zones: Tuple[Zone, ...]
    slots: Tuple[Slot, ...]  # A guest's vCPUs are numbered in this order.
    reserved: CpuSet  # The CPUs that are kept for the host.
    free: Tuple[CpuSets, ...]  # The free cores of each slot.
    free_bytes: Mapping[Optional[int], Tuple[int, ...]]  # For each zone, by page size. None is ordinary memory.
    guest_dies: FrozenSet[int]  # The dies on which some guest already has a core.
    sharers: Tuple[Tuple[CpuSet, int], ...]  # The CPUs of each shared guest, and its count of vCPUs.
    shareable: CpuSet  # The cores that only shared guests have.

    def usable(self, request: Request) -> List[CpuSets]:
        """The free cores of each slot, less those that lack a sibling or an empty CCX which the guest needs."""
        threads = request.threads(self.topology)
        found = [tuple(core for core in cores if len(core) >= threads) for cores in self.free]
        if not request.wishes.exclusive_l3:
            return found
        idle = union(core for cores in self.free for core in cores)
        return [cores if slot.ccx <= idle else () for slot, cores in zip(self.slots, found)]

    def memory_for(self, request: Request) -> List[int]:
        """The memory that the guest could have in each zone, in whole pages."""
        page, allows = request.wishes.page_size, request.wishes.allows
        free, grain = self.free_bytes[memory.account(self.free_bytes, page)], page or _GRAIN
        return [max(size, 0) // grain * grain if allows(zone.id) else 0 for zone, size in zip(self.zones, free)]

    def cores_for(self, request: Request) -> int:
        return request.vcpus // request.threads(self.topology)

    def cell_bytes(self, request: Request, cells: int) -> int:
        grain = request.wishes.page_size or _GRAIN
        return -(-request.memory // (cells * grain)) * grain

    def claim(self, request: Request, shares: Shares) -> Claim:
        usable = self.usable(request)
        parts = tuple((slot, usable[slot][:count]) for slot, count in sorted(shares))
        zones = tuple(sorted({self.slots[slot].zone for slot, _ in shares}))
        return Claim(request, parts, zones, self.cell_bytes(request, len(zones)))

    def after(self, claims: Iterable[Claim]) -> "Pool":
        free, guest_dies, sharers = list(self.free), set(self.guest_dies), []
        free_bytes = {page: list(sizes) for page, sizes in self.free_bytes.items()}
        for claim in claims:
            wishes = claim.request.wishes
            for slot, cores in claim.parts:
                free[slot] = tuple(core for core in free[slot] if core not in cores)
                guest_dies.add(self.slots[slot].die)
            if wishes.exclusive_l3:
                ccxs = {self.slots[slot].ccx for slot, _ in claim.parts}
                free = [() if slot.ccx in ccxs else cores for slot, cores in zip(self.slots, free)]
            for zone in claim.zones:
                free_bytes[memory.account(free_bytes, wishes.page_size)][zone] -= claim.cell_bytes
            sharers += [(claim.cpus, claim.request.vcpus)] if wishes.is_shared else []
        return self._replace(
            free=tuple(free),
            free_bytes={page: tuple(sizes) for page, sizes in free_bytes.items()},
            guest_dies=frozenset(guest_dies),
            sharers=(*self.sharers, *sharers),
            shareable=self.shareable.union(*(cpus for cpus, _ in sharers)),
        )

    def load(self, cpus: CpuSet) -> float:
        """How many vCPUs of shared guests there are for each of the CPUs."""
        return sum(vcpus * len(cpus & theirs) / len(theirs) for theirs, vcpus in self.sharers) / len(cpus)

    def only(self, cpus: CpuSet) -> "Pool":
        """A copy of the pool that keeps only the free cores that overlap `cpus`."""
        return self._replace(free=tuple(tuple(core for core in cores if core & cpus) for cores in self.free))


class Others(NamedTuple):
    """Whatever holds cores and huge pages beside the defined guests."""

    owners: Sequence[Owner] = ()
    pages: Mapping[int, int] = {}  # The workloads' huge pages on each node.


NOBODY = Others()


def pool_for(
    plan: Plan, defined: Sequence[Domain], live: Optional[Host], old: Optional[Domain] = None, beside: Others = NOBODY
) -> Pool:
    """`live` is the running host, or None with --topology. Its free huge pages are used in place of the plan's count.

    The cores and memory of `old`, the guest that is being placed again, count as free.
    """
    topology, zones, slots = plan.topology, zones_of(plan.topology), allocation.slots_of(plan.topology)
    defined = [memory.with_page_size(plan, live, domain) for domain in defined]
    own = [domain for domain in defined if old and domain.name == old.name]
    others = [domain for domain in defined if domain not in own]
    everyone = guests.added(plan, beside.owners, others)
    owners = [owner for owner in everyone if not (old and guests.is_guest(topology, owner, [old, *own]))]
    taken, left = table.held(owners) - plan.reserved, memory.free(plan, live, beside.pages, own, others)
    shared = {d.name: d for d in memory.distinct(others) if d.wishes.is_shared and d.is_pinned(topology)}
    private = table.held(owner for owner in owners if not (owner.is_defined and owner.name in shared))
    free = tuple(tuple(core for core in slot.cores if core.isdisjoint(plan.reserved | taken)) for slot in slots)
    free_bytes = {page: tuple(sizes[zone.id] for zone in zones) for page, sizes in left.items()}
    guest_dies = frozenset(slot.die for slot in slots if slot.cpus & taken)
    sharers = tuple((domain.cpus, len(domain.allowed)) for domain in shared.values())
    return Pool(topology, zones, slots, plan.reserved, free, free_bytes, guest_dies, sharers, taken - private)
