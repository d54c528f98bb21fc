"""Picks the cores for one job. A pure function of a machine, a pool of CPUs and what is in use."""

from collections import Counter
from typing import Dict, FrozenSet, NamedTuple, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.jobs.ranks import levels
from tuned_epyc.machine import allocation
from tuned_epyc.machine.allocation import Offer, Scores
from tuned_epyc.machine.model import CpuSets, Topology, in_order, within


class Use(NamedTuple):
    """How many jobs are on each core of the pool."""

    claimed: Dict[CpuSet, int]  # Counts only the jobs that `run` started.
    taken: Dict[CpuSet, int]  # As `claimed`, but at least 1 for a core that other work keeps busy.


class Choice(NamedTuple):
    cores: CpuSets
    shared: CpuSet  # The chosen CPUs that were already in use.

    @property
    def cpus(self) -> CpuSet:
        return union(self.cores)


def on_nodes(topology: Topology, pool: CpuSet, numbers: FrozenSet[int]) -> CpuSet:
    """The pool's CPUs on these NUMA nodes. With no node, all of them."""
    usable = {node.id: node.cpus & pool for node in topology.nodes_of(pool) if node.id is not None}
    missing = numbers.difference(usable)
    if missing:
        problem = f"the job may use CPUs {cpulist.to_text(pool)}, and none is on NUMA node {cpulist.to_text(missing)}"
        raise UserError(problem, f"Use --node {cpulist.to_text(usable)}." if usable else "Leave out --node.")
    return union(usable[number] for number in numbers) or pool


def check_fits(topology: Topology, pool: CpuSet, count: Optional[int]) -> None:
    limit = len(topology.cores_in(pool))
    if count and count > limit:
        problem = f"{count} cores do not fit: the limit here is {units.count(limit, 'core')}"
        raise UserError(f"{problem} (CPUs {cpulist.to_text(pool)})", f"Use --cores {limit} or less.")


def choose(topology: Topology, pool: CpuSet, count: Optional[int], claims: Sequence[CpuSet], busy: CpuSet) -> Choice:
    """Picks `count` cores or, if `count` is None, the least busy whole CCX."""
    check_fits(topology, pool, count)
    jobs = Counter(cpu for claim in claims for cpu in claim)
    claimed = {core: max(jobs[cpu] for cpu in core) for core in topology.cores_in(pool)}
    use = Use(claimed, {core: max(claimed[core], int(bool(core & busy))) for core in claimed})
    if count is None:
        cores = min(map(topology.cores_in, topology.ccxs_in(pool)), key=lambda ccx: _crowding(ccx, use))
    else:
        cores = _narrowest(topology, pool, count, use)
    return Choice(cores, union(core for core in cores if use.taken[core]))


def _crowding(cores: CpuSets, use: Use) -> Scores:
    """Lowest for the least busy group of cores: its jobs per 1,000 cores, then its claims, then the larger group."""
    return 1000 * sum(use.taken[c] for c in cores) // len(cores), sum(use.claimed[c] for c in cores), -len(cores)


def _narrowest(topology: Topology, pool: CpuSet, count: int, use: Use) -> CpuSets:
    """Prefers free cores to a narrow span, because sharing a core costs far more than crossing an L3."""
    most_jobs = sorted(use.taken.values())[count - 1]  # The job needs no core that is busier than this.
    crowding, offers, usable = _crowding_around(topology, pool, count, use), [], {}
    for slot in allocation.slots_of(topology):
        cores = usable[slot] = [core for core in within(slot.cores, pool) if use.taken[core] <= most_jobs]
        if cores:
            less_busy = sum(use.taken[core] < most_jobs for core in cores)  # The job must get all of these.
            offers.append(Offer(slot, len(cores), crowding[cores[0]], penalty=(-less_busy,)))
    pick = allocation.narrowest_up_to(tuple(offers), count)[count]
    offered = [core for offer in sorted(pick.offers, key=lambda offer: -offer.size) for core in usable[offer.slot]]
    return in_order(sorted(offered, key=use.taken.__getitem__)[:count])


def _crowding_around(topology: Topology, pool: CpuSet, count: int, use: Use) -> Dict[CpuSet, Scores]:
    """For each core, the crowding of the narrowest part of the machine that can hold the job, and of those inside."""
    found: Dict[CpuSet, Scores] = dict.fromkeys(use.taken, ())
    for parts in sorted(levels(topology).values(), key=len, reverse=True):
        groups = [topology.cores_in(part) for part in within(parts, pool)]
        for cores in groups:
            scores = _crowding(cores, use)
            found.update({core: scores + found[core] for core in cores})
        if max(map(len, groups)) >= count:
            break
    return found
