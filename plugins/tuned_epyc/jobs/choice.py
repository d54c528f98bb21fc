"""Picks the cores for one job. A pure function of a machine, a pool of CPUs and what is in use."""

import itertools
from collections import Counter
from typing import Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine import dies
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
    use = _use(topology.cores_in(pool), claims, busy)
    if count is None:
        cores = min(map(topology.cores_in, topology.ccxs_in(pool)), key=lambda ccx: _crowding(ccx, use))
    else:
        cores = _smallest_span(topology, pool, count, use)
    return Choice(cores, union(core for core in cores if use.taken[core]))


def _use(cores: CpuSets, claims: Sequence[CpuSet], busy: CpuSet) -> Use:
    jobs = Counter(cpu for claim in claims for cpu in claim)
    claimed = {core: max(jobs[cpu] for cpu in core) for core in cores}
    return Use(claimed, {core: max(claimed[core], int(bool(core & busy))) for core in cores})


def _crowding(cores: CpuSets, use: Use) -> Tuple[float, int, int]:
    """A sort key that puts the least busy group of cores first."""
    return sum(use.taken[core] for core in cores) / len(cores), sum(use.claimed[core] for core in cores), -len(cores)


def _smallest_span(topology: Topology, pool: CpuSet, count: int, use: Use) -> CpuSets:
    """Prefers free cores to a narrow span, because sharing a core costs far more than crossing an L3."""
    options = []
    all_dies, nodes = dies.of(topology), in_order(node.cpus for node in topology.nodes)
    # From the narrowest span to the widest. With "L3 as NUMA" in the firmware, a node can be narrower than a die.
    levels = [topology.ccxs, *sorted((all_dies, nodes, topology.sockets), key=len, reverse=True), (topology.online,)]
    for width, level in enumerate(levels):
        spans = [cores for cores in map(topology.cores_in, within(level, pool)) if len(cores) >= count]
        # Starting with the emptiest die can take more CCXs than starting with the emptiest CCX, so try both.
        orders = levels[:width], [inner for inner in levels[:width] if inner is not all_dies]
        for cores, narrower in itertools.product(spans, orders):
            best = _best_cores(cores, narrower, use)[:count]
            spread = [len(within(parts, union(best))) for parts in (all_dies, topology.ccxs)]
            options.append(((sum(use.taken[core] for core in best), width, spread, _crowding(cores, use)), best))
    return in_order(min(options, key=lambda option: option[0])[1])


def _best_cores(cores: CpuSets, narrower: List[CpuSets], use: Use) -> List[CpuSet]:
    """Sorts the least used cores first, then by the emptiest socket, node, die and CCX, so a job spans few of each."""
    keys = {core: [use.taken[core]] for core in cores}
    for level in reversed(narrower):
        for part in within(level, union(cores)):
            members = [core for core in cores if core <= part]
            room = sum(not use.taken[core] for core in members)
            for core in members:
                keys[core] += [-room, min(part)]
    return sorted(cores, key=keys.__getitem__)
