"""Assigns MPI ranks and their threads to cores. A pure function of a machine, a pool of CPUs and a request."""

from typing import Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Topology, within


class Request(NamedTuple):
    cores_per_l3: Optional[int] = None  # None means every core.
    threads_per_rank: int = 1
    smt: bool = False  # Run a thread on each SMT sibling, instead of one thread per core.


class Rank(NamedTuple):
    """An MPI rank. Its CPUs always lie inside one CCX."""

    ccx: int  # An index into Topology.ccxs.
    seats: Tuple[CpuSet, ...]  # The CPUs of each thread: a whole core, or a single CPU with --smt.

    @property
    def cpus(self) -> CpuSet:
        return union(self.seats)

    @property
    def threads(self) -> List[int]:
        """One CPU for each thread."""
        return [min(seat) for seat in self.seats]


class Layout(NamedTuple):
    topology: Topology
    request: Request
    ranks: Tuple[Rank, ...]  # In hwloc's order, so that consecutive ranks run on neighbouring cores.
    warnings: Tuple[str, ...]

    @property
    def cpus(self) -> CpuSet:
        return union(rank.cpus for rank in self.ranks)

    @property
    def threads(self) -> List[int]:
        return [cpu for rank in self.ranks for cpu in rank.threads]


def make(topology: Topology, pool: CpuSet, request: Request) -> Layout:
    ccxs = [logical(topology, topology.cores, ccx) for ccx in logical(topology, topology.ccxs, pool)]
    check_cores(request, most_cores(topology, pool))
    seats = [_seats(cores, request) for cores in ccxs]
    _check_threads(request, max(map(len, seats)), can_double=has_siblings(topology, pool) and not request.smt)
    size = request.threads_per_rank
    ranks = tuple(
        Rank(_ccx_number(topology, here[0]), tuple(here[start : start + size]))
        for here in seats
        for start in range(0, len(here) - size + 1, size)
    )
    return Layout(topology, request, ranks, tuple(_warnings(request, ccxs, seats)))


def logical(topology: Topology, sets: Iterable[CpuSet], cpus: CpuSet) -> List[CpuSet]:
    """The part of each set that lies in cpus, in hwloc's order."""
    return sorted(within(sets, cpus), key=lambda part: topology.logical_order.index(min(part)))


def most_cores(topology: Topology, pool: CpuSet) -> int:
    return max(len(topology.cores_in(ccx)) for ccx in topology.ccxs_in(pool))


def has_siblings(topology: Topology, pool: CpuSet) -> bool:
    return len(topology.cores_in(pool)) < len(pool)


def _ccx_number(topology: Topology, cpus: CpuSet) -> int:
    return next(number for number, ccx in enumerate(topology.ccxs) if ccx & cpus)


def _seats(cores: List[CpuSet], request: Request) -> List[CpuSet]:
    """Picks cores at an even stride, as AMD's tables do: 3 cores of 8 are cores 0, 2 and 4."""
    count = min(request.cores_per_l3 or len(cores), len(cores))
    chosen = cores[:: len(cores) // count][:count]
    return [frozenset([cpu]) for core in chosen for cpu in sorted(core)] if request.smt else chosen


def check_cores(request: Request, limit: int) -> None:
    if (request.cores_per_l3 or 0) > limit:
        problem = f"{request.cores_per_l3} cores per L3 do not fit: the limit here is {limit}"
        raise UserError(problem, f"Use --cores-per-l3 {limit} or less.")


def _check_threads(request: Request, limit: int, can_double: bool) -> None:
    size = request.threads_per_rank
    if size > limit:
        more = ", or add --smt to use SMT siblings" if can_double else ""
        problem = f"{size} threads per rank do not fit in one L3: the limit here is {limit}"
        raise UserError(problem, f"Use --threads-per-rank {limit} or less{more}.")
    if request.cores_per_l3 and limit % size:
        divisors = ", ".join(str(number) for number in range(1, limit + 1) if limit % number == 0)
        problem = f"the {limit} threads of an L3 do not divide into ranks of {size}"
        raise UserError(problem, f"Give --threads-per-rank one of: {divisors}.")


def _warnings(request: Request, ccxs: List[List[CpuSet]], seats: List[List[CpuSet]]) -> Iterable[str]:
    sizes = {min(len(cores), request.cores_per_l3 or len(cores)) for cores in ccxs}
    if len(sizes) > 1:
        yield (
            f"The CCXs are uneven: they give {min(sizes)} to {max(sizes)} cores each. "
            f"--cores-per-l3 {min(sizes)} loads them equally."
        )
    idle = sum(len(here) % request.threads_per_rank for here in seats)
    if idle:
        spare = units.count(idle, "CPU" if request.smt else "core")
        yield f"Ranks of {request.threads_per_rank} threads leave {spare} idle, since no rank crosses an L3."
    if request.smt and all(len(core) == 1 for cores in ccxs for core in cores):
        yield "These cores have no SMT siblings, so --smt changes nothing."
