"""Renders a run or a watch as one self-contained HTML page, with no scripts."""

import re
from typing import List, Optional, Sequence, Tuple
from xml.etree.ElementTree import Element, SubElement, tostring

from tuned_epyc.jitter import charts, comparison, report, summary
from tuned_epyc.jitter.report import Report
from tuned_epyc.jitter.result import Result, Run, Watch
from tuned_epyc.render import terminal

_STYLE = """
:root { color-scheme: light dark; --before: #d9902f; --after: #2f7fc1; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: .2em } h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
p { margin: .3em 0 } .note { opacity: .7 } div { overflow-x: auto }
.passed, .failed, .warning { border-left: 4px solid; padding: .3em .7em; margin-top: .7em }
.passed { border-color: #2e9e5b } .failed { border-color: #d33 } .warning { border-color: #c9a400 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; border-bottom: 1px solid var(--rule); text-align: right; vertical-align: top }
th, td { white-space: pre } tr :first-child, .causes tr :last-child, .events tr :last-child { text-align: left }
.words th, .words td, .events td:last-child { text-align: left; white-space: normal }
.causes td:first-child, .causes td:nth-child(4), .causes td:last-child { white-space: normal }
svg path { stroke: var(--rule) } svg text { font-size: 12px; fill: currentColor }
.before { fill: var(--before); color: var(--before) } .after { fill: var(--after); color: var(--after) }
"""


def render(run: Result, before: Optional[Result], limit_ns: Optional[int]) -> str:
    shown, earlier = report.of(run, limit_ns), report.of(before, None) if before else None
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"Jitter on {run.hostname}")
    SubElement(head, "style").text = _STYLE
    _verdict(body, shown, limit_ns is not None, run.warnings)
    if before and earlier:
        _table(body, "Before and after", comparison.table(before, run))
        _add(body, "p", f"Before: {earlier.heading}; {earlier.circumstances}", "note")
        for line in comparison.mismatches(before, run):
            _add(body, "p", line, "warning")
    series = [("before", before), ("after", run)] if before else [("after", run)]
    _charts(body, [(style, each) for style, each in series if isinstance(each, Run)])
    _watch_charts(body, [(style, each) for style, each in series if isinstance(each, Watch)])
    _table(body, "Culprits", [["Culprit", "Remedy"], *map(list, shown.culprits)], "words")
    for note in shown.notes:
        _add(body, "p", note, "note")
    _table(body, "Causes", _causes(shown), "causes")
    _table(body, "Each CPU", shown.cpus)
    _table(body, "Each CPU, before", earlier.cpus if earlier else [])
    _table(body, "Events", shown.events, "events" if shown.events and shown.events[0][-1] == "Cause" else "figures")
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def _add(parent: Element, tag: str, text: str, style: str = "") -> None:
    """Text between two backticks is a command, and is set as code."""
    element = SubElement(parent, tag, {"class": style} if style else {})
    element.text, *rest = re.split("`([^`]+)`", terminal.printable(text))
    for command, after in zip(rest[::2], rest[1::2]):
        code = SubElement(element, "code")
        code.text, code.tail = command, after


def _verdict(body: Element, shown: Report, has_limit: bool, warnings: List[str]) -> None:
    _add(body, "h1", shown.heading)
    _add(body, "p", shown.circumstances, "note")
    for line in shown.failures:
        _add(body, "p", line, "failed")
    if shown.success and not shown.failures:
        _add(body, "p", shown.success, "passed" if has_limit else "")
    for line in warnings:
        _add(body, "p", line, "warning")


def _watch_charts(body: Element, series: Sequence[Tuple[str, Watch]]) -> None:
    for style, watch in series:
        _add(body, "h2", f"Timeline, {style}" if len(series) > 1 else "Timeline")
        _add(body, "p", "The interruptions of the busiest CPU at each moment. Point at a bar for their cause.", "note")
        body.append(charts.watch_timeline(style, watch, [each for _, each in series]))


def _charts(body: Element, series: charts.Series) -> None:
    if not series:
        return
    _add(body, "h2", "Histogram")
    _add(body, "p", "How many interruptions had each length, over all CPUs.", "note")
    legend = SubElement(body, "p")
    for style, _ in series if len(series) > 1 else ():
        _add(legend, "span", f"■ {style} ", style)
    body.append(charts.histogram(series))
    for style, run in series:
        _add(body, "h2", f"Timeline, {style}" if len(series) > 1 else "Timeline")
        _add(body, "p", "The longest interruption at each moment. Point at a bar for its time and cause.", "note")
        body.append(charts.timeline(style, run, series))


def _causes(shown: Report) -> summary.Table:
    rows = [
        [
            c.name,
            f"{c.times:,}",
            summary.duration(c.total_ns) if c.total_ns else "",
            summary.cpu_names(c.cpus),
            c.remedy,
        ]
        for c in shown.causes
    ]
    return [["Cause", "Count", "Time", "Where", "Remedy"], *rows]


def _table(body: Element, title: str, rows: summary.Table, style: str = "figures") -> None:
    if len(rows) < 2:
        return
    _add(body, "h2", title)
    table = SubElement(SubElement(body, "div"), "table", {"class": style})
    for number, row in enumerate(rows):
        line = SubElement(table, "tr")
        for cell in row:
            _add(line, "td" if number else "th", cell)
