"""Groups places into ranks, so that the parts of the machine are loaded alike.

As in OpenMP, a place is the CPUs of one thread: a core, or one CPU with --smt.
"""

import math
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, TypeVar

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings
from tuned_epyc.machine import dies
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import CpuSets, Topology, in_order, index_of
from tuned_epyc.words import Word

T = TypeVar("T")
Places = List[CpuSet]
_GpuCcxs = Dict[Gpu, List[int]]  # For each GPU, indexes into Usable.ccxs.


class Level(Word):
    """What --ranks-per takes."""

    L3 = "l3"
    DIE = "die"
    NODE = "node"
    SOCKET = "socket"
    GPU = "gpu"


_NAMES = {Level.L3: "L3", Level.DIE: "die", Level.NODE: "NUMA node", Level.SOCKET: "socket", Level.GPU: "GPU"}


class Grouping(NamedTuple):
    ranks: List[Places]
    warnings: Warnings


class Usable(NamedTuple):
    """The places that a job may use."""

    topology: Topology
    ccxs: List[Places]  # In hwloc's order.
    unit: str  # What messages call a place.

    @property
    def widest(self) -> int:
        return max(map(len, self.ccxs))


def levels(topology: Topology) -> Dict[Level, CpuSets]:
    """The parts of the machine, narrowest first."""
    nodes = in_order(node.cpus for node in topology.nodes)
    return {Level.L3: topology.ccxs, Level.DIE: dies.of(topology), Level.NODE: nodes, Level.SOCKET: topology.sockets}


def strided(items: Sequence[T], count: int) -> List[T]:
    """Picks at an even stride, as AMD's tables do: 3 cores of 8 are cores 0, 2 and 4."""
    return list(items[:: len(items) // count][:count])


def evenly(topology: Topology, items: Sequence[T], count: int, cpus: Callable[[T], CpuSet]) -> List[T]:
    """Balances the sockets first, then the nodes, dies, CCXs and cores. The items keep their order."""
    places = dict(enumerate(map(cpus, items)))
    return [items[index] for index in sorted(_evenly(places, count, [topology.cores, *levels(topology).values()]))]


def _evenly(places: Dict[int, CpuSet], count: int, narrowest_first: List[CpuSets]) -> List[int]:
    if not narrowest_first or count in (0, len(places)):
        return list(places)[:count]
    *narrower, parts = narrowest_first
    groups: Dict[int, Dict[int, CpuSet]] = {}
    for index, cpus in places.items():
        groups.setdefault(index_of(parts, cpus), {})[index] = cpus
    shares = dict.fromkeys(groups, 0)
    while count:
        with_room = [part for part, members in groups.items() if shares[part] < len(members)]
        for part in strided(with_room, min(count, len(with_room))):
            shares[part] += 1
            count -= 1
    return [index for part, members in groups.items() for index in _evenly(members, shares[part], narrower)]


def one_per(usable: Usable, level: Level, size: Optional[int]) -> Grouping:
    """One rank in each part of the machine that has any places, in hwloc's order."""
    places = [place for ccx in usable.ccxs for place in ccx]
    parts = ([place for place in places if place <= part] for part in levels(usable.topology)[level])
    return _one_in_each(usable, sorted(filter(None, parts), key=lambda part: places.index(part[0])), level, size)


def inside_ccxs(usable: Usable, size: int, wanted: Optional[int]) -> Grouping:
    ranks = [rank for ccx in usable.ccxs for rank in _chunks(ccx, size)]
    return Grouping(ranks, NO_WARNINGS if wanted else _idle(usable, ranks, "no rank crosses an L3"))


def of_whole_ccxs(usable: Usable, size: int, wanted: Optional[int]) -> Grouping:
    """Keeps ranks inside the narrowest part of the machine that holds one.

    To reach the `wanted` count, the CCXs that are left over form further ranks in wider parts.
    """
    places = [place for ccx in usable.ccxs if len(ccx) == usable.widest for place in ccx]
    _check_width(usable, size, len(places))
    ranks: List[Places] = []
    used = []  # The levels at which ranks were formed, narrowest first. None stands for the whole machine.
    spans = levels(usable.topology)
    if len(spans[Level.NODE]) < len(spans[Level.SOCKET]):
        del spans[Level.NODE]  # With NPS0, one node spans the sockets.
    for name, parts in [*spans.items(), (None, (usable.topology.online,))]:
        taken = union(map(union, ranks))
        more = [rank for part in parts for rank in _chunks([place for place in places if place <= part - taken], size)]
        if more and len(ranks) < (wanted or 1):
            ranks += only(usable, more, min(len(more), wanted - len(ranks))) if wanted else more
            used.append(name)
    ranks.sort(key=lambda rank: places.index(rank[0]))
    crossed = Level.SOCKET if used[-1] is None else used[0] if len(used) > 1 else None
    crossing = crossed and f"Some ranks of {size} threads cross a {_NAMES[crossed]}, since too few fit inside one."
    most, reason = len(places) // size, "each is made of whole CCXs"
    if used[0] and len(ranks) < most:
        reason = f"no rank crosses a {_NAMES[used[0]]}. With {most} on a host (--ranks), some do"
    return Grouping(ranks, Warnings(crossing, None if wanted else _idle(usable, ranks, reason)))


def _one_in_each(usable: Usable, parts: Sequence[Places], level: Level, size: Optional[int]) -> Grouping:
    """All ranks get equally many threads, because they share one OMP_NUM_THREADS and wait for the slowest."""
    least = min(map(len, parts))
    if (size or 0) > least:
        problem = f"{size} threads do not fit in the rank of each {_NAMES[level]}: the limit here is {least}"
        raise UserError(problem, f"Use --threads-per-rank {least} or less, or leave it out.")
    ranks = [evenly(usable.topology, part, size or least, frozenset) for part in parts]
    idle = sum(len(part) - least for part in parts)
    warning = f"Every rank gets {units.count(least, 'thread')}, like the smallest, which leaves "
    return Grouping(ranks, Warnings(f"{warning}{units.count(idle, usable.unit)} idle." if idle and not size else None))


def only(usable: Usable, ranks: List[Places], count: int) -> List[Places]:
    check_count(count, len(ranks))
    return evenly(usable.topology, ranks, count, union)


def check_count(count: int, limit: int) -> None:
    if count > limit:
        problem = f"{count} ranks on each host do not fit: the limit with these options is {limit}"
        raise UserError(problem, "Ask for fewer or narrower ranks, or use more hosts.")


def _chunks(places: Places, size: int) -> List[Places]:
    return [places[start : start + size] for start in range(0, len(places) - size + 1, size)]


def _check_width(usable: Usable, size: int, limit: int) -> None:
    if size > limit:
        problem = f"{size} threads per rank do not fit in whole CCXs: the limit here is {limit}"
        raise UserError(problem, f"Use --threads-per-rank {limit} or less. --smt counts SMT siblings too.")
    if size % usable.widest:
        below = size - size % usable.widest
        sizes = " or ".join(str(each) for each in (below, below + usable.widest) if each <= limit)
        problem = f"a rank of {size} threads neither fills whole CCXs nor fits in one"
        fix = f"Use --threads-per-rank {sizes}. With --cores-per-l3, a CCX gives fewer threads."
        raise UserError(f"{problem}, where the limit here is {usable.widest}", fix)


def _idle(usable: Usable, ranks: List[Places], reason: str) -> Warnings:
    idle = sum(map(len, usable.ccxs)) - sum(map(len, ranks))
    text = f"Ranks of {len(ranks[0])} threads leave {units.count(idle, usable.unit)} idle, since {reason}."
    return Warnings(text if idle else None)


def choose_gpus(usable: Usable, gpus: Sequence[Gpu], count: int) -> List[Gpu]:
    """That many GPUs, spread evenly. Those beside the job's cores come first."""
    pool = union(map(union, usable.ccxs))
    chosen: List[Gpu] = []
    for is_near in (True, False):
        group = [gpu for gpu in gpus if bool(gpu.device.cpus & pool) == is_near]
        chosen += evenly(usable.topology, group, min(count - len(chosen), len(group)), lambda gpu: gpu.device.cpus)
    return sorted(chosen, key=gpus.index)


def beside_gpus(usable: Usable, gpus: Sequence[Gpu], size: Optional[int]) -> Grouping:
    """One rank for each entry, in their order. A GPU that has several ranks has an entry for each."""
    # A hypervisor may show an L3 that spans nodes. Only a part of it is then near a GPU.
    pieces = ([place for place in ccx if place <= node.cpus] for ccx in usable.ccxs for node in usable.topology.nodes)
    usable = usable._replace(ccxs=list(filter(None, pieces)))
    # A GPU with few CCXs near it chooses first, so that one with many cannot take them.
    homes = dict(sorted(((gpu, _home(usable, gpu)) for gpu in gpus), key=lambda pair: len(pair[1])))
    needed = math.ceil(size / min(map(len, usable.ccxs))) if size else len(usable.ccxs)
    attempts = (_own(homes, count) for count in range(min(needed, len(usable.ccxs) // len(gpus)), 0, -1))
    shares = next(filter(None, attempts), None) or _shared(usable, homes)
    users = {ccx: [gpu for gpu in gpus if ccx in shares[gpu]] for ccx in range(len(usable.ccxs))}
    parts = [[s for ccx in sorted(shares[gpu]) for s in _part(usable, ccx, users[ccx], gpu)] for gpu in gpus]
    ranks, warnings = _one_in_each(usable, parts, Level.GPU, size)
    taken = union(place for rank in ranks for place in rank)
    dividing = [gpu for gpu, rank in zip(gpus, map(union, ranks)) if usable.topology.whole_ccxs(rank) & taken != rank]
    far = [gpu for gpu, rank in zip(gpus, ranks) if not union(rank) & gpu.device.cpus]
    too_few = f"There are too few CCXs near GPUs {_numbers(dividing)}, so their ranks divide a CCX."
    elsewhere = f"Jobs may use no core beside GPU {_numbers(far)}, so the nearest other cores serve."
    spare = sum(len(usable.ccxs[ccx]) for ccx in set().union(*homes.values()) if not users[ccx])
    idle = f"The ranks of a GPU get equally many whole CCXs, which leaves {units.count(spare, usable.unit)} idle."
    is_idle = spare and not size and any(gpu.turn for gpu in gpus)
    found = (too_few if dividing else None, elsewhere if far else None, idle if is_idle else None)
    return Grouping(ranks, Warnings(warnings, *found))


def _home(usable: Usable, gpu: Gpu) -> List[int]:
    """The CCXs that are local to the GPU or, if jobs may use none of them, on the nearest nodes. Largest first."""
    cpus = [union(ccx) for ccx in usable.ccxs]
    gaps = [0 if ccx & gpu.device.cpus else usable.topology.gap(gpu.device.cpus, ccx) for ccx in cpus]
    return sorted((ccx for ccx, gap in enumerate(gaps) if gap == min(gaps)), key=lambda ccx: -len(usable.ccxs[ccx]))


def _own(homes: _GpuCcxs, count: int) -> Optional[_GpuCcxs]:
    """That many CCXs for each GPU, or None if some GPU cannot have them."""
    shares: _GpuCcxs = {}
    for gpu, home in homes.items():
        shares[gpu] = [ccx for ccx in home if not any(ccx in taken for taken in shares.values())][:count]
    return shares if all(len(share) == count for share in shares.values()) else None


def _shared(usable: Usable, homes: _GpuCcxs) -> _GpuCcxs:
    """Each GPU goes to the CCX in which it gets the most places."""
    shares: _GpuCcxs = {}
    for gpu, home in homes.items():
        shares[gpu] = [max(home, key=lambda ccx: len(usable.ccxs[ccx]) / (1 + list(shares.values()).count([ccx])))]
    # The ranks of one GPU, and the partitions of one device, should be neighbours.
    for device in {gpu.device for gpu in homes}:
        own = [gpu for gpu in homes if gpu.device == device]
        shares.update(zip(own, sorted(shares[gpu] for gpu in own)))
    return shares


def _part(usable: Usable, ccx: int, users: List[Gpu], gpu: Gpu) -> Places:
    """This GPU's part of a CCX. Ranks never share a core."""
    places = usable.ccxs[ccx]
    cores = usable.topology.cores_in(union(places))
    count = len(cores) // len(users)
    if not count:
        problem = (
            f"{len(users)} ranks of GPUs {_numbers(users)} need a core each, and their CCX has {len(cores)} for jobs"
        )
        raise UserError(problem, "Ask for fewer with --ranks or --ranks-per-gpu, or allow more cores.")
    own = union(cores[users.index(gpu) * count :][:count])
    return [place for place in places if place <= own]


def _numbers(gpus: Sequence[Gpu]) -> str:
    return cpulist.to_text(gpu.number for gpu in gpus)
