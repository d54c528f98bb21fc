"""Turns what the kernel counted on a CPU into causes, each with its remedy."""

import re
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.jitter import counters, remedies
from tuned_epyc.jitter.facts import Facts
from tuned_epyc.jitter.result import IRQ, SOFTIRQ, TASK, UNEXPLAINED, Cause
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


def apart(irqs: Dict[str, int]) -> Dict[str, int]:
    """The kernel counts a TLB shootdown under CAL too. This subtracts it there, since it has a remedy of its own."""
    counts = {**irqs, "CAL": irqs.get("CAL", 0) - irqs.get("TLB", 0)}
    return {row: count for row, count in counts.items() if count > 0}


def explain(seen: Evidence) -> List[Cause]:
    causes = [_irq(row, count, seen) for row, count in apart(seen.irqs).items()]
    causes += _tasks(seen)
    causes += [
        Cause(SOFTIRQ, row, f"softirq {row}", count, None, remedies.softirq(row, seen.facts))
        for row, count in seen.softirqs.items()
    ]
    # A softirq or task gets the CPU only after an interrupt, so only interrupts count as explaining a gap.
    left = (seen.interruptions or 0) - counters.total(seen.irqs)
    if left > 0:
        causes.append(Cause(UNEXPLAINED, "", "unexplained (firmware or hypervisor)", left, None, remedies.FIRMWARE))
    return sorted(causes, key=lambda cause: (-cause.times, cause.name))


def _irq(row: str, count: int, seen: Evidence) -> Cause:
    if row == "LOC":
        return _timer(count, seen)
    return Cause(IRQ, row, irq_name(row, seen.descriptions[row]), count, None, remedies.irq(row, seen.facts))


def irq_name(row: str, description: str) -> str:
    if not row.isdigit():
        return _NAMES.get(row, description or row)
    # In /proc/interrupts, the interrupt chip and the trigger type come before the device's name.
    return f"IRQ {row} ({re.split(r'-(?:edge|fasteoi|level) ', description, maxsplit=1)[-1]})"


def _timer(count: int, seen: Evidence) -> Cause:
    rate = count / max(seen.seconds, 1e-9)
    if not seen.facts.tickless:
        name, remedy = "local timer: the tick", remedies.tick(seen.facts)
    elif seen.interruptions is None and rate >= _RARE_RATE:
        name, remedy = "local timer", remedies.timer(seen.facts, remedies.OWN_TIMERS)
    elif rate >= _TICK_RATE:
        name, remedy = "local timer: the tick was restarted", remedies.timer(seen.facts, remedies.RESTARTED_TICK)
    elif rate >= _RARE_RATE:
        name, remedy = "local timer", remedies.timer(seen.facts, "`--blame` shows whose timer it is.")
    else:
        name, remedy = "local timer: rare", remedies.timer(seen.facts, remedies.rare_timer(seen.facts, seen.irqs))
    return Cause(IRQ, "LOC", name, count, None, remedy)


def _tasks(seen: Evidence) -> List[Cause]:
    if seen.preemptions and not seen.tasks:
        return [Cause(TASK, "", "tasks, not named", seen.preemptions, None, "`--blame` names them.")]
    return [
        Cause(TASK, name, f"task {name}", times, total_ns, remedies.task(name, kind, seen.facts))
        for name, (times, total_ns, kind) in seen.tasks.items()
    ]
