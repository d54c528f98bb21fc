"""The CPUs that jobs may be placed on."""

import os
from typing import NamedTuple, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings
from tuned_epyc.host import cgroups, scope
from tuned_epyc.host.scope import Cpuset
from tuned_epyc.host.system import Host
from tuned_epyc.owners import isolation
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan


class Pool(NamedTuple):
    cpus: CpuSet
    cpuset: Cpuset
    unbalanced: CpuSet  # The CPUs over which the kernel does not spread threads.
    owners: Sequence[Owner] = ()  # The owners whose cores have been left out.
    warnings: Warnings = NO_WARNINGS
    unclaimed: Sequence[CpuSet] = ()  # The cores of ordinary users' pinned tasks, which `run` shares as a job's.


def whole(plan: Plan) -> Pool:
    """The pool of a machine given with --topology, where the caller's cpuset and affinity do not apply."""
    online = plan.topology.online
    return Pool(plan.isolated or online, Cpuset(online, online, "/"), plan.boot_cpus("isolcpus", "domain"))


def of_caller(host: Host, plan: Plan) -> Pool:
    cpuset = scope.cpuset(host)
    mask = frozenset(os.sched_getaffinity(0))
    if plan.profile == profiles.LOWLATENCY and mask == cpuset.cpus - isolation.now(host) != cpuset.cpus:
        mask = plan.housekeeping  # Until a reboot, systemd hands down the housekeeping CPUs of the earlier plan.
    cpus = usable(plan, cpuset, mask)
    if not cpus:
        raise UserError("this process may use no CPU in the plan", "Run `systemctl restart tuned` to plan again.")
    if plan.is_dynamic and cpus == plan.housekeeping and plan.isolated.isdisjoint(cgroups.effective_cpus(host, "/")):
        cpus = plan.isolated  # Partitions have them all. The job is then refused, with the names of their owners.
    return Pool(cpus, cpuset, cgroups.unbalanced(host))


def usable(plan: Plan, cpuset: Cpuset, mask: CpuSet) -> CpuSet:
    """The CPUs for a caller with this affinity mask.

    A mask of exactly the housekeeping CPUs is inherited from systemd, so jobs get the isolated CPUs instead.
    Any other narrow mask was set on purpose, and jobs stay inside it.
    """
    mask &= cpuset.cpus & plan.topology.online
    if mask == plan.housekeeping & cpuset.cpus:
        return plan.isolated & cpuset.reachable or mask
    return (mask & plan.isolated or mask) if mask >= plan.housekeeping else mask


def only(pool: Pool, plan: Plan, cpus: CpuSet) -> Pool:
    """Replaces the pool's CPUs with those of --cpus, which may include housekeeping CPUs."""
    possible = pool.cpuset.reachable & plan.topology.online
    if not cpus or cpus - possible:
        problem = f"CPUs {cpulist.to_text(cpus - possible)} are not available" if cpus else "the CPU list is empty"
        raise UserError(problem, f"Choose from {cpulist.to_text(possible)}.")
    return pool._replace(cpus=cpus)


def near(pool: Pool, plan: Plan, names: Sequence[str]) -> Pool:
    """Keeps the CPUs that are near any of the devices. With no device, keeps all."""
    local = {name: plan.topology.require_device(name).cpus for name in names}
    for name, cpus in local.items():
        if not cpus & pool.cpus:
            problem = f"{name} is near CPUs {cpulist.to_text(cpus)}, and jobs may use {cpulist.to_text(pool.cpus)}"
            raise UserError(problem, "Leave out --near, or ask for CPUs of that NUMA node.")
    return pool._replace(cpus=pool.cpus & union(local.values())) if names else pool


def warnings(pool: Pool, plan: Plan, used: CpuSet, several_threads: bool) -> Warnings:
    found = list(pool.warnings)
    housekeeping = used & plan.reserved
    if housekeeping:
        found.append(f"CPUs {cpulist.to_text(housekeeping)} are housekeeping CPUs, which the system uses too.")
    if several_threads and used & pool.unbalanced:
        cause = "a partition" if plan.is_dynamic else "isolcpus=domain"
        found.append(
            f"The kernel does not spread threads over CPUs {cpulist.to_text(used & pool.unbalanced)} "
            f"({cause}): threads that share a mask pile up on one CPU. "
            "Bind each thread, or set load_balance = true."
        )
    return Warnings(found)
