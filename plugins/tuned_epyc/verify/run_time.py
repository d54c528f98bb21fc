"""The unit's concerns, judged from the statements that drive `apply`."""

from typing import List

from tuned_epyc.reconciler import concerns
from tuned_epyc.reconciler.knobs import Context, Statement, Want
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, Check, summary, unavailable

_FIX = "Run `epyc-tune apply`; it says why if it cannot."


def checks(context: Context) -> List[Check]:
    statements, errors = concerns.statements(context)
    # A concern that cannot read the machine is no pass, unless all that it lacks is root.
    unread = [
        unavailable(f"unit.{name}", "readable", "only root can read it")
        if isinstance(error, PermissionError)
        else Check(f"unit.{name}", FAILED, "readable", str(error), _FIX)
        for name, error in errors
    ]
    return [_judge(statement) for statement in statements] + unread


def _judge(statement: Statement) -> Check:
    if statement.unavailable:
        return unavailable(statement.id, statement.expected, statement.unavailable)
    wrong = [_describe(want) for want in statement.wants if not want.complies]
    if not wrong:
        actual = f"{len(statement.wants)} of {len(statement.wants)} as expected"
        return Check(statement.id, PASSED, statement.expected, actual, details=tuple(statement.notes))
    status = FAILED if statement.strict else ADVICE
    return Check(statement.id, status, statement.expected, summary(wrong), _FIX, (*wrong, *statement.notes))


def _describe(want: Want) -> str:
    return f"{want.knob}: {want.knob.show(want.actual)}" + (f"; {want.note}" if want.note else "")
