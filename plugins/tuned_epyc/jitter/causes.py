"""Turns what the kernel counted on a CPU into causes, each with its remedy."""

import re
from typing import Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc.jitter import counters, remedies
from tuned_epyc.jitter.facts import Facts
from tuned_epyc.jitter.result import Cause, CauseKind
from tuned_epyc.jitter.switches import Visits


class Evidence(NamedTuple):
    seconds: float
    interruptions: Optional[int]  # The gaps that the sampler saw. None for a watch.
    irqs: Dict[str, int]
    descriptions: Dict[str, str]  # The description in /proc/interrupts of each row in irqs.
    softirqs: Dict[str, int]
    tasks: Dict[str, Visits]
    preemptions: int
    facts: Facts


# Timer interrupts per second. The slowest tick runs at 100 Hz, and the fair server's timer at 1 Hz or more.
_TICK_RATE, _RARE_RATE = 20, 0.5

_NAMES = {
    "LOC": "local timer",
    "CAL": "function call from another CPU",
    "TLB": "TLB shootdown",
    "RES": "rescheduling request",
    "IWI": "IRQ work",
    "NMI": "non-maskable interrupt",
    "PMI": "performance counter",
    "MCP": "machine check poll",
    "MCE": "machine check",
    "THR": "error threshold",
    "DFR": "deferred error",
    "TRM": "thermal event",
    "HYP": "hypervisor callback",
}


def without_double_count(irqs: Dict[str, int]) -> Dict[str, int]:
    """The kernel counts a TLB shootdown under CAL too. This subtracts it there, since it has a remedy of its own."""
    counts = {**irqs, "CAL": irqs.get("CAL", 0) - irqs.get("TLB", 0)}
    return {row: count for row, count in counts.items() if count > 0}


def explain(seen: Evidence) -> List[Cause]:
    causes = [_irq(row, count, seen) for row, count in without_double_count(seen.irqs).items()]
    for name, (times, total_ns, kind) in seen.tasks.items():
        remedy = remedies.task(name, kind, seen.facts)
        causes.append(Cause(CauseKind.TASK, name, f"task {name}", times, total_ns, remedy))
    if seen.preemptions and not seen.tasks:
        causes.append(Cause(CauseKind.TASK, "", "tasks, not named", seen.preemptions, None, "`--blame` names them."))
    for row, count in seen.softirqs.items():
        causes.append(Cause(CauseKind.SOFTIRQ, row, f"softirq {row}", count, None, remedies.softirq(row, seen.facts)))
    # A softirq or task gets the CPU only after an interrupt, so only interrupts count as explaining a gap.
    left = (seen.interruptions or 0) - counters.total(seen.irqs)
    if left > 0:
        name = "unexplained (firmware or hypervisor)"
        causes.append(Cause(CauseKind.UNEXPLAINED, "", name, left, None, remedies.FIRMWARE))
    return sorted(causes, key=lambda cause: (-cause.times, cause.name))


def _irq(row: str, count: int, seen: Evidence) -> Cause:
    if row != "LOC":
        name, remedy = irq_name(row, seen.descriptions[row]), remedies.irq(row, seen.facts)
    elif not seen.facts.tickless:
        name, remedy = "local timer: the tick", remedies.tick(seen.facts)
    else:
        name, remedy = _tickless_timer(count / max(seen.seconds, 1e-9), seen)
        remedy = remedies.fair_server(seen.facts) + remedy
    return Cause(CauseKind.IRQ, row, name, count, None, remedy)


def irq_name(row: str, description: str) -> str:
    if not row.isdigit():
        return _NAMES.get(row, description or row)
    # In /proc/interrupts, the interrupt chip and the trigger type come before the device's name.
    return f"IRQ {row} ({re.split(r'-(?:edge|fasteoi|level) ', description, maxsplit=1)[-1]})"


def _tickless_timer(rate: float, seen: Evidence) -> Tuple[str, str]:
    """The name and the remedy of the timer's interrupts on a CPU whose tick should be stopped."""
    if rate < _RARE_RATE:
        return "local timer: rare", remedies.rare_timer(seen.facts, seen.irqs)
    if seen.interruptions is None:
        return "local timer", remedies.OWN_TIMERS
    if rate >= _TICK_RATE:
        return "local timer: the tick was restarted", remedies.RESTARTED_TICK
    return "local timer", remedies.WHOSE_TIMER
