"""The possible placements of one guest, and the cost of each."""

import itertools
from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.machine import allocation
from tuned_epyc.machine.allocation import Offer, Pick
from tuned_epyc.vm.pool import Claim, Pool, Shares
from tuned_epyc.vm.request import Request


class GuestCost(NamedTuple):
    """The allocator's cost, and what only a guest's NUMA cells add to it. The first field matters most."""

    nodes: int = 0  # Beyond one, or beyond one for each of the nodes that the guest's devices are on.
    device_distance: int = 0
    unequal_cells: int = 0  # 1 for a guest whose NUMA cells differ in their count of vCPUs.
    far_ccxs: int = 0  # CCXs in nodes without memory.
    dies: int = 0
    ccxs: int = 0
    sockets: int = 0


class _ZonePicks(NamedTuple):
    """The best CCXs that one zone can give a guest, for each count of cores."""

    socket: int
    distance: int  # From the guest's devices.
    picks: Dict[int, Pick]


class _Cell(NamedTuple):
    """The CCXs of one NUMA cell of the guest, and how many cores it takes from them."""

    pick: Pick
    cores: int


def cost(pool: Pool, claim: Claim) -> GuestCost:
    slots = [pool.slots[slot] for slot, _ in claim.parts]
    cells = Counter(pool.slots[slot].zone for slot, cores in claim.parts for _ in cores)
    span = allocation.cost(slots)
    return GuestCost(
        nodes=abs(len(claim.zones) - _fewest_nodes(pool, claim.request)),
        device_distance=sum(device_distance(pool, zone, claim.request) for zone in claim.zones),
        unequal_cells=int(len(set(cells.values())) > 1),
        far_ccxs=sum(slot.far for slot in slots),
        dies=span.dies,
        ccxs=span.ccxs,
        sockets=span.sockets,
    )


def device_distance(pool: Pool, zone: int, request: Request) -> int:
    """The distance to the nearest device, so that each device's own node is as good as any other's."""
    topology, here = pool.topology, pool.zones[zone].node
    return min((topology.distance(here, n) for cpus in _homes(request) for n in topology.nodes_of(cpus)), default=0)


def _homes(request: Request) -> List[CpuSet]:
    """The CPUs near each device. A device is left out if another device's CPUs are a part of its own."""
    near = {device.cpus for device in request.devices}
    return [cpus for cpus in near if not any(other < cpus for other in near)]


def _fewest_nodes(pool: Pool, request: Request) -> int:
    """A guest has a cell beside each of its devices."""
    allowed = [zone for zone in pool.zones if request.wishes.allows(zone.id)]
    homes = {next((zone.id for zone in allowed if zone.cpus & cpus), None) for cpus in _homes(request)}
    return max(min(len(homes - {None}), pool.cores_for(request)), 1)


def good_claims(pool: Pool, request: Request, keep_apart: bool) -> List[Claim]:
    """The best claim in each zone, cheapest first. A guest that fits in no single zone spans as few as possible.

    With `keep_apart`, a claim avoids the CCXs and dies that others use. Without it, a claim fills the gaps beside
    other guests, which leaves whole CCXs free.
    """
    keep_apart, fewest = keep_apart and not request.wishes.is_dense, _fewest_nodes(pool, request)
    offers = list(offers_for(pool, request, keep_apart))
    for nodes in sorted(range(1, min(pool.cores_for(request), len(pool.zones)) + 1), key=lambda n: abs(n - fewest)):
        ranked = []
        for cells in _arrangements(pool, request, offers, nodes):
            shares = tuple(share for cell in cells for share in shares_of(*cell, keep_apart))
            claim = pool.claim(request, shares)
            ranked.append((cost(pool, claim), allocation.joined(cell.pick for cell in cells).tie_break, shares, claim))
        if ranked:
            return [entry[-1] for entry in sorted(ranked, key=lambda entry: entry[:-1])]
    return []


def offers_for(pool: Pool, request: Request, keep_apart: bool) -> Iterator[Offer]:
    """Ties go to the fewest CCXs that a GPU's guest may need, then the fewest with a neighbour, then the fewest such
    dies, then the smallest CCXs and dies."""
    usable = [(slot, len(cores)) for slot, cores in zip(pool.slots, pool.usable(request)) if cores]
    in_die = Counter((slot.zone, slot.die) for slot, size in usable for _ in range(size))
    for slot, size in usable:
        shares_ccx = keep_apart and pool.free[slot.number] != slot.cores
        shares_die = keep_apart and slot.die in pool.guest_dies
        tie_break = (blocks_gpu(pool, request, slot.cpus), shares_ccx, 0, size, 0)
        yield Offer(slot, size, tie_break, (0, 0, shares_die, 0, in_die[slot.zone, slot.die]), (slot.far,))


def blocks_gpu(pool: Pool, request: Request, cpus: CpuSet) -> bool:
    """Whether a guest with no device would take CPUs near a GPU."""
    return not request.devices and not cpus.isdisjoint(pool.near_gpus)


def _arrangements(pool: Pool, request: Request, offers: Sequence[Offer], nodes: int) -> Iterator[List[_Cell]]:
    """Ways to spread the guest over `nodes` zones: first inside each socket, then across sockets."""
    cores, need, memory = pool.cores_for(request), pool.cell_bytes(request, nodes), pool.memory_for(request)
    offers = [offer for offer in offers if memory[offer.slot.zone] >= need]
    scopes = [[o for o in offers if o.slot.socket == socket] for socket in sorted({o.slot.socket for o in offers})]
    for scope in [*scopes, offers] if len(scopes) > 1 else scopes:
        zones = list(_zone_picks(pool, request, scope))
        if len(zones) < nodes or sum(sorted(len(zone.picks) for zone in zones)[-nodes:]) < cores:
            continue
        if nodes == 1:
            yield from ([_Cell(zone.picks[cores], cores)] for zone in zones if cores in zone.picks)
        else:
            equal = _equal_cells(zones, cores, nodes)
            if equal:
                yield equal
            if request.devices or not equal:
                yield _unequal_cells(zones, cores, nodes)


def _zone_picks(pool: Pool, request: Request, offers: Sequence[Offer]) -> Iterator[_ZonePicks]:
    for zone, members in itertools.groupby(offers, lambda offer: offer.slot.zone):
        inside = tuple(members)
        picks = allocation.narrowest_up_to(inside, pool.cores_for(request))
        yield _ZonePicks(inside[0].slot.socket, device_distance(pool, zone, request), picks)


def _equal_cells(zones: List[_ZonePicks], cores: int, nodes: int) -> Optional[List[_Cell]]:
    each, rest = divmod(cores, nodes)
    able = sorted((zone for zone in zones if each in zone.picks), key=lambda zone: (zone.distance, zone.picks[each]))
    if rest or len(able) < nodes:
        return None
    ranked = []
    for place, zone in enumerate(able):
        # Take zones from each host socket in turn. With equal shares, the guest's sockets can match the host's.
        turn, pick = sum(other.socket == zone.socket for other in able[:place]), zone.picks[each]
        ranked.append((zone.distance, pick.penalty, pick.cost, turn, pick))
    return [_Cell(entry[-1], each) for entry in sorted(ranked)[:nodes]]


def _unequal_cells(zones: List[_ZonePicks], cores: int, nodes: int) -> List[_Cell]:
    """Solves a knapsack over zones. At equal cost the most even cells win, by the sum of their squared sizes."""
    # Maps the counts of cells and cores so far to the best scores, and the cells that have them.
    best: Dict[Tuple[int, int], Tuple[allocation.Scores, List[_Cell]]] = {(0, 0): ((), [])}
    for place, zone in enumerate(zones):
        later = sorted((len(other.picks) for other in zones[place + 1 :]), reverse=True)
        for (cells, had), (so_far, chosen) in list(best.items()):
            least = max(1, cores - had - sum(later[: nodes - cells - 1]))
            for count in range(least, min(len(zone.picks), cores - had) + 1) if cells < nodes else ():
                pick, key = zone.picks[count], (cells + 1, had + count)
                scores = allocation.total(so_far, (zone.distance, *pick.penalty, *pick.cost, count**2))
                if key not in best or scores < best[key][0]:
                    best[key] = scores, [*chosen, _Cell(pick, count)]
    return best[nodes, cores][1]


def shares_of(pick: Pick, cores: int, keep_apart: bool) -> Shares:
    """Divides the cores among the pick's CCXs: equally if it can with `keep_apart`, else the smallest gaps first."""
    offers = sorted(pick.offers, key=lambda offer: offer.size)
    each, rest = divmod(cores, len(offers))
    least = each if keep_apart and not rest and offers[0].size >= each else 1
    left, found = cores - least * len(offers), []
    for offer in offers:
        extra = min(left, offer.size - least)
        found.append((offer.slot.number, least + extra))
        left -= extra
    return tuple(found)


def best_shared_claim(pool: Pool, request: Request, present: CpuSet = NO_CPUS) -> Optional[Claim]:
    """Shared guests have the CPUs of one CCX in common or, if no CCX will do, those of one node.

    A guest that is retuned stays on its `present` CPUs, unless others are nearer to its devices.
    """
    memory, need = pool.memory_for(request), pool.cell_bytes(request, 1)
    able = [c for c in shared_claims(pool, request) if len(c.cpus) >= request.vcpus and memory[c.zones[0]] >= need]
    return min(able, key=lambda claim: _shared_rank(pool, claim, present), default=None)


def shared_claims(pool: Pool, request: Request) -> Iterator[Claim]:
    """A claim on each CCX and on each zone, with every core there that is free or already shared."""
    parts = [
        (index, tuple(core for core in slot.cores if core in pool.free[index] or core <= pool.shareable))
        for index, slot in enumerate(pool.slots)
    ]
    for zone in range(len(pool.zones)):
        inside = tuple((index, cores) for index, cores in parts if cores and pool.slots[index].zone == zone)
        for scope in [*((part,) for part in inside), inside] if inside else []:
            yield Claim(request, scope, (zone,), pool.cell_bytes(request, 1))


def _shared_rank(pool: Pool, claim: Claim, present: CpuSet) -> Tuple[int, bool, bool, int, List[float]]:
    own, cpus = cost(pool, claim), claim.cpus
    after = pool.load(cpus) + claim.request.vcpus / len(cpus)
    # Dense packing fills a CCX to one vCPU for each CPU before it starts on the next.
    crowding = [
        max(after, 1),
        blocks_gpu(pool, claim.request, cpus),
        -after if claim.request.wishes.is_dense else after,
    ]
    return own.device_distance, own.ccxs > 1, cpus != present, own.far_ccxs, crowding


def best_claim(pool: Pool, request: Request) -> Optional[Claim]:
    """Where a guest would go if it were the only new one."""
    return next((evened(pool, claim) for claim in good_claims(pool, request, keep_apart=True)), None)


def evened(pool: Pool, claim: Claim) -> Claim:
    """The claim with the largest equal shares of CCXs in the same nodes. Only then can dies show the guest's L3 caches.

    One core in each CCX is worse than unequal shares.
    """
    if claim.is_even or not claim.request.wishes.dies:
        return claim
    cores, usable = pool.cores_for(claim.request), pool.usable(claim.request)
    offered = [_candidates(pool, claim, zone) for zone in claim.zones]
    unequal = cost(pool, claim).unequal_cells
    for share in (share for share in range(max(map(len, usable)), 1, -1) if cores % share == 0):
        able = [[slot for slot in slots if len(usable[slot]) >= share] for slots in offered]
        in_turn = [slot for row in itertools.zip_longest(*able) for slot in row if slot is not None]
        if len(in_turn) * share >= cores:
            even = pool.claim(claim.request, tuple((slot, share) for slot in in_turn[: cores // share]))
            if even.zones == claim.zones and cost(pool, even).unequal_cells <= unequal:
                return even
    return claim


def _candidates(pool: Pool, claim: Claim, zone: int) -> List[int]:
    """The guest's own CCXs in the zone and then, unless it packs densely, the empty ones. The best come first."""
    own = {slot for slot, _ in claim.parts}
    dies, sockets = {pool.slots[slot].die for slot in own}, {pool.slots[slot].socket for slot in own}
    ranked = []
    for index, slot in enumerate(pool.slots):
        is_empty = pool.free[index] == slot.cores and slot.socket in sockets and not slot.far
        if slot.zone == zone and (index in own or (is_empty and not claim.request.wishes.is_dense)):
            ranked.append((index not in own, slot.die not in dies, slot.die in pool.guest_dies, index))
    return [entry[-1] for entry in sorted(ranked)]
