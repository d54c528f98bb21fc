"""Which processes and threads belong to each workload."""

import fnmatch
from typing import Dict, List, Optional, Sequence

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import claims, pinned
from tuned_epyc.owners.pinned import Thread
from tuned_epyc.workloads.model import NamedThread, Placed


def processes(host: Host, workloads: Sequence[Placed], leaders: List[Task]) -> Dict[int, str]:
    """From pid to workload: the processes of its units or else what `run --workload` started, with its descendants.

    Any user can start a program that way, so beside the running service it does not count, and gets none of its cores.
    """
    by_unit = {unit: placed.name for placed in workloads for unit in placed.workload.units}
    users = [task for task in leaders if not task.is_kernel] if workloads else []
    units = {task.pid: pinned.unit_of(tasks.cgroup(host, task.pid, task.pid)) for task in users} if by_unit else {}
    found = {pid: by_unit[unit] for pid, unit in units.items() if unit in by_unit}
    stopped = {placed.name for placed in workloads} - set(found.values())
    by_hand = {pid: name for pid, name in claims.workloads(host).items() if name in stopped} if stopped else {}
    for task in sorted(users, key=lambda task: (int(task.started), task.pid)):  # A parent starts before its child.
        if task.parent in by_hand:
            by_hand.setdefault(task.pid, by_hand[task.parent])
    return {**by_hand, **found}


def threads(host: Host, workloads: Sequence[Placed], leaders: List[Task]) -> Dict[str, List[Thread]]:
    """The live threads of each workload, by its name."""
    owner = processes(host, workloads, leaders)
    found: Dict[str, List[Thread]] = {placed.name: [] for placed in workloads}
    for thread in pinned.describe(host, list(tasks.user_masks(host, [task for task in leaders if task.pid in owner]))):
        found[owner[thread.task.pid]].append(thread)
    return found


def role(placed: Placed, thread: Thread) -> Optional[NamedThread]:
    """The first of the workload's named threads whose pattern matches the thread."""
    return next((each for each in placed.workload.threads if fnmatch.fnmatchcase(thread.task.name, each.pattern)), None)


def missing(placed: Placed, own: List[Thread]) -> List[str]:
    """The patterns that no thread answers to."""
    found = {role(placed, thread) for thread in own}
    return [named.pattern for named in placed.workload.threads if named not in found]
