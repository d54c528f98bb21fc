"""Renders a run or a watch as text for the terminal."""

import itertools
from typing import Iterator, List, Optional

from tuned_epyc.jitter import summary
from tuned_epyc.jitter.result import Result
from tuned_epyc.render import terminal


def render(run: Result, before: Optional[Result], limit_ns: Optional[int], colour: bool) -> str:
    failed = terminal.paint("FAILED: ", terminal.RED, colour)
    failures = [failed + terminal.printable(line) for line in summary.failures(run, limit_ns)]
    sentences = (terminal.printable(" ".join(row)) for row in summary.culprit_table(run)[1:])
    parts = [
        [terminal.paint(summary.heading(run), terminal.BOLD, colour), terminal.printable(summary.circumstances(run))],
        terminal.table(summary.cpu_table(run), colour),
        _section("Causes", _causes(summary.cause_table(run)[1:]), colour),
        _section("Culprits", (terminal.wrap(sentence, "  ", "    ") for sentence in sentences), colour),
        [line for caption in summary.blame_captions(run) for line in terminal.wrap(terminal.printable(caption))],
        [*terminal.table(summary.event_table(run), colour, ["Cause"]), *filter(None, [summary.event_caption(run)])],
        [f"Before: {summary.heading(before)}", terminal.printable(summary.circumstances(before))] if before else [],
        terminal.table(summary.comparison(before, run), colour) if before else [],
        failures or [terminal.printable(summary.success(run, limit_ns))],
    ]
    return "\n\n".join("\n".join(part) for part in parts if any(part))


def _causes(rows: terminal.Table) -> Iterator[List[str]]:
    """A remedy that several causes share is shown only under the first."""
    shown = set()
    for name, count, time, where, remedy in rows:
        line = terminal.printable(f"{count:>9}  {name}, on {where}" + (f", {time} in all" if time else ""))
        yield [line] if remedy in shown else [line, *terminal.wrap(terminal.printable(remedy), " " * 13, " " * 13)]
        shown.add(remedy)


def _section(title: str, entries: Iterator[List[str]], colour: bool) -> List[str]:
    """Shows the lines of the first entries, and says how many entries are left out."""
    lines = [line for entry in itertools.islice(entries, summary.MOST_CAUSES) for line in entry]
    left = len(list(entries))
    if left:
        lines.append(f"and {left} rarer {title.lower()}; --format json has them all")
    return [terminal.paint(title, terminal.BOLD, colour), *lines] if lines else []
