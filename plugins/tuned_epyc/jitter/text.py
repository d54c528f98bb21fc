"""Renders a run or a watch as text for the terminal."""

from typing import List, Optional

from tuned_epyc.jitter import summary
from tuned_epyc.jitter.result import Result
from tuned_epyc.render import terminal


def render(run: Result, before: Optional[Result], limit_ns: Optional[int], colour: bool) -> str:
    failed = terminal.paint("FAILED: ", terminal.RED, colour)
    failures = [failed + terminal.printable(line) for line in summary.failures(run, limit_ns)]
    parts = [
        [terminal.paint(summary.heading(run), terminal.BOLD, colour), terminal.printable(summary.circumstances(run))],
        _table(summary.cpu_table(run), colour),
        _causes(summary.causes(run), colour),
        _culprits(summary.culprit_table(run)[1:], colour),
        [line for caption in summary.blame_captions(run) for line in terminal.wrap(terminal.printable(caption))],
        _table(summary.event_table(run), colour),
        [f"Before: {summary.heading(before)}", terminal.printable(summary.circumstances(before))] if before else [],
        _table(summary.comparison(before, run), colour) if before else [],
        failures or [summary.success(run, limit_ns)],
    ]
    return "\n\n".join("\n".join(part) for part in parts if any(part))


def _table(rows: summary.Table, colour: bool) -> List[str]:
    """The first column and a column of causes are words, and are aligned on the left."""
    if len(rows) < 2:
        return []
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = [str.ljust if not index or title == "Cause" else str.rjust for index, title in enumerate(rows[0])]
    cells = ([align(cell, width) for align, cell, width in zip(aligns, row, widths)] for row in rows)
    lines = [terminal.printable("  ".join(row).rstrip()) for row in cells]
    return [terminal.paint(lines[0], terminal.BOLD, colour), *lines[1:]]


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


def _culprits(culprits: List[List[str]], colour: bool) -> List[str]:
    lines = [terminal.paint("Culprits", terminal.BOLD, colour)] if culprits else []
    for sentence, remedy in culprits[: summary.MOST_CAUSES]:
        lines += terminal.wrap(terminal.printable(f"{sentence} {remedy}"), "  ", "    ")
    return lines + _more(len(culprits), "culprits")


def _more(count: int, what: str) -> List[str]:
    left = count - summary.MOST_CAUSES
    return [f"and {left} rarer {what}; --format json has them all"] if left > 0 else []
