"""The cores and the memory that are still free for guests."""

from collections import Counter
from typing import FrozenSet, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import allocation, gpus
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


class Hold(NamedTuple):
    """What one guest keeps from the others."""

    cpus: CpuSet  # Whole cores.
    memory: memory.Need
    sharing: int = 0  # The count of vCPUs of a shared guest. Other shared guests may join it.


class Pool(NamedTuple):
    topology: Topology
    zones: Tuple[Zone, ...]
    slots: Tuple[Slot, ...]  # A guest's vCPUs are numbered in this order.
    reserved: CpuSet  # The CPUs that are kept for the host.
    free: Tuple[CpuSets, ...]  # The free cores of each slot.
    free_bytes: Mapping[Optional[int], Tuple[int, ...]]  # For each zone, by page size. None is ordinary memory.
    guest_dies: FrozenSet[int]  # The dies on which some guest already has a core.
    sharers: Tuple[Tuple[CpuSet, int], ...]  # The CPUs of some shared guests, and their count of vCPUs.
    shareable: CpuSet  # The cores that only shared guests have.
    near_gpus: CpuSet

    def usable(self, request: Request) -> List[CpuSets]:
        """The free cores of each slot, less those that lack a sibling or an empty CCX which the guest needs."""
        threads = request.threads(self.topology)
        found = [tuple(core for core in cores if len(core) >= threads) for cores in self.free]
        if not request.wishes.exclusive_l3:
            return found
        idle = self.free_cpus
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

    def hold_of(self, claim: Claim) -> Hold:
        wishes = claim.request.wishes
        cpus = self.topology.whole_ccxs(claim.cpus) if wishes.exclusive_l3 else claim.cpus
        page = memory.account(self.free_bytes, wishes.page_size)
        need = Counter({(page, self.zones[zone].id): claim.cell_bytes for zone in claim.zones})
        return Hold(cpus, need, claim.request.vcpus if wishes.is_shared else 0)

    def held_by(self, domain: Domain) -> Hold:
        """`domain` has the size of its huge pages."""
        cpus = self.topology.whole_cores(guests.claimed_cpus(self.topology, domain)) - self.reserved
        sharing = len(domain.allowed) if domain.wishes.is_shared and cpus else 0
        return Hold(cpus, memory.need(self.topology, self.free_bytes, domain), sharing)

    def after(self, claims: Iterable[Claim]) -> "Pool":
        return self.less([self.hold_of(claim) for claim in claims])

    def less(self, holds: Sequence[Hold]) -> "Pool":
        sharers, index = Counter(dict(self.sharers)), {zone.id: place for place, zone in enumerate(self.zones)}
        free_bytes = {page: list(sizes) for page, sizes in self.free_bytes.items()}
        for hold in holds:
            if hold.sharing:
                sharers[hold.cpus] += hold.sharing
            for (page, node), size in hold.memory.items():
                if node in index:  # A guest from another host can name a node that this one lacks.
                    free_bytes[page][index[node]] -= size
        private = union(hold.cpus for hold in holds if not hold.sharing)
        shared = union({hold.cpus for hold in holds if hold.sharing})
        taken, free, newly_shared = private | shared, list(self.free), []
        touched = [slot for slot in self.slots if not slot.cpus.isdisjoint(taken)]
        for slot in touched:
            newly_shared += [core for core in free[slot.number] if core <= shared]
            free[slot.number] = tuple(core for core in free[slot.number] if core.isdisjoint(taken))
        return self._replace(
            free=tuple(free),
            free_bytes={page: tuple(sizes) for page, sizes in free_bytes.items()},
            guest_dies=self.guest_dies.union(slot.die for slot in touched),
            sharers=tuple(sharers.items()),
            shareable=self.shareable.union(*newly_shared) - private,
        )

    def plus(self, hold: Hold) -> "Pool":
        """Undoes `less`, for a guest that overlaps no other unless both are shared."""
        sharers = Counter(dict(self.sharers)) - Counter({hold.cpus: hold.sharing})
        back, free = hold.cpus.difference(*sharers), list(self.free)
        for slot in (slot for slot in self.slots if not slot.cpus.isdisjoint(back)):
            free[slot.number] = tuple(core for core in slot.cores if core <= back or core in free[slot.number])
        sizes = {
            page: tuple(size + hold.memory[page, zone.id] for zone, size in zip(self.zones, left))
            for page, left in self.free_bytes.items()
        }
        shareable = self.shareable - back
        return self._replace(free=tuple(free), free_bytes=sizes, sharers=tuple(sharers.items()), shareable=shareable)

    def has(self, hold: Hold) -> bool:
        """Whether the cores are free or, for a shared guest, are used by no other kind of owner."""
        return hold.cpus <= self.free_cpus | (self.shareable if hold.sharing else NO_CPUS)

    def load(self, cpus: CpuSet) -> float:
        """How many vCPUs of shared guests there are for each of the CPUs."""
        return sum(vcpus * len(cpus & theirs) / len(theirs) for theirs, vcpus in self.sharers) / len(cpus)

    def only(self, cpus: CpuSet) -> "Pool":
        """A copy of the pool that keeps only the free cores that overlap `cpus`."""
        return self._replace(free=tuple(tuple(core for core in cores if core & cpus) for cores in self.free))

    @property
    def free_cpus(self) -> CpuSet:
        return union(core for cores in self.free for core in cores)


class Others(NamedTuple):
    """Whatever holds cores and huge pages beside the defined guests."""

    owners: Sequence[Owner] = ()
    pages: Mapping[int, int] = {}  # The workloads' huge pages on each node.


NOBODY = Others()


def pool_for(
    plan: Plan, defined: Sequence[Domain], live: Optional[Host], moving: Sequence[Domain] = (), beside: Others = NOBODY
) -> Pool:
    """`live` is the running host, or None with --topology. Its free huge pages are used in place of the plan's count.

    The cores and memory of the guests that are `moving`, and so are placed again, count as free.
    """
    topology, zones, slots = plan.topology, zones_of(plan.topology), allocation.slots_of(plan.topology)
    defined, names = [memory.with_page_size(plan, live, domain) for domain in defined], {old.name for old in moving}
    own, others = [d for d in defined if d.name in names], [d for d in defined if d.name not in names]
    owners = guests.added(plan, guests.without(topology, beside.owners, [*moving, *own]), others)
    taken, left = table.held(owners) - plan.reserved, memory.free(plan, live, beside.pages, own, others)
    shared = {d.name: d for d in reversed(others) if d.wishes.is_shared and d.is_pinned(topology)}
    private = table.held(owner for owner in owners if not (owner.is_defined and owner.name in shared))
    free = tuple(tuple(core for core in slot.cores if core.isdisjoint(plan.reserved | taken)) for slot in slots)
    free_bytes = {page: tuple(sizes[zone.id] for zone in zones) for page, sizes in left.items()}
    guest_dies = frozenset(slot.die for slot in slots if slot.cpus & taken)
    sharers = tuple(Counter(domain.cpus for domain in shared.values() for _ in domain.allowed).items())
    near_gpus = gpus.near_cpus(topology)
    return Pool(
        topology, zones, slots, plan.reserved, free, free_bytes, guest_dies, sharers, taken - private, near_gpus
    )
