"""Places workloads. A pure function of a plan, the workloads, and their earlier placement."""

import contextlib
import itertools
from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.machine import allocation
from tuned_epyc.planning import patterns, profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import nearness, picking
from tuned_epyc.workloads.model import NO_OBSTACLES, Obstacles, Placed, Placement, Workload
from tuned_epyc.workloads.picking import Candidate, Pool, Rank

_LOOK_AHEAD = 8  # A workload leaves room for a family of up to this size, which bounds the time for a long chain.


def place(
    plan: Plan, workloads: Sequence[Workload], earlier: Sequence[Placed] = (), obstacles: Obstacles = NO_OBSTACLES
) -> Placement:
    """Raises UserError if a workload does not fit."""
    before = {placed.name: placed for placed in earlier}
    workloads = [workload.partitioned(plan.is_dynamic) for workload in workloads]
    pool = Pool(plan, obstacles.guests, workloads)
    nearness.refuse_cycles(workloads, pool.anchors)
    for workload in workloads:
        if workload.near in before and workload.near not in pool.names:
            pool.region(workload)  # This refuses the name of a workload that has been removed.
        _stays(pool, workload, before.get(workload.name), obstacles)
    staying, placer = list(pool.placed), _Placer(pool, before, obstacles)
    try:
        # In the file's order, a section that is added at the end changes nothing even where there is no record.
        placer.place_all(placer.in_turn(workloads))
    except UserError as in_order:
        pool.placed = staying
        try:
            # A workload that is near another can go anywhere, so it waits for all those that cannot.
            turns = placer.in_turn(sorted(workloads, key=_ease))
            placer.place_all(sorted(turns, key=lambda workload: workload.name in pool.anchors))
        except UserError:
            raise in_order from None
    result = sorted(pool.placed, key=lambda placed: pool.names.index(placed.name))
    return Placement(result, placer.warnings(result))


def salvage(plan: Plan, earlier: Sequence[Placed], obstacles: Obstacles = NO_OBSTACLES) -> Placement:
    """Keeps the earlier placement as far as the plan still allows. A workload with no room is dropped, and named."""
    pool = Pool(plan, obstacles.guests, [placed.workload for placed in earlier])
    placer, moving, lost = _Placer(pool, {placed.name: placed for placed in earlier}, obstacles), [], []
    for placed in earlier:
        workload = placed.workload.partitioned(plan.is_dynamic)
        if _stays(pool, workload, placed, obstacles):
            continue
        without_pages = placed._replace(workload=placed.workload._replace(hugepages=""))
        if _stays(pool, workload._replace(hugepages=""), without_pages, obstacles):
            lost.append(f"{placed.name} goes without its huge pages.")
        else:
            moving.append(workload)
    # If a device is missing, workloads that are named after devices can seem to be near each other in a circle.
    turns = placer.in_turn([*(placed.workload for placed in pool.placed), *moving])
    for workload in turns + [workload for workload in moving if workload not in turns]:
        try:
            placer.place_all([workload])
        except UserError:
            lost.append(f"{workload.name} has lost its CPUs, and fits nowhere else.")
    result = sorted(pool.placed, key=lambda placed: pool.names.index(placed.name))
    return Placement(result, Warnings(placer.warnings(result), lost))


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


class _Placer:
    """Finds cores for the workloads that cannot stay where they were."""

    def __init__(self, pool: Pool, before: Dict[str, Placed], obstacles: Obstacles) -> None:
        self.pool, self.before, self.obstacles, self.topology = pool, before, obstacles, pool.plan.topology

    def in_turn(self, workloads: Sequence[Workload]) -> List[Workload]:
        """Workloads that have had cores come first, and each comes as soon as it can after the one that it is near."""
        families = nearness.families(workloads, self.pool.anchors)
        turns = [each for family in sorted(families, key=lambda f: f[0].name not in self.before) for each in family]
        late: Set[str] = set()
        for workload in turns:
            if workload.name not in self.before or self.pool.anchors.get(workload.name) in late:
                late.add(workload.name)
        return sorted(turns, key=lambda workload: workload.name in late)

    def place_all(self, turns: List[Workload]) -> None:
        for index, workload in enumerate(turns):
            self._place(workload, turns[index + 1 :])

    def _place(self, workload: Workload, later: List[Workload]) -> None:
        """A workload that already has cores leaves them only to follow the one that it is near, and to get closer."""
        pool, present, anchor = self.pool, self.pool.find(workload.name), self._anchor(workload)
        if present is None:
            pool.placed = [*pool.placed, self._leaving_room(workload, later)]
        elif anchor and self._has_moved(anchor):
            pool.placed, best = [placed for placed in pool.placed if placed is not present], present
            with contextlib.suppress(UserError):
                best = self._leaving_room(workload, later)
            around = nearness.circles(self.topology, anchor)
            pool.placed = [*pool.placed, min(present, best, key=lambda p: self._distance(around, p.cpus))]

    def _anchor(self, workload: Workload) -> Optional[Placed]:
        return self.pool.find(self.pool.anchors.get(workload.name))

    def _has_moved(self, placed: Placed) -> bool:
        earlier, ccxs = self.before.get(placed.name), self.topology.whole_ccxs
        return earlier is None or ccxs(union(earlier.cores)) != ccxs(placed.cpus)

    def _distance(self, around: List[CpuSet], cpus: CpuSet) -> Tuple[int, int]:
        return nearness.circle_of(around, cpus), self.topology.gap(around[0], cpus)

    def _leaving_room(self, workload: Workload, later: List[Workload]) -> Placed:
        """Of the places that are equally good for the workload, takes one that has room for those that are near it."""
        rank, first = self._best(workload, self.topology.online)
        is_anchor = workload.name in self.pool.anchors.values()
        followers = nearness.families([workload, *later], self.pool.anchors)[0][1:_LOOK_AHEAD] if is_anchor else []
        options = [(rank.essentials, self._misses(first, followers), rank, first)]
        for cpus in self._other_places(workload) if any(options[0][1]) else []:
            with contextlib.suppress(UserError):
                rank, placed = self._best(workload, cpus)
                options.append((rank.essentials, self._misses(placed, followers), rank, placed))
        return min(options, key=lambda option: option[:3])[3]

    def _other_places(self, workload: Workload) -> Iterator[CpuSet]:
        """Each node, and each kind of CCX in it."""
        for zone, free in self.pool.free(workload, self.pool.region(workload)):
            yield zone.cpus
            for size in sorted({len(ccx.cores) for ccx in free}):
                yield union(ccx.slot.cpus for ccx in free if len(ccx.cores) == size)

    def _misses(self, placed: Placed, followers: List[Workload]) -> Tuple[int, ...]:
        """How many of the followers would then find no room at all, none on the right node, and none in the CCX."""
        others, found = self.pool.placed, []
        self.pool.placed = [*others, placed]
        for workload in followers:
            with contextlib.suppress(UserError):
                self._place(workload, [])
            own, anchor = self.pool.find(workload.name), self._anchor(workload)
            found.append((0, *nearness.misses(self.topology, own, anchor)) if own and anchor else (1, 0, 0))
        self.pool.placed = others
        return allocation.total(*found)

    def _to_avoid(self, workload: Workload) -> List[CpuSet]:
        _, busy, unready = self.obstacles
        # The service of a workload that was changed or removed runs on its old cores until it is restarted.
        vacated = union(old.occupied | old.partition for name, old in self.before.items() if name != workload.name)
        to_avoid = [unready | busy | vacated, unready | busy, unready, NO_CPUS]
        their_ccxs = [self.topology.whole_ccxs(avoided) for avoided in to_avoid]
        if workload.ccxs:
            to_avoid = their_ccxs
        elif not workload.share_l3:  # An L3 with no other owner is best. Failing that, it keeps off the owners' cores.
            to_avoid = their_ccxs[:2] + to_avoid
        return list(dict.fromkeys(to_avoid))

    def _best(self, workload: Workload, cpus: CpuSet) -> Tuple[Rank, Placed]:
        """Avoids the first set of CPUs that it can, unless that costs nearness, more CCXs or its earlier cores."""
        pool, earlier, anchor = self.pool, self.before.get(workload.name), self._anchor(workload)
        region, around = pool.region(workload) & cpus, nearness.circles(self.topology, anchor) if anchor else []
        options = []
        for given_up, avoided in enumerate(self._to_avoid(workload)):
            for allowed in dict.fromkeys((region & circle) - avoided for circle in around or [region]):
                for zone, free in pool.free(workload, allowed):
                    for pick in picking.candidates(workload, zone, free, earlier):
                        options.append(pick._replace(rank=self._ranked(pick, around)._replace(obstacles=given_up)))
        refusals = []
        for pick in sorted(options, key=lambda option: option.rank):
            try:
                return pick.rank, _placed(pool, workload, pick, earlier)
            except UserError as error:
                refusals.append(error)
        raise refusals[0] if refusals else pool.shortage(workload)

    def _ranked(self, pick: Candidate, around: List[CpuSet]) -> Rank:
        if not around:
            return pick.rank
        circle, gap = self._distance(around, union(pick.cores))
        outer = max(circle, nearness.SAME_NODE)
        # A shared die is not worth a CCX that has a penalty.
        return pick.rank._replace(gap=(outer, gap), circle=outer if circle and pick.rank.penalty else circle)

    def warnings(self, result: List[Placed]) -> Warnings:
        about_each = (Warnings(self._about_move(placed), _about_sharing(self.pool.plan, placed)) for placed in result)
        return Warnings(*about_each, nearness.warnings(self.topology, result), _about_shadows(result))

    def _about_move(self, placed: Placed) -> Optional[str]:
        earlier, anchor = self.before.get(placed.name), self._anchor(placed.workload)
        if not earlier or all(core & placed.cpus for core in earlier.cores):
            return None
        why = "the machine or the isolated CPUs have changed"
        why = f"{anchor.name} has moved" if anchor and self._has_moved(anchor) else why
        why = why if earlier.workload.demand == placed.workload.demand else "its section has changed"
        why = why if earlier.workload.extra_cores == placed.workload.extra_cores else "isolation has changed"
        old, new = cpulist.to_text(earlier.cpus), cpulist.to_text(placed.cpus)
        return f"{placed.name} moves from CPUs {old} to {new}, because {why}."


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


def _about_shadows(workloads: Sequence[Placed]) -> Iterator[str]:
    """Where two patterns match one thread or one IRQ, the first counts."""
    irqs: List[str] = []
    for workload in (placed.workload for placed in workloads):
        named = [thread.pattern for thread in workload.threads]
        pairs = [pair for index, wide in enumerate(named) for pair in patterns.shadowed([wide], named[index + 1 :])]
        for wide, narrow in [*pairs, *patterns.shadowed(irqs, workload.irqs)]:
            cause = f"{quoted(wide)} comes before it and matches all the same names"
            yield f"{quoted(narrow)} of {workload.name} gets nothing, because {cause}. Put it first, or take it out."
        irqs += workload.irqs


def _about_sharing(plan: Plan, placed: Placed) -> Iterator[str]:
    if plan.topology.whole_ccxs(placed.cpus) & plan.housekeeping:
        yield f"{placed.name} shares an L3 cache with housekeeping CPUs."
    if plan.profile not in profiles.CONFINING:
        yield f"{plan.profile} does not keep other tasks off the CPUs of {placed.name}. Use epyc-lowlatency for that."
