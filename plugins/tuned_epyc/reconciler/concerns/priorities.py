"""Real-time priorities for the kernel threads that a spinning FIFO task must not starve."""

import os
from typing import List, Optional

from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.message import safe, say
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.concerns.kthreads import HIDDEN, ThreadKnob
from tuned_epyc.reconciler.knobs import Context, Statement, Want

_POLICY_NAMES = {os.SCHED_OTHER: "normal", os.SCHED_FIFO: "FIFO", os.SCHED_RR: "round-robin"}


class PriorityKnob(ThreadKnob):
    """The value is the number of the scheduling policy, a space, and the priority."""

    kind = "thread-priority"

    def read(self, host: Host) -> Optional[str]:
        task = self.task(host)
        return _value(task) if task else None

    def write(self, host: Host, value: str) -> None:
        self.check_alive(host)
        host.set_scheduler(self.pid, *map(int, value.split()))

    def show(self, value: str) -> str:
        policy, priority = map(int, value.split())
        return say("{} {}", safe(_POLICY_NAMES.get(policy, f"policy {policy}")), priority)


def _value(task: Task) -> str:
    return f"{task.policy} {task.priority}"


def state(context: Context) -> List[Statement]:
    if context.plan.profile != profiles.LOWLATENCY or not context.plan.isolated:
        return []
    softirq = {f"ksoftirqd/{cpu}" for cpu in context.plan.isolated}
    threads = [task for task in context.seen.processes if task.is_kernel]
    wants = [_want(task, 2) for task in threads if task.name in softirq]
    wants += [_want(task, 4) for task in threads if task.name.startswith("rcub/")]
    expected = say("ksoftirqd at FIFO 2 on isolated CPUs, rcub at FIFO 4")
    return [Statement("kthread.priority", expected, wants, "" if threads else HIDDEN)]


def _want(task: Task, priority: int) -> Want:
    value = f"{os.SCHED_FIFO} {priority}"
    return Want(PriorityKnob(str(task.pid), task.started, name=task.name), _value(task), _value(task) == value, [value])
