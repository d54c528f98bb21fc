"""The result of one check."""

from typing import NamedTuple, Sequence, Tuple

from tuned_epyc.message import say
from tuned_epyc.words import Word


class Status(Word):
    FAILED = "failed"
    PENDING = "pending"  # Wrong now, but the next boot will correct it.
    ADVICE = "advice"  # Fails a run only under --strict.
    UNAVAILABLE = "unavailable"  # The check could not be made, and `actual` says why.
    PASSED = "passed"


FAILED, PENDING, ADVICE, UNAVAILABLE, PASSED = Status


class Check(NamedTuple):
    """Build each text with `message.say`, or a report hides it."""

    id: str  # As area.name. Unique in a run, and the same in every release.
    status: Status
    expected: str
    actual: str
    fix: str = ""
    details: Tuple[str, ...] = ()  # One line for each IRQ, task or CPU concerned.
    waiver: str = ""  # The site's reason, when it has waived this check.
    stays_advice: bool = False  # Even under --strict: for a checklist that is done by hand, or a counter since boot.
    by_strict: bool = False  # It was advice, and has failed only through --strict.


def judged(check_id: str, good: bool, expected: str, actual: str, fix: str, otherwise: Status = FAILED) -> Check:
    if good:
        return Check(check_id, PASSED, expected, actual)
    return Check(check_id, otherwise, expected, actual, _fix(otherwise, fix))


def _fix(status: Status, fix: str) -> str:
    return say("Reboot.") if status == PENDING else fix


def made_strict(check: Check) -> Check:
    fails = check.status == ADVICE and not (check.stays_advice or check.waiver)
    return check._replace(status=FAILED, by_strict=True) if fails else check


def unavailable(check_id: str, expected: str, reason: str) -> Check:
    return Check(check_id, UNAVAILABLE, expected, reason)


def summary(faults: Sequence[str]) -> str:
    """The first fault and a count of the others, for `actual`. The whole list goes in `details`."""
    return say("{}, and {} more", faults[0], len(faults) - 1) if len(faults) > 1 else faults[0]


def none_of(check_id: str, expected: str, faults: Sequence[str], fix: str, otherwise: Status = FAILED) -> Check:
    if not faults:
        return Check(check_id, PASSED, expected, say("as expected"))
    return Check(check_id, otherwise, expected, summary(faults), _fix(otherwise, fix), tuple(faults))
