"""Checks that each workload runs where it is placed."""

from typing import Dict, Iterator, List, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import union
from tuned_epyc.errors import FAULTS, UserError, one_line
from tuned_epyc.owners import loans
from tuned_epyc.owners.threads import Thread, missing
from tuned_epyc.reconciler.concerns import drop_ins, unit_facts, workloads
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify import sharing
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, Status, none_of, summary, unavailable
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed

Members = Dict[str, List[Thread]]


def checks(context: Context, pending: bool) -> List[Check]:
    placed, found = context.workloads.placement.workloads, _file(context)
    if not placed:
        return found
    late = PENDING if pending else FAILED
    if context.seen.is_partial:
        return [
            *found,
            unavailable("workloads.placement", "each workload on its CPUs", "/proc hides other users' tasks"),
        ]
    own = {each.name: context.seen.of(each) for each in placed}
    guarded = _without_lent(context)
    others = sharing.outsiders(context, guarded)
    restart, stale = _restart(context, late)
    return [
        *found,
        *restart,
        _placement(context, own, stale, late),
        *_missing(placed, own),
        sharing.intruders(context, guarded, others, late),
        _advice(context, guarded, own, others),
    ]


def _without_lent(context: Context) -> List[Placed]:
    """Other tasks may use the cores of a workload that is lent."""
    placed = context.workloads.placement.workloads
    try:
        lent = loans.in_force(context.host, context.plan, placed)
    except UserError:
        return placed  # The check unit.partitions reports the damaged file.
    return [each for each in placed if each.held.isdisjoint(lent)]


def _file(context: Context) -> List[Check]:
    (placed, warnings), refusal = context.workloads.placement, context.workloads.refusal
    good = Check("workloads.file", PASSED, f"{file.PATH} is valid, and fits", "as expected")
    if refusal:
        fix = f"{refusal.fix} Then run `epyc-tune apply`. Until then the last good placement stays."
        return [good._replace(status=FAILED, actual=refusal.problem, fix=fix)]
    if warnings and not placed:  # The profile isolates nothing, so the file is not used.
        return [good._replace(status=ADVICE, actual=warnings[0], fix="Use epyc-lowlatency, or remove the file.")]
    return [good] if placed else []


def _placement(context: Context, own: Members, stale: List[str], late: Status) -> Check:
    """Leaves out the units that must restart, since workloads.restart fails for them and has the fix."""
    own = {name: [thread for thread in threads if thread.unit not in stale] for name, threads in own.items()}
    check_id, expected = "workloads.placement", "each workload's threads on its CPUs"
    placed = context.workloads.placement.workloads
    faults = [f"the CPUs of {each.name} are not isolated yet" for each in placed if each not in context.workloads.ready]
    faults += [line for each in context.workloads.ready for line in _astray(context, each, own[each.name])]
    stopped = tuple(f"{each.name} is not running, or must restart" for each in placed if not own[each.name])
    if not faults and len(stopped) == len(placed):
        return unavailable(check_id, expected, summary(stopped))
    fix = (
        "Restart its service. If it strays again, remove any other CPUAffinity= or AllowedCPUs= of the unit, and have "
        "the program pin itself only within $EPYC_CPUS. A thread that a named thread starts needs a name in `threads`."
    )
    check = none_of(check_id, expected, faults, "Reboot." if late == PENDING else fix, late)
    return check._replace(details=check.details + stopped)


def _astray(context: Context, placed: Placed, threads: List[Thread]) -> Iterator[str]:
    """The check workloads.threads covers the named threads. Any other thread may pin itself to a spare CPU."""
    on_housekeeping = placed.workload.other_threads == "housekeeping" and not placed.slice
    for thread in threads:
        mask = thread.mask & context.online
        is_home = mask <= placed.spare or (on_housekeeping and mask <= context.plan.housekeeping)
        if not is_home and not thread.role(placed):
            home = cpulist.to_text(placed.start_cpus(context.plan.housekeeping))
            yield f"{placed.name}: {thread} may use CPUs {cpulist.to_text(mask)}, and belongs on {home}"


def _missing(placed: List[Placed], own: Members) -> List[Check]:
    running = [each for each in placed if each.threads and own[each.name]]
    faults = [f"{each.name} has no thread named {name}" for each in running for name in missing(each, own[each.name])]
    fix = "Compare `threads` with the names that `ps -eLo pid,comm` shows. Run `epyc-tune apply` for a late thread."
    return [none_of("workloads.missing", "each named thread exists", faults, fix)] if running else []


def _restart(context: Context, late: Status) -> Tuple[List[Check], List[str]]:
    """Also returns the units that must restart."""
    names, expected = context.workloads.placement.units, "each service started with its present drop-in"
    try:
        stale = drop_ins.must_restart(context.host, names)
    except FAULTS as error:
        return [unavailable("workloads.restart", expected, one_line(error))], []
    fix = "Reboot." if late == PENDING else f"When it suits you, run `{drop_ins.restart_command(stale)}`."
    faults = [f"{name} started before its drop-in changed" for name in stale]
    return [none_of("workloads.restart", expected, faults, fix, late)] if names else [], stale


def _advice(context: Context, guarded: List[Placed], own: Members, others: List[Thread]) -> Check:
    placement = context.workloads.placement._replace(workloads=guarded)
    lines = list(workloads.irq_advice(context))
    try:
        lines += unit_facts.doubts(context.host, placement.units).values()
    except FAULTS as error:
        lines.append(one_line(error))
    for placed in placement.workloads:
        for named in placed.workload.threads:
            count = sum(thread.role(placed) == named for thread in own[placed.name])
            if count > 1:
                lines.append(f"{count} threads of {placed.name} match {named.pattern}, and share one core")
    empty = placement.held - union(placed.occupied for placed in placement.workloads)
    beside = {t.task.pid: t for t in others if t.mask & empty and t.mask.isdisjoint(context.plan.housekeeping)}
    lines += [f"{thread} is pinned to the empty rest of a workload's CCX" for thread in beside.values()]
    fix = f"Compare {file.PATH} with `epyc-tune status`."
    return none_of("workloads.advice", "each workload has what its section asks for", lines, fix, ADVICE)
