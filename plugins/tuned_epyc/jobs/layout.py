"""Assigns MPI ranks and their threads to cores. A pure function of a machine, a pool of CPUs and a request."""

from typing import Iterable, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.jobs import ranks
from tuned_epyc.jobs.ranks import Grouping, Level, Places, Usable
from tuned_epyc.machine import dies, gpus
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import Topology, index_of, within


class Request(NamedTuple):
    cores_per_l3: Optional[int] = None  # None means every core.
    threads_per_rank: Optional[int] = None  # None means one or, with ranks_per, as many as fit.
    smt: bool = False  # Run a thread on each SMT sibling, instead of one thread per core.
    ranks_per: Optional[Level] = None
    ranks: Optional[int] = None  # On this host. None means as many as fit.
    adapters: str = ""  # The adapters that the ranks of GPUs may use, in the form of UCX_NET_DEVICES.
    gpus: Optional[Sequence[Gpu]] = None  # Those that the job may use. None means all that the topology has.
    ranks_per_gpu: int = 1


class Rank(NamedTuple):
    """An MPI rank. If it has several CCXs, it has them to itself."""

    ccxs: Tuple[int, ...]  # Indexes into Topology.ccxs.
    places: Tuple[CpuSet, ...]  # The CPUs of each thread: a whole core, or a single CPU with --smt.
    gpu: Optional[Gpu] = None

    @property
    def cpus(self) -> CpuSet:
        return union(self.places)

    @property
    def threads(self) -> List[int]:
        """One CPU for each thread."""
        return [min(place) for place in self.places]


class Layout(NamedTuple):
    topology: Topology
    request: Request
    ranks: Tuple[Rank, ...]  # In the order of their GPUs, or else in hwloc's, so that consecutive ranks are neighbours.
    warnings: Warnings

    @property
    def cpus(self) -> CpuSet:
        return union(rank.cpus for rank in self.ranks)

    @property
    def places(self) -> List[CpuSet]:
        return [place for rank in self.ranks for place in rank.places]

    @property
    def threads(self) -> List[int]:
        return [min(place) for place in self.places]

    @property
    def threads_per_rank(self) -> int:
        return len(self.ranks[0].places)

    @property
    def summary(self) -> str:
        return f"{units.count(len(self.ranks), 'rank')} of {units.count(self.threads_per_rank, 'thread')} on each host"

    def units(self, visible: CpuSet, threads: bool) -> List[CpuSet]:
        """The cores or hardware threads that a launcher sees. An index into the list is a logical number."""
        if threads:
            return [frozenset([cpu]) for cpu in self.topology.logical_order if cpu in visible]
        return logical(self.topology, self.topology.cores, visible)

    def tiles(self, visible: CpuSet) -> bool:
        """Whether the ranks take every core or thread in turn, which any launcher can do without a list."""
        cores = self.topology.cores_in(visible)
        is_even = all(len(core) == self.topology.threads_per_core for core in cores)
        return is_even and self.places == self.units(visible, self.request.smt)


def make(topology: Topology, pool: CpuSet, request: Request) -> Layout:
    ccxs = [logical(topology, topology.cores, ccx) for ccx in logical(topology, topology.ccxs, pool)]
    check_cores(request, most_cores(topology, pool))
    places = [ranks.strided(cores, min(request.cores_per_l3 or len(cores), len(cores))) for cores in ccxs]
    if request.smt:
        places = [[frozenset([cpu]) for core in cores for cpu in sorted(core)] for cores in places]
    usable = Usable(topology, places, "CPU" if request.smt else "core")
    if request.ranks_per == Level.GPU:
        used = _gpu_of_each_rank(usable, request)
        groups, warnings = ranks.beside_gpus(usable, used, request.threads_per_rank)
        made = [_rank(topology, group, gpu) for group, gpu in zip(groups, used)]
        warnings = Warnings(warnings, gpus.warnings(topology, used))
    else:
        groups, warnings = _group(usable, request)
        made = [_rank(topology, group) for group in ranks.only(usable, groups, request.ranks or len(groups))]
    return Layout(topology, request, tuple(made), Warnings(_warnings(topology, request, ccxs), warnings))


def _gpu_of_each_rank(usable: Usable, request: Request) -> List[Gpu]:
    topology, each = usable.topology, request.ranks_per_gpu
    given = gpus.required(gpus.of(topology) if request.gpus is None else request.gpus)
    count = request.ranks or each * len(given)
    ranks.check_count(count, each * len(given))
    if count % each:
        problem = f"{units.count(count, 'rank')} on each host cannot be {each} for each GPU"
        raise UserError(problem, f"Give --ranks a multiple of {each} for each host.")
    chosen = gpus.with_adapters(topology, ranks.choose_gpus(usable, given, count // each), request.adapters)
    return [gpu._replace(turn=turn) for gpu in chosen for turn in range(each)]


def logical(topology: Topology, sets: Iterable[CpuSet], cpus: CpuSet) -> List[CpuSet]:
    """The part of each set that lies in cpus, in hwloc's order."""
    return sorted(within(sets, cpus), key=lambda part: topology.logical_order.index(min(part)))


def most_cores(topology: Topology, pool: CpuSet) -> int:
    return max(len(topology.cores_in(ccx)) for ccx in topology.ccxs_in(pool))


def check_cores(request: Request, limit: int) -> None:
    if (request.cores_per_l3 or 0) > limit:
        problem = f"{request.cores_per_l3} cores per L3 do not fit: the limit here is {limit}"
        raise UserError(problem, f"Use --cores-per-l3 {limit} or less.")


def _group(usable: Usable, request: Request) -> Grouping:
    size = request.threads_per_rank or 1
    if request.ranks_per:
        return ranks.one_per(usable, request.ranks_per, request.threads_per_rank)
    if size > usable.widest:
        return ranks.of_whole_ccxs(usable, size, request.ranks)
    if request.cores_per_l3 and usable.widest % size:
        divisors = ", ".join(str(number) for number in range(1, usable.widest + 1) if usable.widest % number == 0)
        problem = f"the {usable.widest} threads of an L3 do not divide into ranks of {size}"
        raise UserError(problem, f"Give --threads-per-rank one of: {divisors}.")
    return ranks.inside_ccxs(usable, size, request.ranks)


def _rank(topology: Topology, places: Places, gpu: Optional[Gpu] = None) -> Rank:
    return Rank(tuple(dict.fromkeys(index_of(topology.ccxs, place) for place in places)), tuple(places), gpu)


def _warnings(topology: Topology, request: Request, ccxs: List[List[CpuSet]]) -> Iterable[str]:
    sizes = {min(len(cores), request.cores_per_l3 or len(cores)) for cores in ccxs}
    if len(sizes) > 1:
        fix = f"--cores-per-l3 {min(sizes)} loads them equally."
        yield f"The CCXs are uneven: they give {min(sizes)} to {max(sizes)} cores each. {fix}"
    if request.smt and all(len(core) == 1 for cores in ccxs for core in cores):
        yield "These cores have no SMT siblings, so --smt changes nothing."
    if request.ranks_per == Level.DIE and dies.are_guessed(topology):
        yield "The kernel does not report dies, so each pair of neighbouring CCXs is taken for one."
