"""The content of a report, which the text and the HTML page both show."""

import re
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
        causes=[_after_blame(cause) if run.blame else cause for cause in summary.shared_causes(run)],
        culprits=[(_culprit(each, run.started), each.remedy) for each in run.blame.culprits] if run.blame else [],
        notes=_notes(run.blame, run.started) if run.blame else [],
    )


def _after_blame(cause: MergedCause) -> MergedCause:
    return cause._replace(remedy=re.sub(r" ?`--blame`[^.]*\.", "", cause.remedy).strip())


def _culprit(culprit: Culprit, started: str) -> str:
    counts = ((culprit.interrupts, "interrupt"), (culprit.preemptions, "preemption"))
    return (
        f"{who(culprit.process, culprit.thread, culprit.pids, culprit.unit)} {culprit.reason}: "
        f"{' and '.join(summary.counted(*each) for each in counts if each[0])} "
        f"on {cpu_names(frozenset(culprit.cpus))}, {_when(culprit.first, culprit.last, started)}."
    )


def _notes(blame: Blame, started: str) -> List[str]:
    cost = summary.counted(blame.cost_interrupts, "time")
    return [
        *(_sibling(seen, started) for seen in blame.siblings),
        f"Turning tracing on and off interrupted each CPU up to {cost}, before and after the run.",
    ]


def _sibling(seen: Sibling, started: str) -> str:
    tasks = f", with {', '.join(seen.tasks)}" if seen.tasks else ""
    return (
        f"CPU {seen.sibling}, the SMT sibling of CPU {seen.cpu}, was busy for {duration(seen.busy_ns)} "
        f"{_when(seen.first, seen.last, started)}{tasks}. The two share a core: keep one of them idle."
    )


def _when(first: str, last: str, started: str) -> str:
    start, end = summary.time_of_day(first, started), summary.time_of_day(last, started)
    return f"at {start} UTC" if first[:19] == last[:19] else f"from {start} to {end} UTC"
