"""The histogram and the timelines, as inline SVG. The page's style sheet colours them by class."""

import math
from typing import Callable, Dict, Iterable, List, NamedTuple
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.jitter import result, summary
from tuned_epyc.jitter.result import BINS_PER_DECADE, Result, Run
from tuned_epyc.render import terminal

_LEFT, _WIDTH, _TOP, _HEIGHT = 70, 860, 12, 200
_BOTTOM = _TOP + _HEIGHT
# The sampler's timeline spans at least 128 slots, so every column covers at least one slot.
_COLUMNS = 120


class _Point(NamedTuple):
    """One slot of one CPU's timeline."""

    value: int  # The longest gap of a run, or the count of a watch.
    cpu: int
    at_ns: int
    time: str
    cause: str


class _Chart:
    """The y axis is logarithmic, and has a gridline at each of these powers of ten."""

    def __init__(self, title: str, powers: range, label: Callable[[int], str]) -> None:
        self._powers = powers
        size = f"0 0 {_LEFT + _WIDTH + 30} {_BOTTOM + 24}"
        self.svg = Element("svg", {"viewBox": size, "role": "img", "aria-label": title})
        for power in powers:
            y = _BOTTOM - self._height(10**power)
            SubElement(self.svg, "path", d=f"M{_LEFT} {y:.1f}h{_WIDTH}")
            place = {"x": str(_LEFT - 8), "y": f"{y + 4:.1f}", "text-anchor": "end"}
            SubElement(self.svg, "text", place).text = label(10**power)

    def x_gridline(self, share: float, label: str) -> None:
        x = _LEFT + share * _WIDTH
        SubElement(self.svg, "path", d=f"M{x:.1f} {_TOP}v{_HEIGHT + 5}")
        SubElement(self.svg, "text", {"x": f"{x:.1f}", "y": str(_BOTTOM + 19), "text-anchor": "middle"}).text = label

    def bar(self, x: float, width: float, value: int, style: str, tip: str) -> None:
        height = self._height(value)
        box = {"x": _LEFT + x + 0.5, "y": _BOTTOM - height, "width": width - 1, "height": height}
        bar = SubElement(self.svg, "rect", {"class": style, **{name: f"{size:.1f}" for name, size in box.items()}})
        SubElement(bar, "title").text = terminal.printable(tip)

    def _height(self, value: int) -> float:
        """The axis starts a little below its first gridline, so that the smallest value still has a bar."""
        low, high = self._powers[0], self._powers[-1]
        return (math.log10(max(value, 10**low)) - low + 0.3) / (high - low + 0.3) * _HEIGHT


def histogram(runs: Dict[str, Run]) -> Element:
    """Both axes are logarithmic, because a single long gap matters as much as a million short gaps."""
    bins = {style: result.binned([item for cpu in run.cpus for item in cpu.histogram]) for style, run in runs.items()}
    chart = _count_chart("Interruptions by length", (item.interruptions for each in bins.values() for item in each))
    powers = _length_powers(runs.values())
    for index, power in enumerate(powers):
        chart.x_gridline(index / (len(powers) - 1), summary.duration(10**power))
    step = _WIDTH / ((len(powers) - 1) * BINS_PER_DECADE)
    for place, style in enumerate(bins):
        for from_ns, count in bins[style]:
            x = (result.bin_number(from_ns) - powers[0] * BINS_PER_DECADE + place / len(runs)) * step
            chart.bar(x, step / len(runs), count, style, f"{count:,} from {summary.duration(from_ns)}")
    return chart.svg


def timeline(style: str, run: Result, compared: Iterable[Result]) -> Element:
    """Plots the worst CPU at each moment. The scale covers all of `compared`, so that their charts look alike."""
    if isinstance(run, Run):
        powers = _length_powers(each for each in compared if isinstance(each, Run))
        chart = _Chart("The longest interruption over time", powers, summary.duration)
    else:
        chart = _count_chart("Interruptions over time", (point.value for each in compared for point in _points(each)))
    for fifth in range(6):
        chart.x_gridline(fifth / 5, summary.duration(run.duration_ns * fifth / 5) if fifth else "0")
    # The points are sorted by value, so each column keeps its highest.
    peaks = {min(p.at_ns * _COLUMNS // max(run.duration_ns, 1), _COLUMNS - 1): p for p in sorted(_points(run))}
    for column, (value, cpu, _, time, cause) in peaks.items():
        what = summary.duration(value) if isinstance(run, Run) else summary.counted(value, "interruption")
        tip = f"{what} on CPU {cpu}{' at ' if time else ''}{time}{': ' if cause else ''}{cause}"
        chart.bar(column * _WIDTH / _COLUMNS, _WIDTH / _COLUMNS, value, style, tip)
    return chart.svg


def _points(run: Result) -> List[_Point]:
    if isinstance(run, Run):
        return [_Point(s.max_ns, cpu.cpu, s.at_ns, s.time, s.cause) for cpu in run.cpus for s in cpu.timeline]
    # A softirq or a preemption nearly always follows an interrupt, so their sum would count most things twice.
    return [
        _Point(max(slot.interrupts, slot.softirqs, slot.preemptions), cpu.cpu, slot.at_ns, slot.time, slot.cause)
        for cpu in run.cpus
        for slot in cpu.timeline
    ]


def _count_chart(title: str, counts: Iterable[int]) -> _Chart:
    return _Chart(title, range(len(str(max(counts, default=1))) + 1), "{:,}".format)


def _length_powers(runs: Iterable[Run]) -> range:
    """The powers of ten that enclose every gap. The axis reaches at least 100 µs, so a quiet run looks quiet."""
    lengths = [ns for run in runs for cpu in run.cpus for ns in (cpu.threshold_ns, cpu.max_ns) if ns]
    return range(len(str(min(lengths, default=100))) - 1, max(len(str(max(lengths, default=0))), 5) + 1)
