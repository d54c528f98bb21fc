"""Advises where busy or real-time tasks share one isolated CPU."""

from typing import Dict, List

from tuned_epyc.host import cgroups, tasks
from tuned_epyc.owners import pinned
from tuned_epyc.owners.pinned import Thread
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, Check, none_of

_MOST_NAMED = 6


def checks(context: Context, reaching: List[tasks.Mask]) -> List[Check]:
    """The check appears only when it has something to say."""
    unbalanced, housekeeping = cgroups.unbalanced(context.host), context.plan.housekeeping
    # The scheduler moves a thread to an idle CPU of its mask, unless those CPUs are outside its domains.
    stuck = [m for m in reaching if m[2].isdisjoint(housekeeping) and (len(m[2]) == 1 or m[2] <= unbalanced)]
    by_cpu: Dict[int, List[Thread]] = {}
    for thread in pinned.describe(context.host, stuck):
        by_cpu.setdefault(thread.cpu, []).append(thread)
    lines = [_describe(cpu, threads) for cpu, threads in sorted(by_cpu.items()) if _is_crowded(threads)]
    fix = "Give each busy or real-time thread a core of its own, with `threads` in the workloads file."
    expected = "a busy or real-time task has its isolated CPU to itself"
    return [none_of("tasks.crowding", expected, lines, fix, ADVICE)] if lines else []


def _is_crowded(threads: List[Thread]) -> bool:
    is_real_time = any(thread.task.priority for thread in threads)
    return len(threads) > 1 and (is_real_time or sum(thread.task.state == "R" for thread in threads) > 1)


def _describe(cpu: int, threads: List[Thread]) -> str:
    ordered = sorted(threads, key=lambda thread: (-thread.task.priority, thread.task.state != "R"))
    names = [f"{t} at real-time priority {t.task.priority}" if t.task.priority else str(t) for t in ordered]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"CPU {cpu} is shared by {', '.join(names[:_MOST_NAMED])}{more}"
