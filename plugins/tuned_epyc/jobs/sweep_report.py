"""The result of a sweep as a table with a chart, and as JSON."""

import statistics
from typing import Any, Dict, List, NamedTuple, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.jobs import layout_report, verdict
from tuned_epyc.jobs.layout import Request
from tuned_epyc.jobs.verdict import Series
from tuned_epyc.render import terminal

SCHEMA_VERSION = 1

_BAR = 36


class Sweep(NamedTuple):
    command: List[str]
    pattern: Optional[str]  # None when the figure is the wall time.
    higher: bool  # Whether a higher figure is better.
    results: List[Series]


def label(request: Request) -> str:
    return f"{units.count(request.cores_per_l3 or 0, 'core')} per L3{' with SMT' if request.smt else ''}"


def number(figure: float) -> str:
    return f"{figure:.0f}" if 1e4 <= abs(figure) < 1e10 else f"{figure:.4g}"


def to_text(sweep: Sweep, colour: bool) -> str:
    best = verdict.leaders(sweep.results, sweep.higher)
    longest = max((abs(figure) for series in sweep.results for figure in series.figures), default=0) or 1
    what = "Figure from the output" if sweep.pattern else "Wall time in seconds"
    lines = [terminal.paint(f"{what}; {'higher' if sweep.higher else 'lower'} is better", terminal.BOLD, colour), ""]
    lines.append(f"  Cores/L3  SMT  Threads  Runs {'Mean':>10} {'Min':>10} {'Max':>10}")
    for series in sweep.results:
        row = ("* " if series in best else "  ") + _row(series, longest)
        lines.append(terminal.paint(row, terminal.GREEN, colour and series in best))
    lines += ["", "Bars show # up to the lowest figure and - up to the highest. * marks the best.", ""]
    failures = [line for series in sweep.results for line in _failures(series)]
    return "\n".join([*lines, *failures, *([""] if failures else []), *_conclusion(sweep, best)])


def _row(series: Series, longest: float) -> str:
    request, figures = series.layout.request, series.figures
    runs = f"{len(figures)}/{len(series.outcomes)}"
    row = f"{request.cores_per_l3:>8}  {'yes' if request.smt else 'no':<3}  {len(series.layout.threads):>7} {runs:>5}"
    if not figures:
        return f"{row} {'failed' if series.outcomes else 'not run':>10}"
    low, high = (round(_BAR * pick(map(abs, figures)) / longest) for pick in (min, max))
    cells = "".join(f" {number(figure):>10}" for figure in (series.mean, min(figures), max(figures)))
    return f"{row}{cells}  |{'#' * low}{'-' * (high - low)}"


def _failures(series: Series) -> List[str]:
    name, failures = label(series.layout.request), series.failures
    return [
        terminal.printable(f"{name}: {units.count(failures.count(why), 'run')} failed: {why}")
        for why in dict.fromkeys(failures)
    ]


def _conclusion(sweep: Sweep, best: List[Series]) -> List[str]:
    if not best:
        return ["No verdict: a comparison needs at least two layouts with two successful runs each, and none rejected."]
    request = best[0].layout.request
    if len(best) > 1:
        tied = "all layouts" if len(best) == len(sweep.results) else "the layouts marked *"
        text = f"Tie: the difference between {tied} is within the noise. The smallest is {label(request)}."
    else:
        second = verdict.by_mean(sweep.results, sweep.higher)[1]
        gain = f" by {abs(best[0].mean / second.mean - 1):.1%}" if second.mean else ""
        text = f"Best: {label(request)}, ahead of {label(second.layout.request)}{gain}."
    threads = f" --threads-per-rank {request.threads_per_rank}" if (request.threads_per_rank or 1) > 1 else ""
    ranks = f" --ranks-per {request.ranks_per}" if request.ranks_per else ""
    options = f"--cores-per-l3 {request.cores_per_l3}{ranks}{threads}{' --smt' if request.smt else ''}"
    return [*terminal.wrap(text), f"  epyc-tune pin {options}"]


def to_json(sweep: Sweep) -> Dict[str, Any]:
    best = verdict.leaders(sweep.results, sweep.higher)
    return {
        "schema_version": SCHEMA_VERSION,
        "command": sweep.command,
        "pattern": sweep.pattern,
        "ranks_per": sweep.results[0].layout.request.ranks_per,
        "better": "higher" if sweep.higher else "lower",
        "verdict": "tie" if len(best) > 1 else "best" if best else "none",
        "best": [layout_report.request_json(series.layout) for series in best],
        "layouts": [_layout_json(series) for series in sweep.results],
    }


def _layout_json(series: Series) -> Dict[str, Any]:
    figures = series.figures
    return {
        **layout_report.request_json(series.layout),
        "cpus": cpulist.to_text(series.layout.threads),
        "figures": figures,
        "mean": series.mean if figures else None,
        "stdev": statistics.stdev(figures) if len(figures) > 1 else None,
        "failures": series.failures,
    }
