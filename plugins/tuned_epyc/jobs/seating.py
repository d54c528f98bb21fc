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
    """Keeps each rank inside the narrowest part of the machine that holds one, unless too few ranks then fit."""
    full = [ccx for ccx in hall.ccxs if len(ccx) == hall.widest]
    _check_width(hall, size, len(full) * hall.widest)
    levels = {**spread.levels(hall.topology), "machine": (hall.topology.online,)}
    options = {
        name: [rank for part in parts for rank in _chunks([s for ccx in full if ccx[0] <= part for s in ccx], size)]
        for name, parts in levels.items()
    }
    narrowest = next(name for name, ranks in options.items() if ranks)
    level = next((name for name, ranks in options.items() if len(ranks) >= (wanted or 1)), "machine")
    order = hall.topology.logical_order
    ranks, most = sorted(options[level], key=lambda rank: order.index(min(rank[0]))), len(options["machine"])
    if wanted:
        crossing = f"To fit {wanted} ranks on a host, some of them cross a {_NAMES[narrowest]}."
        return Seating(ranks, [crossing] if level != narrowest else [])
    reason = f"no rank crosses a {_NAMES[level]}. --ranks {most} lifts that limit"
    return Seating(ranks, _idle(hall, ranks, reason if len(ranks) < most else "each is made of whole CCXs"))


def one_in_each(hall: Hall, parts: Sequence[Seats], level: str, size: Optional[int]) -> Seating:
    """All ranks get equally many threads, because they share one OMP_NUM_THREADS and wait for the slowest."""
    least = min(map(len, parts))
    if (size or 0) > least:
        problem = f"{size} threads do not fit in the rank of each {_NAMES[level]}: the limit here is {least}"
        raise UserError(problem, f"Use --threads-per-rank {least} or less, or leave it out.")
    ranks = [spread.evenly(hall.topology, part, size or least) for part in parts]
    idle = sum(len(part) - least for part in parts)
    warning = f"Every rank gets {units.count(least, 'thread')}, like the smallest, which leaves "
    return Seating(ranks, [f"{warning}{units.count(idle, hall.unit)} idle."] if idle and not size else [])


def only(hall: Hall, ranks: List[Seats], count: int) -> List[Seats]:
    check_count(count, len(ranks))
    by_cpus = {union(rank): rank for rank in ranks}
    return [by_cpus[cpus] for cpus in spread.evenly(hall.topology, list(by_cpus), count)]


def check_count(count: int, limit: int) -> None:
    if count > limit:
        problem = f"{count} ranks do not fit on one host: the limit with these options is {limit}"
        raise UserError(problem, f"Use --ranks {limit} or less for each host, narrower ranks, or more --hosts.")


def _chunks(seats: Seats, size: int) -> List[Seats]:
    return [seats[start : start + size] for start in range(0, len(seats) - size + 1, size)]


def _check_width(hall: Hall, size: int, limit: int) -> None:
    if size > limit:
        problem = f"{size} threads per rank do not fit in whole CCXs: the limit here is {limit}"
        raise UserError(problem, f"Use --threads-per-rank {limit} or less. --smt counts SMT siblings too.")
    if size % hall.widest:
        below = size - size % hall.widest
        problem = (
            f"{size} threads per rank do not fit in one L3, where the limit here is {hall.widest}, or fill several"
        )
        fix = f"Use --threads-per-rank {below} or {below + hall.widest}, or a --cores-per-l3 that divides {size}."
        raise UserError(problem, fix)


def _idle(hall: Hall, ranks: List[Seats], reason: str) -> List[str]:
    idle = sum(map(len, hall.ccxs)) - sum(map(len, ranks))
    text = f"Ranks of {len(ranks[0])} threads leave {units.count(idle, hall.unit)} idle, since {reason}."
    return [text] if idle else []
