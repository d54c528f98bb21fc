"""Renders a run as one self-contained HTML page, with no scripts."""

from typing import Optional
from xml.etree.ElementTree import Element, SubElement, tostring

from tuned_epyc.jitter import charts, summary
from tuned_epyc.jitter.result import Run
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
th, td { white-space: pre } tr :first-child, .causes tr :last-child { text-align: left }
.causes td:first-child, .causes td:nth-child(4), .causes td:last-child { white-space: normal }
svg path { stroke: var(--rule) } svg text { font-size: 12px; fill: currentColor }
.before { fill: var(--before); color: var(--before) } .after { fill: var(--after); color: var(--after) }
"""


def report(run: Run, before: Optional[Run], limit_ns: Optional[int]) -> str:
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"Jitter on {run.hostname}")
    SubElement(head, "style").text = _STYLE
    _verdict(body, run, limit_ns)
    if before:
        _comparison(body, before, run)
    _charts(body, [("before", before), ("after", run)] if before else [("after", run)])
    _table(body, "Causes", _causes(run), "causes")
    _table(body, "Each CPU", summary.cpu_table(run))
    _table(body, "Each CPU, before", summary.cpu_table(before) if before else [])
    _table(body, "Events", summary.event_table(run))
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def _add(parent: Element, tag: str, text: str, style: str = "") -> None:
    SubElement(parent, tag, {"class": style} if style else {}).text = terminal.printable(text)


def _verdict(body: Element, run: Run, limit_ns: Optional[int]) -> None:
    _add(body, "h1", summary.heading(run))
    _add(body, "p", summary.circumstances(run), "note")
    failures = summary.failures(run, limit_ns)
    for line in failures or [summary.success(run, limit_ns)]:
        _add(body, "p", line, "failed" if failures else "passed")
    for line in run.warnings:
        _add(body, "p", line, "warning")


def _comparison(body: Element, before: Run, after: Run) -> None:
    _table(body, "Before and after", summary.comparison(before, after))
    _add(body, "p", f"Before: {summary.heading(before)}; {summary.circumstances(before)}", "note")
    for line in summary.mismatches(before, after):
        _add(body, "p", line, "warning")


def _charts(body: Element, series: charts.Series) -> None:
    _add(body, "h2", "Histogram")
    _add(body, "p", "How many interruptions had each length, over all CPUs.", "note")
    legend = SubElement(body, "p")
    for style, _ in series if len(series) > 1 else ():
        _add(legend, "span", f"■ {style} ", style)
    body.append(charts.histogram(series))
    for style, run in series:
        _add(body, "h2", f"Timeline, {style}" if len(series) > 1 else "Timeline")
        _add(body, "p", "The longest interruption at each moment of the run. Point at a bar for its CPU.", "note")
        body.append(charts.timeline(style, run, series))


def _causes(run: Run) -> summary.Table:
    rows = [
        [
            c.name,
            f"{c.times:,}",
            summary.duration(c.total_ns) if c.total_ns else "",
            summary.cpu_names(c.cpus),
            c.remedy,
        ]
        for c in summary.shared_causes(run)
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
