"""Renders a run or a watch as text for the terminal."""

from typing import List, Optional, Tuple

from tuned_epyc.jitter import comparison, report, summary
from tuned_epyc.jitter.result import Result
from tuned_epyc.render import terminal


def render(run: Result, before: Optional[Result], limit_ns: Optional[int], colour: bool) -> str:
    shown = report.of(run, limit_ns)
    parts = [
        [terminal.paint(shown.heading, terminal.BOLD, colour), terminal.printable(shown.circumstances)],
        _table(shown.cpus, colour),
        _causes(shown.causes, colour),
        _culprits(shown.culprits, colour),
        [line for note in shown.notes for line in terminal.wrap(terminal.printable(note))],
        _table(shown.events, colour),
        _comparison(before, run, colour) if before else [],
        [terminal.paint("FAILED: ", terminal.RED, colour) + terminal.printable(line) for line in shown.failures]
        or [shown.success],
    ]
    return "\n\n".join("\n".join(part) for part in parts if any(part))


def _table(rows: summary.Table, colour: bool) -> List[str]:
    """The first column and a column of causes are words, and are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = [
        str.ljust if not index or title == "Cause" else str.rjust for index, title in enumerate(rows[0] if rows else [])
    ]
    cells = ([align(cell, width) for align, cell, width in zip(aligns, row, widths)] for row in rows)
    lines = [terminal.printable("  ".join(row).rstrip()) for row in cells]
    return [terminal.paint(line, terminal.BOLD, colour) for line in lines[:1]] + lines[1:]


def _causes(causes: List[summary.MergedCause], colour: bool) -> List[str]:
    lines = [terminal.paint("Causes", terminal.BOLD, colour)] if causes else []
    given = {""}
    for cause in causes[: summary.MOST_CAUSES]:
        took = f", {summary.duration(cause.total_ns)} in all" if cause.total_ns else ""
        lines.append(terminal.printable(f"{cause.times:>9,}  {cause.name}, on {summary.cpu_names(cause.cpus)}{took}"))
        if cause.remedy not in given:
            lines += terminal.wrap(terminal.printable(cause.remedy), " " * 13, " " * 13)
            given.add(cause.remedy)
    return lines + _more(len(causes), "causes")


def _culprits(culprits: List[Tuple[str, str]], colour: bool) -> List[str]:
    lines = [terminal.paint("Culprits", terminal.BOLD, colour)] if culprits else []
    for sentence, remedy in culprits[: summary.MOST_CAUSES]:
        lines += terminal.wrap(terminal.printable(f"{sentence} {remedy}"), "  ", "    ")
    return lines + _more(len(culprits), "culprits")


def _more(count: int, what: str) -> List[str]:
    left = count - summary.MOST_CAUSES
    return [f"and {left} rarer {what}; --format json has them all"] if left > 0 else []


def _comparison(before: Result, after: Result, colour: bool) -> List[str]:
    earlier = report.of(before, None)
    lines = [f"Before: {earlier.heading}", terminal.printable(earlier.circumstances), ""]
    return lines + _table(comparison.table(before, after), colour)
