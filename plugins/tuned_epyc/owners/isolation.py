"""What the running kernel isolates. Until the next boot, that can differ from the plan."""

from typing import List, Sequence

from tuned_epyc import cmdline, cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.message import say
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed

_NOT_YET = say("No CPU is isolated until the next boot, so the system still runs on the CPUs that are used here.")


def now(host: Host) -> CpuSet:
    """The online CPUs that the kernel isolates. With load_balance = true and a tick, only isolcpus= lists them."""
    words = cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    lists = [word.partition("=")[2].split(",") for word in words if word.startswith("isolcpus=")]
    try:
        named = cpulist.parse(",".join(item for items in lists for item in items if item.replace("-", "", 1).isdigit()))
    except UserError:
        named = NO_CPUS  # The kernel ignores a list that is not valid.
    return (host.cpus("isolated") | host.cpus("nohz_full") | named) & host.cpus("online")


def has_boot_affinity(host: Host) -> bool:
    """Whether the system inherits the housekeeping CPUs from a boot with isolation = boot."""
    return any(word.startswith("systemd.cpu_affinity=") for word in cmdline.split(host.get("/proc/cmdline") or ""))


def has_partitions(host: Host, plan: Plan) -> bool:
    """A host that booted with isolation = boot keeps to that until the next boot. Cpusets would replace the affinity
    that its services inherited, and its isolated CPUs could not be balanced for a loan."""
    return plan.is_dynamic and not has_boot_affinity(host)


def not_yet(host: Host, plan: Plan) -> CpuSet:
    """The plan's isolated CPUs on which the system runs until the reboot.

    Before the first boot with any isolation, that would be all of them. The result is then empty, so that work can
    still be placed, and `first_boot_warning` tells the user.
    """
    isolated = now(host) if plan.profile == profiles.LOWLATENCY and not has_partitions(host, plan) else NO_CPUS
    return (plan.isolated & host.cpus("online")) - isolated if isolated else NO_CPUS


def ready(host: Host, plan: Plan, workloads: Sequence[Placed]) -> List[Placed]:
    """The workloads that can have their CPUs in this boot."""
    unready = not_yet(host, plan) | plan.reserved
    return [placed for placed in workloads if placed.occupied.isdisjoint(unready)]


def housekeeping(host: Host, plan: Plan) -> CpuSet:
    """The CPUs that work may be moved to: the housekeeping CPUs that the running kernel does not isolate."""
    online = cpulist.parse(host.read(CPU_FOLDER + "/online"))  # Unlike host.cpus, this names the file if it fails.
    usable = online - now(host) or online
    return plan.housekeeping & usable or frozenset([min(usable)])


def first_boot_warning(host: Host, plan: Plan) -> Warnings:
    awaited = plan.profile == profiles.LOWLATENCY and (plan.boot_cpus("isolcpus") or plan.boot_cpus("nohz_full"))
    # After a change from isolation = dynamic, the kernel has isolated CPUs, but nothing keeps the system off them.
    is_loose = not now(host) or (plan.boot_cpus("systemd.cpu_affinity") and not has_boot_affinity(host))
    return Warnings(_NOT_YET if awaited and is_loose and not has_partitions(host, plan) else None)
