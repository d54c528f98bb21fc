"""Places the workloads file around the other owners, and says which workloads can have their CPUs before a reboot."""

import contextlib
import functools
from typing import Callable, List, NamedTuple, Optional, Sequence

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import FAULTS, UserError, Warnings, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.message import safe, say
from tuned_epyc.owners import guests, isolation, table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import file, placement, record
from tuned_epyc.workloads.model import Obstacles, Placed, Placement, Workload

Placer = Callable[[List[Placed], Obstacles], Placement]


class Decision(NamedTuple):
    placement: Placement
    refusal: Optional[UserError]  # Why the file was refused. The placement is then the last good one.
    ready: List[Placed]  # The workloads that can have their CPUs in this boot.

    @property
    def about_refusal(self) -> Warnings:
        stays = "The last good placement stays, as far as it still fits."
        return Warnings(f"{one_line(self.refusal)} {stays}" if self.refusal else None)


def decide(host: Host, plan: Plan, path: Optional[str] = None, given: Sequence[Domain] = ()) -> Decision:
    """`path` names another file than the installed one, and `given` holds guests that the host does not define.

    This never raises for what is in the file or the record.
    """
    earlier, warning, refusal = [], None, None
    try:
        earlier = record.read(host)
    except FAULTS as error:
        warning = f"{getattr(error, 'problem', error)}. The workloads are placed afresh, and may move."
    try:
        workloads = file.installed(host) if path is None else file.read(path)
        if workloads and path is None and not plan.isolated:
            workloads = []
            warning = say("{} isolates no CPU here, so {} is not used.", safe(plan.profile), safe(file.PATH))
        found = _on_host(host, plan, workloads, earlier, given, functools.partial(placement.place, plan, workloads))
    except UserError as error:
        workloads, refusal = [placed.workload for placed in earlier], error
        found = _on_host(host, plan, workloads, earlier, given, functools.partial(placement.salvage, plan))
    ready = isolation.ready(host, plan, found.workloads)
    return Decision(found._replace(warnings=Warnings(warning, found.warnings)), refusal, ready)


def recorded(host: Host, plan: Plan) -> Decision:
    """What the last `apply` decided."""
    workloads = record.read(host)
    return Decision(Placement(workloads), None, isolation.ready(host, plan, workloads))


def kept(host: Host, plan: Plan) -> Decision:
    """The recorded placement, whatever the file says. Only a workload that has lost its CPUs moves."""
    earlier = record.read(host)
    workloads = [placed.workload for placed in earlier]
    found = _on_host(host, plan, workloads, earlier, (), functools.partial(placement.salvage, plan))
    return Decision(found, None, isolation.ready(host, plan, found.workloads))


def offline(plan: Plan, workloads: Sequence[Workload], given: Sequence[Domain]) -> Placement:
    """The first placement on another machine, which has the given guests."""
    return _around(guests.added(plan, [], given), [], NO_CPUS, functools.partial(placement.place, plan, workloads))


def _on_host(
    host: Host, plan: Plan, workloads: Sequence[Workload], earlier: List[Placed], given: Sequence[Domain], place: Placer
) -> Placement:
    """Reads the other owners only if some workload needs new cores, since that takes a look at every thread."""
    if not workloads:
        return Placement([])
    unready = isolation.not_yet(host, plan)
    found, had = place(earlier, Obstacles(unready=unready)), {placed.name: placed.occupied for placed in earlier}
    staying = {placed.name: placed.held for placed in found.workloads if had.get(placed.name) == placed.occupied}
    if len(staying) == len(found.workloads):
        return found
    owners, unseen = guests.and_others(host, plan, earlier, given)
    # A service that is about to become a workload may have been pinned by hand, and is in nobody's way.
    others = [owner for owner in table.unplanned(owners) if not _is_listed(owner, workloads)]
    # A workload that was moved earlier runs on its old cores until its service is restarted.
    settled = [owner for owner in owners if owner.kind == Kind.WORKLOAD and owner.name in staying]
    others += [owner._replace(held=owner.held - staying[owner.name]) for owner in settled]
    found = _around(others, earlier, unready, place)
    return found._replace(warnings=Warnings(found.warnings, unseen))


def _is_listed(owner: Owner, workloads: Sequence[Workload]) -> bool:
    return any(workload.has_unit(unit) for unit in {thread.unit for thread in owner.threads} for workload in workloads)


def _around(others: List[Owner], earlier: List[Placed], unready: CpuSet, place: Placer) -> Placement:
    """A workload never gets a running guest's CCX. It gets that of a guest that is shut off only if nothing else fits,
    so that a forgotten definition cannot leave a service without its cores at a boot."""
    defined = [owner for owner in table.firm(others) if owner.kind == Kind.GUEST]
    obstacles, found = Obstacles(table.held(defined), table.held(others), unready), None
    with contextlib.suppress(UserError):
        found = place(earlier, obstacles)
    found = found or place(earlier, obstacles._replace(guests=table.held(each for each in defined if each.threads)))
    crowded = [placed for placed in found.workloads if (placed.occupied | placed.partition) & obstacles.busy]
    return found._replace(warnings=Warnings(found.warnings, (_about_crowd(placed, others) for placed in crowded)))


def _about_crowd(placed: Placed, others: List[Owner]) -> str:
    users = table.holding(others, placed.occupied | placed.partition)
    evicted = " Its partition takes those CPUs from them." if placed.partition else ""
    return f"The cores of {placed.name} are in use by {users}.{evicted}"
