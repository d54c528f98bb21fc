"""Prints a layout, or the layouts that a sweep compared, as text and as JSON."""

import statistics
from collections import Counter
from typing import Any, Dict, List, NamedTuple, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.jobs import verdict
from tuned_epyc.jobs.layout import Layout, Rank, Request
from tuned_epyc.jobs.verdict import Series
from tuned_epyc.machine import stored
from tuned_epyc.render import terminal, text
from tuned_epyc.render.layout import Group

LAYOUT_SCHEMA_VERSION = 1
SWEEP_SCHEMA_VERSION = 1

_BAR = 36


class Sweep(NamedTuple):
    command: List[str]
    pattern: Optional[str]  # None when the figure is the wall time.
    higher: bool  # Whether a higher figure is better.
    results: List[Series]


def layout_text(layout: Layout, colour: bool) -> str:
    lines = text.cpu_map(layout.topology, [Group("ranks", "R", layout.cpus)], colour)
    ccxs = units.count(len(layout.topology.ccxs_in(layout.cpus)), "CCX")
    lines += ["", terminal.paint(f"{layout.summary}, in {ccxs}", terminal.BOLD, colour), *_table(layout)]
    return "\n".join([*lines, "", "R is a core in use and . an unused one. For a launcher, choose a --format."])


def _table(layout: Layout) -> List[str]:
    rows = [["Rank", "CCX", *(["GPU", "Adapter"] if layout.ranks[0].gpu else []), "CPUs"]]
    for index, rank in enumerate(layout.ranks):
        gpu = [str(rank.gpu.number), rank.gpu.nic or "none"] if rank.gpu else []
        rows.append([str(index), cpulist.to_text(rank.ccxs), *gpu, cpulist.to_text(rank.cpus)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(["", *map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]


def _request_json(layout: Layout) -> Dict[str, Any]:
    request = layout.request
    return {"cores_per_l3": request.cores_per_l3, "threads_per_rank": layout.threads_per_rank, "smt": request.smt}


def layout_json(layout: Layout) -> Dict[str, Any]:
    return {
        "schema_version": LAYOUT_SCHEMA_VERSION,
        **_request_json(layout),
        "ranks_per": layout.request.ranks_per,
        "cpus": cpulist.to_text(layout.threads),
        "ranks": [_rank_json(index, rank) for index, rank in enumerate(layout.ranks)],
        "warnings": list(layout.warnings),
        **stored.made_up_json(layout.topology),
    }


def _rank_json(index: int, rank: Rank) -> Dict[str, Any]:
    return {
        "rank": index,
        "ccx": rank.ccxs[0],
        "ccxs": list(rank.ccxs),
        "cpus": cpulist.to_text(rank.cpus),
        "threads": rank.threads,
        "gpu": rank.gpu and rank.gpu.number,
        "gpu_address": rank.gpu and rank.gpu.device.address,
        "nic": rank.gpu and rank.gpu.nic,
    }


def label(request: Request) -> str:
    return f"{units.count(request.cores_per_l3 or 0, 'core')} per L3{' with SMT' if request.smt else ''}"


def number(figure: float) -> str:
    return f"{figure:.0f}" if 1e4 <= abs(figure) < 1e10 else f"{figure:.4g}"


def sweep_text(sweep: Sweep, colour: bool) -> str:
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
    name, counts = label(series.layout.request), Counter(series.failures)
    return [terminal.printable(f"{name}: {units.count(runs, 'run')} failed: {why}") for why, runs in counts.items()]


def _conclusion(sweep: Sweep, best: List[Series]) -> List[str]:
    if not best:
        return ["No verdict: a comparison needs at least two layouts with two successful runs each, and none rejected."]
    request = best[0].layout.request
    if len(best) > 1:
        tied = "all layouts" if len(best) == len(sweep.results) else "the layouts marked *"
        summary = f"Tie: the difference between {tied} is within the noise. The smallest is {label(request)}."
    else:
        second = verdict.by_mean(sweep.results, sweep.higher)[1]
        gain = f" by {abs(best[0].mean / second.mean - 1):.1%}" if second.mean else ""
        summary = f"Best: {label(request)}, ahead of {label(second.layout.request)}{gain}."
    threads = f" --threads-per-rank {request.threads_per_rank}" if (request.threads_per_rank or 1) > 1 else ""
    ranks = f" --ranks-per {request.ranks_per}" if request.ranks_per else ""
    options = f"--cores-per-l3 {request.cores_per_l3}{ranks}{threads}{' --smt' if request.smt else ''}"
    return [*terminal.wrap(summary), f"  epyc-tune pin {options}"]


def sweep_json(sweep: Sweep) -> Dict[str, Any]:
    best = verdict.leaders(sweep.results, sweep.higher)
    return {
        "schema_version": SWEEP_SCHEMA_VERSION,
        "command": sweep.command,
        "pattern": sweep.pattern,
        "ranks_per": sweep.results[0].layout.request.ranks_per,
        "better": "higher" if sweep.higher else "lower",
        "verdict": "tie" if len(best) > 1 else "best" if best else "none",
        "best": [_request_json(series.layout) for series in best],
        "layouts": [_series_json(series) for series in sweep.results],
    }


def _series_json(series: Series) -> Dict[str, Any]:
    figures = series.figures
    return {
        **_request_json(series.layout),
        "cpus": cpulist.to_text(series.layout.threads),
        "figures": figures,
        "mean": series.mean if figures else None,
        "stdev": statistics.stdev(figures) if len(figures) > 1 else None,
        "failures": series.failures,
    }
