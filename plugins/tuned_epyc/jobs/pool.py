"""The CPUs that jobs may be placed on: those of the caller, less those that have an owner or need a reboot."""

import os
from typing import Callable, List, NamedTuple, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings
from tuned_epyc.host import cgroups, scope
from tuned_epyc.host.scope import Cpuset
from tuned_epyc.host.system import Host
from tuned_epyc.owners import guests, isolation, table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import NAME_VARIABLE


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
    reserved = cpulist.to_text(used & plan.reserved)
    sharing = reserved and f"CPUs {reserved} are housekeeping CPUs, which the system uses too."
    cause = "a partition" if plan.is_dynamic else "isolcpus=domain"
    problem = f"The kernel does not spread threads over CPUs {cpulist.to_text(used & pool.unbalanced)} ({cause})"
    piling = f"{problem}: threads that share a mask pile up on one CPU. Bind each thread, or set load_balance = true."
    return Warnings(pool.warnings, sharing, piling if several_threads and used & pool.unbalanced else None)


def enter(
    host: Host, plan: Plan, check: Callable[[Pool], object], shares_with_jobs: bool, dry_run: bool = False
) -> Pool:
    """The pool for a command that starts programs. It may start the command again, as scope.enter does.

    `check` can refuse the request before that. The scope is the same for every command that is starting, whoever
    else is running, so that `not_callers` can tell those commands from owners.
    """
    workloads = record.read(host)
    pool = without(for_now(host, of_caller(host, plan), plan), not_callers(table.with_loan(host, plan, workloads)))
    check(pool)
    if not (dry_run and host.is_root()):  # Only root gets a scope. Anyone else gets the refusal of a real run.
        scope.enter(host, pool.cpus)
    everyone, warnings = guests.and_others(host, plan, workloads)
    owners, pool = not_callers(everyone), pool._replace(warnings=Warnings(pool.warnings, warnings))
    if not shares_with_jobs:
        return without(pool, owners)
    others = [owner for owner in owners if owner.kind != Kind.JOB]
    return without(pool, table.firm(others))._replace(unclaimed=[owner.held for owner in others if owner.gives_way])


def for_now(host: Host, pool: Pool, plan: Plan) -> Pool:
    """Leaves out the CPUs that the plan isolates, but on which the system runs until the reboot."""
    unready = isolation.not_yet(host, plan) & pool.cpus
    waiting = f"CPUs {cpulist.to_text(unready)} are not isolated until the next boot"
    if unready == pool.cpus:
        raise UserError(f"{waiting}, and there are no others", "Reboot.")
    warnings = f"{waiting}, so they are left out." if unready else isolation.first_boot_warning(host, plan)
    return pool._replace(cpus=pool.cpus - unready, warnings=Warnings(pool.warnings, warnings))


def without(pool: Pool, owners: Sequence[Owner]) -> Pool:
    """Leaves out the cores of the owners."""
    owners = [*pool.owners, *(owner for owner in owners if owner.held & pool.cpus)]
    rest = pool.cpus - table.held(owners)
    if not rest:
        problem = f"no core is free, beside {table.holding(owners, table.held(owners))}"
        raise UserError(problem, "Stop or shrink one of them. `epyc-tune status` shows who is where.")
    return pool._replace(cpus=rest, owners=owners)


def not_callers(owners: Sequence[Owner]) -> List[Owner]:
    """Leaves out the workload that the caller runs in, and the job, loan or tasks that have all of its CPUs.
    A batch system or taskset gave those CPUs to the caller, and its own shell is pinned there too."""
    mask, workload = frozenset(os.sched_getaffinity(0)), os.environ.get(NAME_VARIABLE)

    def is_callers(owner: Owner) -> bool:
        if owner.kind == Kind.WORKLOAD:
            return owner.name == workload and mask <= owner.held
        if owner.kind == Kind.TASK:
            return all(mask <= thread.mask for thread in owner.threads)
        return owner.kind in (Kind.JOB, Kind.LOAN) and mask <= owner.cpus

    return [owner for owner in owners if not is_callers(owner)]


def about_owners(pool: Pool) -> Warnings:
    return Warnings(f"Left alone: {table.holding(pool.owners, table.held(pool.owners))}." if pool.owners else None)
