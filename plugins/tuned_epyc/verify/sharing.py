"""Finds tasks that share isolated CPUs: intruders on a workload's cores, and busy threads on one CPU."""

from typing import Dict, List, Sequence

from tuned_epyc.cpulist import NO_CPUS, union
from tuned_epyc.host import cgroups
from tuned_epyc.message import Name, listed, say
from tuned_epyc.owners import snapshot
from tuned_epyc.owners.threads import Thread
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, FAILED, Check, Status, none_of
from tuned_epyc.workloads.model import Placed

_MOST_NAMED = 6


def outsiders(context: Context, workloads: Sequence[Placed]) -> List[Thread]:
    """The threads that may run in the workloads' CCXs. Each mask leaves out the cores of the thread's own workload."""
    homes = {placed.name: placed.occupied for placed in workloads}
    held, is_confined = union(placed.held for placed in workloads), context.plan.profile in profiles.CONFINING

    def is_outsider(thread: Thread) -> bool:
        is_pinned = thread.mask.isdisjoint(context.plan.housekeeping)
        return (is_confined or is_pinned) and not thread.mask & held <= homes.get(thread.workload, NO_CPUS)

    found = snapshot.confirmed(context.host, workloads, context.plan.isolated, context.seen, is_outsider)
    return [thread._replace(mask=thread.mask - homes.get(thread.workload, NO_CPUS)) for thread in found]


def intruders(context: Context, workloads: Sequence[Placed], others: List[Thread], late: Status) -> Check:
    lines, is_pinned = {}, False
    for placed in workloads:
        for thread in (thread for thread in others if thread.mask & placed.occupied):
            cpus = thread.mask & placed.occupied
            lines[placed.name, thread.task.pid] = say("{} may use CPUs {} of {}", thread, cpus, Name(placed.name))
            is_pinned = is_pinned or thread.mask.isdisjoint(context.plan.housekeeping)
    status = FAILED if is_pinned else late  # A reboot confines the system's tasks, but undoes nobody's pin.
    fix = say("Stop that task, or move it to the CPUs of `epyc-tune cpus free` or `epyc-tune cpus housekeeping`.")
    expected = say("no other task on a workload's cores or their siblings")
    return none_of("workloads.intruders", expected, list(lines.values()), fix, status)


def crowding(context: Context) -> List[Check]:
    """The check appears only when it has something to say."""
    unbalanced = cgroups.unbalanced(context.host)
    by_cpu: Dict[int, List[Thread]] = {}
    for thread in context.seen.on(context.plan.isolated, but_not=context.plan.housekeeping):
        # The scheduler moves a thread to an idle CPU of its mask, unless those CPUs are outside its domains.
        if len(thread.mask) == 1 or thread.mask <= unbalanced:
            by_cpu.setdefault(thread.cpu, []).append(thread)
    lines = [_describe(cpu, threads) for cpu, threads in sorted(by_cpu.items()) if _is_crowded(threads)]
    fix = say("Give each busy or real-time thread a core of its own, with `threads` in the workloads file.")
    expected = say("a busy or real-time task has its isolated CPU to itself")
    return [none_of("tasks.crowding", expected, lines, fix, ADVICE)] if lines else []


def _is_crowded(threads: List[Thread]) -> bool:
    is_real_time = any(thread.task.priority for thread in threads)
    return len(threads) > 1 and (is_real_time or sum(thread.task.state == "R" for thread in threads) > 1)


def _describe(cpu: int, threads: List[Thread]) -> str:
    ordered = sorted(threads, key=lambda thread: (-thread.task.priority, thread.task.state != "R"))
    names = [say("{} at real-time priority {}", t, t.task.priority) if t.task.priority else str(t) for t in ordered]
    return say("CPU {} is shared by {}", cpu, listed(names, _MOST_NAMED))
