"""Memory slots, from the raw SMBIOS entries of type 17. Serial numbers are not extracted."""

import struct
from typing import List, NamedTuple, Sequence

from tuned_epyc.host.system import Host
from tuned_epyc.message import ErrorText, Name, safe, say
from tuned_epyc.units import KIB, MIB
from tuned_epyc.verify.firmware.rule import Unseen

_ENTRIES = "/sys/firmware/dmi/entries"
# Size at 0Ch; locator, bank and type at 10h; extended size at 1Ch; configured speed at 20h.
_FIELDS = struct.Struct("<12xH2xBBB9xIH")
_UNKNOWN, _EXTENDED, _IN_KIB = 0xFFFF, 0x7FFF, 0x8000
_ROM_TYPES = range(0x08, 0x0D)  # Some boards list their flash chip as a memory device.


class Slot(NamedTuple):
    locator: str
    bank: str
    fitted: bool
    size: int  # Bytes; 0 where unknown.
    speed: int  # As configured, in MT/s; 0 where unknown.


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
    return sorted(found)


def speed(found: Sequence[Slot]) -> int:
    """The speed of the slowest DIMM, in MT/s; 0 where unknown."""
    return min((slot.speed for slot in found if slot.fitted and slot.speed), default=0)


def _parse(entry: bytes) -> List[Slot]:
    """An older, shorter entry lacks the later fields, which then read as zero."""
    length = entry[1] if len(entry) > 1 else 0
    size, locator, bank, kind, extended, rate = _FIELDS.unpack_from(entry[:length].ljust(_FIELDS.size, b"\0"))
    strings = dict(enumerate(entry[length:].decode("ascii", "replace").split("\0"), 1))
    names = strings.get(locator, "").strip(), strings.get(bank, "").strip()
    slot = Slot(*names, fitted=size != 0, size=_bytes(size, extended), speed=0 if rate == _UNKNOWN else rate)
    return [] if kind in _ROM_TYPES else [slot]


def _bytes(size: int, extended: int) -> int:
    if size == _UNKNOWN:
        return 0
    if size == _EXTENDED:
        return extended * MIB
    return (size - _IN_KIB) * KIB if size & _IN_KIB else size * MIB
