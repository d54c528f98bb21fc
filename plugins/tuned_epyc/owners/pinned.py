"""Finds the user threads that may run on isolated CPUs, and the guest or unit that each belongs to."""

import re
from typing import Dict, List, NamedTuple, Optional, Set

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task

# libvirt's scope holds the domain's id and name, and Proxmox's the guest's number.
_GUEST = re.compile(r"/machine-qemu\\x2d[0-9]+\\x2d([^/]*)\.scope|^/qemu\.slice/([0-9]+)\.scope")


class Thread(NamedTuple):
    task: Task
    mask: CpuSet
    cgroup: str

    @property
    def unit(self) -> str:
        return unit_of(self.cgroup)

    @property
    def cpu(self) -> int:
        """A thread that was pinned while it slept still shows the CPU that it ran on before."""
        return self.task.cpu if self.task.cpu in self.mask else min(self.mask)

    @property
    def guest(self) -> Optional[str]:
        match = _GUEST.search(self.cgroup)
        return (match.group(1) or match.group(2) or "guest").replace("\\x2d", "-") if match else None

    def __str__(self) -> str:
        """Gives the whole cgroup and not the unit, because a report knows a cgroup as a name to take out."""
        return f"{self.task.name} (pid {self.task.tid}) in {self.cgroup}"


def unit_of(cgroup: str) -> str:
    """The system's own unit. A user's or a container's units lie deeper, and may have any name."""
    # systemd puts _ before a name that could be taken for one of the kernel's files.
    return next((part.lstrip("_") for part in cgroup.split("/") if part and not part.endswith(".slice")), "")


def reaching(host: Host, processes: List[Task], cpus: CpuSet) -> List[tasks.Mask]:
    """The user threads whose affinity includes any of the CPUs."""
    return [found for found in tasks.user_masks(host, processes) if not found[2].isdisjoint(cpus)] if cpus else []


def describe(host: Host, masks: List[tasks.Mask]) -> List[Thread]:
    """Leaves out the threads that have ended, and those that only wait."""
    cgroups = {pid: tasks.cgroup(host, pid, tid) for pid, tid in {pid: tid for pid, tid, _ in masks}.items()}
    found = ((tasks.read(host, pid, tid), mask) for pid, tid, mask in masks)
    return [Thread(task, mask, cgroups[task.pid]) for task, mask in found if task and _counts(task)]


def ordinary_users(host: Host, threads: List[Thread], leaders: List[Task]) -> Dict[int, int]:
    """From pid to uid, for the threads' processes that an ordinary user may have started and pinned.

    They run in user.slice, or beside root in a system service, as under cron or a batch system. Only root can set up a
    service with User=, a guest's scope or a pod, so those do not count, whatever their uid is.
    """
    groups = {thread.task.pid: thread.cgroup for thread in threads}
    users = {pid: uid for pid, uid in ((pid, tasks.user(host, pid)) for pid in groups) if uid}
    units = {pid: unit_of(groups[pid]) for pid in users if cgroups.top_of(groups[pid]) == "system.slice"}
    shared = _units_of_root(host, leaders) if units else set()
    logins = {pid for pid in users if cgroups.top_of(groups[pid]) == "user.slice"}
    return {pid: uid for pid, uid in users.items() if pid in logins or units.get(pid) in shared}


def _units_of_root(host: Host, leaders: List[Task]) -> Set[str]:
    pids = (task.pid for task in leaders if not task.is_kernel and tasks.user(host, task.pid) == 0)
    return {unit_of(tasks.cgroup(host, pid, pid)) for pid in pids}


def _counts(task: Task) -> bool:
    """In the sudo line of scope.py, runuser stays behind as the job's parent, with all the CPUs of the scope."""
    return task.state not in "ZX" and (task.name, task.state, task.priority) != ("runuser", "S", 0)
