"""Finds cores and nodes for a defined guest, without changing what it sees: its threads, its dies and its cells."""

import itertools
import math
from collections import Counter
from typing import Dict, FrozenSet, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Bank, Domain
from tuned_epyc.hypervisors.wishes import Mode
from tuned_epyc.machine import allocation
from tuned_epyc.machine.allocation import Scores
from tuned_epyc.machine.model import CpuSets, Topology
from tuned_epyc.vm import choices, guest, memory
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.pool import Hold, Pool
from tuned_epyc.vm.request import Request

_Die = List[List[int]]  # The vCPUs of each core.


class _Flaws(NamedTuple):
    """How far a cell's place is from what the guest sees. The first field matters most."""

    nodes: int
    shares_node: int  # With another cell of the guest.
    device_distance: int
    ccxs: int  # Summed over the cell's dies.
    shares_ccx: int  # The count of dies that are in the CCX of another.


class _Seat(NamedTuple):
    """The place of one cell."""

    flaws: _Flaws
    tie_break: Scores
    nodes: FrozenSet[int]
    cores: List[CpuSets]  # For each die.


def request_of(topology: Topology, domain: Domain) -> Request:
    wishes, vcpus, most = domain.wishes, len(domain.allowed), topology.threads_per_core
    sees_siblings = hypervisors.named(domain.hypervisor).shows_topology and wishes.mode == Mode.PINNED
    threads = min(wishes.threads or (domain.shape.threads if sees_siblings else math.gcd(vcpus, most)), most)
    wishes = wishes._replace(page_size=domain.page_bytes, threads=None if wishes.is_shared else threads)
    return Request(domain.name, vcpus, domain.memory, devices.known(topology, domain.devices), wishes)


def best(pool: Pool, domain: Domain, homes: Sequence[CpuSet], is_bound: bool = False) -> Optional[Domain]:
    """The guest at its best place, or None if it does not fit. Of equally good places, one in the first of the
    `homes` wins. `is_bound` says that the guest is running, so that its memory cannot leave its nodes."""
    if domain.wishes.is_shared:
        return _shared(pool, domain, homes[0], is_bound)
    found = []
    for part in [*(_only(pool, domain, home) for home in homes), pool]:
        placed = _place(part, domain, is_bound)
        found += [placed] if placed else []
        if placed and placed[0] == _least(pool.topology, domain):
            break
    return _completed(pool, min(found, key=lambda placed: placed[0])[1]) if found else None


def staying(pool: Pool, domain: Domain) -> Optional[Domain]:
    """The guest on its present cores, or None if those will not do."""
    if domain.wishes.is_shared:
        found = _shared(pool, domain, domain.cpus, is_bound=False)
        return found if found and found.cpus == domain.cpus else None
    placed = _place(_only(pool, domain, domain.cpus), domain, is_bound=False)
    return _completed(pool, placed[1]) if placed else None


def squeezed(pool: Pool, domain: Domain, last_resorts: Sequence[CpuSet], is_bound: bool = False) -> Domain:
    """For a guest that fits nowhere. Its vCPUs move over free cores or, with none, over the first of the
    `last_resorts` that has a CPU. They are real-time no longer, since they could keep each other off a CPU for good."""
    near = union(zone.cpus for zone in pool.zones if any(zone.id in bank.nodes for bank in domain.banks))
    free = sorted((core for cores in pool.free for core in cores), key=lambda core: core.isdisjoint(near))
    cpus = union(free[: -(-len(domain.allowed) // pool.topology.threads_per_core)])
    cpus = next(filter(None, [cpus, *last_resorts, pool.topology.online]))
    everywhere = frozenset(zone.id for zone in pool.zones)
    banks = domain.banks if is_bound else tuple(bank._replace(nodes=everywhere) for bank in domain.banks)
    return _completed(
        pool, domain._replace(allowed=(cpus,) * len(domain.allowed), banks=banks, realtime_vcpus=frozenset())
    )


def _only(pool: Pool, domain: Domain, cpus: CpuSet) -> Pool:
    return pool.only(pool.topology.whole_ccxs(cpus) if domain.wishes.exclusive_l3 else cpus)


def _completed(pool: Pool, domain: Domain) -> Domain:
    """Adds the emulator's CPUs or, for a hypervisor that has one list for all threads, makes that list."""
    if not hypervisors.named(domain.hypervisor).pins_each_vcpu:
        cpus = domain.cpus if domain.wishes.threads == 1 else pool.topology.whole_cores(domain.cpus)
        return domain._replace(allowed=(cpus,) * len(domain.allowed))
    idles_siblings = bool(domain.wishes.threads or domain.wishes.realtime or domain.realtime_vcpus)
    emulator = guest.emulator_cpus(pool, domain.cpus, idles_siblings)
    return domain._replace(emulator=emulator, emulator_pinned=bool(emulator))


def _shared(pool: Pool, domain: Domain, present: CpuSet, is_bound: bool) -> Optional[Domain]:
    request = request_of(pool.topology, domain)
    if is_bound:
        nodes = union(memory.nodes_of(pool.topology, domain, bank) for bank in domain.banks)
        request = request._replace(memory=1, wishes=request.wishes._replace(node=nodes))
    claim = choices.best_shared_claim(pool, request, present)
    if claim is None:
        return None
    node = frozenset([pool.zones[claim.zones[0]].id])
    banks = domain.banks if is_bound else tuple(bank._replace(nodes=node) for bank in domain.banks)
    return _completed(pool, domain._replace(allowed=(claim.cpus,) * len(domain.allowed), banks=banks))


def _dies(topology: Topology, domain: Domain, number: int) -> List[_Die]:
    """The cell's vCPUs, in groups that should each have one CCX. Dies of one core say nothing of the L3: they are
    what a guest without a topology sees."""
    threads = request_of(topology, domain).threads(topology)
    # QEMU puts a vCPU that no cell names into cell 0.
    loose = set(range(len(domain.allowed))).difference(*(bank.vcpus for bank in domain.banks))
    vcpus = sorted(domain.banks[number].vcpus | (set() if number else loose))
    cores = [vcpus[first : first + threads] for first in range(0, len(vcpus), threads)]
    sees_dies = hypervisors.named(domain.hypervisor).shows_topology and domain.shape.cores > 1
    size = domain.shape.cores * domain.shape.threads if sees_dies else len(domain.allowed)
    return [list(die) for _, die in itertools.groupby(cores, lambda core: core[0] // size)]


def _least(topology: Topology, domain: Domain) -> Scores:
    dies = sum(len(_dies(topology, domain, number)) for number in range(len(domain.banks)))
    return _Flaws(len(domain.banks), 0, 0, dies, 0)


def _place(pool: Pool, domain: Domain, is_bound: bool) -> Optional[Tuple[Scores, Domain]]:
    """Seats the cells one by one, the largest first."""
    topology, request = pool.topology, request_of(pool.topology, domain)
    pins: Dict[int, int] = {}
    seats: Dict[int, _Seat] = {}
    page = memory.account(pool.free_bytes, domain.page_bytes)
    for number in sorted(range(len(domain.banks)), key=lambda number: -len(domain.banks[number].vcpus)):
        bank, dies = domain.banks[number], _dies(topology, domain, number)
        near = [d for d in request.devices if dict(domain.device_cells).get(d.address, number) == number]
        cell = request._replace(memory=0 if is_bound else bank.memory, devices=tuple(near))
        if is_bound:
            cell = cell._replace(wishes=cell.wishes._replace(node=memory.nodes_of(topology, domain, bank)))
        seat = min(_seats(pool, cell, bank, dies, seats), key=lambda seat: seat[:2], default=None)
        if seat is None:
            return None
        seats[number] = seat
        for vcpus, core in zip(itertools.chain(*dies), itertools.chain(*seat.cores)):
            pins.update(zip(vcpus, sorted(core)))
        need = Counter({(page, node): cell.memory // len(seat.nodes) for node in seat.nodes})
        pool = pool.less([Hold(union(itertools.chain(*seat.cores)), need)])
    own = topology.ccxs_in(frozenset(pins.values()))
    floats = domain.wishes.mode == Mode.FLOATING
    allowed = tuple(
        next(ccx for ccx in own if cpu in ccx) if floats else frozenset([cpu]) for _, cpu in sorted(pins.items())
    )
    if guest.is_renumbering(topology, domain, allowed, (bank.vcpus for bank in domain.banks)):
        allowed = domain.allowed
    banks = tuple(bank if is_bound else bank._replace(nodes=seats[n].nodes) for n, bank in enumerate(domain.banks))
    return allocation.total(*(seat.flaws for seat in seats.values())), domain._replace(allowed=allowed, banks=banks)


def _seats(pool: Pool, cell: Request, bank: Bank, dies: List[_Die], others: Dict[int, _Seat]) -> Iterator[_Seat]:
    """The cell's seat in each node. If no node can hold it, its seat in each socket and in the whole machine."""
    left = pool.memory_for(cell)
    able = [n for n, zone in enumerate(pool.zones) if cell.wishes.allows(zone.id) and (left[n] or not cell.memory)]
    offers = list(choices.offers_for(pool, cell, keep_apart=not cell.wishes.is_dense))
    sockets = [[n for n in able if pool.zones[n].cpus & socket] for socket in pool.topology.sockets]
    for scopes in ([[zone] for zone in able], [*filter(None, sockets), able]):
        filled = ((scope, _fill(pool, cell, dies, [o for o in offers if o.slot.zone in scope])) for scope in scopes)
        found = [_seat(pool, cell, bank, scope, picks, others) for scope, picks in filled if picks is not None]
        if any(found):
            yield from filter(None, found)
            return


def _fill(
    pool: Pool, cell: Request, dies: List[_Die], offers: List[allocation.Offer]
) -> Optional[List[Tuple[allocation.Pick, CpuSets]]]:
    """The CCXs and the cores for each die. A die joins another's CCX only if it would otherwise be split."""
    left, found = pool.usable(cell), []
    for die in dies:
        sizes = ((offer, len(left[offer.slot.number])) for offer in offers)
        # The first tie-break now says whether an earlier die has taken cores from the CCX.
        rest = (o._replace(size=size, tie_break=(size < o.size, *o.tie_break)) for o, size in sizes if size)
        pick = allocation.narrowest((o._replace(die_tie_break=(0, *o.die_tie_break)) for o in rest), len(die))
        if pick is None:
            return None
        cores: CpuSets = ()
        for slot, count in sorted(choices.shares_of(pick, len(die), keep_apart=True)):
            cores, left[slot] = cores + left[slot][:count], left[slot][count:]
        found.append((pick, cores))
    return found


def _seat(
    pool: Pool,
    cell: Request,
    bank: Bank,
    scope: List[int],
    filled: List[Tuple[allocation.Pick, CpuSets]],
    others: Dict[int, _Seat],
) -> Optional[_Seat]:
    """The memory goes to the nodes of the cores, and then to as many others of the scope as it needs."""
    left, picks = pool.memory_for(cell), [pick for pick, _ in filled]
    own = {offer.slot.zone for pick in picks for offer in pick.offers}
    ranked = sorted(scope, key=lambda zone: (zone not in own, -left[zone]))
    counts = range(max(len(own), 1), len(ranked) + 1)
    zones = next((ranked[:n] for n in counts if min(left[z] for z in ranked[:n]) * n >= cell.memory), None)
    if zones is None:
        return None
    nodes, first = frozenset(pool.zones[zone].id for zone in zones), pool.zones[zones[0]].node
    ties = allocation.total((0,), *(pick.tie_break for pick in picks))
    flaws = _Flaws(
        nodes=len(nodes),
        shares_node=sum(bool(nodes & other.nodes) for other in others.values()),
        device_distance=sum(choices.device_distance(pool, zone, cell) for zone in zones),
        ccxs=sum(pick.cost.ccxs for pick in picks),
        shares_ccx=ties[0],
    )
    told = [(distance, others[number].nodes) for number, distance in bank.distances if number in others]
    untrue = sum(abs(d - pool.topology.distance(first, z.node)) for d, ids in told for z in pool.zones if z.id in ids)
    far = allocation.total((0,), *(pick.penalty for pick in picks))
    return _Seat(flaws, (*far, nodes != bank.nodes, untrue, *ties[1:]), nodes, [cores for _, cores in filled])
