"""How a workload's threads differ from what its section asks for. Verify fails on these, and status shows them."""

from typing import Iterator, List, NamedTuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.keeper.assignment import Assignment
from tuned_epyc.keeper.moves import Move
from tuned_epyc.message import Name, counted, say
from tuned_epyc.owners.snapshot import Snapshot
from tuned_epyc.owners.threads import Thread, missing
from tuned_epyc.words import Word
from tuned_epyc.workloads.model import Placed


class Kind(Word):
    """Each is the id of verify's check for it."""

    NAMED = "workloads.threads"
    MISSING = "workloads.missing"
    OTHER = "workloads.placement"


class Difference(NamedTuple):
    kind: Kind
    subject: object  # What tells this difference from the others of its kind, from one look to the next.
    text: str
    unit: str = ""


def assignment(placed: Placed, seen: Snapshot, housekeeping: CpuSet, online: CpuSet) -> Assignment:
    """/proc keeps the bits of offline CPUs in a mask, and the keeper does not see those."""
    threads = [thread._replace(mask=thread.mask & online or thread.mask) for thread in seen.of(placed)]
    return Assignment(placed, threads, seen.pins, housekeeping)


def of(found: Assignment, unbalanced: CpuSet) -> List[Difference]:
    return [*_named(found), *_others(found, unbalanced)]


def _named(found: Assignment) -> Iterator[Difference]:
    placed = found.placed
    for move in found.moves_in():
        yield _about(Kind.NAMED, move.thread, _due(move))
    for thread in found.surplus:
        role = thread.role(placed)
        limit = say("the count in `threads`") if role and role.count else say("`cores`")
        yield _about(Kind.NAMED, thread, say("should have a core of its own, but none is left. Raise {}", limit))
    for thread in found.holders():
        role = thread.role(placed)
        if role and role.priority and not thread.is_trusted:
            yield _about(Kind.NAMED, thread, say("should be at FIFO {}, but its user is not in `users`", role.priority))
    own = found.holders() + found.others()
    for pattern in missing(placed, own) if own else ():
        text = say("{} has no thread named {}", Name(placed.name), Name(pattern))
        yield Difference(Kind.MISSING, (placed.name, pattern), text)


def _others(found: Assignment, unbalanced: CpuSet) -> Iterator[Difference]:
    """A thread that is not named may also pin itself to a spare core."""
    due, others = {move.thread.task.tid: move for move in found.moves_out()}, found.others()
    for thread in others:
        if thread.task.tid in due:
            yield _about(Kind.OTHER, thread, _due(due[thread.task.tid]))
        elif not (thread.mask <= found.home or thread.mask <= found.unused):
            yield _about(Kind.OTHER, thread, say("should be on CPUs {}, but may use CPUs {}", found.home, thread.mask))
    busy = [thread for thread in others if thread.task.state == "R"]
    for move in found.spreading(busy)[:1] if found.needs_spreading(unbalanced) else ():
        crowd = [thread.task.tid for thread in busy if thread.cpu == move.thread.cpu]
        name, count = Name(found.placed.name), counted(len(crowd), "busy thread")
        text = say("{} has {} on CPU {}, while CPU {} has room", name, count, move.thread.cpu, move.mask)
        yield Difference(Kind.OTHER, (move.thread.cpu, *crowd), text, move.thread.unit)
    pinned = [thread for thread in busy if len(thread.mask) == 1 and thread.mask <= found.placed.cpus]
    first = {thread.cpu: thread for thread in sorted(pinned, key=lambda thread: thread.task.priority)}
    for thread in (each for each in pinned if first[each.cpu].task.priority and each is not first[each.cpu]):
        rival = Name(first[thread.cpu].task.name)
        yield _about(Kind.OTHER, thread, say("waits for CPU {}, which the real-time thread {} uses", thread.cpu, rival))


def _due(move: Move) -> str:
    return say("should be on {}, but is on {}", move.expected, move.actual)


def _about(kind: Kind, thread: Thread, problem: str) -> Difference:
    return Difference(kind, thread.task.tid, say("{}: {} {}", Name(thread.workload), thread, problem), thread.unit)
