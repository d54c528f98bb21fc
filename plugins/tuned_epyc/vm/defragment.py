"""Finds few moves of guests that free whole CCXs, or that make room for a new guest.

A move takes all the cores that a guest has in one CCX to a gap in another. The guest's shape stays true, and within
a node the move can be made while it runs. Each guest moves at most once, and only to cores that are free by then.
"""

import itertools
from collections import Counter
from typing import Dict, FrozenSet, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.allocation import Slot
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.vm import choices, guest, kept_shape, packing
from tuned_epyc.vm.pool import Hold, Pool
from tuned_epyc.vm.request import Request

_MOST_GAPS_TRIED = 8  # For a guest that fits no gap, this many are tried for widening.


class Moves(NamedTuple):
    guests: List[Domain]  # Each at its new place, in the order in which they must move.
    before: Pool
    after: Pool  # What is free once all have moved, and those that change their node have restarted.


class _Resident(NamedTuple):
    """The part of a guest that lies in one CCX."""

    domain: Domain
    request: Request
    hold: Hold  # Of the whole guest.
    slot: Slot
    cores: CpuSets
    is_running: bool


class _Means(NamedTuple):
    """What a search may do beyond plain moves into gaps."""

    restarts: bool = False  # Move a running guest to another node, which takes effect at its next start.
    widens: bool = False  # First move smaller guests, to make a gap.


_IN_ORDER = (_Means(), _Means(widens=True), _Means(restarts=True), _Means(restarts=True, widens=True))


class _State(NamedTuple):
    pool: Pool
    moved: Tuple[Domain, ...] = ()
    leaving: Tuple[Hold, ...] = ()  # What running guests give up only at their next start.
    closed: FrozenSet[int] = frozenset()  # The slots that are being emptied, and so take no guest.

    @property
    def price(self) -> Tuple[int, int]:
        return len(self.leaving), len(self.moved)

    @property
    def eventual(self) -> Pool:
        pool = self.pool
        for hold in self.leaving:
            pool = pool.plus(hold)
        return pool


def freeing_ccxs(pool: Pool, guests: Sequence[Domain], running: Mapping[str, Domain]) -> Moves:
    """`pool` has the cores and the memory of these guests free. CCXs with few guests are emptied first."""
    search = _Search(pool, guests, running, takes_empty_ccxs=False)
    state, residents = search.start, search.residents
    slots = sorted(residents, key=lambda n: (len(residents[n]), -len(state.pool.free[n]), -n))
    for means, slot in itertools.product(_IN_ORDER, (pool.slots[number] for number in slots)):
        if slot.number not in state.closed:
            state = search.opened(state, slot, len(slot.cores), means) or state
    return Moves(list(state.moved), search.start.pool, state.eventual)


def making_room(pool: Pool, guests: Sequence[Domain], running: Mapping[str, Domain], request: Request) -> Moves:
    """Opens gaps of the sizes that the new guest would take if these guests were gone. Failing that, none moves."""
    search = _Search(pool, guests, running, takes_empty_ccxs=True)
    state, unmoved = search.start, Moves([], search.start.pool, search.start.pool)
    ideal, now = choices.best_claim(search.without_residents, request), choices.best_claim(state.pool, request)
    if ideal is None or (now and packing.rank(pool, now) <= packing.rank(pool, ideal)):
        return unmoved
    zones = [zone for zone, each in enumerate(pool.zones) if request.wishes.allows(each.id)]
    for home in ideal.zones:
        shares = sorted((len(cores) for slot, cores in ideal.parts if pool.slots[slot].zone == home), reverse=True)
        near = choices.device_distance(pool, home, request)
        tried = (
            (search.with_gaps(state, z, shares, request), z)
            for z in zones
            if choices.device_distance(pool, z, request) <= near
        )
        able = [(found, z) for found, z in tried if found and found.eventual.memory_for(request)[z] >= ideal.cell_bytes]
        if not able:
            return unmoved
        state, zone = min(able, key=lambda option: option[0].price)
        zones.remove(zone)
    after = choices.best_claim(state.eventual, request)
    is_better = after and (now is None or packing.rank(pool, after) < packing.rank(pool, now))
    return Moves(list(state.moved), search.start.pool, state.eventual) if is_better else unmoved


class _Search:
    def __init__(
        self, pool: Pool, guests: Sequence[Domain], running: Mapping[str, Domain], takes_empty_ccxs: bool
    ) -> None:
        self._takes_empty_ccxs = takes_empty_ccxs
        holds = {each.name: _holds(pool, each, running.get(each.name)) for each in guests}
        self.start = _State(pool.less([hold for own in holds.values() for hold in own]))
        self.residents: Dict[int, List[_Resident]] = {}
        users = Counter(cpu for own in holds.values() for hold in own for cpu in hold.cpus)
        free = pool.free_cpus
        for domain in (each for each in guests if len(holds[each.name]) == 1 and _may_move(pool, each)):
            (hold,), request = holds[domain.name], kept_shape.request_of(pool.topology, domain)
            slots = [slot for slot in pool.slots if not slot.cpus.isdisjoint(hold.cpus)]
            is_alone = hold.cpus <= free and all(users[cpu] == 1 for cpu in hold.cpus)
            is_among_shared = len(slots) == 1 and hold.cpus <= self.start.pool.shareable
            if not (is_among_shared if hold.sharing else is_alone):
                continue
            for slot in slots:
                cores = tuple(core for core in slot.cores if core <= hold.cpus)
                resident = _Resident(domain, request, hold, slot, cores, domain.name in running)
                self.residents.setdefault(slot.number, []).append(resident)
        movable = {resident.domain.name for group in self.residents.values() for resident in group}
        self.without_residents = pool.less([hold for name, own in holds.items() if name not in movable for hold in own])

    def with_gaps(self, state: _State, zone: int, shares: List[int], request: Request) -> Optional[_State]:
        """Opens a gap for each share, in as many CCXs of the zone."""
        for share in shares:
            slots = [slot for slot in state.pool.slots if slot.zone == zone and slot.number not in state.closed]
            sized = [
                (s, len(s.cores) if request.wishes.exclusive_l3 else share) for s in slots if len(s.cores) >= share
            ]
            found: List[_State] = []
            for means in _IN_ORDER:
                found = found or list(filter(None, (self.opened(state, slot, size, means) for slot, size in sized)))
            if not found:
                return None
            state = min(found, key=lambda each: each.price)
        return state

    def opened(self, state: _State, slot: Slot, size: int, means: _Means) -> Optional[_State]:
        """Moves guests out until the CCX has that many cores free, or returns None."""
        state, gone = state._replace(closed=state.closed | {slot.number}), {each.name for each in state.moved}
        residents = [each for each in self.residents.get(slot.number, []) if each.domain.name not in gone]
        lack = size - _vacant(state, slot)
        if len({core for each in residents for core in each.cores}) < lack:
            return None
        for each in sorted(residents, key=lambda resident: _turn(resident, lack)):
            if _vacant(state, slot) >= size:
                break
            after = self._moved(state, each, means)
            if after is None and size == len(slot.cores):
                return None
            state = after or state
        return state if _vacant(state, slot) >= size else None

    def _moved(self, state: _State, resident: _Resident, means: _Means) -> Optional[_State]:
        pool, size = state.pool, len(resident.cores)
        slots = sorted(self._targets(state, resident, means), key=lambda slot: _preference(pool, resident, slot))
        for slot in slots:
            cores = _shared_room(pool, resident, slot) if resident.hold.sharing else _gap(pool, resident, slot)
            if cores:
                return _after(state, resident, slot, cores)
        widest = sorted(slots, key=lambda slot: -len(pool.free[slot.number]))[:_MOST_GAPS_TRIED]
        for slot in widest if means.widens and not resident.hold.sharing else ():
            wider = self.opened(state, slot, size, _Means())
            cores = _gap(wider.pool, resident, slot) if wider else ()
            if wider and cores and slot.zone in _zones_for(wider.pool, resident, means):
                return _after(wider._replace(closed=state.closed), resident, slot, cores)
        return None

    def _targets(self, state: _State, resident: _Resident, means: _Means) -> Iterator[Slot]:
        pool, zones = state.pool, _zones_for(state.pool, resident, means)
        for slot in pool.slots:
            is_open = slot.number not in state.closed and slot.zone in zones and slot.far <= resident.slot.far
            is_wanted = self._takes_empty_ccxs or len(pool.free[slot.number]) < len(slot.cores)
            if is_open and is_wanted and slot.cpus.isdisjoint(resident.hold.cpus):
                yield slot


def _holds(pool: Pool, domain: Domain, running: Optional[Domain]) -> List[Hold]:
    """Two holds for a guest that runs elsewhere than it will next start. Such a guest is left alone."""
    later = pool.held_by(domain)
    if running is None or (running.allowed, running.banks, running.view) == (domain.allowed, domain.banks, domain.view):
        return [later]
    now = pool.held_by(running)
    return [later, now._replace(memory=now.memory - later.memory)]


def _may_move(pool: Pool, domain: Domain) -> bool:
    """A move would disturb a real-time guest, or take from a guest the L3 that it was promised."""
    is_tied = domain.realtime_vcpus or domain.wishes.realtime or domain.wishes.exclusive_l3 or domain.cache_passthrough
    is_usable = domain.is_pinned(pool.topology) and domain.cpus.isdisjoint(pool.reserved)
    return is_usable and not is_tied and not domain.unchecked


def _turn(resident: _Resident, lack: int) -> Tuple[bool, bool, int, bool]:
    """The smallest guest that is enough by itself goes first, and otherwise the largest. Of equal guests a running one
    goes first, since it needs a gap in its own node."""
    size = len(resident.cores)
    return resident.hold.sharing > 0, size < lack, abs(size - lack), not resident.is_running


def _vacant(state: _State, slot: Slot) -> int:
    leaves = any(not slot.cpus.isdisjoint(hold.cpus) for hold in state.leaving)
    return len((state.eventual if leaves else state.pool).free[slot.number])


def _zones_for(pool: Pool, resident: _Resident, means: _Means) -> List[int]:
    """Only a guest that lies in one CCX can leave its node, and never for a node further from its devices."""
    home, request = resident.slot.zone, resident.request
    if (resident.is_running and not means.restarts) or not resident.hold.cpus <= resident.slot.cpus:
        return [home]
    near = choices.device_distance(pool, home, request)
    able = (zone for zone, size in enumerate(pool.memory_for(request)) if size >= request.memory)
    return [home, *(zone for zone in able if choices.device_distance(pool, zone, request) <= near)]


def _preference(pool: Pool, resident: _Resident, slot: Slot) -> Tuple[bool, bool, int]:
    """The guest's own node, and then the smallest gap."""
    leaves = slot.zone != resident.slot.zone
    return leaves, leaves and choices.blocks_gpu(pool, resident.request, slot.cpus), len(pool.free[slot.number])


def _gap(pool: Pool, resident: _Resident, slot: Slot) -> CpuSets:
    if len(pool.free[slot.number]) < len(resident.cores):
        return ()
    threads = max(map(len, resident.cores))
    cores = tuple(core for core in pool.free[slot.number] if len(core) == threads)
    return cores[: len(resident.cores)] if len(cores) >= len(resident.cores) else ()


def _shared_room(pool: Pool, resident: _Resident, slot: Slot) -> CpuSets:
    """A shared guest joins others only while there is a CPU for every vCPU."""
    cores = tuple(core for core in slot.cores if core <= pool.shareable)
    return cores if cores and pool.load(union(cores)) + resident.hold.sharing / len(union(cores)) <= 1 else ()


def _after(state: _State, resident: _Resident, slot: Slot, cores: CpuSets) -> _State:
    pool, domain, hold = state.pool, _relocated(state.pool, resident, slot, cores), resident.hold
    stays = slot.zone == resident.slot.zone
    old = Hold(union(resident.cores), Counter() if stays else hold.memory, hold.sharing)
    pool = pool.less([Hold(union(cores), Counter() if stays else pool.held_by(domain).memory, hold.sharing)])
    if resident.is_running and not stays:
        return state._replace(pool=pool, moved=(*state.moved, domain), leaving=(*state.leaving, old))
    return state._replace(pool=pool.plus(old), moved=(*state.moved, domain))


def _relocated(pool: Pool, resident: _Resident, slot: Slot, cores: CpuSets) -> Domain:
    domain = resident.domain
    pairs = {old: new for one, other in zip(resident.cores, cores) for old, new in zip(sorted(one), sorted(other))}

    def follow(cpus: CpuSet) -> CpuSet:
        return frozenset(pairs.get(cpu, cpu) for cpu in cpus)

    allowed = tuple(union(cores) if resident.hold.sharing else follow(cpus) for cpus in domain.allowed)
    emulator = follow(domain.emulator)
    if slot.zone == resident.slot.zone:
        return domain._replace(allowed=allowed, emulator=emulator)
    if emulator and emulator <= pool.reserved:
        emulator = guest.emulator_cpus(pool, union(allowed), idles_siblings=True)
    node = frozenset([pool.zones[slot.zone].id])
    banks = tuple(bank._replace(nodes=bank.nodes and node) for bank in domain.banks)
    return domain._replace(allowed=allowed, emulator=emulator, banks=banks)
