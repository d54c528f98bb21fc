"""The placement that the workloads file gives on the running host, and how much of it can be used before a reboot."""

from typing import List, NamedTuple, Optional, Sequence

from tuned_epyc import cmdline, cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import FAULTS, UserError, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.owners import table
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import file, placement, record
from tuned_epyc.workloads.model import Placed, Placement

NOT_YET = "No CPU is isolated until the next boot, so the system still runs on the CPUs that are used here."


class Decision(NamedTuple):
    placement: Placement
    refusal: Optional[UserError]  # Why the file was refused. The placement is then the last good one.
    ready: List[Placed]  # The workloads that can have their CPUs in this boot.


def decide(host: Host, plan: Plan, path: Optional[str] = None) -> Decision:
    """`path` names another file than the installed one. This never raises for what is in the file or the record."""
    earlier, damage = [], []
    try:
        earlier = record.read(host)
    except FAULTS as error:
        damage = [f"{getattr(error, 'problem', error)}. The workloads are placed afresh, and may move."]
    unready, guests, refusal = not_isolated_yet(host, plan), NO_CPUS, None
    try:
        workloads = file.installed(host) if path is None else file.read(path)
        guests = _guests(host, plan) if workloads else NO_CPUS
        found = placement.place(plan, workloads, earlier, guests, unready) if workloads else Placement([], [])
    except UserError as error:
        found, refusal = placement.salvage(plan, earlier, guests, unready), error
    return Decision(found._replace(warnings=damage + found.warnings), refusal, _ready(found.workloads, unready))


def recorded(host: Host, plan: Plan) -> Decision:
    """What the last `apply` decided."""
    workloads = record.read(host)
    return Decision(Placement(workloads, []), None, _ready(workloads, not_isolated_yet(host, plan) | plan.reserved))


def _ready(workloads: Sequence[Placed], unready: CpuSet) -> List[Placed]:
    return [placed for placed in workloads if placed.occupied.isdisjoint(unready)]


def about_refusal(refusal: UserError) -> str:
    return f"{one_line(refusal)} The last good placement stays."


def _guests(host: Host, plan: Plan) -> CpuSet:
    """Other owners do not count, because a service that is about to become a workload may be among them."""
    owners = table.live(host, plan, []) if plan.profile == profiles.KVM_HOST else []
    return union(owner.held for owner in owners if owner.kind == table.GUEST)


def isolated_now(host: Host) -> CpuSet:
    """The CPUs that the running kernel isolates. With load_balance = true and a tick, only isolcpus= lists them."""
    words = cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    lists = [word.partition("=")[2].split(",") for word in words if word.startswith("isolcpus=")]
    named = ",".join(item for items in lists for item in items if item.replace("-", "", 1).isdigit())
    try:
        return host.cpus("isolated") | host.cpus("nohz_full") | cpulist.parse(named)
    except UserError:
        return host.cpus("isolated") | host.cpus("nohz_full")  # The kernel ignores a list that is not valid.


def not_isolated_yet(host: Host, plan: Plan) -> CpuSet:
    """The plan's isolated CPUs on which the system runs until the reboot. Before the first boot with any isolation
    that would be all of them, so then there are none, and `first_boot_warning` applies instead."""
    now = isolated_now(host) if plan.profile == profiles.LOWLATENCY else NO_CPUS
    return plan.isolated - now if now else NO_CPUS


def first_boot_warning(host: Host, plan: Plan) -> Sequence[str]:
    awaited = plan.profile == profiles.LOWLATENCY and (plan.boot_cpus("isolcpus") or plan.boot_cpus("nohz_full"))
    return [NOT_YET] if awaited and not isolated_now(host) else []
