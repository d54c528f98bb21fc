"""The possible placements of one guest, and the cost of each."""

import functools
import itertools
from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.vm import picking
from tuned_epyc.vm.picking import Cost, Pick
from tuned_epyc.vm.pool import Claim, Pool, Shares
from tuned_epyc.vm.request import Request


class _Menu(NamedTuple):
    """The best CCXs that one zone can give a guest, for each count of cores."""

    zone: int
    socket: int
    distance: int  # From the guest's devices.
    picks: Dict[int, Pick]  # By count of cores.


_Cells = List[Tuple[Pick, int]]  # For each NUMA cell of the guest: its CCXs, and how many cores it takes from them.


def cost(pool: Pool, claim: Claim) -> Cost:
    slots = [pool.slots[slot] for slot, _ in claim.parts]
    cells = Counter(pool.slots[slot].zone for slot, cores in claim.parts for _ in cores)
    return Cost(
        nodes=abs(len(claim.zones) - _fewest_nodes(pool, claim.request)),
        device_distance=sum(_device_distance(pool, zone, claim.request) for zone in claim.zones),
        unequal_cells=int(len(set(cells.values())) > 1),
        far_ccxs=sum(slot.far for slot in slots),
        dies=len({(slot.zone, slot.die) for slot in slots}),
        ccxs=len(slots),
        sockets=len({slot.socket for slot in slots}),
    )


def _device_distance(pool: Pool, zone: int, request: Request) -> int:
    """The distance to the nearest device, so that each device's own node is as good as any other's."""
    topology, here = pool.topology, pool.zones[zone].node
    return min((topology.distance(here, n) for cpus in _homes(request) for n in topology.nodes_of(cpus)), default=0)


def _homes(request: Request) -> List[CpuSet]:
    """The CPUs near each device. A device that is near to more CPUs than another, and to those too, decides nothing."""
    near = {device.cpus for device in request.devices}
    return [cpus for cpus in near if not any(other < cpus for other in near)]


def _fewest_nodes(pool: Pool, request: Request) -> int:
    """A guest has a cell beside each of its devices."""
    allowed = [zone for zone in pool.zones if request.wishes.allows(zone.id)]
    homes = {next((zone.id for zone in allowed if zone.cpus & cpus), None) for cpus in _homes(request)}
    return max(min(len(homes - {None}), pool.cores_for(request)), 1)


def good_claims(pool: Pool, request: Request, keep_apart: bool) -> List[Claim]:
    """The best claim in each zone, cheapest first. A guest that fits in no single zone spans as few as possible."""
    keep_apart, fewest = keep_apart and not request.wishes.is_dense, _fewest_nodes(pool, request)
    counts = [len(usable) for usable in pool.usable(request)]
    for nodes in sorted(range(1, min(pool.cores_for(request), len(pool.zones)) + 1), key=lambda n: abs(n - fewest)):
        ranked = []
        for cells in _arrangements(pool, request, counts, nodes, keep_apart):
            shares = tuple(share for pick, count in cells for share in picking.shares(pick, count, keep_apart))
            claim = pool.claim(request, shares)
            fit = functools.reduce(picking.add, (pick.fit for pick, _ in cells))
            ranked.append((cost(pool, claim), fit, shares, claim))
        if ranked:
            return [entry[-1] for entry in sorted(ranked, key=lambda entry: entry[:-1])]
    return []


def _arrangements(pool: Pool, request: Request, counts: List[int], nodes: int, keep_apart: bool) -> Iterator[_Cells]:
    """Ways to spread the guest over `nodes` zones: first inside each socket, then across sockets."""
    cores, need, room = pool.cores_for(request), pool.cell_bytes(request, nodes), pool.room(request)
    slots = [index for index, slot in enumerate(pool.slots) if counts[index] and room[slot.zone] >= need]
    sockets = sorted({pool.slots[index].socket for index in slots})
    scopes = [[index for index in slots if pool.slots[index].socket == socket] for socket in sockets]
    for scope in scopes + ([slots] if len(scopes) > 1 else []):
        menus = list(_menus(pool, request, counts, scope, keep_apart))
        if len(menus) < nodes or sum(sorted(len(menu.picks) for menu in menus)[-nodes:]) < cores:
            continue
        if nodes == 1:
            yield from ([(menu.picks[cores], cores)] for menu in menus if cores in menu.picks)
        else:
            equal = _equal_cells(menus, cores, nodes)
            if equal:
                yield equal
            if request.devices or not equal:
                yield _unequal_cells(menus, cores, nodes)


def _menus(pool: Pool, request: Request, counts: List[int], slots: List[int], keep_apart: bool) -> Iterator[_Menu]:
    for zone, members in itertools.groupby(slots, lambda index: pool.slots[index].zone):
        inside = list(members)
        picks = picking.best_picks(tuple(picking.offers(pool, counts, inside)), keep_apart)
        yield _Menu(zone, pool.slots[inside[0]].socket, _device_distance(pool, zone, request), picks)


def _equal_cells(menus: List[_Menu], cores: int, nodes: int) -> Optional[_Cells]:
    each, rest = divmod(cores, nodes)
    able = [menu for menu in menus if each in menu.picks]
    if rest or len(able) < nodes:
        return None
    able.sort(key=lambda menu: (menu.distance, menu.picks[each]))
    # Take zones from each host socket in turn. With equal shares, the guest's sockets can match the host's.
    turn = {menu.zone: sum(other.socket == menu.socket for other in able[:place]) for place, menu in enumerate(able)}
    able.sort(key=lambda menu: (menu.distance, menu.picks[each].cost, turn[menu.zone]))
    return [(menu.picks[each], each) for menu in able[:nodes]]


def _unequal_cells(menus: List[_Menu], cores: int, nodes: int) -> _Cells:
    """Solves a knapsack over zones. At equal cost the most even cells win, by the sum of their squared sizes."""
    # Maps (cells, cores) so far to the best (cost, sum of squares, cells).
    best: Dict[Tuple[int, int], Tuple[Cost, int, _Cells]] = {(0, 0): (Cost(), 0, [])}
    for place, menu in enumerate(menus):
        later = sorted((len(other.picks) for other in menus[place + 1 :]), reverse=True)
        for (cells, had), (so_far, squares, chosen) in list(best.items()):
            least = max(1, cores - had - sum(later[: nodes - cells - 1]))
            for count in range(least, min(len(menu.picks), cores - had) + 1) if cells < nodes else ():
                pick, key = menu.picks[count], (cells + 1, had + count)
                total = picking.add(so_far, pick.cost._replace(device_distance=menu.distance)), squares + count**2
                if key not in best or total < best[key][:2]:
                    best[key] = (*total, [*chosen, (pick, count)])
    return best[nodes, cores][-1]


def all_claims(pool: Pool, request: Request) -> List[Claim]:
    """Every way to divide the guest's cores among the CCXs, cheapest first. Exponential, so only for a small pool."""
    counts = [(slot, len(usable)) for slot, usable in enumerate(pool.usable(request)) if usable]
    claims = (pool.claim(request, shares) for shares in _all_shares(counts, pool.cores_for(request)))
    room = pool.room(request)
    fitting = (claim for claim in claims if all(room[zone] >= claim.cell_bytes for zone in claim.zones))
    return sorted(fitting, key=lambda claim: cost(pool, claim))


def _all_shares(counts: List[Tuple[int, int]], cores: int) -> Iterator[Shares]:
    if not cores:
        yield ()
    elif sum(count for _, count in counts) >= cores:
        slot, most = counts[0]
        for count in range(min(most, cores), -1, -1):
            for rest in _all_shares(counts[1:], cores - count):
                yield ((slot, count), *rest) if count else rest
