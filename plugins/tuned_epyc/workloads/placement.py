"""Places workloads. A pure function of a plan, the workloads, and their earlier placement."""

import itertools
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import picking
from tuned_epyc.workloads.model import NO_OBSTACLES, Obstacles, Placed, Placement, Workload
from tuned_epyc.workloads.picking import Candidate, Pool


def place(
    plan: Plan, workloads: Sequence[Workload], earlier: Sequence[Placed] = (), obstacles: Obstacles = NO_OBSTACLES
) -> Placement:
    """Raises UserError if a workload does not fit."""
    before = {placed.name: placed for placed in earlier}
    workloads = [workload.partitioned(plan.is_dynamic) for workload in workloads]
    pool = Pool(plan, obstacles.guests)
    moving = [workload for workload in workloads if not _stays(pool, workload, before.get(workload.name), obstacles)]
    staying = list(pool.placed)
    try:
        # In the file's order, a section that is added at the end changes nothing even where there is no record.
        _place_all(pool, moving, before, obstacles)
    except UserError as in_order:
        pool.placed = staying
        try:
            _place_all(pool, sorted(moving, key=_ease), before, obstacles)
        except UserError:
            raise in_order from None
    found = {placed.name: placed for placed in pool.placed}
    result = [found[workload.name] for workload in workloads]
    return Placement(result, Warnings(*(_warnings(plan, placed, before.get(placed.name)) for placed in result)))


def salvage(plan: Plan, earlier: Sequence[Placed], obstacles: Obstacles = NO_OBSTACLES) -> Placement:
    """Keeps the earlier placement as far as the plan still allows. A workload with no room is dropped, and named."""
    pool = Pool(plan, obstacles.guests)
    before, moving, lost = {placed.name: placed for placed in earlier}, [], []
    for placed in earlier:
        workload = placed.workload.partitioned(plan.is_dynamic)
        if _stays(pool, workload, placed, obstacles):
            continue
        without_pages = placed._replace(workload=placed.workload._replace(hugepages=""))
        if _stays(pool, workload._replace(hugepages=""), without_pages, obstacles):
            lost.append(f"{placed.name} goes without its huge pages.")
        else:
            moving.append(workload)
    for workload in moving:
        try:
            _place_all(pool, [workload], before, obstacles)
        except UserError:
            lost.append(f"{workload.name} has lost its CPUs, and fits nowhere else.")
    result = sorted(pool.placed, key=lambda placed: list(before).index(placed.name))
    return Placement(result, Warnings(*(_warnings(plan, each, before[each.name]) for each in result), lost))


def _ease(workload: Workload) -> Tuple[bool, int, int]:
    """A sort key that puts first the workloads that have the fewest places to go."""
    return not workload.near and workload.node is None, -workload.ccxs, -workload.cores


def _stays(pool: Pool, workload: Workload, earlier: Optional[Placed], obstacles: Obstacles) -> bool:
    """Gives an unchanged workload its earlier cores, if they are still there for it."""
    if earlier is None or earlier.workload.demand != workload.demand:
        return False
    # A device can be missing for a while, as before its driver has loaded. That is no reason to move or refuse.
    device = pool.plan.topology.device(workload.near) if workload.near else None
    # A workload of whole CCXs grows with them, but must not lose its CPUs to cores that are not isolated yet.
    cpus = (device.cpus if device else pool.plan.isolated) - (obstacles.unready - earlier.occupied)
    for zone, free in pool.free(workload, cpus):
        pick = picking.same_cores(workload, zone, free, earlier)
        if pick and (workload.node is None or zone.id == earlier.node):
            try:
                pool.placed.append(_placed(pool, workload, pick, earlier))
            except UserError:
                return False  # The node no longer has room for its huge pages.
            return True
    return False


def _place_all(pool: Pool, workloads: Sequence[Workload], before: Dict[str, Placed], obstacles: Obstacles) -> None:
    _, busy, unready = obstacles
    for workload in sorted(workloads, key=lambda workload: workload.name not in before):
        # The service of a workload that was changed or removed runs on its old cores until it is restarted.
        vacated = union(old.occupied | old.partition for name, old in before.items() if name != workload.name)
        to_avoid = [unready | busy | vacated, unready | busy, unready, NO_CPUS]
        pool.placed.append(_best(pool, workload, before.get(workload.name), to_avoid))


def _best(pool: Pool, workload: Workload, earlier: Optional[Placed], to_avoid: List[CpuSet]) -> Placed:
    """Avoids the first set of CPUs that it can, unless that takes more CCXs or leaves the workload's earlier cores."""
    region, options = pool.region(workload), []
    their_ccxs = [pool.plan.topology.whole_ccxs(avoided) for avoided in to_avoid]
    if workload.ccxs:
        to_avoid = their_ccxs
    elif not workload.share_l3:  # An L3 with no other owner is best. Failing that, it keeps off the owners' cores.
        to_avoid = their_ccxs[:2] + to_avoid
    for given_up, avoided in enumerate(dict.fromkeys(to_avoid)):
        for zone, free in pool.free(workload, region - avoided):
            for pick in picking.candidates(workload, zone, free, earlier):
                options.append(pick._replace(rank=pick.rank._replace(obstacles=given_up)))
    refusals = []
    for pick in sorted(options, key=lambda option: option.rank):
        try:
            return _placed(pool, workload, pick, earlier)
        except UserError as error:
            refusals.append(error)
    raise refusals[0] if refusals else pool.shortage(workload)


def _placed(pool: Pool, workload: Workload, pick: Candidate, earlier: Optional[Placed]) -> Placed:
    """Each named thread keeps its core if the workload still has that core."""
    firsts = [min(core) for core in pick.cores]
    reserved = picking.kept_threads(workload, earlier, frozenset(firsts))
    unused = iter([cpu for cpu in firsts if not any(cpu in cpus for cpus in reserved.values())])
    for thread in workload.threads:
        reserved[thread.pattern] += itertools.islice(unused, thread.cores - len(reserved[thread.pattern]))
    threads = {pattern: cpus[0] for pattern, cpus in reserved.items()}
    pools = {thread.pattern: reserved[thread.pattern] for thread in workload.threads if thread.count}
    occupied = union(pick.cores) | pick.irq_core
    held = pool.plan.topology.whole_ccxs(occupied) & pool.plan.isolated
    pages = pool.pages(workload, pick.zone)
    return Placed(workload, pick.zone.id, pick.cores, pick.irq_core, held, threads, pages, pools)


def _warnings(plan: Plan, placed: Placed, earlier: Optional[Placed]) -> Iterator[str]:
    if earlier and not all(core & placed.cpus for core in earlier.cores):
        old, new = cpulist.to_text(earlier.cpus), cpulist.to_text(placed.cpus)
        is_changed = earlier.workload.demand != placed.workload.demand
        why = "its section has changed" if is_changed else "the machine or the isolated CPUs have changed"
        why = why if earlier.workload.extra_cores == placed.workload.extra_cores else "isolation has changed"
        yield f"{placed.name} moves from CPUs {old} to {new}, because {why}."
    if plan.topology.whole_ccxs(placed.cpus) & plan.housekeeping:
        yield f"{placed.name} shares an L3 cache with housekeeping CPUs."
    if plan.profile not in profiles.CONFINING:
        yield f"{plan.profile} does not keep other tasks off the CPUs of {placed.name}. Use epyc-lowlatency for that."
