"""The isolated CPUs that are lent to batch work. The file lies under /run, so a reboot ends every loan."""

from typing import Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.host import cgroups
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed

PATH = RUN_FOLDER + "/lent"  # epyc-reclaim@.service runs only if this exists, so `reclaim` empties it and keeps it.


def read(host: Host) -> CpuSet:
    try:
        return cpulist.parse(host.read_if_present(PATH) or "")
    except UserError as error:
        raise UserError(f"{PATH} is damaged: {error.problem}", "Run `epyc-tune reclaim`.") from None


def in_force(host: Host, plan: Plan, workloads: Sequence[Placed]) -> CpuSet:
    """Whatever the file says, the CCX of a workload that is running is never lent."""
    lent = read(host) & plan.isolated if plan.is_dynamic else NO_CPUS
    lenders = (placed for placed in workloads if placed.slice and placed.held & lent)
    return lent - union(placed.held for placed in lenders if cgroups.is_populated(host, placed.slice))
