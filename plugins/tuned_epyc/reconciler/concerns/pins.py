"""Keeps threads pinned while cpusets change.

Before Linux 6.2, any change of cpusets resets the masks of the tasks in them. A change of partitions also resets the
masks of the kernel's movable threads, in later kernels too.
"""

import contextlib
import signal
from typing import Iterator, List, NamedTuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task


class Pin(NamedTuple):
    task: Task
    cgroup: str
    cpus: CpuSet


def find(host: Host, processes: List[Task]) -> Iterator[Pin]:
    """The threads that may run on fewer CPUs than their cgroup allows, and the kernel's own. While partitions hold
    every isolated CPU, a kernel thread on housekeeping CPUs has all that the root allows, and is still pinned."""
    online = host.cpus("online")
    movable = (task.pid for task in processes if task.is_kernel and task.is_movable)
    for pid, tid in [*((pid, pid) for pid in movable), *tasks.user_threads(host, processes)]:
        mask = tasks.allowed(host, pid, tid)
        if mask and not mask >= online:
            cgroup, task = tasks.cgroup(host, pid, tid), tasks.read(host, pid, tid)
            if task and ((task.is_kernel and cgroup == "/") or not mask >= cgroups.effective_cpus(host, cgroup)):
                yield Pin(task, cgroup, mask)


@contextlib.contextmanager
def kept(host: Host) -> Iterator[None]:
    """Holds off the SIGTERM of a restart of the unit, because only this process knows the pins to put back."""
    pins = list(find(host, tasks.processes(host)))
    with _without_sigterm():
        try:
            yield
        finally:
            online = host.cpus("online")
            for pin in pins:
                _pin_again(host, pin, online)


@contextlib.contextmanager
def _without_sigterm() -> Iterator[None]:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _pin_again(host: Host, pin: Pin, online: CpuSet) -> None:
    pid, tid = pin.task.pid, pin.task.tid
    now, mask = tasks.read(host, pid, tid), tasks.allowed(host, pid, tid)
    permitted = cgroups.effective_cpus(host, pin.cgroup)
    left = pin.cpus & permitted
    if not (now and mask and now.started == pin.task.started):
        return
    # Linux 7 resets a node's own thread, such as kswapd, to only that node's CPUs.
    was_reset = mask & online == permitted or (pin.task.is_kernel and not mask & online <= pin.cpus)
    if was_reset and left and left != permitted:
        with contextlib.suppress(OSError):  # The thread has ended, or only the kernel may set its mask.
            host.set_affinity(tid, left)
