"""A watch as Prometheus metrics."""

import contextlib
import os
from collections import Counter
from typing import Dict, List, Tuple

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock, counters, preflight
from tuned_epyc.jitter.recorder import store
from tuned_epyc.jitter.residents import Residents
from tuned_epyc.jitter.result import Watch
from tuned_epyc.render.metrics import Sample, family

_MOST_CULPRITS = 200


def report(host: Host, watch: Watch) -> str:
    """The totals are the kernel's own counts since boot, so nothing is missed between two runs of the timer."""
    labels = {cpu.cpu: {"cpu": str(cpu.cpu), "workload": cpu.workload or ""} for cpu in watch.cpus}
    irqs, softirqs = counters.read(host)
    # A sum over threads would fall when a thread ends, and Prometheus would take that for a restart of the count.
    threads: List[Sample] = [
        ({**labels[cpu], "thread": task.name, "tid": str(task.tid)}, count)
        for task, cpu, count in Residents(host, frozenset(labels), preflight.isolated(host)).readings()
        if cpu in labels
    ]
    families: List[Tuple[str, str, str, List[Sample]]] = [
        ("interrupts_total", "counter", "Interrupts since boot.", _totals(irqs, labels)),
        ("softirqs_total", "counter", "Softirqs since boot.", _totals(softirqs, labels)),
        ("preemptions_total", "counter", "Preemptions of a pinned thread since it started.", threads),
        ("watch_seconds", "gauge", "The length of this watch.", [({}, watch.duration_ns / 1e9)]),
    ]
    for name in ("interrupts", "softirqs", "preemptions"):
        samples: List[Sample] = [(labels[cpu.cpu], getattr(cpu, name)) for cpu in watch.cpus]
        families.append((f"watch_{name}", "gauge", f"{name.capitalize()} during this watch.", samples))
    if watch.blame:
        blamed: Dict[Tuple[str, str, str], int] = Counter()
        for culprit in watch.blame.culprits:
            blamed[culprit.process, culprit.unit, culprit.id] += culprit.interrupts
        samples = [(dict(zip(("process", "unit", "reason"), key)), count) for key, count in blamed.items()]
        families.append(("watch_blamed_interrupts", "gauge", "Interrupts during this watch, by culprit.", samples))
    families += _recorded(host) if os.access(host.path(store.PATH), os.R_OK) else []
    return "\n".join(family(f"epyc_jitter_{name}", kind, meaning, samples) for name, kind, meaning, samples in families)


def _recorded(host: Host) -> List[Tuple[str, str, str, List[Sample]]]:
    totals: List[store.Total] = []
    until_ns = 0  # A record that cannot be read reaches no time, and must not stop the other metrics.
    with contextlib.suppress(UserError), store.for_reading(host) as saved:
        totals, until_ns = saved.totals(clock.time_of_day() - 86400 * clock.SECOND), saved.recorded_until()
    shown, labels = totals[:_MOST_CULPRITS], ("workload", "process", "unit", "reason")
    interrupts: List[Sample] = [(dict(zip(labels, each[:4])), each.interrupts) for each in shown]
    preemptions: List[Sample] = [(dict(zip(labels, each[:4])), each.preemptions) for each in shown]
    return [
        ("recorded_interrupts_total", "counter", "Recorded interrupts, by culprit.", interrupts),
        ("recorded_preemptions_total", "counter", "Recorded preemptions, by culprit.", preemptions),
        ("recorded_culprits_left_out", "gauge", "The last day's further culprits.", [({}, len(totals) - len(shown))]),
        ("recorded_until_seconds", "gauge", "The time up to which the record reaches.", [({}, until_ns / 1e9)]),
    ]


def _totals(counts: counters.Counters, labels: Dict[int, Dict[str, str]]) -> List[Sample]:
    """Each interrupt counts once, so the sources can be summed."""
    return [
        ({**labels[cpu], "source": source}, count)
        for cpu in sorted(labels.keys() & counts.columns.keys())
        for source, count in counts.on(cpu).items()
        if count and source not in (*counters.COUNTED_TWICE, "PMI")
    ]
