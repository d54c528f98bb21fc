"""Follows processes and threads from one pass to the next, at a small cost.

Each pass lists the processes, and reads the names of the workloads' threads. All else is read only for a task that is
new, renamed, pinned or busy, and for the rest in turn.
"""

import os
import time
from typing import AbstractSet, Dict, Iterator, List, NamedTuple, Set, Tuple

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.keeper import moves
from tuned_epyc.keeper.names import Names
from tuned_epyc.owners.members import Member
from tuned_epyc.owners.threads import Thread

TURNS = 10  # Each process and each pinned thread is read once in this many passes.
_READS = 40  # Each pass reads about this many of the other threads, in turn.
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

    def update(self, thread: Thread) -> bool:
        """Returns whether anything has changed that decides where a thread goes."""
        old, new, now = self.thread.task, thread.task, time.monotonic()
        has_worked = new.ticks - old.ticks > _BUSY_TICKS_PER_SECOND * (now - self.read_at)
        self.is_busy = has_worked or old.state == new.state == "R"  # A thread that is starved gains no ticks.
        is_changed = _essence(thread) != _essence(self.thread)
        self.thread, self.read_at = thread, now
        return is_changed


class _Group(NamedTuple):
    """One process of a workload."""

    names: Names
    threads: Dict[int, _Followed]  # By tid.
    watched: Set[int]  # The threads that are new, or may be busy.


def _essence(thread: Thread) -> object:
    return thread.mask, thread.task.name, thread.task.started, moves.scheduling_of(thread)


class Tracker:
    def __init__(self, host: Host) -> None:
        self._host, self._pass = host, 0
        self.processes: Dict[int, Process] = {}  # Without the kernel's threads.
        self._pids: Set[int] = set()
        self._turns = 1
        self._groups: Dict[str, Dict[Tuple[int, Member], _Group]] = {}  # By workload, and then by pid.

    def _is_due(self, number: int, born: int) -> bool:
        return self._pass - born < _YOUNG_PASSES or (number - self._pass) % TURNS == 0

    def start_pass(self) -> bool:
        """Returns whether a process has started, ended or changed its cgroup."""
        self._pass += 1
        self._turns = 1 + sum(len(group.threads) for group in self._all_groups()) // _READS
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

    def follow(self, workload: str, members: Dict[int, Member], pinned: AbstractSet[int], sees_load: bool) -> bool:
        """Brings the workload's threads up to date, and returns whether they have changed."""
        groups = self._groups.setdefault(workload, {})
        is_changed = groups.keys() != members.items()
        for key in groups.keys() - members.items():
            groups.pop(key).names.close()
        for pid, member in members.items():
            if (pid, member) not in groups:
                groups[pid, member] = _Group(Names(self._host, pid), {}, set())
            group = groups[pid, member]
            changed = group.names.changed()
            if changed and self._has_ended(pid):
                groups.pop((pid, member)).names.close()
                self._pids.discard(pid)
                is_changed = True
                continue
            for tid in changed.union(self._stale(group, pinned, sees_load)):
                is_changed = self._read(group, pid, tid, member, sees_load) or is_changed
        return is_changed

    def _stale(self, group: _Group, pinned: AbstractSet[int], sees_load: bool) -> Iterator[int]:
        """The threads that must be read although they have kept their names."""
        turns, turn, holders = self._turns, self._pass % self._turns, group.threads.keys() & pinned
        for tid in group.watched.union(holders, [tid for tid in group.threads if tid % turns == turn]):
            known = group.threads[tid]
            is_due = self._is_due(tid, known.born) if tid in holders else sees_load or tid in group.watched
            if is_due or self._host.affinity(tid) != known.thread.mask:
                yield tid

    def _has_ended(self, pid: int) -> bool:
        """Another process can take a pid between two passes, and must not pass for a workload's."""
        leader = tasks.read(self._host, pid, pid)
        return leader is None or leader.started != self.processes[pid].leader.started

    def _read(self, group: _Group, pid: int, tid: int, member: Member, sees_load: bool) -> bool:
        thread = moves.read(self._host, pid, tid, self.processes[pid].cgroup)
        group.watched.discard(tid)
        if thread is None:
            return group.threads.pop(tid, None) is not None
        thread = thread._replace(workload=member.workload, is_trusted=member.is_trusted)
        is_changed = tid not in group.threads or group.threads[tid].update(thread)
        known = group.threads.setdefault(tid, _Followed(thread, self._pass))
        if (sees_load and (known.is_busy or thread.task.state == "R")) or self._pass - known.born < _YOUNG_PASSES:
            group.watched.add(tid)
        return is_changed

    def threads(self, workload: str) -> List[Thread]:
        return [known.thread for group in self._groups[workload].values() for known in group.threads.values()]

    def busy(self, workload: str) -> List[Thread]:
        watched = (group.threads[tid] for group in self._groups[workload].values() for tid in group.watched)
        return [known.thread for known in watched if known.is_busy]

    def read_again(self, thread: Thread) -> None:
        """Call this after a move, so that the move does not look like somebody else's change."""
        task = thread.task
        now = moves.read(self._host, task.pid, task.tid, thread.cgroup)
        group = self._groups.get(thread.workload, {}).get((task.pid, Member(thread.workload, thread.is_trusted)))
        if now and group and task.tid in group.threads:
            # The old name stays, so that a new one is still noticed as a change.
            now = thread._replace(task=now.task._replace(name=task.name), mask=now.mask)
            group.threads[task.tid].thread = now

    def _all_groups(self) -> Iterator[_Group]:
        return (group for groups in self._groups.values() for group in groups.values())

    def close(self) -> None:
        for group in self._all_groups():
            group.names.close()
