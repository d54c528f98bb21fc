"""Finds how long each interrupt and preemption lasted, from the later records of its CPU."""

from typing import Dict, Optional

from tuned_epyc.jitter.blame.actors import Recent
from tuned_epyc.jitter.blame.records import VECTORS, Record
from tuned_epyc.jitter.result import LONGEST_NS

# The kernel runs softirqs as it leaves an interrupt. One that starts later than this belongs to a system call.
_SOFTIRQ_NS = 100000


class Lengths:
    """Takes each record as soon as it is read. A record is attributed only later, and by then it has its end."""

    def __init__(self) -> None:
        self._interrupts: Dict[int, Record] = {}  # By CPU: the latest.
        self._preempted: Recent[int, Record] = Recent()  # By tid: the switch since which the task waits.

    def learn(self, record: Record) -> None:
        event, latest = record.event, self._interrupts.get(record.cpu)
        if event in VECTORS or event == "irq_handler_entry":
            self._interrupts[record.cpu] = record
        elif event == "nmi_handler" and record.fields["ns"]:
            record.ends.append(record.at_ns + int(record.fields["ns"]))
        elif event == "sched_switch":
            self._interrupts.pop(record.cpu, None)
            self._resume(int(record.fields["tid"]), record.at_ns)
            if record.tid and record.fields["state"].startswith("R"):
                self._preempted.set(record.tid, record)
        elif event == "sched_migrate_task":
            self._resume(int(record.fields["tid"]), record.at_ns)
        elif latest and event.endswith("_exit"):
            latest.ends.append(record.at_ns)
        elif latest and event == "softirq_entry" and record.at_ns - max(latest.ends, default=0) > _SOFTIRQ_NS:
            del self._interrupts[record.cpu]

    def _resume(self, tid: int, at_ns: int) -> None:
        """A preemption ends when its task is back, or has been taken to another CPU."""
        switch = self._preempted.pop(tid)
        if switch:
            switch.ends.append(at_ns)


def of(record: Record, read_until_ns: int) -> Optional[int]:
    """A preemption that is not over has its length so far. None for an interrupt whose end is not in the trace."""
    ends = record.ends or ([read_until_ns] if record.event == "sched_switch" else [])
    return min(max(ends[-1] - record.at_ns, 0), LONGEST_NS) if ends else None
