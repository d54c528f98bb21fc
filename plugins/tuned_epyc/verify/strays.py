"""Finds strays: user tasks whose affinity includes both housekeeping and isolated CPUs.

A task that is pinned to isolated CPUs alone is a workload, and is there on purpose, unless it belongs to the
operating system."""

import re
from typing import Dict, List

from tuned_epyc import cpulist, units
from tuned_epyc.host import cgroups
from tuned_epyc.owners import snapshot
from tuned_epyc.owners.threads import Thread
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import slices
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import FAILED, PENDING, Check, none_of, unavailable

ID = "tasks.strays"

_GUESTS = re.compile(r"/(machine|qemu|lxc)([./]|$)")
_GUESTS_AND_PODS = re.compile(r"/(machine|qemu|lxc|kubepods)([./]|$)")
# Daemons are known by name, which the kernel cuts to 15 characters, because a job that cron starts shares its cgroup.
_DAEMONS = re.compile(
    r"systemd-(journal|udevd|logind|network|resolve|timesyn|oomd)|dbus-(daemon|broker)"
    r"|sshd|crond?|rsyslogd|auditd|polkitd|NetworkManager|irqbalance|tuned"
)
# A container's own daemons lie deeper than this, and are part of a workload.
_SERVICE = re.compile(r"/system\.slice/[^/]+\.service(/udev)?")


def checks(context: Context, pending: bool) -> List[Check]:
    plan = context.plan
    if not plan.isolated or plan.profile not in profiles.CONFINING:
        return []
    expected = f"user tasks {context.on_housekeeping}, or pinned to isolated CPUs alone"
    if context.seen.is_partial:
        return [unavailable(ID, expected, "/proc hides other users' tasks")]
    if plan.profile == profiles.KVM_HOST and not slices.is_unified(context.host):
        return [unavailable(ID, expected, "services are not confined under cgroup v1")]
    cpus = cpulist.to_text(plan.housekeeping)
    fix = (
        f"Confine the task with `taskset -apc {cpus} PID`, a unit with AllowedCPUs={cpus}, or a container with "
        f"--cpuset-cpus={cpus}. Pin a workload to isolated CPUs alone."
    )
    strays, misplaced = _strays(context), _misplaced_slices(context) + _misplaced_daemons(context)
    if misplaced:  # No boot argument of ours causes this, so a pending reboot does not excuse it.
        expected = f"the operating system's own tasks {context.on_housekeeping}"
        fix = (
            f"Give a slice AllowedCPUs={cpus} with `systemctl set-property`, and move a task with `taskset -apc {cpus} "
            "PID`. Remove any CPUAffinity= or AllowedCPUs= that put it there, from the unit or from system.conf."
        )
        return [none_of(ID, expected, misplaced + ([] if pending else strays), fix)]
    return [none_of(ID, expected, strays, "Reboot." if pending else fix, PENDING if pending else FAILED)]


def _misplaced_slices(context: Context) -> List[str]:
    plan, asked = context.plan, {unit: cgroups.own_cpus(context.host, unit) for unit in cgroups.CONFINED}
    return [
        f"all of {unit} is confined to isolated CPUs {cpulist.to_text(cpus & plan.isolated)}"
        for unit, cpus in asked.items()
        if cpus & plan.isolated and cpus.isdisjoint(plan.housekeeping)
    ]


def _misplaced_daemons(context: Context) -> List[str]:
    plan, names, found = context.plan, {task.pid: task.name for task in context.seen.processes}, {}
    for thread in context.seen.on(plan.isolated, but_not=plan.housekeeping):
        pid = thread.task.pid
        if pid == 1 or (_DAEMONS.fullmatch(names[pid]) and _SERVICE.fullmatch(thread.cgroup)):
            cpus = cpulist.to_text(thread.mask & plan.isolated)
            found[pid] = f"{names[pid]} (pid {pid}) in {thread.cgroup} is pinned to isolated CPUs {cpus}"
    return list(found.values())


def _strays(context: Context) -> List[str]:
    """One line for each process. Those that last ran on an isolated CPU come first."""
    plan = context.plan
    exempt = _GUESTS if plan.profile == profiles.KVM_HOST else _GUESTS_AND_PODS if plan.is_dynamic else None

    def is_stray(thread: Thread) -> bool:
        spans = not thread.mask.isdisjoint(plan.isolated) and not thread.mask.isdisjoint(plan.housekeeping)
        return spans and not (exempt and exempt.match(thread.cgroup))

    found = snapshot.confirmed(context.host, [], context.seen.threads, is_stray)
    by_process: Dict[int, List[Thread]] = {}
    for thread in sorted(found, key=lambda thread: thread.task.cpu not in plan.isolated):
        by_process.setdefault(thread.task.pid, []).append(thread)
    return [_describe(context, threads[0], len(threads)) for threads in by_process.values()]


def _describe(context: Context, thread: Thread, count: int) -> str:
    who = f"{thread.task.name} (pid {thread.task.pid}, {units.count(count, 'thread')}) in {thread.cgroup}"
    return f"{who} may use CPUs {cpulist.to_text(thread.mask & context.online)}, and last ran on CPU {thread.task.cpu}"
