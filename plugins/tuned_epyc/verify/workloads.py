"""Checks that each workload runs where it is placed."""

from typing import Dict, Iterator, List, Tuple

from tuned_epyc.cpulist import union
from tuned_epyc.errors import FAULTS, UserError
from tuned_epyc.message import ErrorText, Name, safe, say, why
from tuned_epyc.owners import loans
from tuned_epyc.owners.threads import Thread, missing
from tuned_epyc.reconciler.concerns import drop_ins, unit_order, workloads
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify import sharing, strays
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, Check, Status, none_of, summary, unavailable
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed, Placement

Members = Dict[str, List[Thread]]


def checks(context: Context, pending: bool) -> List[Check]:
    placed, found = context.workloads.placement.workloads, _file(context)
    if not placed:
        return found
    late = PENDING if pending else FAILED
    if context.seen.is_partial:
        return [*found, unavailable("workloads.placement", say("each workload on its CPUs"), strays.HIDDEN)]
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
    good = Check("workloads.file", PASSED, say("{} is valid, and fits", safe(file.PATH)), say("as expected"))
    if refusal:
        fix = say("{} Then run `epyc-tune apply`. Until then the last good placement stays.", refusal.fix)
        return [good._replace(status=FAILED, actual=ErrorText(refusal.problem), fix=fix)]
    if warnings and not placed:  # The profile isolates nothing, so the file is not used.
        return [good._replace(status=ADVICE, actual=warnings[0], fix=say("Use epyc-lowlatency, or remove the file."))]
    return [good] if placed else []


def _placement(context: Context, own: Members, stale: List[str], late: Status) -> Check:
    """Leaves out the units that must restart, since workloads.restart fails for them and has the fix."""
    own = {name: [thread for thread in threads if thread.unit not in stale] for name, threads in own.items()}
    check_id, expected = "workloads.placement", say("each workload's threads on its CPUs")
    placed, ready = context.workloads.placement.workloads, context.workloads.ready
    faults: List[str] = [say("the CPUs of {} are not isolated yet", Name(w.name)) for w in placed if w not in ready]
    faults += [line for each in ready for line in _astray(context, each, own[each.name])]
    stopped = tuple(say("{} is not running, or must restart", Name(name)) for name in own if not own[name])
    if not faults and len(stopped) == len(placed):
        return unavailable(check_id, expected, summary(stopped))
    fix = say(
        "Restart its service. If it strays again, remove any other CPUAffinity= or AllowedCPUs= of the unit, and have "
        "the program pin itself only within $EPYC_CPUS. A thread that a named thread starts needs a name in `threads`."
    )
    check = none_of(check_id, expected, faults, fix, late)
    return check._replace(details=check.details + stopped)


def _astray(context: Context, placed: Placed, threads: List[Thread]) -> Iterator[str]:
    """The check workloads.threads covers the named threads. Any other thread may pin itself to a spare CPU."""
    on_housekeeping = placed.workload.other_threads == "housekeeping" and not placed.slice
    spare, home = placed.spare, placed.start_cpus(context.plan.housekeeping)
    for thread in threads:
        mask = thread.mask & context.online
        if not (mask <= spare or (on_housekeeping and mask <= home) or thread.role(placed)):
            yield say("{}: {} may use CPUs {}, and belongs on {}", Name(placed.name), thread, mask, home)


def _missing(placed: List[Placed], own: Members) -> List[Check]:
    running = [each for each in placed if each.threads and own[each.name]]
    faults = [
        say("{} has no thread named {}", Name(each.name), Name(pattern))
        for each in running
        for pattern in missing(each, own[each.name])
    ]
    fix = say("Compare `threads` with the names in `ps -eLo pid,comm`. Run `epyc-tune apply` for a late thread.")
    return [none_of("workloads.missing", say("each named thread exists"), faults, fix)] if running else []


def _restart(context: Context, late: Status) -> Tuple[List[Check], List[str]]:
    """Also returns the units that must restart."""
    names, expected = context.workloads.placement.units, say("each service started with its present drop-in")
    try:
        stale = drop_ins.must_restart(context.host, names)
    except FAULTS as error:
        return [unavailable("workloads.restart", expected, why(error))], []
    fix = say("When it suits you, run `{}`.", drop_ins.restart_command(stale))
    faults = [say("{} started before its drop-in changed", Name(name)) for name in stale]
    return [none_of("workloads.restart", expected, faults, fix, late)] if names else [], stale


def _advice(context: Context, guarded: List[Placed], own: Members, others: List[Thread]) -> Check:
    placement = Placement(guarded)
    lines = list(workloads.irq_advice(context))
    try:
        lines += unit_order.unordered(context.host, placement.units).values()
    except FAULTS as error:
        lines.append(why(error))
    for placed in guarded:
        for named in placed.workload.threads:
            count = sum(thread.role(placed) == named for thread in own[placed.name])
            if count > 1:
                lines.append(
                    say("{} threads of {} match {}, and share one core", count, Name(placed.name), Name(named.pattern))
                )
    empty = placement.held - union(placed.occupied for placed in guarded)
    beside = {t.task.pid: t for t in others if t.mask & empty and t.mask.isdisjoint(context.plan.housekeeping)}
    lines += [say("{} is pinned to the empty rest of a workload's CCX", thread) for thread in beside.values()]
    fix = say("Compare {} with `epyc-tune status`.", safe(file.PATH))
    return none_of("workloads.advice", say("each workload has what its section asks for"), lines, fix, ADVICE)
