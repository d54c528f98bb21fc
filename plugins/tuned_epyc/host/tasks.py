"""Processes and threads, from /proc. Any of them may end while it is being read.

docs/architecture.md says why this module does not use python3-linux-procfs.
"""

import functools
import os
import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import Host

VCPU = re.compile(r"CPU ([0-9]+)/(?:KVM|TCG)")  # The name of a vCPU's thread in QEMU.

_PF_KTHREAD = 0x00200000
_PF_NO_SETAFFINITY = 0x04000000
_ALLOWED = re.compile(r"\nCpus_allowed_list:\s*(\S+)")
_UID = re.compile(r"\nUid:\s*([0-9]+)")

_cpus = functools.lru_cache(maxsize=None)(cpulist.parse)


class Task(NamedTuple):
    pid: int
    tid: int
    name: str
    state: str
    flags: int
    threads: int  # The count of threads in its process.
    started: str  # Clock ticks after boot. The kernel reuses tids, so a task is known by its tid and this time.
    cpu: int  # The CPU on which it last ran.
    priority: int  # The real-time priority, which is 0 for a normal task.
    policy: int
    parent: int
    ticks: int  # The CPU time that it has used.

    @property
    def is_kernel(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def is_movable(self) -> bool:
        return not self.flags & _PF_NO_SETAFFINITY


def read(host: Host, pid: int, tid: int) -> Optional[Task]:
    return parse(host.get(f"/proc/{pid}/task/{tid}/stat") or "", pid, tid)


def parse(stat: str, pid: int, tid: int) -> Optional[Task]:
    """A task chooses its own name, which may hold brackets. So the name ends at the last bracket of the file."""
    head, bracket, tail = stat.rpartition(") ")
    if not bracket:
        return None
    name, field = head.partition("(")[2], tail.split()
    numbers = [*map(int, field[36:39]), int(field[1]), int(field[11]) + int(field[12])]
    return Task(pid, tid, name, field[0], int(field[6]), int(field[17]), field[19], *numbers)


def allowed(host: Host, pid: int, tid: int) -> Optional[CpuSet]:
    match = _ALLOWED.search(host.get(f"/proc/{pid}/task/{tid}/status") or "")
    return _cpus(match.group(1)) if match else None


def user(host: Host, pid: int) -> Optional[int]:
    """The process's real uid. The owner of /proc/PID would be root for a setuid program, or one that cannot dump."""
    match = _UID.search(host.get(f"/proc/{pid}/task/{pid}/status") or "")
    return int(match.group(1)) if match else None


def cgroup(host: Host, pid: int, tid: int) -> str:
    """The task's cgroup in the unified hierarchy. Under cgroup v1, its cgroup in systemd's or in cpuset's."""
    for line in reversed((host.get(f"/proc/{pid}/task/{tid}/cgroup") or "").splitlines()):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers in ("", "name=systemd", "cpuset") and path != "/":
            return path
    return "/"


def processes(host: Host) -> List[Task]:
    """The first thread of each process, kernel threads included."""
    pids = sorted(int(name) for name in host.names("/proc") if name.isdigit())
    return [task for task in (read(host, pid, pid) for pid in pids) if task]


def age(host: Host, task: Task) -> float:
    """In seconds."""
    return host.uptime() - int(task.started) / os.sysconf("SC_CLK_TCK")


def thread_ids(host: Host, pid: int) -> Iterator[int]:
    return map(int, host.names(f"/proc/{pid}/task"))


def vcpus(host: Host, pid: int) -> Dict[int, int]:
    """From the id of each vCPU thread of a QEMU to the number of its vCPU."""
    names = ((tid, VCPU.fullmatch(host.get(f"/proc/{pid}/task/{tid}/comm") or "")) for tid in thread_ids(host, pid))
    return {tid: int(match[1]) for tid, match in names if match}


def user_threads(host: Host, leaders: List[Task]) -> Iterator[Tuple[int, int]]:
    """The pid and tid of each thread of the user processes among the leaders."""
    return ((task.pid, tid) for task in leaders if not task.is_kernel for tid in thread_ids(host, task.pid))
