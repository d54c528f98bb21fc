"""Makes this process part of a workload, as a drop-in does for a service."""

import os
from typing import List, Tuple

from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError
from tuned_epyc.host import scope, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import claiming, memory
from tuned_epyc.owners import claims, isolation, snapshot
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.decision import recorded
from tuned_epyc.workloads import record, report
from tuned_epyc.workloads.model import Placed, Placement


def enter(host: Host, plan: Plan, name: str) -> Tuple[Placed, List[str]]:
    """Returns the workload and any warnings. It may start the command again, as scope.enter does."""
    placed = _find(host, plan, name)
    start_cpus = placed.start_cpus(plan.housekeeping - isolation.now(host) or plan.housekeeping)
    if placed.slice and isolation.has_partitions(host, plan):
        scope.enter_slice(host, placed.slice, *systemd.reclaim_first(name))
    scope.enter(host, placed.cpus | start_cpus)
    warnings = _warnings(host, plan, placed)
    warnings += ["When its threads have started, run `sudo epyc-tune apply` to pin them."] if placed.threads else []
    try:
        claiming.take(host, claims.WORKLOAD, name)
    except OSError as error:
        problem = f"Cannot record the claim in {claims.folder(host)} ({error.strerror})"
        warnings.append(f"{problem}, so verify will not know it.")
    try:
        memory.apply(memory.Policy(memory.PREFERRED, frozenset([placed.node])))
    except OSError as error:
        warnings.append(f"Cannot prefer the memory of node {placed.node}: {error.strerror}.")
    host.set_affinity(0, start_cpus)
    return placed, warnings


def preview(host: Host, plan: Plan, name: str) -> Tuple[Placed, List[str]]:
    """Like `enter`, but changes nothing."""
    placed = _find(host, plan, name)
    return placed, _warnings(host, plan, placed)


def _warnings(host: Host, plan: Plan, placed: Placed) -> List[str]:
    found = [*isolation.first_boot_warning(host, plan), *report.about_balancing(plan, Placement([placed]))]
    others = {thread.task.pid for thread in snapshot.take(host, [placed]).threads} - {os.getpid()}
    if others:
        found.append(f"{placed.name} is already running, as pid {min(others)}, so the two share its CPUs.")
    return found


def _find(host: Host, plan: Plan, name: str) -> Placed:
    if not host.exists(published.PLAN):
        raise UserError("no epyc profile is active, so no workload is placed", "Run `epyc-verify` to see what to do.")
    decision = recorded(host, plan)
    placed = record.named(decision.placement.workloads, name)
    if placed not in decision.ready:
        raise UserError(f"{name} has CPUs {cpulist.to_text(placed.cpus)}, which are not isolated yet", "Reboot.")
    return placed
