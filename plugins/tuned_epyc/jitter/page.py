"""Renders a run or a watch as one self-contained HTML page, with no scripts."""

import re
from typing import Dict, Optional
from xml.etree.ElementTree import Element, SubElement, tostring

from tuned_epyc.jitter import charts, summary
from tuned_epyc.jitter.result import Result, Run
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
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"Jitter on {run.hostname}")
    SubElement(head, "style").text = _STYLE
    _verdict(body, run, limit_ns)
    if before:
        _table(body, "Before and after", summary.comparison(before, run))
        _add(body, "p", f"Before: {summary.heading(before)}; {summary.circumstances(before)}", "note")
    for line in summary.comparison_warnings(before, run):
        _add(body, "p", line, "warning")
    _charts(body, {"before": before, "after": run} if before else {"after": run})
    _table(body, "Culprits", summary.culprit_table(run), "words")
    for caption in summary.blame_captions(run):
        _add(body, "p", caption, "note")
    _table(body, "Causes", summary.cause_table(run), "causes")
    _table(body, "Each CPU", summary.cpu_table(run))
    _table(body, "Each CPU, before", summary.cpu_table(before) if before else [])
    events = summary.event_table(run)
    _table(body, "Events", events, "events" if "Cause" in events[0] else "figures")
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def _add(parent: Element, tag: str, text: str, style: str = "") -> None:
    """Text between two backticks is a command, and is set as code."""
    element = SubElement(parent, tag, {"class": style} if style else {})
    element.text, *rest = re.split("`([^`]+)`", terminal.printable(text))
    for command, after in zip(rest[::2], rest[1::2]):
        code = SubElement(element, "code")
        code.text, code.tail = command, after


def _verdict(body: Element, run: Result, limit_ns: Optional[int]) -> None:
    _add(body, "h1", summary.heading(run))
    _add(body, "p", summary.circumstances(run), "note")
    failures, success = summary.failures(run, limit_ns), summary.success(run, limit_ns)
    for line in failures:
        _add(body, "p", line, "failed")
    if success and not failures:
        _add(body, "p", success, "" if limit_ns is None else "passed")
    for line in run.warnings:
        _add(body, "p", line, "warning")


def _charts(body: Element, series: Dict[str, Result]) -> None:
    """Each key of `series` is the CSS class that colours its run."""
    runs = {style: run for style, run in series.items() if isinstance(run, Run)}
    caption = "The interruptions of the busiest CPU at each moment. Point at a bar for their cause."
    if runs:
        _add(body, "h2", "Histogram")
        _add(body, "p", "How many interruptions had each length, over all CPUs.", "note")
        legend = SubElement(body, "p")
        if len(runs) > 1:
            for style in runs:
                _add(legend, "span", f"■ {style} ", style)
        body.append(charts.histogram(runs))
        caption = "The longest interruption at each moment. Point at a bar for its time and cause."
    for style, run in series.items():
        _add(body, "h2", f"Timeline, {style}" if len(series) > 1 else "Timeline")
        _add(body, "p", caption, "note")
        body.append(charts.timeline(style, run, series.values()))


def _table(body: Element, title: str, rows: summary.Table, style: str = "figures") -> None:
    if len(rows) < 2:
        return
    _add(body, "h2", title)
    table = SubElement(SubElement(body, "div"), "table", {"class": style})
    for number, row in enumerate(rows):
        line = SubElement(table, "tr")
        for cell in row:
            _add(line, "td" if number else "th", cell)
