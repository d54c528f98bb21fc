"""Makes this process part of a workload, as a drop-in does for a service."""

import os
from typing import Tuple

from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host import scope, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import claiming, memory
from tuned_epyc.owners import claims, isolation, members, snapshot
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.decision import recorded
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import Placed


def enter(host: Host, plan: Plan, name: str, dry_run: bool) -> Tuple[Placed, Warnings]:
    """It may start the command again, as scope.enter does. A dry run changes nothing."""
    placed = _find(host, plan, name)
    if dry_run:
        return placed, _warnings(host, plan, placed)
    start_cpus = placed.start_cpus(isolation.housekeeping(host, plan))
    if placed.slice and isolation.has_partitions(host, plan):
        scope.enter_slice(host, placed.slice, *systemd.reclaim_first(name))
    scope.enter(host, placed.cpus | start_cpus)
    warnings = list(_warnings(host, plan, placed))
    try:
        claiming.take(host, claims.WORKLOAD, name)
    except OSError as error:
        problem = f"Cannot record the claim in {claims.folder(host)} ({error.strerror})"
        warnings.append(f"{problem}, so its threads are not pinned, and verify will not know it.")
    try:
        memory.apply(memory.Policy(memory.Mode.PREFERRED, frozenset([placed.node])))
    except OSError as error:
        warnings.append(f"Cannot prefer the memory of node {placed.node}: {error.strerror}.")
    host.set_affinity(0, start_cpus)
    return placed, Warnings(warnings)


def _warnings(host: Host, plan: Plan, placed: Placed) -> Warnings:
    others = {thread.task.pid for thread in snapshot.take(host, [placed]).threads} - {os.getpid()}
    running = f"{placed.name} is already running, as pid {min(others)}, so the two share its CPUs." if others else None
    has_priorities = any(named.priority for named in placed.workload.threads)
    refused = f"Its threads get no real-time priority, since you are not in the `users` of {placed.name}."
    untrusted = refused if has_priorities and not members.trusts(placed.workload, os.geteuid()) else None
    return Warnings(isolation.first_boot_warning(host, plan), running, untrusted)


def _find(host: Host, plan: Plan, name: str) -> Placed:
    if not host.exists(published.PLAN):
        raise UserError("no epyc profile is active, so no workload is placed", "Run `epyc-verify` to see what to do.")
    decision = recorded(host, plan)
    placed = record.named(decision.placement.workloads, name)
    if placed not in decision.ready:
        raise UserError(f"{name} has CPUs {cpulist.to_text(placed.cpus)}, which are not isolated yet", "Reboot.")
    return placed
