"""Renders a measurement as one HTML page, with the map of the machine and a heat map of core-to-core latency."""

import colorsys
import math
import statistics
from typing import Dict, Iterable, List, Optional, Tuple
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.cpulist import to_text, union
from tuned_epyc.machine.model import CpuSets, within
from tuned_epyc.measure import groups, peers, summary
from tuned_epyc.measure.result import Matrix, Measurement
from tuned_epyc.render import html, svg
from tuned_epyc.render.layout import Group

_STYLE = "\nsvg { max-width: 100%; height: auto } .heat text { fill: currentColor } .heat .on { fill: #111 }\n"
_MARGIN, _SIDE, _LARGEST_CELL = 34, 900, 56
# Up to this many CPUs, each pair has a cell. With more, each pair of CCXs has a cell, and the page stays small.
_MOST_CPUS = 32


def render(found: Measurement) -> str:
    page, body = _start(summary.of(found), summary.warnings(found))
    html.add(body, "h2", "Map")
    body.append(svg.drawing(found.topology, _marks(found)))
    if found.matrix:
        _heat_map(body, found.matrix, found.topology.ccxs)
    return _finish(page, body, summary.of(found))


def render_matrix(matrix: Matrix, name: str) -> str:
    said = summary.of_matrix(matrix, name)
    page, body = _start(said, ())
    _heat_map(body, matrix, groups.find(matrix))
    return _finish(page, body, said)


def _start(said: summary.Summary, warnings: Iterable[str]) -> Tuple[Element, Element]:
    page, body = html.page(said.heading, _STYLE)
    html.add(body, "h1", said.heading)
    verdict = [] if said.failures or not said.success else [said.success]
    for style, lines in (("note", said.notes), ("failed", said.failures), ("", verdict), ("warning", warnings)):
        for line in lines:
            html.add(body, "p", line, style)
    return page, body


def _finish(page: Element, body: Element, said: summary.Summary) -> str:
    for title, rows in said.tables:
        html.table(body, title, rows)
    return html.to_text(page)


def _marks(found: Measurement) -> List[Group]:
    """A slow CCX slows its node too, so only the smallest slow parts are marked."""
    named = [each.figure.cpus for each in peers.slow(found)]
    slow = union(cpus for cpus in named if not any(other < cpus for other in named))
    return [
        Group("slower than its peers", "!", slow),
        Group("other CPUs that were measured", "m", found.about.cpus - slow),
    ]


def _heat_map(body: Element, matrix: Matrix, ccxs: Optional[CpuSets]) -> None:
    by_ccx = len(matrix.cpus) > _MOST_CPUS and ccxs is not None and len(ccxs) > 1
    singles = tuple(frozenset([cpu]) for cpu in matrix.cpus)
    parts = within(ccxs if ccxs and by_ccx else singles, frozenset(matrix.cpus))
    cells = _medians(matrix, parts)
    low, high = min(cells.values()), max(cells.values())
    html.add(body, "h2", "Heat map")
    between = (
        "The median between the cores of each two CCXs, which are named by their first CPU" if by_ccx else "By CPU"
    )
    html.add(body, "p", f"{between}: one way, from {low:.0f} ns in green to {high:.0f} ns in red.", "note")
    size = min(_SIDE / len(parts), _LARGEST_CELL)
    side, font = f"{_MARGIN + size * len(parts):.0f}", f"{min(size / 2.6, 13):.1f}"
    shape = {"viewBox": f"0 0 {side} {side}", "width": side, "height": side, "font-size": font, "text-anchor": "middle"}
    chart = SubElement(body, "svg", {"class": "heat", "role": "img", "aria-label": "Core-to-core latency", **shape})
    starts = [_MARGIN + size * index for index in range(len(parts))]
    for start, part in zip(starts, parts):
        _label(chart, start + size / 2, _MARGIN / 2, str(min(part)))
        _label(chart, _MARGIN / 2, start + size / 2, str(min(part)))
    for (row, column), ns in cells.items():
        heat = math.log(ns / low) / math.log(high / low) if high > low else 0
        fill = "#" + "".join(f"{round(part * 255):02x}" for part in colorsys.hls_to_rgb((1 - heat) / 3, 0.68, 0.65))
        box = {"x": starts[column], "y": starts[row], "width": size * 0.96, "height": size * 0.96}
        cell = SubElement(chart, "rect", {"fill": fill, **{name: f"{value:.1f}" for name, value in box.items()}})
        SubElement(cell, "title").text = f"{ns:.1f} ns between CPUs {to_text(parts[row])} and {to_text(parts[column])}"
        _label(chart, starts[column] + size / 2, starts[row] + size / 2, f"{ns:.0f}", "on")


def _medians(matrix: Matrix, parts: CpuSets) -> Dict[Tuple[int, int], float]:
    index = {cpu: number for number, part in enumerate(parts) for cpu in part}
    times: Dict[Tuple[int, int], List[float]] = {}
    for cpu, row in zip(matrix.cpus, matrix.ns):
        for other, ns in zip(matrix.cpus, row):
            for cell in {(index[cpu], index[other]), (index[other], index[cpu])}:
                times.setdefault(cell, []).append(max(ns, 0.1))
    return {cell: statistics.median(each) for cell, each in sorted(times.items())}


def _label(chart: Element, x: float, y: float, text: str, style: str = "axis") -> None:
    place = {"x": f"{x:.1f}", "y": f"{y:.1f}", "dy": ".3em", "class": style, "pointer-events": "none"}
    SubElement(chart, "text", place).text = text
