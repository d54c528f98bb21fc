"""The placement that the workloads file gives on the running host, and how much of it can be used before a reboot."""

import functools
from typing import Callable, List, NamedTuple, Optional, Sequence

from tuned_epyc import cmdline, cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import FAULTS, UserError, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.owners import table
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import file, placement, record
from tuned_epyc.workloads.model import Obstacles, Placed, Placement, Workload

NOT_YET = "No CPU is isolated until the next boot, so the system still runs on the CPUs that are used here."


class Decision(NamedTuple):
    placement: Placement
    refusal: Optional[UserError]  # Why the file was refused. The placement is then the last good one.
    ready: List[Placed]  # The workloads that can have their CPUs in this boot.


def decide(host: Host, plan: Plan, path: Optional[str] = None) -> Decision:
    """`path` names another file than the installed one. This never raises for what is in the file or the record."""
    earlier, warnings, refusal = [], [], None
    try:
        earlier = record.read(host)
    except FAULTS as error:
        warnings = [f"{getattr(error, 'problem', error)}. The workloads are placed afresh, and may move."]
    try:
        workloads = file.installed(host) if path is None else file.read(path)
        if workloads and path is None and not plan.isolated:
            workloads, warnings = [], [f"{plan.profile} isolates no CPU here, so {file.PATH} is not used."]
        found = _around_others(host, plan, workloads, earlier, functools.partial(placement.place, plan, workloads))
    except UserError as error:
        workloads, refusal = [placed.workload for placed in earlier], error
        found = _around_others(host, plan, workloads, earlier, functools.partial(placement.salvage, plan))
    ready = _ready(found.workloads, not_isolated_yet(host, plan))
    return Decision(found._replace(warnings=warnings + found.warnings), refusal, ready)


def _around_others(
    host: Host,
    plan: Plan,
    workloads: Sequence[Workload],
    earlier: List[Placed],
    place: Callable[[List[Placed], Obstacles], Placement],
) -> Placement:
    """Reads the other owners only if some workload needs new cores, since that takes a look at every thread."""
    if not workloads:
        return Placement([], [])
    unready = not_isolated_yet(host, plan)
    found, had = place(earlier, Obstacles(unready=unready)), {placed.name: placed.occupied for placed in earlier}
    staying = {placed.name: placed.held for placed in found.workloads if had.get(placed.name) == placed.occupied}
    if len(staying) == len(found.workloads):
        return found
    # A service that is about to become a workload may have been pinned by hand, and is in nobody's way.
    units = {unit for workload in workloads for unit in workload.units}
    live = [owner for owner in table.live(host, plan, earlier) if owner.kind != table.LOAN]
    others = [o for o in live if o.kind != table.WORKLOAD and units.isdisjoint(thread.unit for thread in o.threads)]
    # A workload that was moved earlier runs on its old cores until its service is restarted.
    settled = [owner for owner in live if owner.kind == table.WORKLOAD and owner.name in staying]
    others += [owner._replace(held=owner.held - staying[owner.name]) for owner in settled]
    guests = table.held(owner for owner in table.firm(others) if owner.kind == table.GUEST)
    found = place(earlier, Obstacles(guests, table.held(others), unready))
    crowded = [placed for placed in found.workloads if (placed.occupied | placed.partition) & table.held(others)]
    return found._replace(warnings=found.warnings + [_about_crowd(placed, others) for placed in crowded])


def _about_crowd(placed: Placed, others: List[table.Owner]) -> str:
    users = table.holding(others, placed.occupied | placed.partition)
    evicted = " Its partition takes those CPUs from them." if placed.partition else ""
    return f"The cores of {placed.name} are in use by {users}.{evicted}"


def recorded(host: Host, plan: Plan) -> Decision:
    """What the last `apply` decided."""
    workloads = record.read(host)
    return Decision(Placement(workloads, []), None, _ready(workloads, not_isolated_yet(host, plan) | plan.reserved))


def _ready(workloads: Sequence[Placed], unready: CpuSet) -> List[Placed]:
    return [placed for placed in workloads if placed.occupied.isdisjoint(unready)]


def about_refusal(refusal: UserError) -> str:
    return f"{one_line(refusal)} The last good placement stays, as far as it still fits."


def isolated_now(host: Host) -> CpuSet:
    """The CPUs that the running kernel isolates. With load_balance = true and a tick, only isolcpus= lists them."""
    words = cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    lists = [word.partition("=")[2].split(",") for word in words if word.startswith("isolcpus=")]
    named = ",".join(item for items in lists for item in items if item.replace("-", "", 1).isdigit())
    try:
        return host.cpus("isolated") | host.cpus("nohz_full") | cpulist.parse(named)
    except UserError:
        return host.cpus("isolated") | host.cpus("nohz_full")  # The kernel ignores a list that is not valid.


def has_boot_affinity(host: Host) -> bool:
    """Whether the system inherits the housekeeping CPUs from a boot with isolation = boot."""
    return any(word.startswith("systemd.cpu_affinity=") for word in cmdline.split(host.get("/proc/cmdline") or ""))


def has_partitions(host: Host, plan: Plan) -> bool:
    """A host that booted with isolation = boot keeps to that until the next boot. Cpusets would replace the affinity
    that its services inherited, and its isolated CPUs could not be balanced for a loan."""
    return plan.is_dynamic and not has_boot_affinity(host)


def not_isolated_yet(host: Host, plan: Plan) -> CpuSet:
    """The plan's isolated CPUs on which the system runs until the reboot. Before the first boot with any isolation
    that would be all of them, so then there are none, and `first_boot_warning` applies instead."""
    now = isolated_now(host) if plan.profile == profiles.LOWLATENCY and not has_partitions(host, plan) else NO_CPUS
    return plan.isolated - now if now else NO_CPUS


def first_boot_warning(host: Host, plan: Plan) -> Sequence[str]:
    awaited = plan.profile == profiles.LOWLATENCY and (plan.boot_cpus("isolcpus") or plan.boot_cpus("nohz_full"))
    # After a change from isolation = dynamic, the kernel has isolated CPUs, but nothing keeps the system off them.
    is_loose = not isolated_now(host) or (plan.boot_cpus("systemd.cpu_affinity") and not has_boot_affinity(host))
    return [NOT_YET] if awaited and is_loose and not has_partitions(host, plan) else []
