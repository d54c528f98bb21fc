"""Finds strays: user tasks whose affinity includes both housekeeping and isolated CPUs.

A task that is pinned to isolated CPUs alone is a workload, and is there on purpose, unless it belongs to the
operating system."""

import re
from typing import Dict, List

from tuned_epyc.host import cgroups
from tuned_epyc.message import Name, as_cgroup, counted, safe, say
from tuned_epyc.owners import snapshot
from tuned_epyc.owners.threads import Thread
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import slices
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import FAILED, PENDING, Check, none_of, unavailable

ID = "tasks.strays"
HIDDEN = say("/proc hides other users' tasks")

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
    cpus = plan.housekeeping
    expected = say("user tasks on CPUs {}, or pinned to isolated CPUs alone", cpus)
    if context.seen.is_partial:
        return [unavailable(ID, expected, HIDDEN)]
    if plan.profile == profiles.KVM_HOST and not slices.is_unified(context.host):
        return [unavailable(ID, expected, say("services are not confined under cgroup v1"))]
    fix = say(
        "Confine the task with `taskset -apc {0} PID`, a unit with AllowedCPUs={0}, or a container with "
        "--cpuset-cpus={0}. Pin a workload to isolated CPUs alone.",
        cpus,
    )
    strays, misplaced = _strays(context), _misplaced_slices(context) + _misplaced_daemons(context)
    if misplaced:  # No boot argument of ours causes this, so a pending reboot does not excuse it.
        expected = say("the operating system's own tasks on CPUs {}", cpus)
        fix = say(
            "Give a slice AllowedCPUs={0} with `systemctl set-property`, and move a task with `taskset -apc {0} PID`. "
            "Remove any CPUAffinity= or AllowedCPUs= that put it there, from the unit or from system.conf.",
            cpus,
        )
        return [none_of(ID, expected, misplaced + ([] if pending else strays), fix)]
    return [none_of(ID, expected, strays, fix, PENDING if pending else FAILED)]


def _misplaced_slices(context: Context) -> List[str]:
    plan, asked = context.plan, {unit: cgroups.own_cpus(context.host, unit) for unit in cgroups.CONFINED}
    return [
        say("all of {} is confined to isolated CPUs {}", safe(unit), cpus & plan.isolated)
        for unit, cpus in asked.items()
        if cpus & plan.isolated and cpus.isdisjoint(plan.housekeeping)
    ]


def _misplaced_daemons(context: Context) -> List[str]:
    plan, leaders, found = context.plan, {task.pid: task for task in context.seen.processes}, {}
    for thread in context.seen.on(plan.isolated, but_not=plan.housekeeping):
        pid = thread.task.pid
        if pid == 1 or (_DAEMONS.fullmatch(leaders[pid].name) and _SERVICE.fullmatch(thread.cgroup)):
            process = thread._replace(task=leaders[pid])
            found[pid] = say("{} is pinned to isolated CPUs {}", process, thread.mask & plan.isolated)
    return list(found.values())


def _strays(context: Context) -> List[str]:
    """One line for each process. Those that last ran on an isolated CPU come first."""
    plan = context.plan
    exempt = _GUESTS if plan.profile == profiles.KVM_HOST else _GUESTS_AND_PODS if plan.is_dynamic else None

    def is_stray(thread: Thread) -> bool:
        spans = not thread.mask.isdisjoint(plan.isolated) and not thread.mask.isdisjoint(plan.housekeeping)
        return spans and not (exempt and exempt.match(thread.cgroup))

    found = snapshot.confirmed(context.host, [], plan.isolated, context.seen, is_stray)
    by_process: Dict[int, List[Thread]] = {}
    for thread in sorted(found, key=lambda thread: thread.task.cpu not in plan.isolated):
        by_process.setdefault(thread.task.pid, []).append(thread)
    return [_describe(context, threads[0], len(threads)) for threads in by_process.values()]


def _describe(context: Context, thread: Thread, count: int) -> str:
    task, threads = thread.task, counted(count, "thread")
    who = say("{} (pid {}, {}) in {}", Name(task.name), task.pid, threads, as_cgroup(thread.cgroup))
    return say("{} may use CPUs {}, and last ran on CPU {}", who, thread.mask & context.online, task.cpu)
