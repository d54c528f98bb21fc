"""Assigns MPI ranks and their threads to cores. A pure function of a machine, a pool of CPUs and a request."""

from typing import Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import beside_gpus, seating, spread
from tuned_epyc.jobs.seating import Hall, Seating, Seats
from tuned_epyc.machine import dies, gpus
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import Topology, index_of, within

LEVELS = ("l3", "die", "node", "socket")


class Request(NamedTuple):
    cores_per_l3: Optional[int] = None  # None means every core.
    threads_per_rank: Optional[int] = None  # None means one or, with ranks_per, as many as fit.
    smt: bool = False  # Run a thread on each SMT sibling, instead of one thread per core.
    ranks_per: Optional[str] = None  # One of LEVELS, or "gpu".
    ranks: Optional[int] = None  # On this host. None means as many as fit.
    adapters: str = ""  # The adapters that the ranks of GPUs may use, in the form of UCX_NET_DEVICES.


class Rank(NamedTuple):
    """An MPI rank. If it has several CCXs, it has them to itself."""

    ccxs: Tuple[int, ...]  # Indexes into Topology.ccxs.
    seats: Tuple[CpuSet, ...]  # The CPUs of each thread: a whole core, or a single CPU with --smt.
    gpu: Optional[Gpu] = None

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
    ranks: Tuple[Rank, ...]  # In the order of their GPUs, or else in hwloc's, so that consecutive ranks are neighbours.
    warnings: Tuple[str, ...]

    @property
    def cpus(self) -> CpuSet:
        return union(rank.cpus for rank in self.ranks)

    @property
    def seats(self) -> List[CpuSet]:
        return [seat for rank in self.ranks for seat in rank.seats]

    @property
    def threads(self) -> List[int]:
        return [min(seat) for seat in self.seats]

    @property
    def threads_per_rank(self) -> int:
        return len(self.ranks[0].seats)

    def units(self, visible: CpuSet, threads: bool) -> List[CpuSet]:
        """The cores or hardware threads that a launcher sees. An index into the list is a logical number."""
        if threads:
            return [frozenset([cpu]) for cpu in self.topology.logical_order if cpu in visible]
        return logical(self.topology, self.topology.cores, visible)

    def tiles(self, visible: CpuSet) -> bool:
        """Whether the ranks take every core or thread in turn, which any launcher can do without a list."""
        cores = self.topology.cores_in(visible)
        is_even = all(len(core) == self.topology.threads_per_core for core in cores)
        return is_even and self.seats == self.units(visible, self.request.smt)


def make(topology: Topology, pool: CpuSet, request: Request) -> Layout:
    ccxs = [logical(topology, topology.cores, ccx) for ccx in logical(topology, topology.ccxs, pool)]
    check_cores(request, most_cores(topology, pool))
    hall = Hall(topology, [_seats(cores, request) for cores in ccxs], "CPU" if request.smt else "core")
    if request.ranks_per == "gpu":
        found = gpus.of(topology)
        used = gpus.with_adapters(
            topology, beside_gpus.choose(hall, found, request.ranks or len(found)), request.adapters
        )
        seated, warnings = beside_gpus.seat(hall, used, request.threads_per_rank)
        ranks = [_rank(topology, seats, gpu) for seats, gpu in zip(seated, used)]
        warnings += gpus.warnings(topology, used)
    else:
        seated, warnings = _seat(hall, request)
        ranks = [_rank(topology, seats) for seats in seating.only(hall, seated, request.ranks or len(seated))]
    return Layout(topology, request, tuple(ranks), (*_warnings(topology, request, ccxs), *warnings))


def logical(topology: Topology, sets: Iterable[CpuSet], cpus: CpuSet) -> List[CpuSet]:
    """The part of each set that lies in cpus, in hwloc's order."""
    return sorted(within(sets, cpus), key=lambda part: topology.logical_order.index(min(part)))


def most_cores(topology: Topology, pool: CpuSet) -> int:
    return max(len(topology.cores_in(ccx)) for ccx in topology.ccxs_in(pool))


def has_siblings(topology: Topology, pool: CpuSet) -> bool:
    return len(topology.cores_in(pool)) < len(pool)


def check_cores(request: Request, limit: int) -> None:
    if (request.cores_per_l3 or 0) > limit:
        problem = f"{request.cores_per_l3} cores per L3 do not fit: the limit here is {limit}"
        raise UserError(problem, f"Use --cores-per-l3 {limit} or less.")


def _seats(cores: List[CpuSet], request: Request) -> Seats:
    chosen = spread.strided(cores, min(request.cores_per_l3 or len(cores), len(cores)))
    return [frozenset([cpu]) for core in chosen for cpu in sorted(core)] if request.smt else chosen


def _seat(hall: Hall, request: Request) -> Seating:
    size = request.threads_per_rank or 1
    if request.ranks_per:
        return seating.one_in_each(hall, hall.parts(request.ranks_per), request.ranks_per, request.threads_per_rank)
    if size > hall.widest:
        return seating.of_whole_ccxs(hall, size, request.ranks)
    if request.cores_per_l3 and hall.widest % size:
        divisors = ", ".join(str(number) for number in range(1, hall.widest + 1) if hall.widest % number == 0)
        problem = f"the {hall.widest} threads of an L3 do not divide into ranks of {size}"
        raise UserError(problem, f"Give --threads-per-rank one of: {divisors}.")
    return seating.inside_ccxs(hall, size, request.ranks)


def _rank(topology: Topology, seats: Seats, gpu: Optional[Gpu] = None) -> Rank:
    return Rank(tuple(dict.fromkeys(index_of(topology.ccxs, seat) for seat in seats)), tuple(seats), gpu)


def _warnings(topology: Topology, request: Request, ccxs: List[List[CpuSet]]) -> Iterable[str]:
    sizes = {min(len(cores), request.cores_per_l3 or len(cores)) for cores in ccxs}
    if len(sizes) > 1:
        yield (
            f"The CCXs are uneven: they give {min(sizes)} to {max(sizes)} cores each. "
            f"--cores-per-l3 {min(sizes)} loads them equally."
        )
    if request.smt and all(len(core) == 1 for cores in ccxs for core in cores):
        yield "These cores have no SMT siblings, so --smt changes nothing."
    if request.ranks_per == "die" and dies.are_guessed(topology):
        yield "The kernel does not report dies, so each pair of neighbouring CCXs is taken for one."
