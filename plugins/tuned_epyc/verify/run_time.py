"""Checks the unit's work, from the same statements that `apply` enforces."""

from typing import List

from tuned_epyc.message import safe, say, why
from tuned_epyc.reconciler import concerns
from tuned_epyc.reconciler.knobs import Context, Statement, Want
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, Check, summary, unavailable

_FIX = say("Run `epyc-tune apply`; it gives the reason for any change that it cannot make.")
_WHY_NOTHING = {
    "irq.affinity": "no IRQ was found outside irq_keep",
    "kthread.affinity": "no movable kernel thread was found",
    "kthread.priority": "no isolated CPU's ksoftirqd was found",
    "nic.queues": "no nic has an interface",
    "workloads.irqs": "no IRQ matches a workload's irqs",
    "workloads.units": "no unit can have a drop-in",
    "workloads.threads": "no named thread is running",
}


def checks(context: Context) -> List[Check]:
    found: List[Check] = []
    for concern in [concerns.QUEUES, *concerns.FIRST, *concerns.REST]:
        statements, errors = concern.read(context)
        # After an error, a statement may be empty only because its knobs could not be read.
        statements = [each for each in statements if not errors or each.wants or each.unavailable]
        # A fault that was seen stands. A pass does not, because it may cover something that could not be read.
        found += [check for check in map(_judge, statements) if not errors or check.status != PASSED]
        found += [_unread(context, f"unit.{concern.name}", errors)] if errors else []
    return found


def _unread(context: Context, check_id: str, errors: List[Exception]) -> Check:
    """A concern that cannot read the machine fails, unless the only cause is that verify does not run as root."""
    if not context.host.is_root() and all(isinstance(error, PermissionError) for error in errors):
        return unavailable(check_id, say("readable"), say("only root can read it"))
    return Check(check_id, FAILED, say("readable"), summary([why(error) for error in errors]), _FIX)


def _judge(statement: Statement) -> Check:
    if statement.unavailable:
        return unavailable(statement.id, statement.expected, statement.unavailable)
    # systemd was asked about each service, so for those, finding none is an answer.
    if not statement.wants and statement.id != "services.trimmed":
        reason = _WHY_NOTHING.get(statement.id, "nothing was found to check")
        return unavailable(statement.id, statement.expected, safe(reason))
    # Each workload has values of its own, which the statement's `expected` cannot give.
    with_value = statement.id.startswith(("workloads.", "partitions."))
    wrong = [_describe(want, with_value) for want in statement.wants if not want.complies]
    if not wrong:
        count = len(statement.wants)
        actual = say("{} of {} as expected", count, count) if count else say("no installed service needs trimming")
        return Check(statement.id, PASSED, statement.expected, actual, details=tuple(statement.warnings))
    status = FAILED if statement.strict else ADVICE
    return Check(statement.id, status, statement.expected, summary(wrong), _FIX, (*wrong, *statement.warnings))


def _describe(want: Want, with_value: bool) -> str:
    actual, expected = want.knob.show(want.actual), want.knob.show(want.values[0])
    text = say("{}: {}", want.knob, actual)
    text += say("; expected {}", expected) if with_value and expected != actual else ""
    return text + (say("; {}", want.warning) if want.warning else "")
