"""Narrows a pool to the CPUs that have no other owner, and need no reboot."""

import os
from typing import Callable, List, Sequence

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jobs.pool import Pool, of_caller
from tuned_epyc.owners import guests, isolation, table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import NAME_VARIABLE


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
    owners = not_callers(guests.and_others(host, plan, workloads))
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
