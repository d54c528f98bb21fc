"""Places workloads. A pure function of a plan, the workloads, and their earlier placement."""

from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import picking
from tuned_epyc.workloads.model import NO_OBSTACLES, Obstacles, Placed, Placement, Workload
from tuned_epyc.workloads.picking import Pick
from tuned_epyc.workloads.room import Room


def place(
    plan: Plan, workloads: Sequence[Workload], earlier: Sequence[Placed] = (), obstacles: Obstacles = NO_OBSTACLES
) -> Placement:
    """Raises UserError if a workload does not fit."""
    before = {placed.name: placed for placed in earlier}
    workloads = [workload.partitioned(plan.is_dynamic) for workload in workloads]
    room = Room(plan, obstacles.guests)
    moving = [workload for workload in workloads if not _stays(room, workload, before.get(workload.name), obstacles)]
    staying = list(room.placed)
    try:
        # In the file's order, a section that is added at the end changes nothing even where there is no record.
        _place_all(room, moving, before, obstacles)
    except UserError as in_order:
        room.placed = staying
        try:
            _place_all(room, sorted(moving, key=_ease), before, obstacles)
        except UserError:
            raise in_order from None
    found = {placed.name: placed for placed in room.placed}
    result = [found[workload.name] for workload in workloads]
    return Placement(result, [text for placed in result for text in _warnings(plan, placed, before.get(placed.name))])


def salvage(plan: Plan, earlier: Sequence[Placed], obstacles: Obstacles = NO_OBSTACLES) -> Placement:
    """Keeps the earlier placement as far as the plan still allows. A workload with no room is dropped, and named."""
    room = Room(plan, obstacles.guests)
    before, moving, lost = {placed.name: placed for placed in earlier}, [], []
    for placed in earlier:
        workload = placed.workload.partitioned(plan.is_dynamic)
        if _stays(room, workload, placed, obstacles):
            continue
        without_pages = placed._replace(workload=placed.workload._replace(hugepages=""))
        if _stays(room, workload._replace(hugepages=""), without_pages, obstacles):
            lost.append(f"{placed.name} goes without its huge pages.")
        else:
            moving.append(workload)
    for workload in moving:
        try:
            _place_all(room, [workload], before, obstacles)
        except UserError:
            lost.append(f"{workload.name} has lost its CPUs, and fits nowhere else.")
    result = sorted(room.placed, key=lambda placed: list(before).index(placed.name))
    return Placement(result, [text for each in result for text in _warnings(plan, each, before[each.name])] + lost)


def _ease(workload: Workload) -> Tuple[bool, int, int]:
    """A sort key that puts first the workloads that have the fewest places to go."""
    return not workload.near and workload.node is None, -workload.ccxs, -workload.cores


def _stays(room: Room, workload: Workload, earlier: Optional[Placed], obstacles: Obstacles) -> bool:
    """Gives an unchanged workload its earlier cores, if they are still there for it."""
    if earlier is None or earlier.workload.demand != workload.demand:
        return False
    # A device can be missing for a while, as before its driver has loaded. That is no reason to move or refuse.
    device = room.plan.topology.device(workload.near) if workload.near else None
    # A workload of whole CCXs grows with them, but must not lose its CPUs to cores that are not isolated yet.
    cpus = (device.cpus if device else room.plan.isolated) - (obstacles.unready - earlier.occupied)
    for zone, openings in room.openings(workload, cpus):
        pick = picking.same_cores(workload, zone, openings, earlier)
        if pick and (workload.node is None or zone.id == earlier.node):
            try:
                room.placed.append(_placed(room, workload, pick, earlier))
            except UserError:
                return False  # The node no longer has room for its huge pages.
            return True
    return False


def _place_all(room: Room, workloads: Sequence[Workload], before: Dict[str, Placed], obstacles: Obstacles) -> None:
    _, busy, unready = obstacles
    for workload in sorted(workloads, key=lambda workload: workload.name not in before):
        # The service of a workload that was changed or removed runs on its old cores until it is restarted.
        vacated = union(old.occupied | old.partition for name, old in before.items() if name != workload.name)
        to_avoid = [unready | busy | vacated, unready | busy, unready, NO_CPUS]
        room.placed.append(_best(room, workload, before.get(workload.name), to_avoid))


def _best(room: Room, workload: Workload, earlier: Optional[Placed], to_avoid: List[CpuSet]) -> Placed:
    """Avoids the first set of CPUs that it can, unless that takes more CCXs or leaves the workload's earlier cores."""
    region, options = room.region(workload), []
    their_ccxs = [room.plan.topology.whole_ccxs(avoided) for avoided in to_avoid]
    if workload.ccxs:
        to_avoid = their_ccxs
    elif not workload.share_l3:  # An L3 with no other owner is best. Failing that, it keeps off the owners' cores.
        to_avoid = their_ccxs[:2] + to_avoid
    for rank, avoided in enumerate(dict.fromkeys(to_avoid)):
        for zone, openings in room.openings(workload, region - avoided):
            for pick in picking.picks(workload, zone, openings, earlier):
                options.append(((*pick.cost[:2], rank, *pick.cost[2:]), pick))
    refusals = []
    for _, pick in sorted(options, key=lambda option: option[0]):
        try:
            return _placed(room, workload, pick, earlier)
        except UserError as error:
            refusals.append(error)
    raise refusals[0] if refusals else room.shortage(workload)


def _placed(room: Room, workload: Workload, pick: Pick, earlier: Optional[Placed]) -> Placed:
    """Each named thread keeps its core if the workload still has that core."""
    had = earlier.threads if earlier else {}
    kept = {name: core for name, _ in workload.threads for core in pick.cores if had.get(name) == min(core)}
    unused = (core for core in pick.cores if core not in kept.values())
    threads = {name: min(kept.get(name) or next(unused)) for name, _ in workload.threads}
    occupied = union(pick.cores) | pick.irq_core
    held = room.plan.topology.whole_ccxs(occupied) & room.plan.isolated
    return Placed(workload, pick.zone.id, pick.cores, pick.irq_core, held, threads, room.pages(workload, pick.zone))


def _warnings(plan: Plan, placed: Placed, earlier: Optional[Placed]) -> Iterator[str]:
    if earlier and not all(core & placed.cpus for core in earlier.cores):
        old, new = cpulist.to_text(earlier.cpus), cpulist.to_text(placed.cpus)
        is_changed = earlier.workload.demand != placed.workload.demand
        why = "its section has changed" if is_changed else "the machine or the isolated CPUs have changed"
        why = why if earlier.workload.extra_cores == placed.workload.extra_cores else "isolation has changed"
        yield f"{placed.name} moves from CPUs {old} to {new}, because {why}."
    if any(ccx & placed.cpus and ccx & plan.housekeeping for ccx in plan.topology.ccxs):
        yield f"{placed.name} shares an L3 cache with housekeeping CPUs."
    if plan.profile not in profiles.CONFINING:
        yield f"{plan.profile} does not keep other tasks off the CPUs of {placed.name}. Use epyc-lowlatency for that."
