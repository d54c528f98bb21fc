"""The APIC ids of the CPUs. They have gaps, so neither a CPU's number nor a count of CPUs gives them."""

import re
import struct
from typing import Dict, Iterator, Optional

from tuned_epyc.host.system import Host

MADT = "/sys/firmware/acpi/tables/APIC"

_HEADER_BYTES, _ENABLED = 44, 1
# For the MADT's local APIC and x2APIC entries: where the id and the flags are, and the id that marks an unused entry.
_ENTRIES = {0: (struct.Struct("<3xBI"), 0xFF), 9: (struct.Struct("<4xII"), 0xFFFFFFFF)}


def highest(host: Host) -> Optional[int]:
    """The highest id that the firmware has enabled, even if that CPU is offline or Linux could not address it.

    Returns None if the MADT is absent, damaged or, as for every user but root, unreadable. Interrupts no CPU.
    """
    try:
        return max(_enabled_ids(host.read_bytes(MADT)))
    except (OSError, ValueError, struct.error):
        return None


def _enabled_ids(table: bytes) -> Iterator[int]:
    if struct.unpack_from("<4sI", table) != (b"APIC", len(table)):
        raise ValueError("the MADT is cut off")
    start = _HEADER_BYTES
    while start < len(table):
        kind, length = struct.unpack_from("BB", table, start)
        if not length:
            raise ValueError("an entry of the MADT has no length")
        if kind in _ENTRIES:
            layout, unused = _ENTRIES[kind]
            apic_id, flags = layout.unpack_from(table[start : start + length])
            if flags & _ENABLED and apic_id != unused:
                yield apic_id
        start += length


def by_cpu(host: Host) -> Dict[int, int]:
    """The id of each online CPU. The MADT has no CPU numbers, so this reads /proc/cpuinfo.

    Call it only when the ids are needed: on older kernels, opening that file interrupts the CPUs outside nohz_full.
    """
    pairs = re.findall(r"(?m)^processor\s*: (\d+)\n(?:.+\n)*?apicid\s*: (\d+)$", host.read("/proc/cpuinfo"))
    return {int(cpu): int(apic_id) for cpu, apic_id in pairs}
