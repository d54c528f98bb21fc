"""Finds strays: user tasks whose affinity includes both housekeeping and isolated CPUs.

A task that is pinned to isolated CPUs alone is a workload, and is there on purpose, unless it belongs to the
operating system."""

import re
from typing import Dict, List, Optional, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns import slices
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import FAILED, PENDING, Check, none_of, unavailable

ID = "tasks.strays"

_GUESTS = re.compile(r"/(machine|qemu|lxc)([./]|$)")
_GUESTS_AND_PODS = re.compile(r"/(machine|qemu|lxc|kubepods)([./]|$)")
_SECOND_LOOK_SECONDS = 0.1
# Daemons are known by name, which the kernel cuts to 15 characters, because a job that cron starts shares its cgroup.
_DAEMONS = re.compile(
    r"systemd-(journal|udevd|logind|network|resolve|timesyn|oomd)|dbus-(daemon|broker)"
    r"|sshd|crond?|rsyslogd|auditd|polkitd|NetworkManager|irqbalance|tuned"
)
# A container's own daemons lie deeper than this, and are part of a workload.
_SERVICE = re.compile(r"/system\.slice/[^/]+\.service(/udev)?")


def checks(context: Context, reaching: List[tasks.Mask], pending: bool) -> List[Check]:
    plan = context.plan
    if not plan.isolated or plan.profile not in profiles.CONFINING:
        return []
    expected = f"user tasks {context.on_housekeeping}, or pinned to isolated CPUs alone"
    if not any(task.pid == 1 for task in context.processes):
        return [unavailable(ID, expected, "/proc hides other users' tasks")]
    if plan.profile == profiles.KVM_HOST and not slices.is_unified(context.host):
        return [unavailable(ID, expected, "services are not confined under cgroup v1")]
    cpus = cpulist.to_text(plan.housekeeping)
    fix = (
        f"Confine the task with `taskset -apc {cpus} PID`, a unit with AllowedCPUs={cpus}, or a container with "
        f"--cpuset-cpus={cpus}. Pin a workload to isolated CPUs alone."
    )
    strays, misplaced = _strays(context, reaching), _misplaced_slices(context) + _misplaced_daemons(context)
    if misplaced:  # No boot argument of ours causes this, so a pending reboot does not excuse it.
        expected = f"the operating system's own tasks {context.on_housekeeping}"
        fix = (
            f"Give a slice AllowedCPUs={cpus} with `systemctl set-property`, and move a task with `taskset -apc {cpus} "
            "PID`. Remove any CPUAffinity= or AllowedCPUs= that put it there, from the unit or from system.conf."
        )
        return [none_of(ID, expected, misplaced + ([] if pending else strays), fix)]
    return [none_of(ID, expected, strays, "Reboot." if pending else fix, PENDING if pending else FAILED)]


def _only_isolated(context: Context, mask: CpuSet) -> str:
    """The mask's isolated CPUs as text, or nothing if the mask has a housekeeping CPU too."""
    return cpulist.to_text(mask & context.plan.isolated) if mask.isdisjoint(context.plan.housekeeping) else ""


def _misplaced_slices(context: Context) -> List[str]:
    found = []
    for unit in cgroups.CONFINED:
        cpus = _only_isolated(context, cpulist.parse(context.host.get(f"{cgroups.MOUNT}/{unit}/cpuset.cpus") or ""))
        found += [f"all of {unit} is confined to isolated CPUs {cpus}"] if cpus else []
    return found


def _misplaced_daemons(context: Context) -> List[str]:
    daemons = {task.pid: task for task in context.processes if task.pid == 1 or _DAEMONS.fullmatch(task.name)}
    found = {}
    for pid, tid, mask in tasks.user_masks(context.host, list(daemons.values())):
        cpus, cgroup = _only_isolated(context, mask), tasks.cgroup(context.host, pid, tid)
        if cpus and (pid == 1 or _SERVICE.fullmatch(cgroup)):
            found[pid] = f"{daemons[pid].name} (pid {pid}) in {cgroup} is pinned to isolated CPUs {cpus}"
    return list(found.values())


def _strays(context: Context, reaching: List[tasks.Mask]) -> List[str]:
    spans: Dict[CpuSet, bool] = {}
    suspects: Dict[int, List[int]] = {}
    for pid, tid, mask in reaching:
        if mask not in spans:
            spans[mask] = _spans(context, mask)
        if spans[mask]:
            suspects.setdefault(pid, []).append(tid)
    if suspects:  # Look again after a pause: a new process may be about to pin itself, or to exit.
        context.host.sleep(_SECOND_LOOK_SECONDS)
    found = (_describe(context, pid, tids) for pid, tids in suspects.items())
    # Strays that last ran on an isolated CPU come first.
    return [line for _, line in sorted(filter(None, found), key=lambda stray: not stray[0])]


def _spans(context: Context, mask: Optional[CpuSet]) -> bool:
    return (
        mask is not None
        and not mask.isdisjoint(context.plan.isolated)
        and not mask.isdisjoint(context.plan.housekeeping)
    )


def _describe(context: Context, pid: int, tids: List[int]) -> Optional[Tuple[bool, str]]:
    """Whether the process last ran on an isolated CPU, and a line about it. None if it is not a stray after all."""
    host = context.host
    cgroup = tasks.cgroup(host, pid, tids[0])
    if context.plan.profile == profiles.KVM_HOST and _GUESTS.match(cgroup):
        return None
    if context.plan.is_dynamic and _GUESTS_AND_PODS.match(cgroup):
        return None
    alive = [task for task in (tasks.read(host, pid, tid) for tid in tids) if task and task.state not in "ZX"]
    for task in sorted(alive, key=lambda task: task.cpu not in context.plan.isolated):
        mask = tasks.allowed(host, pid, task.tid)
        if mask and _spans(context, mask):
            who = f"{task.name} (pid {pid}, {units.count(len(alive), 'thread')}) in {cgroup}"
            where = f"may use CPUs {cpulist.to_text(mask & context.online)}, and last ran on CPU {task.cpu}"
            return task.cpu in context.plan.isolated, f"{who} {where}"
    return None
