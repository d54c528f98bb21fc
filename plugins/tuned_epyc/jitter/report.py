"""The content of a report, which the text and the HTML page both show."""

from typing import List, NamedTuple, Optional, Tuple

from tuned_epyc.jitter import summary, watch_summary
from tuned_epyc.jitter.result import Blame, Culprit, Result, Sibling, Watch, who
from tuned_epyc.jitter.summary import MergedCause, Table, cpu_names, duration


class Report(NamedTuple):
    heading: str
    circumstances: str
    cpus: Table
    events: Table
    success: str
    failures: List[str]
    causes: List[MergedCause]
    culprits: List[Tuple[str, str]]  # Each with its remedy.
    notes: List[str]


def of(run: Result, limit_ns: Optional[int]) -> Report:
    if isinstance(run, Watch):
        own = watch_summary.heading(run), watch_summary.cpu_table(run), watch_summary.event_table(run), ""
    else:
        own = summary.heading(run), summary.cpu_table(run), summary.event_table(run), summary.success(run, limit_ns)
    heading, cpus, events, success = own
    return Report(
        heading=heading,
        circumstances=summary.circumstances(run),
        cpus=cpus if run.cpus else [],
        events=events,
        success=success,
        failures=summary.failures(run, limit_ns),
        # With --blame, the culprits' own remedies replace those that point to it.
        causes=[
            c._replace(remedy="") if run.blame and "--blame" in c.remedy else c for c in summary.shared_causes(run)
        ],
        culprits=[(_culprit(culprit), culprit.remedy) for culprit in run.blame.culprits] if run.blame else [],
        notes=_notes(run.blame) if run.blame else [],
    )


def _culprit(culprit: Culprit) -> str:
    counts = ((culprit.interrupts, "interrupt"), (culprit.preemptions, "preemption"))
    return (
        f"{who(culprit.process, culprit.thread, culprit.pids, culprit.unit)} {culprit.reason}: "
        f"{' and '.join(summary.counted(*each) for each in counts if each[0])} "
        f"on {cpu_names(frozenset(culprit.cpus))}, {_when(culprit.first, culprit.last)}."
    )


def _notes(blame: Blame) -> List[str]:
    cost = summary.counted(blame.cost_interrupts, "time")
    return [
        *map(_sibling, blame.siblings),
        f"Turning tracing on and off interrupted each CPU up to {cost}, before and after the run.",
    ]


def _sibling(seen: Sibling) -> str:
    tasks = f", with {', '.join(seen.tasks)}" if seen.tasks else ""
    return (
        f"CPU {seen.sibling}, the SMT sibling of CPU {seen.cpu}, was busy for {duration(seen.busy_ns)} "
        f"{_when(seen.first, seen.last)}{tasks}. The two share a core: keep one of them idle."
    )


def _when(first: str, last: str) -> str:
    start, end = summary.time_of_day(first), summary.time_of_day(last)
    return f"at {start} UTC" if first[:19] == last[:19] else f"from {start} to {end} UTC"
