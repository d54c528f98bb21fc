"""Gives each named thread of a workload its core and priority. These are the only user tasks that we move."""

import errno
import os
from typing import Iterator, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.message import say
from tuned_epyc.owners.threads import Thread
from tuned_epyc.reconciler.concerns.kthreads import AffinityKnob
from tuned_epyc.reconciler.concerns.priorities import PriorityKnob
from tuned_epyc.reconciler.knobs import Context, Statement, Want
from tuned_epyc.workloads.model import Placed


class NamedAffinityKnob(AffinityKnob):
    kind = "named-affinity"
    name = "named thread"

    def explain(self, error: Exception) -> str:
        is_confined = getattr(error, "errno", None) == errno.EINVAL
        return "its cpuset does not allow that CPU. Restart its unit." if is_confined else super().explain(error)


class NamedPriorityKnob(PriorityKnob):
    kind = "named-priority"
    name = "named thread"
    cpu: Optional[int] = None  # Where the thread must be first. It is None when the original is put back.

    def write(self, host: Host, value: str) -> None:
        """A thread that could not be pinned must not get a real-time priority, or it could starve the system."""
        mask = tasks.allowed(host, self.pid, self.pid)
        if self.cpu is not None and mask and mask != {self.cpu}:
            raise OSError(f"the thread is not on CPU {self.cpu}")
        super().write(host, value)


def state(context: Context) -> List[Statement]:
    workloads = [placed for placed in context.workloads.ready if placed.threads]
    if not workloads:
        return []
    wants = [want for placed in workloads for thread in context.seen.of(placed) for want in _wants(placed, thread)]
    return [Statement("workloads.threads", say("each named thread on its CPU, at its priority"), wants)]


def _wants(placed: Placed, thread: Thread) -> Iterator[Want]:
    named, task = thread.role(placed), thread.task
    if named is None:
        return
    cpu, identity = placed.threads[named.pattern], (str(task.tid), task.started)
    affinity = NamedAffinityKnob(*identity, name=task.name)
    yield Want(affinity, cpulist.to_text(thread.mask), thread.mask == {cpu}, [str(cpu)])
    if named.priority:
        priority, actual = NamedPriorityKnob(*identity, name=task.name), f"{task.policy} {task.priority}"
        priority.cpu, value = cpu, f"{os.SCHED_FIFO} {named.priority}"
        yield Want(priority, actual, actual == value, [value])
