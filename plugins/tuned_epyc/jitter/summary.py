"""The sentences and tables of a spinning run, and the wording that a watch shares with it."""

from typing import Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jitter.result import Cause, CpuResult, Result, Run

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
    return f"{figure(ns / size)} {unit}"


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):.10f}".rstrip("0").rstrip(".")


def percent(value: float) -> str:
    return figure(value) + " %"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def time_of_day(time: str, started: str) -> str:
    """To the second. The date is left out on the day when the run started."""
    day, _, rest = time.partition("T")
    return rest[:8] if started.startswith(day) else f"{day} {rest[:8]}"


def heading(run: Run) -> str:
    thresholds = sorted(cpu.threshold_ns for cpu in run.cpus)
    if not thresholds:
        return "No CPU was measured"
    count = sum(cpu.interruptions for cpu in run.cpus)
    low, high = duration(thresholds[0]), duration(thresholds[-1])
    return (
        f"{counted(count, 'interruption')} of at least "
        f"{low if low == high else f'{low} to {high}'} on {cpu_names(frozenset(cpu.cpu for cpu in run.cpus))} "
        f"in {duration(run.duration_ns)}{', stopped early' * run.stopped_early}"
    )


def circumstances(run: Result) -> str:
    profile = run.profile or "no epyc profile"
    policy = ", SCHED_FIFO" if isinstance(run, Run) and run.fifo else ""
    return f"{run.hostname}, Linux {run.kernel}, {profile}{policy}, {run.started}"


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
    return [str(cpu.cpu), f"{cpu.interruptions:,}", figure(cpu.per_second), *shown, percent(cpu.lost_percent)]


def event_table(run: Run) -> Table:
    """Leaves out the columns that are empty: the cause without --blame, and the time in a run saved by 1.3.0."""
    rows = [[str(c.cpu), f"{e.at_ns / 1e9:.9f}", str(e.length_ns), e.time, e.cause] for c in run.cpus for e in c.events]
    width = sum(map(any, zip(*rows)))
    return [row[:width] for row in [["CPU", "At (s)", "Length (ns)", "Time", "Cause"], *rows]] if rows else []


def shared_causes(run: Result) -> List[MergedCause]:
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


def failures(run: Result, limit_ns: Optional[int]) -> List[str]:
    """Why the run fails; empty if it passes."""
    reasons: Dict[str, List[int]] = {}
    for cpu, reason in run.unmeasured:
        reasons.setdefault(reason, []).append(cpu)
    lines = [f"{cpu_names(frozenset(cpus))} could not be measured: {reason}." for reason, cpus in reasons.items()]
    if isinstance(run, Run) and limit_ns is not None and run.max_ns > limit_ns:
        over = cpu_names(frozenset(cpu.cpu for cpu in run.cpus if cpu.max_ns > limit_ns))
        lines.append(
            f"The longest gap is {duration(run.max_ns)}; the limit of {duration(limit_ns)} is exceeded on {over}."
        )
    return lines


def success(run: Run, limit_ns: Optional[int]) -> str:
    within = "" if limit_ns is None else f", within the limit of {duration(limit_ns)}"
    return f"The longest gap is {duration(run.max_ns)}{within}." if run.max_ns else f"No gap was seen{within}."
