"""What a report says of a run or a watch. The text and the HTML page both show these sentences and tables."""

import re
from typing import AbstractSet, Callable, Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.jitter.result import (
    LONGEST_NS,
    Blame,
    Cause,
    CpuResult,
    Culprit,
    Gap,
    Mode,
    Result,
    Run,
    Sibling,
    Watch,
    WatchedCpu,
    WatchEvent,
    who,
)
from tuned_epyc.render.terminal import Table

MOST_CAUSES = 20


class _Measure(NamedTuple):
    name: str
    value: float
    show: Callable[[float], str]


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
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def time_of_day(time: str, started: str) -> str:
    """To the second. The date is left out on the day when the run started."""
    day, _, rest = time.partition("T")
    return rest[:8] if started.startswith(day) else f"{day} {rest[:8]}"


def zone(time: str) -> str:
    """All times of one result are in one zone."""
    return "UTC" + (time[-6:] if re.search(r"[+-]\d\d:\d\d$", time) else "").replace("+00:00", "")


def length(ns: Optional[int]) -> str:
    """A trace has whole microseconds."""
    if ns is None:
        return "-"
    return f"{duration(ns)} or more" if ns >= LONGEST_NS else duration(ns) if ns else "under 1 µs"


def cpu_names(cpus: AbstractSet[int]) -> str:
    return f"{'CPUs' if len(cpus) > 1 else 'CPU'} {cpulist.to_text(cpus)}"


def heading(run: Result) -> str:
    if not run.cpus:
        return "No CPU was " + {Mode.SPIN: "measured", Mode.WATCH: "watched", Mode.RECORD: "recorded"}[run.mode]
    early = ", stopped early" if run.stopped_early else ", not all of it recorded" if _gaps(run) else ""
    return f"{_findings(run)} on {cpu_names({cpu.cpu for cpu in run.cpus})} in {duration(run.duration_ns)}{early}"


def _gaps(run: Result) -> List[Gap]:
    return run.gaps if isinstance(run, Watch) else []


def _nouns(run: Watch) -> List[str]:
    """The recorder counts a softirq as a part of its interrupt."""
    return ["interrupt", "preemption"] if run.mode == Mode.RECORD else ["interrupt", "softirq", "preemption"]


def _findings(run: Result) -> str:
    if isinstance(run, Watch):
        *others, last = (counted(_total(run, noun + "s"), noun) for noun in _nouns(run))
        return f"{', '.join(others)} and {last}"
    low, high = (duration(pick(cpu.threshold_ns for cpu in run.cpus)) for pick in (min, max))
    threshold = low if low == high else f"{low} to {high}"
    return f"{counted(_total(run, 'interruptions'), 'interruption')} of at least {threshold}"


def _total(run: Result, field: str) -> int:
    return sum(getattr(cpu, field) for cpu in run.cpus)


def circumstances(run: Result) -> str:
    profile = run.profile or "no epyc profile"
    policy = ", SCHED_FIFO" if isinstance(run, Run) and run.fifo else ""
    return f"{run.hostname}, Linux {run.kernel}, {profile}{policy}, {run.started}"


def cpu_table(run: Result) -> Table:
    if isinstance(run, Watch):
        counts, ends = [noun.capitalize() + "s" for noun in _nouns(run)], ("First", "Last")
        longest = ["Longest"] if run.blame else []
        titles = ["CPU", "Workload", *counts, *longest, *(f"{end} ({zone(run.started)})" for end in ends)]
        return [titles, *(_watched_row(cpu, run) for cpu in run.cpus)]
    titles = ["CPU", "Count", "Per second", "Median", "99 %", "99.9 %", "Longest", "Total", "Lost"]
    return [titles, *map(_measured_row, run.cpus)]


def _watched_row(cpu: WatchedCpu, run: Watch) -> List[str]:
    counts = [f"{getattr(cpu, noun + 's'):,}" for noun in _nouns(run)]
    longest = [length(cpu.longest.length_ns if cpu.longest else None)] if run.blame else []
    times = [time_of_day(time, run.started) if time else "-" for time in (cpu.first, cpu.last)]
    return [str(cpu.cpu), cpu.workload or "-", *counts, *longest, *times]


def _measured_row(cpu: CpuResult) -> List[str]:
    lengths = (cpu.median_ns, cpu.p99_ns, cpu.p999_ns, cpu.max_ns, cpu.total_ns)
    shown = [duration(ns) if cpu.interruptions else "-" for ns in lengths]
    return [str(cpu.cpu), f"{cpu.interruptions:,}", figure(cpu.per_second), *shown, percent(cpu.lost_percent)]


def event_table(run: Result) -> Table:
    if isinstance(run, Watch):
        events = sorted(((cpu.cpu, event) for cpu in run.cpus for event in cpu.events), key=lambda each: each[1].time)
        rows = [["CPU", "Time", "Count", "Length", "Cause"]]
        rows += [[str(cpu), e.time, f"{e.times:,}", length(e.length_ns), _cause(e, run.started)] for cpu, e in events]
        return rows if run.blame else [row[:3] + row[4:] for row in rows]
    rows = [[str(c.cpu), f"{e.at_ns / 1e9:.9f}", str(e.length_ns), e.time, e.cause] for c in run.cpus for e in c.events]
    # Empty columns are left out: there is no cause without --blame, and no time in a run saved by 1.3.0.
    width = sum(map(any, zip(*rows)))
    return [row[:width] for row in [["CPU", "At (s)", "Length (ns)", "Time", "Cause"], *rows]]


def _cause(event: WatchEvent, started: str) -> str:
    if event.last is None:
        return event.cause
    return f"{event.cause}; summed until {time_of_day(event.last, started)}, and this is the longest"


def event_caption(run: Result) -> str:
    if isinstance(run, Watch):
        left = _total(run, "events_left_out")
    else:
        left = sum(cpu.interruptions - len(cpu.events) for cpu in run.cpus if cpu.events)
    return f"The list leaves out {counted(left, 'later event')}. Raise --events to see more." if left > 0 else ""


def cause_table(run: Result) -> Table:
    """Sums equal causes over the CPUs, and puts the most frequent first."""
    groups: Dict[Tuple[str, str], List[Tuple[int, Cause]]] = {}
    for cpu in run.cpus:
        for cause in cpu.causes:
            groups.setdefault((cause.name, cause.remedy), []).append((cpu.cpu, cause))
    times = {key: sum(cause.times for _, cause in group) for key, group in groups.items()}
    rows = [["Cause", "Count", "Time", "Where", "Remedy"]]
    for name, remedy in sorted(groups, key=lambda key: (-times[key], key[0])):
        total_ns = sum(cause.total_ns or 0 for _, cause in groups[name, remedy])
        where = cpu_names(frozenset(cpu for cpu, _ in groups[name, remedy]))
        # A run that used --blame needs no advice to use it.
        advice = re.sub(r" ?`--blame`[^.]*\.", "", remedy).strip() if run.blame else remedy
        rows.append([name, f"{times[name, remedy]:,}", duration(total_ns) if total_ns else "", where, advice])
    return rows


def culprit_table(run: Result) -> Table:
    culprits = run.blame.culprits if run.blame else []
    return [["Culprit", "Remedy"], *([_culprit(each, run.started), each.remedy] for each in culprits)]


def _culprit(culprit: Culprit, started: str) -> str:
    counts = {"interrupt": culprit.interrupts, "preemption": culprit.preemptions}
    return (
        f"{who(culprit.process, culprit.thread, culprit.pids, culprit.unit, culprit.more_pids)} "
        f"{culprit.reason}: "
        f"{' and '.join(counted(count, noun) for noun, count in counts.items() if count)} "
        f"on {cpu_names(frozenset(culprit.cpus))}, {_when(culprit.first, culprit.last, started)}."
    )


def blame_captions(run: Result) -> List[str]:
    """The sentences under the culprits: which SMT siblings were busy, and what tracing cost."""
    if not run.blame or run.mode == Mode.RECORD:
        return []
    times = counted(run.blame.cost_interrupts, "time")
    cost = f"Turning tracing on and off interrupted each CPU up to {times}, before and after the run."
    return [*(_sibling(seen, run.started) for seen in run.blame.siblings), cost]


def _sibling(seen: Sibling, started: str) -> str:
    tasks = f", with {', '.join(seen.tasks)}" if seen.tasks else ""
    return (
        f"CPU {seen.sibling}, the SMT sibling of CPU {seen.cpu}, was busy for {duration(seen.busy_ns)} "
        f"{_when(seen.first, seen.last, started)}{tasks}. The two share a core: keep one of them idle."
    )


def _when(first: str, last: str, started: str) -> str:
    start, end = time_of_day(first, started), time_of_day(last, started)
    return f"at {start} {zone(first)}" if first[:19] == last[:19] else f"from {start} to {end} {zone(first)}"


def failures(run: Result, limit_ns: Optional[int]) -> List[str]:
    """Why the run fails; empty if it passes."""
    reasons: Dict[str, List[int]] = {}
    for cpu, reason in run.unmeasured:
        reasons.setdefault(reason, []).append(cpu)
    lines = [f"{cpu_names(frozenset(cpus))} could not be measured: {reason}." for reason, cpus in reasons.items()]
    lines += map(_gap, _gaps(run))
    over = {cpu.cpu for cpu in run.cpus if limit_ns is not None and cpu.max_ns > limit_ns}
    if limit_ns is not None and over:
        lines.append(f"{_longest(run)}; the limit of {duration(limit_ns)} is exceeded on {cpu_names(over)}.")
    elif limit_ns is not None and run.mode == Mode.WATCH and run.blame and _is_partial(run.blame):
        lines.append(f"A part of the trace is missing, so the limit of {duration(limit_ns)} may have been exceeded.")
    return lines


def _is_partial(blame: Blame) -> bool:
    return bool(blame.lost_records or blame.unparsed_lines)


def _gap(gap: Gap) -> str:
    where = "" if gap.cpus is None else " on " + cpu_names(set(gap.cpus))
    what = f"the trace lost {counted(gap.lost_records, 'record')}" if gap.lost_records else "nothing was recorded"
    return f"From {gap.since} to {gap.until}, {what}{where}."


def _longest(run: Result) -> str:
    if isinstance(run, Run):
        return f"The longest gap is {duration(run.max_ns)}" if run.max_ns else "No gap was seen"
    timed = [(cpu.cpu, cpu.longest) for cpu in run.cpus if cpu.longest]
    if not timed:
        return "No interruption was timed"
    cpu, event = max(timed, key=lambda each: each[1].length_ns or 0)
    when = f"from {event.time} to {event.last}" if event.last else f"at {event.time}"
    return f"The longest interruption is {length(event.length_ns)}, on CPU {cpu} {when}, when {event.cause}"


def success(run: Result, limit_ns: Optional[int]) -> str:
    """The last sentence of a run that passes. A watch without a trace sees no lengths, and so has none."""
    if isinstance(run, Watch) and not run.blame:
        return ""
    return _longest(run) + ("." if limit_ns is None else f", within the limit of {duration(limit_ns)}.")


def comparison(before: Result, after: Result) -> Table:
    """Compares rates per CPU and second, because the two may differ in length and in their CPUs."""
    rows = [_change(old.name, old.value, new.value, old.show) for old, new in zip(_measures(before), _measures(after))]
    old, new = _cause_rates(before), _cause_rates(after)
    names = sorted({*old, *new}, key=lambda name: (-max(old.get(name, 0), new.get(name, 0)), name))
    rows += [_change("  " + name, old.get(name, 0), new.get(name, 0), figure) for name in names[:MOST_CAUSES]]
    if len(names) > MOST_CAUSES:
        rows.append([f"  and {counted(len(names) - MOST_CAUSES, 'rarer cause')}", "", "", ""])
    return [["", "Before", "After", "Change"], *rows]


def _measures(run: Result) -> List[_Measure]:
    if isinstance(run, Watch):
        names = ("softirqs", "preemptions", "interrupts")
        return [_Measure(f"{n.capitalize()} a second on a CPU", _rate(run, _total(run, n)), figure) for n in names]
    return [
        _Measure("Longest", run.max_ns, duration),
        _Measure("99th percentile, worst CPU", max((cpu.p99_ns for cpu in run.cpus), default=0), duration),
        _Measure("Time lost", _rate(run, _total(run, "total_ns")) / 1e7, percent),
        _Measure("Interruptions a second on a CPU", _rate(run, _total(run, "interruptions")), figure),
    ]


def _rate(run: Result, count: int) -> float:
    cpu_ns = run.duration_ns * len(run.cpus) if isinstance(run, Watch) else _total(run, "duration_ns")
    return count * 1e9 / max(cpu_ns, 1)


def _cause_rates(run: Result) -> Dict[str, float]:
    counts: Dict[str, int] = {}
    for cause in (cause for cpu in run.cpus for cause in cpu.causes):
        counts[cause.name] = counts.get(cause.name, 0) + cause.times
    return {name: _rate(run, count) for name, count in counts.items()}


def _change(name: str, before: float, after: float, show: Callable[[float], str]) -> List[str]:
    if before and after:
        change = f"{figure(after / before)} times" if after >= 10 * before else f"{(after / before - 1) * 100:+.1f} %"
    else:
        change = "gone" if before else "new" if after else "same"
    return [name, show(before), show(after), change]


def comparison_warnings(before: Optional[Result], after: Result) -> Warnings:
    if isinstance(before, Run) and isinstance(after, Run):
        old, new = (max((cpu.threshold_ns for cpu in run.cpus), default=0) for run in (before, after))
        if max(old, new) > 1.1 * min(old, new):
            thresholds = f"{duration(old)} and {duration(new)}"
            return Warnings(f"The runs have different thresholds, {thresholds}: their counts do not compare.")
    return NO_WARNINGS
