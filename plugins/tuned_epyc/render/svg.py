"""The map of a machine as SVG: a box for each node and CCX, a column for each core, a cell for each CPU."""

import colorsys
import textwrap
from itertools import groupby
from typing import Dict, List, NamedTuple, Sequence, Tuple
from xml.etree.ElementTree import Element, SubElement, tostring

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine.model import Topology
from tuned_epyc.render import layout
from tuned_epyc.render.layout import Area, Group
from tuned_epyc.render.terminal import printable

_WIDTH, _GAP, _LINE, _CELL_WIDTH, _CELL_HEIGHT, _CORES_PER_ROW = 1120, 10, 20, 30, 18, 32
_CHARACTERS_PER_LINE, _CAPTION_WIDTH, _TAG_HEIGHT = 130, 255, 12
_FILLS = ("#f2b45a", "#8fd0a8", "#8fbce6", "#d5a6dc", "#f09c94", "#c9cf6e", "#7fd0d0", "#c4ad94")
_UNMARKED = "#e2e5e9"


class Mark(NamedTuple):
    fill: str
    tag: str


def cpu_map(topology: Topology, groups: Sequence[Group], heading: str = "", notes: Sequence[str] = ()) -> str:
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "13"})
    SubElement(root, "rect", width="100%", height="100%", fill="white")
    title = ": ".join(filter(None, [heading, layout.title(topology)]))
    _text(root, _GAP, 24, title, {"font-size": "17", "font-weight": "bold"})
    _text(root, _GAP, 44, layout.shape(topology), {})
    # Nobody can tell dozens of colours apart. So beyond a plan's two groups, each core also shows its group's number.
    marks = [Mark(_fill(index), f"#{index}" if len(groups) > 2 else "") for index in range(len(groups))]
    by_cpu = {cpu: mark for mark, group in zip(marks, groups) for cpu in group.cpus}
    y = 56
    for _, areas in groupby(layout.areas(topology), lambda area: area.socket):
        y = _socket(root, y, list(areas), topology, by_cpu) + _GAP
    for mark, group in zip(marks, groups):
        _box(root, _GAP, y + 2, _CELL_WIDTH - 2, 14, mark.fill)
        _tag(root, _GAP, y + 13, mark)
        entry = f"{group.label}: {group.detail or cpulist.to_text(group.cpus) or 'none'}"
        y = _paragraph(root, _GAP + _CELL_WIDTH + 4, y, entry)
    for note in notes:
        y = _paragraph(root, _GAP, y, note)
    root.attrib.update(width=str(_WIDTH), height=str(y + _GAP), viewBox=f"0 0 {_WIDTH} {y + _GAP}")
    return tostring(root).decode("ascii")


def _fill(index: int) -> str:
    """Steps round the colour wheel by the golden angle, which never repeats and keeps neighbours far apart."""
    if index < len(_FILLS):
        return _FILLS[index]
    parts = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.6, 0.72, 0.84)[index % 3], 0.7)
    return "#" + "".join(f"{round(part * 255):02x}" for part in parts)


def _tag(root: Element, x: int, y: int, mark: Mark) -> None:
    if mark.tag:
        _text(root, x + 2, y, mark.tag, {"font-size": "9", "font-weight": "bold"})


def _paragraph(root: Element, x: int, top: int, text: str) -> int:
    """Draws wrapped text, and returns its lower edge. Even a CPU list is wrapped, since a picture cannot scroll."""
    lines = textwrap.wrap(printable(text), _CHARACTERS_PER_LINE, break_on_hyphens=False)
    for row, line in enumerate(lines):
        _text(root, x, top + row * _LINE + 14, line, {})
    return top + len(lines) * _LINE


def _socket(root: Element, top: int, areas: List[Area], topology: Topology, marks: Dict[int, Mark]) -> int:
    """Draws a socket's nodes side by side while they fit, and returns the lower edge."""
    left, bottom = _GAP, top
    for area in areas:
        node = Element("g")
        width, height = _area(node, area, topology, marks)
        if left + width > _WIDTH - _GAP:
            left, top = _GAP, bottom + _GAP
        for element in node:
            element.attrib.update(x=str(int(element.attrib["x"]) + left), y=str(int(element.attrib["y"]) + top))
        root.extend(list(node))
        left, bottom = left + width + _GAP, max(bottom, top + height)
    return bottom


def _area(root: Element, area: Area, topology: Topology, marks: Dict[int, Mark]) -> Tuple[int, int]:
    """Draws the CCXs in rows from the origin, and returns the width and height."""
    cores = [topology.cores_in(cpus) for _, cpus in area.ccxs]
    most = max(map(len, cores))
    tag_height = _TAG_HEIGHT if any(mark.tag for mark in marks.values()) else 0
    core_height = topology.threads_per_core * _CELL_HEIGHT + 3 + tag_height
    width = max(min(most, _CORES_PER_ROW), 2) * _CELL_WIDTH + 6
    height = _LINE + -(-most // _CORES_PER_ROW) * core_height + 2
    per_row = min(max((_WIDTH - 3 * _GAP) // (width + _GAP), 1), len(cores))
    caption = f"Socket {area.socket}, {area.caption}"
    size = max(per_row * (width + _GAP), _CAPTION_WIDTH) + _GAP, 26 + -(-len(cores) // per_row) * (height + _GAP)
    _box(root, 0, 0, size[0], size[1], "#f6f7f9")
    _text(root, _GAP, 18, caption, {"font-weight": "bold", "font-size": "11"})
    for index, (number, _) in enumerate(area.ccxs):
        x, y = _GAP + index % per_row * (width + _GAP), 26 + index // per_row * (height + _GAP)
        _box(root, x, y, width, height, "white")
        _text(root, x + 4, y + 14, f"CCX {number}", {"font-size": "11"})
        for place, core in enumerate(cores[index]):
            row, column = divmod(place, _CORES_PER_ROW)
            _core(root, x + 4 + column * _CELL_WIDTH, y + _LINE + row * core_height, core, marks)
    return size


def _core(root: Element, x: int, y: int, core: CpuSet, marks: Dict[int, Mark]) -> None:
    threads: List[int] = sorted(core)
    for row, cpu in enumerate(threads):
        top = y + row * _CELL_HEIGHT
        _box(root, x, top, _CELL_WIDTH - 2, _CELL_HEIGHT, marks[cpu].fill if cpu in marks else _UNMARKED)
        _text(root, x + _CELL_WIDTH // 2 - 1, top + 13, str(cpu), {"font-size": "10", "text-anchor": "middle"})
    mark = next((marks[cpu] for cpu in threads if cpu in marks), None)
    if mark:
        _tag(root, x, y + len(threads) * _CELL_HEIGHT + _TAG_HEIGHT - 2, mark)


def _box(root: Element, x: int, y: int, width: int, height: int, fill: str) -> None:
    size = {"x": str(x), "y": str(y), "width": str(width), "height": str(height)}
    SubElement(root, "rect", size, rx="2", fill=fill, stroke="#aab0b8")


def _text(root: Element, x: int, y: int, text: str, style: Dict[str, str]) -> None:
    SubElement(root, "text", style, x=str(x), y=str(y)).text = printable(text)
