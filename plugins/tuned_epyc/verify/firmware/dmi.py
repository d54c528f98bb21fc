"""The DIMMs in the memory slots, from the raw SMBIOS entries of type 17. Serial numbers are not extracted."""

import re
import struct
from collections import Counter
from typing import List, NamedTuple, Sequence

from tuned_epyc.host.system import Host
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import ErrorText, Name, as_names, counted, safe, say, sized
from tuned_epyc.units import KIB, MIB
from tuned_epyc.verify.firmware.rule import Finding, Unseen

_ENTRIES = "/sys/firmware/dmi/entries"
# Size at 0Ch; bank and type at 11h; the rank in the low bits of 1Bh; extended size at 1Ch; configured speed at 20h.
_FIELDS = struct.Struct("<12xH3xBB8xBIH")
_UNKNOWN, _EXTENDED, _IN_KIB = 0xFFFF, 0x7FFF, 0x8000
_ROM_TYPES = range(0x08, 0x0D)  # Some boards list their flash chip as a memory device.
# Matches bank names such as "P0 CHANNEL A" and "P0_Node0_Channel0_Dimm0". Many boards name no channel.
_CHANNEL = re.compile(r"P[0-9].*CHANNEL[ _]?(?:[0-9]+|[A-Z])", re.IGNORECASE)


class Slot(NamedTuple):
    bank: str
    fitted: bool
    size: int  # Bytes; 0 where unknown.
    speed: int  # As configured, in MT/s; 0 where unknown.
    rank: int  # 0 where unknown.


def slots(host: Host) -> List[Slot]:
    found = []
    for path in host.glob(_ENTRIES + "/17-*/raw"):
        try:
            with open(host.path(path), "rb") as stream:
                found += _parse(stream.read())
        except OSError as error:
            reason = say("{}: {}", Name(path), ErrorText(error.strerror))
            raise Unseen(say("only root can read DMI") if isinstance(error, PermissionError) else reason) from None
    if not any(slot.fitted for slot in found):
        reason = safe("DMI lists no memory" if host.exists(_ENTRIES) else "no DMI entries; try `modprobe dmi_sysfs`")
        raise Unseen(reason)
    return found


def speed(found: Sequence[Slot]) -> int:
    """The speed of the slowest DIMM, in MT/s; 0 where unknown."""
    return min((slot.speed for slot in found if slot.fitted and slot.speed), default=0)


def peak(found: Sequence[Slot], topology: Topology) -> int:
    """The bytes a second that the channels in use could carry, at 8 bytes a transfer; 0 where unknown."""
    banks = [_CHANNEL.match(slot.bank) for slot in found if slot.fitted]
    most = generations.memory_channels(topology.processor) * len(topology.sockets)
    channels = len({bank.group() for bank in banks if bank}) if all(banks) else min(len(banks), most)
    return channels * speed(found) * 10**6 * 8


def _parse(entry: bytes) -> List[Slot]:
    """An older, shorter entry lacks the later fields, which then read as zero."""
    length = entry[1] if len(entry) > 1 else 0
    size, bank, kind, attributes, extended, rate = _FIELDS.unpack_from(entry[:length].ljust(_FIELDS.size, b"\0"))
    strings = dict(enumerate(entry[length:].decode("ascii", "replace").split("\0"), 1))
    rate = 0 if rate == _UNKNOWN else rate
    slot = Slot(strings.get(bank, "").strip(), size != 0, _bytes(size, extended), rate, attributes & 0x0F)
    return [] if kind in _ROM_TYPES else [slot]


def _bytes(size: int, extended: int) -> int:
    if size == _UNKNOWN:
        return 0
    if size == _EXTENDED:
        return extended * MIB
    return (size - _IN_KIB) * KIB if size & _IN_KIB else size * MIB


def dimms(host: Host, topology: Topology) -> Finding:
    """Whether every channel has the same DIMMs. An empty channel costs its share of the bandwidth."""
    found = slots(host)
    fitted = [slot for slot in found if slot.fitted]
    sizes = [sized(size) for size in sorted({slot.size for slot in fitted} - {0})]
    faults = _channel_faults(found, topology) if len(fitted) < len(found) else []
    faults += [say("DIMMs of {} are mixed", say(" and ").join(sizes))] if len(sizes) > 1 else []
    rate = say(", at {} MT/s", speed(found)) if speed(found) else ""
    actual = say("{} of {} memory slots are filled{}", len(fitted), len(found), rate)
    return Finding(not faults, say("{}; {}", actual, faults[0]) if faults else actual, tuple(faults))


def ranks(host: Host) -> Finding:
    fitted = [slot.rank for slot in slots(host) if slot.fitted]
    if 1 in fitted:
        return Finding(False, say("{} of {} DIMMs have a single rank", fitted.count(1), len(fitted)))
    if 0 in fitted:
        raise Unseen(say("DMI does not give the rank of every DIMM"))
    return Finding(True, say("every DIMM has two ranks or more"))


def _channel_faults(found: Sequence[Slot], topology: Topology) -> List[str]:
    if not all(_CHANNEL.match(slot.bank) for slot in found):
        return _count_faults(sum(slot.fitted for slot in found), topology)
    named = [(_CHANNEL.match(slot.bank), slot.fitted) for slot in _with_a_processor(found, topology)]
    counts = Counter(match.group() for match, fitted in named if match and fitted)
    most = max(counts.values())
    short = sorted({match.group() for match, _ in named if match and counts[match.group()] < most})
    return [say("{} has {}, against {}", as_names(name), counted(counts[name], "DIMM"), most) for name in short]


def _with_a_processor(found: Sequence[Slot], topology: Topology) -> Sequence[Slot]:
    """Leaves out the slots of an empty socket, which DMI lists too. A bank's name starts with its socket: P0, P1."""
    used = {slot.bank[:2] for slot in found if slot.fitted}
    return [slot for slot in found if slot.bank[:2] in used] if len(used) >= len(topology.sockets) else found


def _count_faults(fitted: int, topology: Topology) -> List[str]:
    channels = generations.memory_channels(topology.processor) * len(topology.sockets)
    if not channels:
        raise Unseen(say("DMI names no memory channels, and this processor's channel count is not known"))
    return [say("{} cannot fill {} channels evenly", counted(fitted, "DIMM"), channels)] if fitted % channels else []
