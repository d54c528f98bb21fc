"""One scan of /proc and the claims, which says who may run where. It interrupts no CPU, and asks no other program."""

from typing import Callable, Dict, Iterator, List, NamedTuple, Sequence, Set

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import claims, kept, members
from tuned_epyc.owners.claims import Job
from tuned_epyc.owners.kept import Pin
from tuned_epyc.owners.members import NOBODY, Member
from tuned_epyc.owners.threads import Thread
from tuned_epyc.workloads.model import Placed

_SECOND_LOOK_SECONDS = 1  # The keeper places a new thread within this time.


class Snapshot(NamedTuple):
    processes: List[Task]  # The first thread of each process, kernel threads included.
    threads: List[Thread]  # The live user threads that belong to a workload, or may run on the CPUs that were scanned.
    jobs: Dict[int, Job]  # The claims of `run`, by pid.
    pins: Dict[int, Pin]  # The keeper's, by tid.

    @property
    def is_partial(self) -> bool:
        """With hidepid, /proc hides other users' tasks."""
        return not any(task.pid == 1 for task in self.processes)

    def of(self, placed: Placed) -> List[Thread]:
        name = placed.name
        return [thread for thread in self.threads if thread.workload == name]

    def on(self, cpus: CpuSet, but_not: CpuSet = NO_CPUS) -> List[Thread]:
        """The threads that may run on any of `cpus`, and on none of `but_not`."""
        return [thread for thread in self.threads if _is_on(thread.mask, cpus, but_not)]


def take(host: Host, workloads: Sequence[Placed], cpus: CpuSet = NO_CPUS, but_not: CpuSet = NO_CPUS) -> Snapshot:
    """Finds the workloads' threads, and those that `Snapshot.on` would give. Any other thread costs only one read."""
    processes = tasks.processes(host) if cpus or workloads else []
    users = [task for task in processes if not task.is_kernel]
    pins, containers = kept.read(host)
    own = members.find(host, workloads, containers, users, lambda pid: tasks.cgroup(host, pid, pid))
    scanned = [task.pid for task in users if cpus or task.pid in own]
    threads = [
        thread
        for pid in scanned
        for thread in _threads(host, pid, own.get(pid, NOBODY), lambda mask: _is_on(mask, cpus, but_not))
    ]
    # A job claims its CPUs before it moves to them. So with the claims read last, every job that was seen has one.
    jobs = claims.jobs(host)
    parents = {task.parent for task in users if task.pid in jobs or task.pid in own}
    return Snapshot(processes, [each for each in threads if not _only_waits(host, each, parents)], jobs, pins)


def later(host: Host, workloads: Sequence[Placed], cpus: CpuSet = NO_CPUS) -> Snapshot:
    host.sleep(_SECOND_LOOK_SECONDS)
    return take(host, workloads, cpus)


def confirmed(
    host: Host, workloads: Sequence[Placed], cpus: CpuSet, first: Snapshot, is_wrong: Callable[[Thread], bool]
) -> List[Thread]:
    """The threads that are wrong both in the first snapshot of these CPUs, and after a pause.

    A new process may be about to pin itself, or to exit.
    """
    suspects = {thread.task.tid for thread in first.threads if is_wrong(thread)}
    if not suspects:
        return []
    return [each for each in later(host, workloads, cpus).threads if each.task.tid in suspects and is_wrong(each)]


def _is_on(mask: CpuSet, cpus: CpuSet, but_not: CpuSet) -> bool:
    return mask.isdisjoint(but_not) and not mask.isdisjoint(cpus)


def _threads(host: Host, pid: int, member: Member, is_wanted: Callable[[CpuSet], bool]) -> Iterator[Thread]:
    cgroup = ""
    for tid in tasks.thread_ids(host, pid):
        mask = tasks.allowed(host, pid, tid)
        task = tasks.read(host, pid, tid) if mask and (member.workload or is_wanted(mask)) else None
        if mask and task and task.state not in "ZX":
            cgroup = cgroup or tasks.cgroup(host, pid, tid)
            yield Thread(task, mask, cgroup, *member)


def _only_waits(host: Host, thread: Thread, parents: Set[int]) -> bool:
    """In the sudo line of scope.py, root's runuser stays behind as the job's parent, with all the CPUs of the scope."""
    task = thread.task
    is_like_it = task.pid in parents and (task.name, task.state, task.priority) == ("runuser", "S", 0)
    return is_like_it and tasks.user(host, task.pid) == 0
