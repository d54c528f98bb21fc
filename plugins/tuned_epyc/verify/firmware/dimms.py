"""Checks that every memory channel has the same DIMMs. An empty channel costs its share of the bandwidth."""

import re
from collections import Counter
from typing import Iterator, List, Sequence

from tuned_epyc.host.system import Host
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import as_names, counted, say, sized
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.firmware import dmi
from tuned_epyc.verify.firmware.dmi import Slot
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen

# Matches bank names such as "P0 CHANNEL A" and "P0_Node0_Channel0_Dimm0". Many boards name no channel.
_CHANNEL = re.compile(r"P[0-9].*CHANNEL[ _]?(?:[0-9]+|[A-Z])", re.IGNORECASE)


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    fix = say("Fit the same DIMMs to every channel, in the order of the board's manual.")
    expected = say("the same DIMMs on every channel")
    yield Rule("firmware.dimms", expected, fix, lambda: _look(dmi.slots(host), plan.topology))


def _look(slots: Sequence[Slot], topology: Topology) -> Finding:
    fitted = [slot for slot in slots if slot.fitted]
    sizes = [sized(size) for size in sorted({slot.size for slot in fitted} - {0})]
    faults = _channel_faults(slots, topology) if len(fitted) < len(slots) else []
    faults += [say("DIMMs of {} are mixed", say(" and ").join(sizes))] if len(sizes) > 1 else []
    speed = dmi.speed(slots)
    rate = say(", at {} MT/s", speed) if speed else ""
    actual = say("{} of {} memory slots are filled{}", len(fitted), len(slots), rate)
    return Finding(not faults, say("{}; {}", actual, faults[0]) if faults else actual, tuple(faults))


def _channel_faults(slots: Sequence[Slot], topology: Topology) -> List[str]:
    if not all(_CHANNEL.match(slot.bank) for slot in slots):
        return _count_faults(sum(slot.fitted for slot in slots), topology)
    named = [(_CHANNEL.match(slot.bank), slot.fitted) for slot in _with_a_processor(slots, topology)]
    counts = Counter(match.group() for match, fitted in named if match and fitted)
    most = max(counts.values())
    short = sorted({match.group() for match, _ in named if match and counts[match.group()] < most})
    return [say("{} has {}, against {}", as_names(name), counted(counts[name], "DIMM"), most) for name in short]


def _with_a_processor(slots: Sequence[Slot], topology: Topology) -> Sequence[Slot]:
    """Leaves out the slots of an empty socket, which DMI lists too. A bank's name starts with its socket: P0, P1."""
    used = {slot.bank[:2] for slot in slots if slot.fitted}
    return [slot for slot in slots if slot.bank[:2] in used] if len(used) >= len(topology.sockets) else slots


def _count_faults(fitted: int, topology: Topology) -> List[str]:
    channels = generations.memory_channels(topology.processor) * len(topology.sockets)
    if not channels:
        raise Unseen(say("DMI names no memory channels, and this processor's channel count is not known"))
    return [say("{} cannot fill {} channels evenly", counted(fitted, "DIMM"), channels)] if fitted % channels else []
