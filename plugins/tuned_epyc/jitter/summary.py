"""The sentences and tables that the text report and the HTML report share."""

from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jitter.result import Cause, CpuResult, Run

Table = List[List[str]]

MOST_CAUSES = 20


class MergedCause(NamedTuple):
    """One cause, summed over all CPUs."""

    name: str
    times: int
    total_ns: int
    cpus: CpuSet
    remedy: str


def duration(ns: float) -> str:
    unit, size = next((item for item in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)) if ns >= item[1] * 0.9995), ("ns", 1))
    return f"{_figure(ns / size)} {unit}"


def _figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):.10f}".rstrip("0").rstrip(".")


def _percent(value: float) -> str:
    return _figure(value) + " %"


def heading(run: Run) -> str:
    thresholds = sorted(cpu.threshold_ns for cpu in run.cpus)
    if not thresholds:
        return "No CPU was measured"
    count = sum(cpu.interruptions for cpu in run.cpus)
    low, high = duration(thresholds[0]), duration(thresholds[-1])
    return (
        f"{count:,} interruption{'s' * (count != 1)} of at least "
        f"{low if low == high else f'{low} to {high}'} on {cpu_names(frozenset(cpu.cpu for cpu in run.cpus))} "
        f"in {duration(run.duration_ns)}{', stopped early' * run.stopped_early}"
    )


def circumstances(run: Run) -> str:
    profile = run.profile or "no epyc profile"
    return f"{run.hostname}, Linux {run.kernel}, {profile}{', SCHED_FIFO' * run.fifo}, {run.started}"


def cpu_names(cpus: CpuSet) -> str:
    return f"CPU{'s' * (len(cpus) > 1)} {cpulist.to_text(cpus)}"


def cpu_table(run: Run) -> Table:
    return [
        ["CPU", "Count", "Per second", "Median", "99 %", "99.9 %", "Longest", "Total", "Lost"],
        *map(_row, run.cpus),
    ]


def _row(cpu: CpuResult) -> List[str]:
    lengths = (cpu.median_ns, cpu.p99_ns, cpu.p999_ns, cpu.max_ns, cpu.total_ns)
    shown = [duration(ns) if cpu.interruptions else "-" for ns in lengths]
    return [str(cpu.cpu), f"{cpu.interruptions:,}", _figure(cpu.per_second), *shown, _percent(cpu.lost_percent)]


def event_table(run: Run) -> Table:
    rows = [[str(c.cpu), f"{e.at_ns / 1e9:.9f}", str(e.length_ns)] for c in run.cpus for e in c.events]
    return [["CPU", "At (s)", "Length (ns)"], *rows] if rows else []


def shared_causes(run: Run) -> List[MergedCause]:
    """Merges equal causes across CPUs, and sorts the most frequent first."""
    groups: Dict[Tuple[str, str], List[Tuple[int, Cause]]] = {}
    for cpu in run.cpus:
        for cause in cpu.causes:
            groups.setdefault((cause.name, cause.remedy), []).append((cpu.cpu, cause))
    merged = [
        MergedCause(
            name,
            sum(cause.times for _, cause in group),
            sum(cause.total_ns or 0 for _, cause in group),
            frozenset(cpu for cpu, _ in group),
            remedy,
        )
        for (name, remedy), group in groups.items()
    ]
    return sorted(merged, key=lambda cause: (-cause.times, cause.name))


def comparison(before: Run, after: Run) -> Table:
    """Compares rates per CPU and second, since the runs may differ in duration and in their number of CPUs."""
    measures: List[Tuple[str, Callable[[Run], float], Callable[[float], str]]] = [
        ("Longest", lambda run: run.max_ns, duration),
        ("99th percentile, worst CPU", lambda run: max((cpu.p99_ns for cpu in run.cpus), default=0), duration),
        ("Time lost", lambda run: _rate(run, sum(cpu.total_ns for cpu in run.cpus)) / 1e7, _percent),
        ("Interruptions a second on a CPU", lambda run: _rate(run, sum(c.interruptions for c in run.cpus)), _figure),
    ]
    rows = [_compared(name, value(before), value(after), show) for name, value, show in measures]
    old, new = _cause_rates(before), _cause_rates(after)
    names = sorted({*old, *new}, key=lambda name: (-max(old.get(name, 0), new.get(name, 0)), name))
    rows += [_compared("  " + name, old.get(name, 0), new.get(name, 0), _figure) for name in names[:MOST_CAUSES]]
    return [["", "Before", "After", "Change"], *rows]


def _rate(run: Run, count: int) -> float:
    return count * 1e9 / max(sum(cpu.duration_ns for cpu in run.cpus), 1)


def _cause_rates(run: Run) -> Dict[str, float]:
    rates: Dict[str, float] = {}
    for cause in shared_causes(run):
        rates[cause.name] = rates.get(cause.name, 0) + _rate(run, cause.times)
    return rates


def _compared(name: str, before: float, after: float, show: Callable[[float], str]) -> List[str]:
    if before and after:
        change = f"{_figure(after / before)} times" if after >= 10 * before else f"{(after / before - 1) * 100:+.1f} %"
    else:
        change = "gone" if before else "new" if after else "same"
    return [name, show(before), show(after), change]


def mismatches(before: Run, after: Run) -> List[str]:
    old, new = (max((cpu.threshold_ns for cpu in run.cpus), default=0) for run in (before, after))
    if max(old, new) <= 1.1 * min(old, new):
        return []
    return [f"The runs have different thresholds, {duration(old)} and {duration(new)}: their counts do not compare."]


def failures(run: Run, limit_ns: Optional[int]) -> List[str]:
    """Why the run fails; empty if it passes."""
    reasons: Dict[str, List[int]] = {}
    for cpu, reason in run.unmeasured:
        reasons.setdefault(reason, []).append(cpu)
    lines = [f"{cpu_names(frozenset(cpus))} could not be measured: {reason}." for reason, cpus in reasons.items()]
    if limit_ns is not None and run.max_ns > limit_ns:
        over = cpu_names(frozenset(cpu.cpu for cpu in run.cpus if cpu.max_ns > limit_ns))
        lines.append(
            f"The longest gap is {duration(run.max_ns)}; the limit of {duration(limit_ns)} is exceeded on {over}."
        )
    return lines


def success(run: Run, limit_ns: Optional[int]) -> str:
    within = "" if limit_ns is None else f", within the limit of {duration(limit_ns)}"
    return f"The longest gap is {duration(run.max_ns)}{within}." if run.max_ns else f"No gap was seen{within}."
