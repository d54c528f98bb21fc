"""Keeps the unit from hanging beside a real-time task that never sleeps.

Some writes return only after a kernel worker has run on certain CPUs. Such a task starves the workers of its CPU, and
the writer then sleeps where no signal can end it.
"""

import re
from typing import Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.reconciler.concerns.hugepages import PagesKnob
from tuned_epyc.reconciler.concerns.workqueues import WATCHDOG
from tuned_epyc.reconciler.knobs import Want

_WATCH_SECONDS = 0.1


def check(host: Host, want: Want) -> None:
    """Raises OSError if the write would wait for a real-time task."""
    cpus = _awaited_cpus(host, want)
    spinner = _spinner(host, cpus) if cpus else None
    if spinner:
        raise OSError(
            f"the write would wait for CPU {spinner.cpu}, where the real-time task {spinner.name} (pid {spinner.tid}) "
            "is running. Stop that task and run `epyc-tune apply`, or reboot."
        )


def _awaited_cpus(host: Host, want: Want) -> CpuSet:
    if isinstance(want.knob, PagesKnob) and int(want.values[0]) > int(want.actual):
        return host.cpus("online")  # Compaction drains the page lists of every CPU, and allocating can compact too.
    if want.knob.arguments == (WATCHDOG,):
        return cpulist.parse(want.actual) | cpulist.parse(want.values[0])  # Each CPU stops or starts its own watchdog.
    return frozenset()


def _spinner(host: Host, cpus: CpuSet) -> Optional[Task]:
    """A user's real-time thread on one of the CPUs that does not sleep once while it is watched."""
    threads = (tasks.read(host, pid, tid) for pid, tid in tasks.user_threads(host, tasks.processes(host)))
    runnable = [task for task in threads if task and task.priority and task.state == "R" and task.cpu in cpus]
    before = [_times_slept(host, task) for task in runnable]
    if runnable:
        host.sleep(_WATCH_SECONDS)
    return next((task for task, times in zip(runnable, before) if times and times == _times_slept(host, task)), None)


def _times_slept(host: Host, task: Task) -> Optional[str]:
    """None if the task has ended."""
    match = re.search(r"\nvoluntary_ctxt_switches:.*", host.get(f"/proc/{task.pid}/task/{task.tid}/status") or "")
    return match.group() if match else None
