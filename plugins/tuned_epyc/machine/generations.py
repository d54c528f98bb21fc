"""Names EPYC generations. The table never overrides what a machine reports."""

import re
from typing import NamedTuple, Optional, Sequence

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.machine.model import Processor


class Generation(NamedTuple):
    name: str
    family: int
    models: Sequence[int]
    cores_per_ccx: Optional[int]  # The most that any part has, or None if that is not known.
    ccxs_per_die: int
    channels: int  # Memory channels per socket, or 0 if that is not known.
    sev_c_bit: Optional[int]  # The address bit that marks an encrypted page.
    most_ccxs: int = 0  # In a socket, or 0 if that is not known.
    l3_mib: int = 0  # Of a CCX without stacked cache, or 0 if that is not known.


# Zen 6's models are from Linux's amd.c, and its channels from amd64_edac.c.
_GENERATIONS = (
    Generation("Naples", 0x17, [0x01], 4, 2, 8, 47, 8, 8),
    Generation("Rome", 0x17, [0x31], 4, 2, 8, 47, 16, 16),
    Generation("Milan", 0x19, [0x01], 8, 1, 8, 51, 8, 32),
    Generation("Trento", 0x19, [0x30], 8, 1, 8, 51, 8, 32),
    Generation("Genoa", 0x19, range(0x10, 0x20), 8, 1, 12, 51, 12, 32),
    Generation("Bergamo or Siena", 0x19, range(0xA0, 0xB0), 8, 2, 12, 51, 16, 16),
    Generation("Turin", 0x1A, [0x02], 8, 1, 12, 51, 16, 32),
    Generation("Turin dense", 0x1A, [0x11], 16, 1, 12, 51, 12, 32),
    Generation("Zen 6", 0x1A, [*range(0x50, 0x58), *range(0xC0, 0xC8)], None, 1, 16, None),
    Generation("Zen 6", 0x1A, range(0x90, 0xB0), None, 1, 8, None),
    Generation("Zen 6", 0x1A, [*range(0x58, 0x60), *range(0x80, 0x90)], None, 1, 0, None),
    Generation("Zen 6", 0x1A, [*range(0xC8, 0xD0), *range(0xD8, 0xF0)], None, 1, 0, None),
)


def is_epyc(processor: Processor) -> bool:
    return "EPYC" in processor.name.upper()


def is_amd(processor: Processor) -> bool:
    """A synthetic description that names no processor is assumed to describe an EPYC."""
    return not processor.name or "AMD" in processor.name or is_epyc(processor)


def generation(processor: Processor) -> Optional[Generation]:
    if not is_epyc(processor):
        return None
    return next((g for g in _GENERATIONS if g.family == processor.family and processor.model in g.models), None)


def processor_named(word: str) -> Processor:
    """A processor of the generation that a synthetic description names, such as milan or turin-dense."""
    words = [(name.lower().replace(" ", "-"), g) for g in _GENERATIONS for name in g.name.split(" or ")]
    for name, known in words:
        if name.replace("-", "") == word.lower().replace("-", ""):
            return Processor("AMD EPYC", known.family, known.models[0])
    choices = ", ".join(dict.fromkeys(name for name, _ in words))
    raise UserError(f"there is no processor {quoted(word)}", f"Use one of {choices}, or leave out processor=.")


def memory_channels(processor: Processor) -> int:
    """Per socket, or 0 if unknown. The 8000 series shares CPUID models with 12-channel parts, but has six."""
    known = generation(processor)
    if known is None:
        return 0
    return 6 if known.channels == 12 and re.search(r"EPYC (Embedded )?8", processor.name) else known.channels


def lacks_sev(processor: Processor, mode: str) -> str:
    """Says so if the processor is known to lack this mode of SEV, and is empty otherwise."""
    known = generation(processor)
    first = {"sev-es": "Rome", "snp": "Milan"}.get(mode)
    if known and first and known in _GENERATIONS[: [g.name for g in _GENERATIONS].index(first)]:
        return f"{known.name} processors cannot run sev = {mode}, which needs {first} or later"
    return ""
