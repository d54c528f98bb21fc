"""The histogram and the timelines, as inline SVG. The page's style sheet colours them by class."""

import math
from typing import Dict, List, Sequence, Tuple
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.jitter import result, summary
from tuned_epyc.jitter.result import BINS_PER_DECADE, Period, Run, Watch
from tuned_epyc.render import terminal

Series = Sequence[Tuple[str, Run]]  # Each run with the CSS class that colours it.

_LEFT, _WIDTH, _TOP, _HEIGHT = 70, 860, 12, 200
_BOTTOM = _TOP + _HEIGHT
# The sampler's timeline spans at least 128 slots, so every column covers at least one slot.
_COLUMNS = 120


def histogram(series: Series) -> Element:
    """Both axes are logarithmic, because a single long gap matters as much as a million short gaps."""
    counts = [(style, _counts(run)) for style, run in series]
    first, last = _decades(series)
    top = len(str(max((count for _, bins in counts for count in bins.values()), default=1)))
    svg = _canvas("Interruptions by length", _BOTTOM + 24)
    for power in range(top + 1):
        _y_gridline(svg, (power + 0.3) / (top + 0.3), f"{10**power:,}")
    for power in range(first, last + 1):
        _x_gridline(svg, (power - first) / (last - first), summary.duration(10**power))
    step = _WIDTH / ((last - first) * BINS_PER_DECADE)
    for place, (style, bins) in enumerate(counts):
        for number, count in bins.items():
            x = (number - first * BINS_PER_DECADE + place / len(series)) * step
            tip = f"{count:,} from {summary.duration(result.bin_start(number))}"
            _bar(svg, x, step / len(series), (math.log10(max(count, 1)) + 0.3) / (top + 0.3), style, tip)
    return svg


def timeline(style: str, run: Run, series: Series) -> Element:
    """Plots the longest gap in each time slot. The scale covers all of `series`, so that the runs can be compared."""
    first, last = _decades(series)
    svg = _canvas("The longest interruption over time", _BOTTOM + 24)
    for power in range(first, last + 1):
        _y_gridline(svg, (power - first + 0.3) / (last - first + 0.3), summary.duration(10**power))
    _time_axis(svg, run.duration_ns)
    for column, (length, cpu, time, cause) in _peaks(run).items():
        height = (math.log10(max(length, 10**first)) - first + 0.3) / (last - first + 0.3)
        tip = _tip(summary.duration(length), cpu, time, cause)
        _bar(svg, column * _WIDTH / _COLUMNS, _WIDTH / _COLUMNS, height, style, tip)
    return svg


def watch_timeline(style: str, watch: Watch, watches: Sequence[Watch]) -> Element:
    """Plots the busiest CPU of each time slot. The scale covers all of `watches`."""
    top = len(str(max((_busy(slot) for each in watches for cpu in each.cpus for slot in cpu.timeline), default=1)))
    svg = _canvas("Interruptions over time", _BOTTOM + 24)
    for power in range(top + 1):
        _y_gridline(svg, (power + 0.3) / (top + 0.3), f"{10**power:,}")
    _time_axis(svg, watch.duration_ns)
    slots = sorted((_busy(slot), cpu.cpu, slot) for cpu in watch.cpus for slot in cpu.timeline)
    for column, (count, cpu, slot) in {_column(each[2].at_ns, watch.duration_ns): each for each in slots}.items():
        tip = _tip(summary.counted(count, "interruption"), cpu, slot.time, slot.cause)
        height = (math.log10(max(count, 1)) + 0.3) / (top + 0.3)
        _bar(svg, column * _WIDTH / _COLUMNS, _WIDTH / _COLUMNS, height, style, tip)
    return svg


def _busy(slot: Period) -> int:
    """A softirq or a preemption nearly always follows an interrupt, so their sum would count most things twice."""
    return max(slot.interrupts, slot.softirqs, slot.preemptions)


def _tip(what: str, cpu: int, time: str, cause: str) -> str:
    return terminal.printable(f"{what} on CPU {cpu}{time and ' at '}{time}{cause and ': '}{cause}")


def _time_axis(svg: Element, duration_ns: int) -> None:
    for fifth in range(6):
        _x_gridline(svg, fifth / 5, summary.duration(duration_ns * fifth / 5) if fifth else "0")


def _column(at_ns: int, duration_ns: int) -> int:
    return min(at_ns * _COLUMNS // max(duration_ns, 1), _COLUMNS - 1)


def _counts(run: Run) -> Dict[int, int]:
    merged = result.binned([item for cpu in run.cpus for item in cpu.histogram])
    return {result.bin_number(start): count for start, count in merged}


def _peaks(run: Run) -> Dict[int, Tuple[int, int, str, str]]:
    peaks: Dict[int, Tuple[int, int, str, str]] = {}
    for cpu in run.cpus:
        for slot in cpu.timeline:
            column = _column(slot.at_ns, run.duration_ns)
            peaks[column] = max(peaks.get(column, (0, 0, "", "")), (slot.max_ns, cpu.cpu, slot.time, slot.cause))
    return peaks


def _decades(series: Series) -> Tuple[int, int]:
    """The exponents of ten that enclose every gap. The axis reaches at least 100 µs, so a quiet run looks quiet."""
    lengths: List[int] = [ns for _, run in series for cpu in run.cpus for ns in (cpu.threshold_ns, cpu.max_ns) if ns]
    return len(str(min(lengths, default=100))) - 1, max(len(str(max(lengths, default=0))), 5)


def _canvas(label: str, height: int) -> Element:
    return Element("svg", {"viewBox": f"0 0 {_LEFT + _WIDTH + 30} {height}", "role": "img", "aria-label": label})


def _y_gridline(svg: Element, share: float, label: str) -> None:
    y = _BOTTOM - share * _HEIGHT
    SubElement(svg, "path", d=f"M{_LEFT} {y:.1f}h{_WIDTH}")
    SubElement(svg, "text", {"x": str(_LEFT - 8), "y": f"{y + 4:.1f}", "text-anchor": "end"}).text = label


def _x_gridline(svg: Element, share: float, label: str) -> None:
    x = _LEFT + share * _WIDTH
    SubElement(svg, "path", d=f"M{x:.1f} {_TOP}v{_HEIGHT + 5}")
    SubElement(svg, "text", {"x": f"{x:.1f}", "y": str(_BOTTOM + 19), "text-anchor": "middle"}).text = label


def _bar(svg: Element, x: float, width: float, share: float, style: str, tip: str) -> None:
    box = {"x": _LEFT + x + 0.5, "y": _BOTTOM - share * _HEIGHT, "width": width - 1, "height": share * _HEIGHT}
    bar = SubElement(svg, "rect", {"class": style, **{name: f"{value:.1f}" for name, value in box.items()}})
    SubElement(bar, "title").text = tip
