"""Checks that each workload's threads are where its section puts them, and that nobody else is there."""

from typing import List, Sequence

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import FAULTS, UserError
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import differences
from tuned_epyc.keeper.assignment import Assignment
from tuned_epyc.keeper.differences import Difference, Kind
from tuned_epyc.message import ErrorText, Name, safe, say, why
from tuned_epyc.owners import loans, snapshot
from tuned_epyc.owners.snapshot import Snapshot
from tuned_epyc.owners.threads import Thread, missing
from tuned_epyc.reconciler.concerns import unit_order, workloads
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify import programs, sharing, strays
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, Status, none_of, unavailable
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed, Placement

_START_SECONDS = 30


def checks(context: Context, pending: bool) -> List[Check]:
    placed, found = context.workloads.placement.workloads, _file(context)
    if not placed:
        return found
    late = PENDING if pending else FAILED
    if context.seen.is_partial:
        return [*found, unavailable("workloads.placement", say("each workload on its CPUs"), strays.HIDDEN)]
    lent = _lent(context)
    guarded = [each for each in placed if each.held.isdisjoint(lent)]  # Anyone may use the cores that are lent.
    others = sharing.outsiders(context, guarded)
    restart, stale = programs.restart(context, late)
    assigned = _once_started(context)
    wrong = _lasting(context, assigned)
    return [
        *found,
        *restart,
        *programs.checks(context, lent, stale),
        *_named(assigned, wrong),
        _placement(context, [each for each in wrong if each.unit not in stale], late),
        sharing.intruders(context, guarded, others, late),
        _advice(context, guarded, assigned, others),
    ]


def _lent(context: Context) -> CpuSet:
    try:
        return loans.in_force(context.host, context.plan, context.workloads.placement.workloads)
    except UserError:
        return frozenset()  # The check unit.partitions reports the damaged file.


def _assignments(context: Context, seen: Snapshot) -> List[Assignment]:
    return [differences.assignment(placed, seen, context.targets, context.online) for placed in context.workloads.ready]


def _once_started(context: Context) -> List[Assignment]:
    """Waits for the threads of a program that has just started. A crash loop cannot prolong the wait."""
    host, assigned = context.host, _assignments(context, context.seen)
    deadline = host.clock() + _START_SECONDS
    while host.clock() < deadline and any(_is_starting(host, found) for found in assigned):
        assigned = _assignments(context, snapshot.later(host, context.workloads.ready))
    return assigned


def _is_starting(host: Host, found: Assignment) -> bool:
    own = found.holders() + found.others()
    lacks_thread = bool(own and missing(found.placed, own))
    return lacks_thread and max(tasks.age(host, thread.task) for thread in own) < _START_SECONDS


def _lasting(context: Context, assigned: List[Assignment]) -> List[Difference]:
    """Leaves out what the keeper mends within its second."""
    unbalanced = cgroups.unbalanced(context.host)
    first = {each[:2] for found in assigned for each in differences.of(found, unbalanced)}
    again = _assignments(context, snapshot.later(context.host, context.workloads.ready)) if first else []
    return [each for found in again for each in differences.of(found, unbalanced) if each[:2] in first]


def _texts(wrong: Sequence[Difference], kind: Kind) -> List[str]:
    return [each.text for each in wrong if each.kind == kind]


def _file(context: Context) -> List[Check]:
    (placed, warnings), refusal = context.workloads.placement, context.workloads.refusal
    good = Check("workloads.file", PASSED, say("{} is valid, and fits", safe(file.PATH)), say("as expected"))
    if refusal:
        fix = say("{} Then run `epyc-tune apply`. Until then the last good placement stays.", refusal.fix)
        return [good._replace(status=FAILED, actual=ErrorText(refusal.problem), fix=fix)]
    if warnings and not placed:  # The profile isolates nothing, so the file is not used.
        return [good._replace(status=ADVICE, actual=warnings[0], fix=say("Use epyc-lowlatency, or remove the file."))]
    return [good] if placed else []


def _named(assigned: List[Assignment], wrong: List[Difference]) -> List[Check]:
    named = [found for found in assigned if found.placed.threads]
    expected = say("each named thread on its own CPU, at its priority")
    fix = say("Do as each line says. `journalctl -u epyc-keeper` gives the reason for a move that failed.")
    threads = none_of("workloads.threads", expected, _texts(wrong, Kind.NAMED), fix)
    if not any(found.holders() for found in named):
        threads = unavailable(threads.id, expected, say("no named thread is running"))
    fix = say("Compare `threads` with the names that `ps -eLo pid,comm` shows.")
    missing = none_of("workloads.missing", say("each named thread exists"), _texts(wrong, Kind.MISSING), fix)
    is_running = any(found.holders() or found.others() for found in named)
    return [threads, missing] if is_running else [threads] if named else []


def _placement(context: Context, wrong: List[Difference], late: Status) -> Check:
    check_id, expected = "workloads.placement", say("each workload's threads on its CPUs")
    waiting = [each for each in context.workloads.placement.workloads if each not in context.workloads.ready]
    faults = [say("the CPUs of {} are not isolated yet", Name(each.name)) for each in waiting]
    if not faults and not any(thread.workload for thread in context.seen.threads):
        return unavailable(check_id, expected, say("no workload is running"))
    fix = say(
        "Restart its service. If it strays again, remove any other CPUAffinity= or AllowedCPUs= of the unit, and have "
        "the program pin itself only within $EPYC_CPUS."
    )
    return none_of(check_id, expected, [*faults, *_texts(wrong, Kind.OTHER)], fix, late)


def _advice(context: Context, guarded: List[Placed], assigned: List[Assignment], others: List[Thread]) -> Check:
    placement = Placement(guarded)
    lines = list(workloads.irq_advice(context))
    try:
        lines += unit_order.unordered(context.host, placement.units).values()
    except FAULTS as error:
        lines.append(why(error))
    for found in assigned:
        for named in found.placed.workload.threads:
            cpus = [found.cpus[thread.task.tid] for thread in found.holders() if thread.role(found.placed) == named]
            subject = say("{} threads of {} match {}", len(cpus), Name(found.placed.name), Name(named.pattern))
            if any(list(found.cpus.values()).count(cpu) > 1 for cpu in set(cpus)):
                lines.append(say("{}, and too few cores are left for one each", subject))
            elif 0 < len(cpus) < named.count:
                lines.append(say("{}, which has {} cores", subject, named.count))
    empty = placement.held - union(placed.occupied for placed in guarded)
    beside = {t.task.pid: t for t in others if t.mask & empty and t.mask.isdisjoint(context.plan.housekeeping)}
    lines += [say("{} is pinned to the empty rest of a workload's CCX", thread) for thread in beside.values()]
    fix = say("Compare {} with `epyc-tune status`.", safe(file.PATH))
    return none_of("workloads.advice", say("each workload has what its section asks for"), lines, fix, ADVICE)
