"""Names EPYC generations. The table never overrides what a machine reports."""

import re
from typing import NamedTuple, Optional

from tuned_epyc.machine.model import Processor

MOST_CORES_PER_CCX = 16


class Generation(NamedTuple):
    name: str
    family: int
    models: range
    ccxs_per_die: int
    channels: int  # Memory channels per socket.


_GENERATIONS = (
    Generation("Naples", 0x17, range(0x01, 0x02), 2, 8),
    Generation("Rome", 0x17, range(0x31, 0x32), 2, 8),
    Generation("Milan", 0x19, range(0x01, 0x02), 1, 8),
    Generation("Trento", 0x19, range(0x30, 0x31), 1, 8),
    Generation("Genoa", 0x19, range(0x10, 0x20), 1, 12),
    Generation("Bergamo or Siena", 0x19, range(0xA0, 0xB0), 2, 12),
    Generation("Turin", 0x1A, range(0x02, 0x03), 1, 12),
    Generation("Turin dense", 0x1A, range(0x11, 0x12), 1, 12),
)


def is_epyc(processor: Processor) -> bool:
    return "EPYC" in processor.name.upper()


def is_amd(processor: Processor) -> bool:
    """A synthetic description names no processor, and is assumed to describe an EPYC."""
    return not processor.name or "AMD" in processor.name or is_epyc(processor)


def generation(processor: Processor) -> Optional[Generation]:
    if not is_epyc(processor):
        return None
    return next((g for g in _GENERATIONS if g.family == processor.family and processor.model in g.models), None)


def memory_channels(processor: Processor) -> int:
    """Per socket, or 0 if unknown. The 8000 series shares CPUID models with the 9000, but has half the channels."""
    known = generation(processor)
    if known is None:
        return 0
    return known.channels // 2 if re.search(r"EPYC (Embedded )?8", processor.name) else known.channels


def lacks_sev(processor: Processor, mode: str) -> str:
    """Says so if the processor is known to lack this mode of SEV, and is empty otherwise."""
    known = generation(processor)
    first = {"sev-es": "Rome", "snp": "Milan"}.get(mode)
    if known and first and known in _GENERATIONS[: [g.name for g in _GENERATIONS].index(first)]:
        return f"{known.name} processors cannot run sev = {mode}, which needs {first} or later"
    return ""
