"""Starts epyc-keeper.service. It ends by itself when there is nothing to keep, and outlasts a stop of TuneD."""

from typing import Iterable, Iterator, List, Optional

from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import differences, service
from tuned_epyc.message import safe, say
from tuned_epyc.owners import kept
from tuned_epyc.reconciler.concerns.kthreads import AffinityKnob, ThreadKnob
from tuned_epyc.reconciler.concerns.priorities import PriorityKnob
from tuned_epyc.reconciler.knobs import Context, Key, Knob, Statement, Want

_RUNNING, _STOPPED = "running", "stopped"


class KeeperKnob(Knob):
    kind = "keeper"
    is_journaled = False

    def __str__(self) -> str:
        return safe(systemd.KEEPER)

    def read(self, host: Host) -> Optional[str]:
        return (
            _RUNNING if systemd.is_running(systemd.show(host, [systemd.KEEPER], "ActiveState", "Job")[0]) else _STOPPED
        )

    def write(self, host: Host, value: str) -> None:
        if value == _RUNNING:
            systemd.control(host, "start", "--no-block", systemd.KEEPER)

    def normalise(self, host: Host, value: str) -> object:
        return None  # The keeper may end at once, or be started again.


class _NamedThreadKnob(ThreadKnob):
    """Release 1.5.0 kept its pins in the journal. Such an entry is dropped once the keeper has adopted the thread."""

    name = "named thread"

    def is_gone(self, host: Host) -> bool:
        return self.pid in kept.read(host).pins


class _NamedAffinityKnob(_NamedThreadKnob, AffinityKnob):
    kind = "named-affinity"


class _NamedPriorityKnob(_NamedThreadKnob, PriorityKnob):
    kind = "named-priority"


def has_pins(journal: Iterable[Key]) -> bool:
    return any(key[0] in (_NamedAffinityKnob.kind, _NamedPriorityKnob.kind) for key in journal)


def due(context: Context) -> Iterator[str]:
    """The moves that the keeper would make for this placement."""
    for placed in context.workloads.ready:
        found = differences.assignment(placed, context.seen, context.targets, context.online)
        yield from (
            f"{move.subject}: {move.actual} -> {move.expected}" for move in found.moves_out() + found.moves_in()
        )


def state(context: Context) -> List[Statement]:
    if not service.is_needed(context.plan, context.workloads.placement.workloads):
        return []
    knob = KeeperKnob()
    actual = knob.read(context.host) or _STOPPED
    want = Want(knob, actual, actual == _RUNNING, [_RUNNING])
    return [Statement("tasks.keeper", say("{} running", knob), [want])]
