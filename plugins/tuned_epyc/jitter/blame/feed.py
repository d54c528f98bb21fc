"""Reads the trace bit by bit, and tells a listener of each interruption."""

import math
from typing import Dict

from tuned_epyc.errors import Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock
from tuned_epyc.jitter.blame.actors import Actors
from tuned_epyc.jitter.blame.attribution import Attributor, Listener, MeasuredTasks
from tuned_epyc.jitter.blame.instance import Instance
from tuned_epyc.jitter.blame.lengths import Lengths
from tuned_epyc.jitter.blame.records import Reader
from tuned_epyc.jitter.facts import Facts

# How often to call read(). The sooner we look, the more culprits are still alive.
STEP_S = 0.1
# A record is attributed this long after its time. By then a new task or module has shown its name in the trace.
_DELAY_NS = clock.SECOND
# The records that explain an interrupt follow it within this time.
_SETTLE_NS = clock.SECOND // 10
_MOST_BYTES = 1 << 19

_CANNOT_TELL = {
    "ipi_send_cpu": "who sent a function call or a TLB shootdown, or who queued delayed work (Linux 6.4 can)",
    "local_timer_entry": "when the CPU's timer or another CPU interrupted",
    "tick_stop": "what kept the tick running",
}


class Feed:
    def __init__(self, host: Host, trace: Instance, measured: MeasuredTasks, listener: Listener) -> None:
        self._trace, self._reader, self._actors, self._lengths = trace, Reader(), Actors(host), Lengths()
        self._attributor = Attributor(self._actors, measured, "ipi_send_cpu" in trace.enabled, listener)
        # The kernel tells of a CPU's loss only with that CPU's next record. So a loss can date back to this time.
        self.emptied_ns = 0

    @property
    def lost(self) -> int:
        return self._reader.lost

    @property
    def unparsed(self) -> int:
        return self._reader.unparsed

    @property
    def told_until_ns(self) -> int:
        """The listener has heard of every interruption before this time, but for the losses that are counted."""
        return min(self._attributor.read_until_ns - _DELAY_NS - _SETTLE_NS, self.emptied_ns)

    def follow(self, facts: Dict[int, Facts]) -> None:
        self._attributor.follow(facts)

    def read(self, end_ns: float = math.inf) -> bool:
        """Reads a bounded amount, so that a storm cannot hold up the caller. Returns whether more is waiting."""
        now, data = clock.now(), self._trace.read(_MOST_BYTES)
        records = self._reader.parse(data)
        for record in records:
            self._actors.learn(record)
            self._lengths.learn(record)
        is_behind = len(data) >= _MOST_BYTES
        self.emptied_ns = self.emptied_ns if is_behind else now
        self._attributor.read_until_ns = int(min(records[-1].at_ns if is_behind and records else now, end_ns))
        self._tell(self._attributor.read_until_ns - _DELAY_NS)
        return is_behind

    def drain(self, end_ns: int) -> None:
        """Tells all that is left of a trace that was paused at that time."""
        while self.read(end_ns):
            pass
        self.flush()

    def flush(self) -> None:
        """Tells all that has been read, without waiting for later records to explain it."""
        self._tell(math.inf)

    def _tell(self, until_ns: float) -> None:
        for record in self._reader.release(until_ns):
            self._attributor.take(record)
        self._attributor.settle(until_ns - _SETTLE_NS)

    def blind_spots(self) -> Warnings:
        missing = (what for event, what in _CANNOT_TELL.items() if event not in self._trace.enabled)
        return Warnings(f"This kernel cannot tell {what}." for what in missing)
