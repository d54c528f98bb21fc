"""Formats verify's result as text, JSON or Prometheus metrics."""

from collections import Counter
from typing import Any, Dict, List, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, EXIT_REBOOT
from tuned_epyc.render import terminal
from tuned_epyc.render.metrics import Sample, family
from tuned_epyc.render.terminal import paint, printable, wrap
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, PENDING, UNAVAILABLE, Check
from tuned_epyc.verify.run import Result

SCHEMA_VERSION = 1

_WAIVED = "waived"
_VERDICTS = {EXIT_OK: PASSED, EXIT_FAILED: FAILED, EXIT_REBOOT: PENDING}
_HEADLINES = {PASSED: "Verified", FAILED: "FAILED", PENDING: "Correct so far; a reboot is pending"}
_COLOURS: Dict[str, str] = {PASSED: terminal.GREEN, FAILED: terminal.RED, PENDING: terminal.YELLOW}
_DETAILS_SHOWN = 8
_INDENT, _MARGIN = " " * 4, " " * 12


def _shown_as(check: Check) -> str:
    return _WAIVED if check.waiver else check.status


def _counts(result: Result) -> Dict[str, int]:
    found = Counter(map(_shown_as, result.checks))
    return {status: found[status] for status in (PASSED, FAILED, PENDING, ADVICE, UNAVAILABLE, _WAIVED)}


def to_text(result: Result, verbose: bool, colour: bool) -> str:
    lines = [f"Profile: {printable(' '.join(result.active)) or 'none'}"]
    if result.plan and result.plan.isolated:
        lines += [f"Housekeeping CPUs: {cpulist.to_text(result.plan.housekeeping)}"]
        lines += [f"Isolated CPUs: {cpulist.to_text(result.plan.isolated)}"]
    lines.append("")
    # Failures come last, so that they stay on the screen, just above the prompt.
    for status in (PASSED, UNAVAILABLE, ADVICE, _WAIVED, PENDING, FAILED):
        checks = [check for check in result.checks if _shown_as(check) == status]
        label = paint(f"{status:<11}", _COLOURS.get(status, terminal.BOLD), colour)
        if verbose or status == FAILED:
            lines += [line for check in checks for line in _in_full(label, check, verbose)]
        elif checks:
            lines += _in_brief(label, status, checks)
    verdict = _VERDICTS[result.exit_status]
    by_strict = sum(check.by_strict for check in result.checks)
    notes: Dict[str, str] = {FAILED: f" ({by_strict} only through --strict)"} if by_strict else {}
    counts = ", ".join(f"{n} {status}{notes.get(status, '')}" for status, n in _counts(result).items() if n)
    headline = paint(_HEADLINES[verdict], _COLOURS[verdict], colour)
    return "\n".join([*lines, "", f"{headline}: {counts}." + ("" if verbose else " -v shows everything.")])


def _in_brief(label: str, status: str, checks: List[Check]) -> List[str]:
    if status == PASSED:
        areas = Counter(check.id.partition(".")[0] for check in checks)
        rows = [", ".join(f"{area} ({count})" for area, count in areas.items())]
    elif status == _WAIVED:
        rows = [f"{check.id} ({check.status}): {check.waiver}" for check in checks]
    else:
        by_reason: Dict[str, List[str]] = {}
        for check in checks:
            # Before a reboot every boot argument is wrong, so only the next step is worth a line.
            by_reason.setdefault(check.fix if status == PENDING else check.actual, []).append(check.id)
        rows = [f"{', '.join(ids)}: {reason}" for reason, ids in by_reason.items()]
    lines = [line for row in rows for line in wrap(printable(row), _MARGIN, _MARGIN + "  ")]
    return [f"{label} {lines[0].lstrip()}", *lines[1:]]


def _in_full(label: str, check: Check, verbose: bool) -> List[str]:
    details = [detail for detail in check.details if detail != check.actual]
    shown = details if verbose else details[:_DETAILS_SHOWN]
    shown += [f"and {len(details) - len(shown)} more, which -v shows"] if len(shown) < len(details) else []
    fields = [("expected:", check.expected), ("actual:", check.actual), *(("", detail) for detail in shown)]
    fields += [("fix:", check.fix), ("waived:", check.waiver)]
    rows = (wrap(printable(text), f"{_INDENT}{name:<10}", _INDENT + " " * 10) for name, text in fields)
    cause = " (advice, which --strict fails)" if check.by_strict else ""
    return [f"{label} {printable(check.id)}{cause}", *(line for row in rows for line in row)]


def to_json(result: Result) -> Dict[str, Any]:
    plan = result.plan
    return {
        "schema_version": SCHEMA_VERSION,
        "result": _VERDICTS[result.exit_status],
        "exit_status": result.exit_status,
        "strict": result.is_strict,
        "active_profiles": result.active,
        "profile": plan and plan.profile,
        "housekeeping": plan and cpulist.to_text(plan.housekeeping),
        "isolated": plan and cpulist.to_text(plan.isolated),
        "counts": _counts(result),
        "checks": list(map(_as_json, result.checks)),
    }


def _as_json(check: Check) -> Dict[str, Any]:
    fields = {name: value for name, value in check._asdict().items() if name != "stays_advice"}
    return {**fields, "details": list(check.details), "waiver": check.waiver or None}


def to_prometheus(result: Result) -> str:
    profile = result.plan.profile if result.plan else ""
    metrics: Dict[str, Tuple[str, List[Sample]]] = {
        "exit_status": ("0 verified, 1 failed, 3 a reboot is pending.", [({}, result.exit_status)]),
        "info": ("The profile.", [({"profile": profile, "active": " ".join(result.active)}, 1)]),
        "checks": ("How many checks have each status.", [({"status": s}, n) for s, n in _counts(result).items()]),
        "check": (
            "1 for each check, with its status.",
            [({"id": c.id, "status": _shown_as(c)}, 1) for c in result.checks],
        ),
    }
    if result.is_strict:
        samples: List[Sample] = [({"id": check.id}, 1) for check in result.checks if check.by_strict]
        metrics["failed_by_strict"] = ("1 for each check that failed only through --strict.", samples)
    return "\n".join(family(f"epyc_verify_{name}", "gauge", *rest) for name, rest in metrics.items())
