"""Compares two runs, or two watches, in rates per CPU and second: they may differ in length and in their CPUs."""

from typing import Callable, Dict, List, Tuple

from tuned_epyc.jitter.result import Result, Run, Watch
from tuned_epyc.jitter.summary import MOST_CAUSES, Table, duration, figure, percent, shared_causes

_Measure = Tuple[str, float, Callable[[float], str]]


def table(before: Result, after: Result) -> Table:
    rows = [_row(name, old, new, show) for (name, old, show), (_, new, _) in zip(_measures(before), _measures(after))]
    old, new = _cause_rates(before), _cause_rates(after)
    names = sorted({*old, *new}, key=lambda name: (-max(old.get(name, 0), new.get(name, 0)), name))
    rows += [_row("  " + name, old.get(name, 0), new.get(name, 0), figure) for name in names[:MOST_CAUSES]]
    return [["", "Before", "After", "Change"], *rows]


def _measures(run: Result) -> List[_Measure]:
    if isinstance(run, Watch):
        return [
            (f"{name.capitalize()} a second on a CPU", _rate(run, sum(getattr(cpu, name) for cpu in run.cpus)), figure)
            for name in ("softirqs", "preemptions", "interrupts")
        ]
    return [
        ("Longest", run.max_ns, duration),
        ("99th percentile, worst CPU", max((cpu.p99_ns for cpu in run.cpus), default=0), duration),
        ("Time lost", _rate(run, sum(cpu.total_ns for cpu in run.cpus)) / 1e7, percent),
        ("Interruptions a second on a CPU", _rate(run, sum(cpu.interruptions for cpu in run.cpus)), figure),
    ]


def _rate(run: Result, count: int) -> float:
    cpu_ns = run.duration_ns * len(run.cpus) if isinstance(run, Watch) else sum(cpu.duration_ns for cpu in run.cpus)
    return count * 1e9 / max(cpu_ns, 1)


def _cause_rates(run: Result) -> Dict[str, float]:
    rates: Dict[str, float] = {}
    for cause in shared_causes(run):
        rates[cause.name] = rates.get(cause.name, 0) + _rate(run, cause.times)
    return rates


def _row(name: str, before: float, after: float, show: Callable[[float], str]) -> List[str]:
    if before and after:
        change = f"{figure(after / before)} times" if after >= 10 * before else f"{(after / before - 1) * 100:+.1f} %"
    else:
        change = "gone" if before else "new" if after else "same"
    return [name, show(before), show(after), change]


def mismatches(before: Result, after: Result) -> List[str]:
    if not (isinstance(before, Run) and isinstance(after, Run)):
        return []
    old, new = (max((cpu.threshold_ns for cpu in run.cpus), default=0) for run in (before, after))
    if max(old, new) <= 1.1 * min(old, new):
        return []
    return [f"The runs have different thresholds, {duration(old)} and {duration(new)}: their counts do not compare."]
