"""What `lend` and `reclaim` do. Each saves the loan first, so that after a kill any later run finishes the work."""

import contextlib
from typing import Iterator, List, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.bridge import published, waiting
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError, Warnings, quoted, suggest
from tuned_epyc.host import cgroups, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.owners import guests, isolation, loans, table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import concerns, journal, life_cycle, reconcile
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import Placed


def lend(host: Host, names: Sequence[str]) -> Outcome:
    """Lends the CCXs of the named workloads or, with no names, the free CCXs."""
    waiting.for_jobs(host)  # `tuned-adm profile` returns before the unit has placed the workloads.
    with _changing(host) as (plan, outcome):
        workloads = record.read(host)
        if names:
            added = _of_stopped(host, _named(workloads, names), workloads)
        else:
            added, warnings = _free(host, plan, workloads)
            outcome.notes.extend(warnings)
        if added & host.cpus("isolated"):
            raise UserError("the host booted with isolcpus=domain, so batch work would pile up on one CPU", "Reboot.")
        _save(host, loans.in_force(host, plan, workloads) | added)
    return outcome


def reclaim(host: Host, names: Sequence[str]) -> Outcome:
    """Takes back the CCXs of the named workloads or, with no names, all that are lent."""
    if host.exists(loans.PATH):  # A service may start while TuneD restarts, which withdraws the plan for a moment.
        waiting.until(host, lambda: host.exists(published.PLAN), life_cycle.GRACE_SECONDS)
    with _changing(host) as (_, outcome):
        taken_back = union(placed.held for placed in _named(record.read(host), names))
        _save(host, loans.read(host) - taken_back if names else NO_CPUS)
    return outcome


def _save(host: Host, lent: CpuSet) -> None:
    host.save(loans.PATH, cpulist.to_text(lent) + "\n")


@contextlib.contextmanager
def _changing(host: Host) -> Iterator[Tuple[Plan, Outcome]]:
    """Holds the lock while the block saves the loan, and then makes the machine match it."""
    outcome = Outcome([], [], [])
    with journal.locked(host) as locked:
        plan = published.read_plan(host)
        if plan is None or not plan.is_dynamic:
            fix = "Set that in /etc/tuned/epyc-lowlatency-variables.conf, and run `tuned-adm profile epyc-lowlatency`."
            raise UserError("CCXs can be lent only while epyc-lowlatency is active with isolation = dynamic", fix)
        if not isolation.has_partitions(host, plan):
            raise UserError("the host booted with isolation = boot, so no CCX can be lent yet", "Reboot.")
        yield plan, outcome
        # A change of partitions frees the kernel's threads, and a run that was killed may not have put them back.
        for concern in (concerns.PARTITIONS, concerns.KTHREADS):
            reconcile.reconcile_part(host, plan, locked, outcome, concern)


def _named(workloads: List[Placed], names: Sequence[str]) -> List[Placed]:
    known = {placed.name: placed for placed in workloads}
    for name in names:
        if name not in known:
            fix = suggest(name, known) if known else "Leave the name out."
            raise UserError(f"no workload {quoted(name)} is placed", fix)
    return [known[name] for name in names]


def _free(host: Host, plan: Plan, workloads: List[Placed]) -> Tuple[CpuSet, Warnings]:
    everyone, unseen = guests.and_others(host, plan, workloads)
    others = table.unplanned(everyone)
    owners = table.of_workloads(workloads) + table.firm(others)
    taken = table.held(owners)
    free = union(ccx for ccx in plan.topology.ccxs_in(plan.isolated) if ccx.isdisjoint(taken))
    if not free:
        problem = f"no CCX is free, beside {table.holding(owners, taken)}"
        raise UserError(problem, "Stop a workload and run `epyc-tune lend NAME`, or stop one of the others.")
    return free, Warnings(unseen, table.about_sharing(others, free, "The loan"))


def _of_stopped(host: Host, lenders: List[Placed], workloads: List[Placed]) -> CpuSet:
    cpus = union(placed.held for placed in lenders)
    for placed in workloads:
        if placed not in lenders and placed.held & cpus:
            problem = f"{placed.name} has a share of CPUs {cpulist.to_text(placed.held & cpus)}"
            raise UserError(problem, f"Only whole CCXs are lent, so stop {placed.name} and name it too.")
    # The file must exist before the units are looked at. A unit that starts later then waits for epyc-reclaim@.
    _save(host, loans.read(host))
    for placed in lenders:
        shown = systemd.show(host, systemd.instances(host, placed.workload.units), "ActiveState", "Job")
        running = [unit["Id"] for unit in shown if systemd.is_running(unit)]
        if running or cgroups.is_populated(host, placed.slice):
            fix = f"Stop {' and '.join(running) or 'the programs in ' + placed.slice} first."
            raise UserError(f"{placed.name} is running, so its CCXs cannot be lent", fix)
    return cpus
