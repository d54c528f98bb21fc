"""Groups seats into ranks. A seat is the CPUs of one thread: a whole core, or a single CPU with --smt."""

from typing import List, NamedTuple, Optional, Sequence

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import spread
from tuned_epyc.machine.model import Topology

Seats = List[CpuSet]

_NAMES = {"l3": "L3", "die": "die", "node": "NUMA node", "socket": "socket", "gpu": "GPU", "machine": "machine"}


class Seating(NamedTuple):
    ranks: List[Seats]
    warnings: List[str]


class Hall(NamedTuple):
    """The seats that a job may use."""

    topology: Topology
    ccxs: List[Seats]  # In hwloc's order.
    unit: str  # What messages call a seat.

    @property
    def widest(self) -> int:
        return max(map(len, self.ccxs))

    def parts(self, level: str) -> List[Seats]:
        """The seats of each part of the machine that has any, in hwloc's order."""
        seats = [seat for ccx in self.ccxs for seat in ccx]
        found = ([seat for seat in seats if seat <= part] for part in spread.levels(self.topology)[level])
        return sorted(filter(None, found), key=lambda part: seats.index(part[0]))


def inside_ccxs(hall: Hall, size: int, wanted: Optional[int]) -> Seating:
    ranks = [rank for ccx in hall.ccxs for rank in _chunks(ccx, size)]
    return Seating(ranks, [] if wanted else _idle(hall, ranks, "no rank crosses an L3"))


def of_whole_ccxs(hall: Hall, size: int, wanted: Optional[int]) -> Seating:
    """Keeps ranks inside the narrowest part of the machine that holds one.

    To reach the `wanted` count, the CCXs that are left over form further ranks in wider parts.
    """
    seats = [seat for ccx in hall.ccxs if len(ccx) == hall.widest for seat in ccx]
    _check_width(hall, size, len(seats))
    ranks: List[Seats] = []
    used = []  # The levels at which ranks were formed, narrowest first.
    levels = spread.levels(hall.topology)
    if len(levels["node"]) < len(levels["socket"]):
        del levels["node"]  # With NPS0, one node spans the sockets.
    for name, parts in {**levels, "machine": (hall.topology.online,)}.items():
        taken = union(map(union, ranks))
        more = [rank for part in parts for rank in _chunks([seat for seat in seats if seat <= part - taken], size)]
        if more and len(ranks) < (wanted or 1):
            ranks += only(hall, more, min(len(more), wanted - len(ranks))) if wanted else more
            used.append(name)
    ranks.sort(key=lambda rank: seats.index(rank[0]))
    crossed = "socket" if used[-1] == "machine" else used[0] if len(used) > 1 else None
    warnings = (
        [f"Some ranks of {size} threads cross a {_NAMES[crossed]}, since too few fit inside one."] if crossed else []
    )
    most = len(seats) // size
    reason = f"no rank crosses a {_NAMES[used[0]]}. With {most} on a host (--ranks), some do"
    idle = _idle(hall, ranks, reason if len(ranks) < most else "each is made of whole CCXs")
    return Seating(ranks, warnings if wanted else warnings + idle)


def one_in_each(hall: Hall, parts: Sequence[Seats], level: str, size: Optional[int]) -> Seating:
    """All ranks get equally many threads, because they share one OMP_NUM_THREADS and wait for the slowest."""
    least = min(map(len, parts))
    if (size or 0) > least:
        problem = f"{size} threads do not fit in the rank of each {_NAMES[level]}: the limit here is {least}"
        raise UserError(problem, f"Use --threads-per-rank {least} or less, or leave it out.")
    ranks = [spread.evenly(hall.topology, part, size or least, frozenset) for part in parts]
    idle = sum(len(part) - least for part in parts)
    warning = f"Every rank gets {units.count(least, 'thread')}, like the smallest, which leaves "
    return Seating(ranks, [f"{warning}{units.count(idle, hall.unit)} idle."] if idle and not size else [])


def only(hall: Hall, ranks: List[Seats], count: int) -> List[Seats]:
    check_count(count, len(ranks))
    return spread.evenly(hall.topology, ranks, count, union)


def check_count(count: int, limit: int) -> None:
    if count > limit:
        problem = f"{count} ranks on each host do not fit: the limit with these options is {limit}"
        raise UserError(problem, "Ask for fewer or narrower ranks, or use more hosts.")


def _chunks(seats: Seats, size: int) -> List[Seats]:
    return [seats[start : start + size] for start in range(0, len(seats) - size + 1, size)]


def _check_width(hall: Hall, size: int, limit: int) -> None:
    if size > limit:
        problem = f"{size} threads per rank do not fit in whole CCXs: the limit here is {limit}"
        raise UserError(problem, f"Use --threads-per-rank {limit} or less. --smt counts SMT siblings too.")
    if size % hall.widest:
        below = size - size % hall.widest
        sizes = " or ".join(str(each) for each in (below, below + hall.widest) if each <= limit)
        problem = (
            f"a rank of {size} threads neither fills whole CCXs nor fits in one, where the limit here is {hall.widest}"
        )
        raise UserError(problem, f"Use --threads-per-rank {sizes}. With --cores-per-l3, a CCX gives fewer threads.")


def _idle(hall: Hall, ranks: List[Seats], reason: str) -> List[str]:
    idle = sum(map(len, hall.ccxs)) - sum(map(len, ranks))
    text = f"Ranks of {len(ranks[0])} threads leave {units.count(idle, hall.unit)} idle, since {reason}."
    return [text] if idle else []
