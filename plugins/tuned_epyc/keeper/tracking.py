"""Follows processes and threads from one pass to the next, at a small cost.

Each pass lists the processes, and reads the names of the workloads' threads. All else is read only for a task that is
new, renamed, pinned or busy, and for the rest in turn.
"""

import os
import time
from typing import Collection, Dict, List, NamedTuple

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.keeper import moves
from tuned_epyc.owners.members import Member
from tuned_epyc.owners.threads import Thread

TURNS = 10  # Each task is read at least once in this many passes.
_YOUNG_PASSES = 3  # A new task may still change its cgroup or its mask.
_BUSY_TICKS_PER_SECOND = 0.2 * os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    leader: Task
    cgroup: str
    born: int  # The pass in which it was first seen.


class _Followed:
    """One thread of a workload."""

    def __init__(self, thread: Thread, born: int) -> None:
        self.thread, self.born, self.read_at, self.is_busy = thread, born, time.monotonic(), False
        self._name_file, self._name = -1, b""

    def is_renamed(self, host: Host) -> bool:
        """The file stays open, which makes reading it three times as cheap. A thread that has ended counts too."""
        try:
            if self._name_file < 0:
                task = self.thread.task
                self._name_file = os.open(host.path(f"/proc/{task.pid}/task/{task.tid}/comm"), os.O_RDONLY)
            before, self._name = self._name, os.pread(self._name_file, 64, 0)
        except OSError:
            self.close()
            return True
        return before != self._name

    def update(self, thread: Thread) -> bool:
        """Returns whether anything has changed that decides where a thread goes."""
        old, new, now = self.thread.task, thread.task, time.monotonic()
        has_worked = new.ticks - old.ticks > _BUSY_TICKS_PER_SECOND * (now - self.read_at)
        self.is_busy = has_worked or old.state == new.state == "R"  # A thread that is starved gains no ticks.
        is_changed = _essence(thread) != _essence(self.thread)
        self.thread, self.read_at = thread, now
        return is_changed

    def close(self) -> None:
        if self._name_file >= 0:
            os.close(self._name_file)
        self._name_file = -1


def _essence(thread: Thread) -> object:
    return thread.mask, thread.is_trusted, thread.task.name, thread.task.started, moves.scheduling_of(thread)


class Tracker:
    def __init__(self, host: Host) -> None:
        self._host, self._pass = host, 0
        self.processes: Dict[int, Process] = {}  # Without the kernel's threads.
        self._pids: Collection[int] = ()
        self._threads: Dict[str, Dict[int, _Followed]] = {}  # By workload, and then by tid.

    def _is_due(self, number: int, born: int) -> bool:
        return self._pass - born < _YOUNG_PASSES or (number - self._pass) % TURNS == 0

    def start_pass(self) -> bool:
        """Returns whether a process has started, ended or changed its cgroup."""
        self._pass += 1
        pids, before = {int(name) for name in self._host.names("/proc") if name.isdigit()}, self.processes
        self.processes = {pid: process for pid, process in before.items() if pid in pids}
        is_changed = len(self.processes) != len(before)
        for leader in (tasks.read(self._host, pid, pid) for pid in pids.difference(self._pids)):
            if leader and not leader.is_kernel:
                self.processes[leader.pid] = Process(leader, "", self._pass)
        self._pids = pids
        for process in self.due():
            cgroup = tasks.cgroup(self._host, process.leader.pid, process.leader.pid)
            self.processes[process.leader.pid] = process._replace(cgroup=cgroup)
            is_changed = is_changed or cgroup != process.cgroup
        return is_changed

    def due(self) -> List[Process]:
        return [process for pid, process in self.processes.items() if self._is_due(pid, process.born)]

    def follow(
        self, workload: str, members: Dict[int, Member], pinned: Collection[int], has_names: bool, sees_load: bool
    ) -> bool:
        """Brings the workload's threads up to date, and returns whether they have changed."""
        before, now, is_changed = self._threads.get(workload, {}), {}, False
        for pid, member in members.items():
            for tid in tasks.thread_ids(self._host, pid):
                known = before.pop(tid, None)
                if known and not self._is_stale(known, tid in pinned, has_names, sees_load):
                    now[tid] = known
                    continue
                thread = moves.read(self._host, pid, tid, self.processes[pid].cgroup)
                if thread:
                    thread = thread._replace(workload=workload, is_trusted=member.is_trusted)
                    is_changed = known is None or known.update(thread) or is_changed
                    now[tid] = known or _Followed(thread, self._pass)
                elif known:
                    before[tid] = known
        for ended in before.values():
            ended.close()
        self._threads[workload] = now
        return is_changed or bool(before)

    def _is_stale(self, known: _Followed, is_pinned: bool, has_names: bool, sees_load: bool) -> bool:
        task = known.thread.task
        is_due = self._is_due(task.tid, known.born)
        if has_names and known.is_renamed(self._host):
            return True
        if is_pinned:
            return is_due or self._host.affinity(task.tid) != known.thread.mask
        if sees_load:
            return is_due or known.is_busy or task.state == "R"
        return is_due and self._host.affinity(task.tid) != known.thread.mask

    def threads(self, workload: str) -> List[Thread]:
        return [followed.thread for followed in self._threads[workload].values()]

    def busy(self, workload: str) -> List[Thread]:
        return [followed.thread for followed in self._threads[workload].values() if followed.is_busy]

    def read_again(self, thread: Thread) -> None:
        """Call this after a move, so that the move does not look like somebody else's change."""
        now = moves.read(self._host, thread.task.pid, thread.task.tid, thread.cgroup)
        known = self._threads.get(thread.workload, {}).get(thread.task.tid)
        if now and known:
            known.thread = thread._replace(task=now.task, mask=now.mask)

    def close(self) -> None:
        for followed in (each for threads in self._threads.values() for each in threads.values()):
            followed.close()
