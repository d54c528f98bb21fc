"""The isolated cores and the memory that are left as workloads are placed, and the ways to place one more."""

from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, located, suggest
from tuned_epyc.machine import allocation
from tuned_epyc.machine.allocation import Cost, Offer, Slot
from tuned_epyc.machine.model import CpuSets, in_order
from tuned_epyc.machine.zones import Zone, zones_of
from tuned_epyc.planning import hugepages
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import nearness
from tuned_epyc.workloads.model import Placed, Workload, pages_by_node


class FreeCcx(NamedTuple):
    """The cores of one CCX, in one zone, that a workload could have."""

    slot: Slot
    cores: CpuSets
    is_empty: bool  # No other workload has a core in the CCX.
    is_poor: bool  # Housekeeping CPUs share its L3, or its node has no memory.


class Rank(NamedTuple):
    """Compares the ways to place a workload, field by field. Lower is better."""

    gap: Tuple[int, ...] = ()  # How far it is from the node of the workload that it should be near.
    ccxs: int = 0  # With the CCX of its core for IRQs.
    circle: int = 0  # How far it is from the CCX of that workload.
    cores_moved: int = 0  # How many of its earlier cores it leaves.
    obstacles: int = 0  # How many of the sets of CPUs that it should avoid had to be given up.
    penalty: int = 0
    cost: Cost = Cost()
    poor_ccxs: int = 0
    slack: int = 0

    @property
    def essentials(self) -> "Rank":
        """What a workload does not give up to leave room for others."""
        return Rank(self.gap, self.ccxs, self.circle, self.cores_moved, self.obstacles, self.penalty)


class Candidate(NamedTuple):
    zone: Zone
    cores: CpuSets
    irq_core: CpuSet
    rank: Rank = Rank()


class Pool:
    def __init__(self, plan: Plan, guests: CpuSet, workloads: Sequence[Workload]) -> None:
        self.plan, self.guests = plan, plan.topology.whole_ccxs(guests)
        self.placed: List[Placed] = []
        self.names = [workload.name for workload in workloads]
        self.anchors = nearness.anchors(plan.topology, workloads)
        self._zones, self._slots = zones_of(plan.topology), allocation.slots_of(plan.topology)

    def find(self, name: Optional[str]) -> Optional[Placed]:
        return next((placed for placed in self.placed if placed.name == name), None)

    def free(self, workload: Workload, cpus: CpuSet) -> List[Tuple[Zone, List[FreeCcx]]]:
        """For each zone, the cores among `cpus` that the workload may have."""
        found: List[List[FreeCcx]] = [[] for _ in self._zones]
        for slot in self._slots:
            tenants = [placed for placed in self.placed if not placed.occupied.isdisjoint(slot.ccx)]
            # Where an L3 spans several nodes, a workload of whole CCXs leaves cores of that L3 unused.
            is_closed = any(not t.workload.share_l3 or (t.workload.ccxs and t.cpus & slot.ccx) for t in tenants)
            allowed = (slot.cpus & cpus & self.plan.isolated).difference(*(placed.occupied for placed in tenants))
            cores = tuple(core for core in slot.cores if core <= allowed)
            if cores and not is_closed and (workload.share_l3 or not tenants):
                is_poor = slot.far or bool(slot.ccx & self.plan.housekeeping)
                found[slot.zone].append(FreeCcx(slot, cores, not tenants, is_poor))
        return list(zip(self._zones, found))

    def region(self, workload: Workload) -> CpuSet:
        """The CPUs that `near` or `node` allow, less the CCXs of guests."""
        topology = self.plan.topology
        nodes = {node.id: node.cpus for node in topology.nodes if node.cpus and node.id is not None}
        with located(f"{workload.place_of('near')}: near of {workload.name}"):
            cpus = self._near(workload)
        if workload.node is not None and workload.node not in nodes:
            problem = f"{workload.place_of('node')}: there is no node {workload.node} with CPUs for {workload.name}"
            raise UserError(problem, f"Choose from {cpulist.to_text(nodes)}.")
        return (cpus if workload.node is None else nodes[workload.node]) - self.guests

    def _near(self, workload: Workload) -> CpuSet:
        topology, near = self.plan.topology, workload.near
        if not near or workload.name in self.anchors:
            return topology.online
        try:
            return topology.require_device(near).cpus
        except UserError as error:
            if near == workload.name:
                raise UserError("a workload cannot be near itself", "Name a device or another workload.") from None
            others = [name for name in self.names if name != workload.name]
            fix = f"{error.fix} Or do you mean a workload? {suggest(near, others)}" if others else error.fix
            raise UserError(f"{error.problem}, and no such workload", fix) from None

    def pages(self, workload: Workload, zone: Zone) -> int:
        """The count of the workload's huge pages. Raises UserError if the zone has no room for them."""
        if not workload.hugepages:
            return 0
        taken = pages_by_node(self.plan, self.placed).get(zone.id, 0)
        with located(f"{workload.place_of('hugepages')}: {workload.name}"):
            return hugepages.more(workload.hugepages, self.plan.settings.hugepage_size, zone.node, taken)

    def shortage(self, workload: Workload) -> UserError:
        where = f"near {workload.near}" if workload.near and workload.name not in self.anchors else "on any one node"
        where = where if workload.node is None else f"on node {workload.node}"
        size = units.count(workload.ccxs, "CCX") if workload.ccxs else units.count(workload.cores, "core")
        size += f" with {workload.fewest_cores} cores" if workload.ccxs and workload.threads else ""
        size += ", one of them for its other threads," if workload.extra_cores else ""
        size += " and a core for its IRQs" if workload.irqs else ""
        region = self.region(workload)
        holders = [placed.name for placed in self.placed if placed.held & region]
        if self.guests:
            holders.append("guests")
        beside = f" beside {', '.join(holders)}" if holders else ""
        problem = f"{workload.name} needs {size.rstrip(',')}, and there is no such room {where}{beside}"
        return UserError(problem, self._advice(workload, region)).at(workload.place_of("cores", "ccxs", "threads"))

    def _advice(self, workload: Workload, region: CpuSet) -> str:
        if not self.plan.isolated:
            return f"{self.plan.profile} isolates no CPU here. Use epyc-lowlatency, or set housekeeping."
        ways = []
        cores, ccxs = self._most(workload, region)
        if cores >= workload.fewest_cores:
            or_ccxs = f" or ccxs = {ccxs}" if 0 < ccxs < workload.ccxs else ""
            ways.append(f"cores = {cores - workload.extra_cores}{or_ccxs}")
        elif cores:
            ways.append(f"fewer threads, in {units.count(cores, 'core')}")
        anywhere = self._most(workload, self.plan.isolated - self.guests)[0]
        ways += [f"up to {units.count(anywhere, 'core')} on another node"] if anywhere > cores else []
        empty = [p for p in self.placed if p.held & region - union(other.occupied for other in self.placed)]
        unwilling = [each.name for each in [workload, *(placed.workload for placed in empty)] if not each.share_l3]
        ways += [f"a count of cores, with share_l3 = true in {' and '.join(unwilling)}"] if empty and unwilling else []
        return f"What would fit: {'; '.join(ways)}." if ways else "Nothing fits. Shrink a workload, or housekeeping."

    def _most(self, workload: Workload, cpus: CpuSet) -> Tuple[int, int]:
        """The most cores, and the most whole CCXs, that one zone can give beside any core for IRQs."""
        zones = [free for _, free in self.free(workload, cpus)]
        cores = max(sum(len(ccx.cores) for ccx in free) for free in zones)
        ccxs = max(sum(ccx.is_empty for ccx in free) for free in zones)
        return max(cores - bool(workload.irqs), 0), ccxs - bool(workload.irqs)


def same_cores(workload: Workload, zone: Zone, free: Sequence[FreeCcx], earlier: Placed) -> Optional[Candidate]:
    """The workload's earlier cores, if they are all still free. A core is the same core with or without a sibling."""
    had = union(earlier.cores)
    used = [ccx for ccx in free if union(ccx.cores) & had]
    cores = in_order(core for ccx in used for core in ccx.cores if workload.ccxs or core & had)
    irq_cores = [core for ccx in free for core in ccx.cores if core & earlier.irq_core and core not in cores]
    size = sum(ccx.is_empty for ccx in used) if workload.ccxs else len(cores)
    is_whole = size == (workload.ccxs or workload.cores) and len(irq_cores) == bool(workload.irqs)
    return Candidate(zone, cores, union(irq_cores)) if is_whole and len(cores) >= workload.fewest_cores else None


def kept_threads(workload: Workload, earlier: Optional[Placed], cpus: CpuSet) -> Dict[str, List[int]]:
    """For each pattern, as many of its earlier CPUs among `cpus` as it still wants."""
    had = {pattern: earlier.reserved(pattern) for pattern in earlier.threads} if earlier else {}
    return {t.pattern: [cpu for cpu in had.get(t.pattern, []) if cpu in cpus][: t.cores] for t in workload.threads}


def candidates(workload: Workload, zone: Zone, free: List[FreeCcx], earlier: Optional[Placed]) -> Iterator[Candidate]:
    """The best ways to place the workload in this zone. They keep as much as they can of its earlier cores."""
    had, had_irq = (union(earlier.cores), earlier.irq_core) if earlier else (NO_CPUS, NO_CPUS)
    named = {cpu for cpus in kept_threads(workload, earlier, had).values() for cpu in cpus}
    free = sorted(free, key=lambda ccx: (-len(union(ccx.cores) & had), ccx.is_poor))
    for group in _narrowest_groups(workload, free, had):
        offered = [core for ccx in sorted(group, key=lambda ccx: -len(ccx.cores)) for core in ccx.cores]
        ranked = sorted(offered, key=lambda core: (not core & named, not core & had, bool(core & had_irq)))
        cores = in_order(ranked[: workload.cores or None])
        left = [core for ccx in free for core in ccx.cores if core not in cores] if workload.irqs else []
        irq_core = min(left, key=lambda core: (core not in offered, not core & had_irq), default=NO_CPUS)
        if len(cores) >= workload.fewest_cores and (irq_core or not workload.irqs):
            cpus = union(cores)
            rank = Rank(
                ccxs=sum(bool(ccx.slot.cpus & (cpus | irq_core)) for ccx in free),
                cores_moved=sum(not core & cpus for core in earlier.cores) if earlier else 0,
                penalty=sum(_penalty(workload, ccx) for ccx in group),
                cost=allocation.cost([ccx.slot for ccx in group if ccx.slot.cpus & cpus]),
                poor_ccxs=sum(ccx.is_poor for ccx in group),
                slack=_slack(workload, len(offered)),
            )
            yield Candidate(zone, cores, irq_core, rank)


def _penalty(workload: Workload, ccx: FreeCcx) -> bool:
    """Whether the CCX is worse than one on a further die. Nobody can have the whole of a CCX with housekeeping."""
    return ccx.is_poor if workload.ccxs else ccx.slot.far


def _slack(workload: Workload, cores: int) -> int:
    """The tightest fit leaves whole CCXs to later workloads. A workload of whole CCXs gets the largest."""
    return -cores if workload.ccxs else cores


def _narrowest_groups(workload: Workload, free: Sequence[FreeCcx], had: CpuSet) -> Iterator[List[FreeCcx]]:
    """Asks the allocator twice: to stay in the earlier CCXs if it can, and regardless of them."""
    staying, afresh = [], []
    for ccx in (ccx for ccx in free if ccx.is_empty or not workload.ccxs):
        size, kept = len(ccx.cores), len(union(ccx.cores) & had)
        offer = Offer(ccx.slot, 1 if workload.ccxs else size, (-kept, ccx.is_poor, _slack(workload, size)))
        staying.append(offer._replace(penalty=(bool(had) and not kept, _penalty(workload, ccx))))
        # The CCXs that it would stay in can be too small for its threads, so the second try takes the largest.
        shortfall = max(len(other.cores) for other in free) - size
        afresh.append(offer._replace(penalty=(shortfall,)) if workload.ccxs else offer)
    # The core for IRQs belongs in the workload's own CCXs, if they can have one to spare.
    sizes = [workload.ccxs] if workload.ccxs else sorted({workload.cores, workload.cores + bool(workload.irqs)})
    for pick in filter(None, (allocation.narrowest(offers, size) for offers in (staying, afresh) for size in sizes)):
        yield [ccx for ccx in free if any(offer.slot == ccx.slot for offer in pick.offers)]
