"""The user threads that are pinned to watched CPUs, and how often they are preempted."""

import re
from collections import Counter
from typing import Dict, Iterator, NamedTuple

from tuned_epyc.bridge import published
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import snapshot, table
from tuned_epyc.owners.table import Kind
from tuned_epyc.owners.threads import Thread
from tuned_epyc.workloads import record

_PREEMPTIONS = re.compile(r"\nnonvoluntary_ctxt_switches:\s*(\d+)")


class Reading(NamedTuple):
    task: Task
    cpu: int
    preemptions: int


class Residents:
    """The kernel counts preemptions for each thread, and not for each CPU."""

    def __init__(self, host: Host, cpus: CpuSet, reserved: CpuSet) -> None:
        """A thread counts if it can run only on the watched CPUs and the `reserved` ones."""
        self._host, self._cpus, self._reserved = host, cpus, cpus | reserved
        self._threads: Dict[int, Thread] = {}
        self._counts: Dict[int, int] = {}
        self.search(is_first=True)

    def __contains__(self, tid: object) -> bool:
        """Whether the thread was here at the start, or at the last two searches. A brief visitor is no resident."""
        return tid in self._settled

    def includes(self, pid: int, unit: str) -> bool:
        """Whether the process has a thread here, or is a workload's. A service still counts after a restart."""
        return (
            pid in self._pids or unit in self._services or any(each.workload.has_unit(unit) for each in self._workloads)
        )

    def search(self, is_first: bool = False) -> None:
        """Goes through every thread of the machine. A thread's preemptions count from when it is found."""
        workloads, others = record.read(self._host), self._host.cpus("online") - self._reserved
        threads = snapshot.take(self._host, workloads, self._cpus, but_not=others).on(self._cpus, but_not=others)
        settled = [thread for thread in threads if is_first or thread.task.tid in self._threads]
        self._threads = {thread.task.tid: thread for thread in threads}
        self._settled = {thread.task.tid for thread in settled}
        self._pids = {thread.task.pid for thread in settled}
        self._services = {thread.unit for thread in settled if thread.unit.endswith(".service")}
        self._workloads = workloads
        self._counts = {each.task.tid: self._counts.get(each.task.tid, each.preemptions) for each in self.readings()}

    def readings(self) -> Iterator[Reading]:
        for tid, thread in self._threads.items():
            count = _PREEMPTIONS.search(self._host.get(f"/proc/{thread.task.pid}/task/{tid}/status") or "")
            task = tasks.read(self._host, thread.task.pid, tid)
            if count and task and task.started == thread.task.started:
                yield Reading(task, thread._replace(task=task).cpu, int(count.group(1)))

    def risen(self) -> Dict[int, int]:
        """The preemptions on each CPU since the last call. They count for the CPU on which the thread last ran."""
        rises: Dict[int, int] = Counter()
        for task, cpu, count in self.readings():
            rises[cpu] += max(count - self._counts.get(task.tid, count), 0)
            self._counts[task.tid] = count
        return rises


def workloads(host: Host) -> Dict[int, str]:
    """The workload of each CPU that has one. A CPU that is lent has none."""
    plan = published.read_plan(host)
    owners = table.with_loan(host, plan, record.read(host)) if plan else []
    return {cpu: owner.name for owner in owners if owner.kind == Kind.WORKLOAD for cpu in owner.cpus & owner.held}
