"""The map of a machine as SVG: a box for each node and CCX, a column for each core, a cell for each CPU."""

import colorsys
import re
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
_SHARED, _CLASH = "#b9c4d4", "#ff5a4f"
_TAG_CHARACTER_WIDTH = 6


class Mark(NamedTuple):
    fill: str
    tags: Tuple[str, ...]  # What to write below the cores: the first of these that has room, or else the last.


def cpu_map(topology: Topology, groups: Sequence[Group], heading: str = "", notes: Sequence[str] = ()) -> str:
    return tostring(drawing(topology, groups, heading, notes)).decode("ascii")


def drawing(topology: Topology, groups: Sequence[Group], heading: str = "", notes: Sequence[str] = ()) -> Element:
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "13"})
    SubElement(root, "rect", width="100%", height="100%", fill="white")
    title = ": ".join(filter(None, [heading, layout.title(topology)]))
    _text(root, _GAP, 24, title, {"font-size": "17", "font-weight": "bold"})
    _text(root, _GAP, 44, layout.shape(topology), {})
    # Nobody can tell dozens of colours apart. So beyond a plan's two groups, the cores also show a name or a number.
    marks = [Mark(_fill(n), _tags(n, group) if len(groups) > 2 else ()) for n, group in enumerate(groups)]
    users: Dict[int, Tuple[int, ...]] = {}
    for index, group in enumerate(groups):
        users.update({cpu: (*users.get(cpu, ()), index) for cpu in group.cpus})
    joint = {own: _joint([groups[index] for index in own]) for own in set(users.values()) if len(own) > 1}
    by_cpu = {cpu: joint.get(own, marks[own[0]]) for cpu, own in users.items()}
    y = 56
    for _, areas in groupby(layout.areas(topology), lambda area: area.socket):
        y = _socket(root, y, list(areas), topology, by_cpu) + _GAP
    for mark, group in zip(marks, groups):
        _box(root, _GAP, y + 2, _CELL_WIDTH - 2, 14, mark.fill)
        _tag(root, _GAP, y + 13, mark.tags[-1:], 1)
        entry = f"{group.label}: {group.detail or cpulist.to_text(group.cpus) or 'none'}"
        y = _paragraph(root, _GAP + _CELL_WIDTH + 4, y, entry)
    for own in sorted(joint):
        cpus, names = cpulist.to_text(cpu for cpu in users if users[cpu] == own), (groups[n].label for n in own)
        _box(root, _GAP, y + 2, _CELL_WIDTH - 2, 14, joint[own].fill)
        what = "are shared by" if joint[own].fill == _SHARED else "clash, between"
        y = _paragraph(root, _GAP + _CELL_WIDTH + 4, y, f"CPUs {cpus} {what} {', '.join(names)}")
    for note in notes:
        y = _paragraph(root, _GAP, y, note)
    root.attrib.update(width=str(_WIDTH), height=str(y + _GAP), viewBox=f"0 0 {_WIDTH} {y + _GAP}")
    return root


def _fill(index: int) -> str:
    """Steps round the colour wheel by the golden angle, which never repeats and keeps neighbours far apart."""
    if index < len(_FILLS):
        return _FILLS[index]
    parts = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.6, 0.72, 0.84)[index % 3], 0.7)
    return "#" + "".join(f"{round(part * 255):02x}" for part in parts)


def _tags(index: int, group: Group) -> Tuple[str, ...]:
    return group.label, re.sub(r" \([a-z]+\)$", "", group.label), f"#{index}"


def _joint(groups: Sequence[Group]) -> Mark:
    """For CPUs that several groups have."""
    names = ", ".join(group.label for group in groups)
    if all(group.shares for group in groups):
        return Mark(_SHARED, (names, f"{len(groups)} shared", f"x{len(groups)}"))
    return Mark(_CLASH, ("clash: " + names, "clash", "!"))


def _tag(root: Element, x: int, y: int, tags: Sequence[str], cores: int) -> None:
    for tag in ([tag for tag in tags if len(tag) * _TAG_CHARACTER_WIDTH <= cores * _CELL_WIDTH - 2] or tags[-1:])[:1]:
        _text(root, x + 2, y, tag, {"font-size": "9", "font-weight": "bold"})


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
    tag_height = _TAG_HEIGHT if any(mark.tags for mark in marks.values()) else 0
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
        for row, first in enumerate(range(0, len(cores[index]), _CORES_PER_ROW)):
            _cores(root, x + 4, y + _LINE + row * core_height, cores[index][first : first + _CORES_PER_ROW], marks)
    return size


def _cores(root: Element, x: int, y: int, cores: Sequence[CpuSet], marks: Dict[int, Mark]) -> None:
    """Draws a row of cores. Neighbours with the same mark have one tag between them."""
    for mark, members in groupby(cores, lambda core: next((marks[c] for c in sorted(core) if c in marks), None)):
        run = list(members)
        _tag(root, x, y + max(map(len, run)) * _CELL_HEIGHT + _TAG_HEIGHT - 2, mark.tags if mark else (), len(run))
        for core in run:
            for row, cpu in enumerate(sorted(core)):
                top, style = y + row * _CELL_HEIGHT, {"font-size": "10", "text-anchor": "middle"}
                _box(root, x, top, _CELL_WIDTH - 2, _CELL_HEIGHT, marks[cpu].fill if cpu in marks else _UNMARKED)
                _text(root, x + _CELL_WIDTH // 2 - 1, top + 13, str(cpu), style)
            x += _CELL_WIDTH


def _box(root: Element, x: int, y: int, width: int, height: int, fill: str) -> None:
    size = {"x": str(x), "y": str(y), "width": str(width), "height": str(height)}
    SubElement(root, "rect", size, rx="2", fill=fill, stroke="#aab0b8")


def _text(root: Element, x: int, y: int, text: str, style: Dict[str, str]) -> None:
    SubElement(root, "text", style, x=str(x), y=str(y)).text = printable(text)
