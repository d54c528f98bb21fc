"""A change of one thread's CPUs and scheduling."""

import errno
import os
from typing import NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.message import say
from tuned_epyc.owners.kept import Pin
from tuned_epyc.owners.threads import Thread


class Scheduling(NamedTuple):
    policy: int
    priority: int


NORMAL = Scheduling(os.SCHED_OTHER, 0)


class Move(NamedTuple):
    thread: Thread
    mask: CpuSet
    scheduling: Scheduling
    is_given: bool = False  # The priority is the workload's, and not the thread's own.

    @property
    def is_due(self) -> bool:
        return (self.mask, self.scheduling) != (self.thread.mask, scheduling_of(self.thread))

    @property
    def subject(self) -> str:
        thread = self.thread
        return f"{thread.workload or thread.unit}: {thread.task.name} (pid {thread.task.tid})"

    @property
    def actual(self) -> str:
        return place_of(self.thread)

    @property
    def expected(self) -> str:
        return _place(self.mask, self.scheduling)


def place_of(thread: Thread) -> str:
    return _place(thread.mask, scheduling_of(thread))


def _place(mask: CpuSet, scheduling: Scheduling) -> str:
    cpus = say("CPU {}", mask) if len(mask) == 1 else say("CPUs {}", mask)
    if scheduling.policy == os.SCHED_FIFO:
        return say("{} at FIFO {}", cpus, scheduling.priority)
    return say("{} at real-time priority {}", cpus, scheduling.priority) if scheduling.priority else cpus


def scheduling_of(thread: Thread) -> Scheduling:
    return Scheduling(thread.task.policy, thread.task.priority)


def without_our_priority(thread: Thread, pin: Pin) -> Scheduling:
    """A priority that someone else has set since ours is theirs."""
    now = scheduling_of(thread)
    return Scheduling(pin.own_policy, pin.own_priority) if now == (os.SCHED_FIFO, pin.priority) else now


def release(host: Host, pin: Pin) -> Optional[Move]:
    """Takes the core and the priority from a thread that no longer belongs to a workload. None if it has ended."""
    thread = read(host, pin.pid, pin.tid, tasks.cgroup(host, pin.pid, pin.tid))
    if thread is None or thread.task.started != pin.started:
        return None
    mask = cpulist.parse(pin.home) if thread.mask == {pin.cpu} else thread.mask
    return Move(thread._replace(workload=pin.workload), mask, without_our_priority(thread, pin))


def read(host: Host, pid: int, tid: int, cgroup: str) -> Optional[Thread]:
    task, mask = tasks.read(host, pid, tid), host.affinity(tid)
    return Thread(task, mask, cgroup) if task and mask and task.state not in "ZX" else None


def make(host: Host, move: Move) -> None:
    """A thread loses a priority before it moves, and gains one only once it is on its CPU. Otherwise it could starve
    the system. Raises ProcessLookupError if the thread has ended, and OSError for any other failure."""
    task, (policy, priority) = move.thread.task, move.scheduling
    now = tasks.read(host, task.pid, task.tid)
    if now is None or now.started != task.started:
        raise ProcessLookupError  # Another task may have its id by now.
    # With this flag, the children of a real-time thread start at normal priority.
    policy |= os.SCHED_RESET_ON_FORK if move.is_given else 0
    if priority < task.priority:
        host.set_scheduler(task.tid, policy, priority)
    if move.mask != move.thread.mask:
        _set_mask(host, task.tid, move.mask)
    if priority >= task.priority and move.scheduling != scheduling_of(move.thread):
        host.set_scheduler(task.tid, policy, priority)


def _set_mask(host: Host, tid: int, mask: CpuSet) -> None:
    try:
        host.set_affinity(tid, mask)
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise OSError(errno.EINVAL, "its cpuset does not allow that. `epyc-verify` gives the fix.") from None
        raise
