"""The isolated cores and the memory that are left as workloads are placed, and what a refused workload could have."""

from typing import Dict, List, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine.zones import Zone, zones_of
from tuned_epyc.planning import hugepages
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed, Workload
from tuned_epyc.workloads.picking import Opening


class Room:
    def __init__(self, plan: Plan, guests: CpuSet) -> None:
        self.plan, self.guests = plan, guests
        self.placed: List[Placed] = []
        whole = [core for core in plan.topology.cores if core <= plan.isolated]
        self._cores = {ccx: [core for core in whole if core <= ccx] for ccx in plan.topology.ccxs}
        self._zones = zones_of(plan.topology)

    def openings(self, workload: Workload, cpus: CpuSet) -> List[Tuple[Zone, List[Opening]]]:
        """For each zone, the cores among `cpus` that the workload may have."""
        found: Dict[Zone, List[Opening]] = {zone: [] for zone in self._zones}
        for ccx, cores in self._cores.items():
            tenants = [placed for placed in self.placed if not placed.occupied.isdisjoint(ccx)]
            # Where an L3 spans several nodes, a workload of whole CCXs leaves cores of that L3 unused.
            is_closed = any(not t.workload.share_l3 or (t.workload.ccxs and t.cpus & ccx) for t in tenants)
            if is_closed or (tenants and not workload.share_l3):
                continue
            allowed = (ccx & cpus).difference(*(placed.occupied for placed in tenants))
            for zone in self._zones:
                free = tuple(core for core in cores if core <= allowed and core <= zone.cpus)
                is_poor = bool(ccx & self.plan.housekeeping) or ccx.isdisjoint(zone.node.cpus)
                found[zone] += [Opening(free, not tenants, is_poor)] if free else []
        return [(zone, openings) for zone, openings in found.items() if openings]

    def region(self, workload: Workload) -> CpuSet:
        """The CPUs that `near` or `node` allow, less the CCXs of guests."""
        topology = self.plan.topology
        nodes = {node.id: node.cpus for node in topology.nodes if node.cpus and node.id is not None}
        try:
            cpus = topology.require_device(workload.near).cpus if workload.near else topology.online
        except UserError as error:
            raise error.at(f"{workload.place_of('near')}: near of {workload.name}") from None
        if workload.node is not None and workload.node not in nodes:
            problem = f"{workload.place_of('node')}: there is no node {workload.node} with CPUs for {workload.name}"
            raise UserError(problem, f"Choose from {cpulist.to_text(nodes)}.")
        return self._without_guests(cpus if workload.node is None else nodes[workload.node])

    def _without_guests(self, cpus: CpuSet) -> CpuSet:
        return cpus - union(ccx for ccx in self._cores if ccx & self.guests)

    def pages(self, workload: Workload, zone: Zone) -> int:
        """The count of the workload's huge pages. Raises UserError if the zone has no room for them."""
        if not workload.hugepages:
            return 0
        taken = pages_by_node(self.plan, self.placed).get(zone.id, 0)
        try:
            return hugepages.more(workload.hugepages, self.plan.settings.hugepage_size, zone.node, taken)
        except UserError as error:
            raise error.at(f"{workload.place_of('hugepages')}: {workload.name}") from None

    def shortage(self, workload: Workload) -> UserError:
        where = f"near {workload.near}" if workload.near else "on any one node"
        where = where if workload.node is None else f"on node {workload.node}"
        size = units.count(workload.ccxs, "CCX") if workload.ccxs else units.count(workload.cores, "core")
        size += f" with {workload.fewest_cores} cores" if workload.ccxs and workload.threads else ""
        size += ", one of them for its other threads," if workload.extra_cores else ""
        size += " and a core for its IRQs" if workload.irqs else ""
        region = self.region(workload)
        holders = [placed.name for placed in self.placed if placed.held & region] + ["guests"] * bool(self.guests)
        beside = f" beside {', '.join(holders)}" if holders else ""
        problem = f"{workload.name} needs {size.rstrip(',')}, and there is no such room {where}{beside}"
        return UserError(f"{workload.place_of('cores', 'ccxs', 'threads')}: {problem}", self._fits(workload, region))

    def _fits(self, workload: Workload, region: CpuSet) -> str:
        if not self.plan.isolated:
            return f"{self.plan.profile} isolates no CPU here. Use epyc-lowlatency, or set housekeeping."
        ways = []
        cores, ccxs = self._most(workload, region)
        if cores >= workload.fewest_cores:
            ways.append(
                f"cores = {cores - workload.extra_cores}" + (f" or ccxs = {ccxs}" if 0 < ccxs < workload.ccxs else "")
            )
        elif cores:
            ways.append(f"fewer threads, in {units.count(cores, 'core')}")
        anywhere = self._most(workload, self._without_guests(self.plan.isolated))[0]
        ways += [f"up to {units.count(anywhere, 'core')} on another node"] if anywhere > cores else []
        empty = [p for p in self.placed if p.held & region - union(other.occupied for other in self.placed)]
        unwilling = [each.name for each in [workload, *(placed.workload for placed in empty)] if not each.share_l3]
        ways += [f"a count of cores, with share_l3 = true in {' and '.join(unwilling)}"] if empty and unwilling else []
        return f"What would fit: {'; '.join(ways)}." if ways else "Nothing fits. Shrink a workload, or housekeeping."

    def _most(self, workload: Workload, cpus: CpuSet) -> Tuple[int, int]:
        """The most cores, and the most whole CCXs, that one zone can give beside any core for IRQs."""
        zones = [openings for _, openings in self.openings(workload, cpus)] or [[]]
        cores = max(sum(len(opening.cores) for opening in openings) for openings in zones)
        ccxs = max(sum(opening.is_empty for opening in openings) for openings in zones)
        return max(cores - bool(workload.irqs), 0), ccxs - bool(workload.irqs)


def pages_by_node(plan: Optional[Plan], workloads: Sequence[Placed]) -> Dict[int, int]:
    """The huge pages of the workloads on each node, added to those of the plan's settings."""
    pages = dict(plan.hugepages.pages) if plan and plan.hugepages else {}
    for placed in workloads:
        if placed.pages:
            pages[placed.node] = pages.get(placed.node, 0) + placed.pages
    return pages
