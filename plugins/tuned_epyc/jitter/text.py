"""Renders a run as text for the terminal."""

from typing import List, Optional

from tuned_epyc.jitter import summary
from tuned_epyc.jitter.result import Run
from tuned_epyc.render import terminal


def report(run: Run, before: Optional[Run], limit_ns: Optional[int], colour: bool) -> str:
    failures = summary.failures(run, limit_ns)
    parts = [
        [terminal.paint(summary.heading(run), terminal.BOLD, colour), terminal.printable(summary.circumstances(run))],
        _table(summary.cpu_table(run), colour) if run.cpus else [],
        _causes(run, colour),
        _table(summary.event_table(run), colour),
        _comparison(before, run, colour) if before else [],
        [terminal.paint("FAILED: ", terminal.RED, colour) + terminal.printable(line) for line in failures]
        or [summary.success(run, limit_ns)],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _table(rows: summary.Table, colour: bool) -> List[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    lines = [terminal.printable("  ".join(row)) for row in cells]
    return [terminal.paint(line, terminal.BOLD, colour) for line in lines[:1]] + lines[1:]


def _causes(run: Run, colour: bool) -> List[str]:
    causes = summary.shared_causes(run)
    lines = [terminal.paint("Causes", terminal.BOLD, colour)] if causes else []
    given = {""}
    for cause in causes[: summary.MOST_CAUSES]:
        took = f", {summary.duration(cause.total_ns)} in all" if cause.total_ns else ""
        lines.append(terminal.printable(f"{cause.times:>9,}  {cause.name}, on {summary.cpu_names(cause.cpus)}{took}"))
        if cause.remedy not in given:
            lines += terminal.wrap(terminal.printable(cause.remedy), " " * 13, " " * 13)
            given.add(cause.remedy)
    if len(causes) > summary.MOST_CAUSES:
        lines.append(f"and {len(causes) - summary.MOST_CAUSES} rarer causes; --format json has them all")
    return lines


def _comparison(before: Run, after: Run, colour: bool) -> List[str]:
    earlier = [f"Before: {summary.heading(before)}", terminal.printable(summary.circumstances(before)), ""]
    return earlier + _table(summary.comparison(before, after), colour)
