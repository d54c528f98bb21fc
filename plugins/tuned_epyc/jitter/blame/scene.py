"""What is under way on one measured CPU. An IPI or a second task explains only what follows soon."""

import math
from typing import Dict, NamedTuple, Optional, Tuple

from tuned_epyc.jitter.blame.actors import Actor
from tuned_epyc.jitter.blame.reasons import Reason
from tuned_epyc.jitter.blame.recent import Recent
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.facts import Facts

# An IPI takes microseconds, but the host of a guest can hold a CPU up for far longer.
_IPI_NS = SECOND
# The tick goes on for a period or two after the second task has left.
_LAST_TICK_NS = SECOND // 20


class Origin(NamedTuple):
    actor: Actor
    reason: Reason


class Verdict(NamedTuple):
    cpu: int
    at_ns: int
    is_preemption: bool
    origin: Origin


class Scene:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.open: Optional[Verdict] = None  # The latest interrupt. The records that follow may explain it better.
        self.woken: Recent[int, Origin] = Recent(64)  # The tasks that wait for their turn.
        self.work: Optional[Origin] = None  # The kernel work that was last queued here.
        self.tick_need = "NONE"
        self.timer_ns = 0  # When the CPU's timer last fired.
        self._sent: Dict[str, Tuple[Origin, int]] = {}
        self._second_task: Optional[Origin] = None
        self._second_until_ns = math.inf

    def send(self, row: str, origin: Origin, at_ns: int) -> None:
        """An IPI is on its way, and will count in this row of /proc/interrupts. A later IPI merges with it."""
        self._sent[row] = origin, at_ns

    def sender(self, row: str, at_ns: int) -> Optional[Origin]:
        origin, sent_ns = self._sent.pop(row, (None, 0))
        return origin if at_ns - sent_ns <= _IPI_NS else None

    def forget_ipis(self) -> None:
        self._sent.clear()

    def join(self, origin: Origin) -> None:
        """Another task has come to the CPU, which restarts the tick."""
        self._second_task, self._second_until_ns = origin, math.inf

    def leave(self, at_ns: int) -> None:
        self._second_until_ns = min(self._second_until_ns, at_ns + _LAST_TICK_NS)

    def second_task(self, at_ns: int) -> Optional[Origin]:
        return self._second_task if at_ns <= self._second_until_ns else None
