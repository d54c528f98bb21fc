"""Checks that no other task can run on a workload's cores."""

from typing import Dict, List

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.owners import members, pinned
from tuned_epyc.owners.pinned import Thread
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import FAILED, Check, none_of

_SECOND_LOOK_SECONDS = 0.1


def find(context: Context, reaching: List[tasks.Mask], own: Dict[str, List[Thread]]) -> List[Thread]:
    """Every thread that may run in a workload's CCX, apart from that of a workload that stays on its own cores."""
    host, placement = context.host, context.workloads.placement
    homes = {thread.task.pid: placed.occupied for placed in placement.workloads for thread in own[placed.name]}
    held, is_confined = placement.held, context.plan.profile in profiles.CONFINING

    def is_suspect(pid: int, mask: CpuSet) -> bool:
        is_pinned = mask.isdisjoint(context.plan.housekeeping)
        return (is_confined or is_pinned) and not mask & held <= homes.get(pid, frozenset())

    suspects = [(pid, tid) for pid, tid, mask in reaching if is_suspect(pid, mask)]
    if not suspects:
        return []
    host.sleep(_SECOND_LOOK_SECONDS)  # A new process may be about to pin itself or to exit, or be a workload's own.
    owners = members.processes(host, placement.workloads, tasks.processes(host))
    by_name = {placed.name: placed.occupied for placed in placement.workloads}
    homes.update({pid: by_name[name] for pid, name in owners.items()})
    again = ((pid, tid, tasks.allowed(host, pid, tid)) for pid, tid in suspects)
    threads = pinned.describe(host, [(pid, tid, mask) for pid, tid, mask in again if mask and is_suspect(pid, mask)])
    return [thread._replace(mask=thread.mask - homes.get(thread.task.pid, frozenset())) for thread in threads]


def check(context: Context, others: List[Thread], late: str) -> Check:
    lines, is_pinned = {}, False
    for placed in context.workloads.placement.workloads:
        for thread in (thread for thread in others if thread.mask & placed.occupied):
            cpus = cpulist.to_text(thread.mask & placed.occupied)
            lines[placed.name, thread.task.pid] = f"{thread} may use CPUs {cpus} of {placed.name}"
            is_pinned = is_pinned or thread.mask.isdisjoint(context.plan.housekeeping)
    status = FAILED if is_pinned else late  # A reboot confines the system's tasks, but undoes nobody's pin.
    fix = "Stop that task, or move it: `epyc-tune cpus free` and `epyc-tune cpus housekeeping` list the CPUs for it."
    expected = "no other task on a workload's cores or their siblings"
    return none_of(
        "workloads.intruders", expected, list(lines.values()), fix if status == FAILED else "Reboot.", status
    )
