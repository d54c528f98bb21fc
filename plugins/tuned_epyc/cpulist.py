"""Sets of CPUs, and the lists and masks in which the kernel and TuneD write them."""

import re
from typing import FrozenSet, Iterable, List, Tuple

from tuned_epyc.errors import UserError, quoted

CpuSet = FrozenSet[int]

MAX_CPU = 16383
NO_CPUS: CpuSet = frozenset()

_EXAMPLE = "Write numbers and ranges, such as 8-31,^16-17, or a mask, such as 0xff00."
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+)/([0-9]+))?)?")
# As in TuneD, a single comma continues a mask and a double comma ends it.
_MASK = re.compile(r"(?:^|(?<=,))0x([0-9a-f]+(?:,[0-9a-f]+)*)(?:,,|,?$)", re.IGNORECASE)


def parse(text: str) -> CpuSet:
    """Read numbers, ranges, TuneD's exclusions (^ or !) and 0x masks, and the kernel's groups, as in 0-15:2/4."""
    tight = re.sub(r"(?<=[-,^!]) | (?=[-,])", "", " ".join(text.strip("\"'").split())).replace(" ", ",")
    # Integers serve as bit sets here, for speed: a file can hold 100,000 ranges of thousands of CPUs each.
    included = excluded = 0
    for mask in _MASK.findall(tight):
        included |= _mask_bits(mask)
    for item in filter(None, _MASK.sub("", tight).split(",")):
        if item[0] in "^!":
            excluded |= _range_bits(item[1:], text)
        else:
            included |= _range_bits(item, text)
    return _from_bits(included & ~excluded)


def spell_out(text: str, present: CpuSet) -> str:
    """Puts numbers in place of the kernel's words `all` and `N`, which mean every CPU of a machine and its last."""
    last = max(present)
    # A range that starts after the last CPU keeps its start, so that the refusal names a CPU that the user wrote.
    ranged = re.sub(r"(?i)\b([0-9]{1,5}) ?- ?n\b", lambda match: f"{match[1]}-{max(int(match[1]), last)}", text)
    return re.sub(r"\bN\b", str(last), re.sub(r"(?i)\ball\b", "0-N", ranged))


def _range_bits(item: str, text: str) -> int:
    match = _RANGE.fullmatch(item)
    if not match:
        raise UserError(f"{quoted(text)} is not a CPU list", _EXAMPLE)
    first, last = _number(match.group(1)), _number(match.group(2) or match.group(1))
    if first > last:
        raise UserError(f"the range {item} runs backwards", f"Write {last}-{first}.")
    whole = (2 << last) - (1 << first)
    if match.group(3) is None:
        return whole
    used, size = _number(match.group(3)), _number(match.group(4))
    if not size or used > size:
        raise UserError(
            f"{item} takes {used} CPUs from each group of {size}", f"Write {first}-{last}:1/2 for one in two."
        )
    return whole & int(("1" * used).zfill(size) * ((last - first) // size + 1), 2) << first


def _number(digits: str) -> int:
    if len(digits) > 20 or int(digits) > MAX_CPU:
        raise too_high(digits[:20])
    return int(digits)


def _mask_bits(mask: str) -> int:
    bits = int(mask.replace(",", ""), 16)
    if bits.bit_length() - 1 > MAX_CPU:
        raise too_high(str(bits.bit_length() - 1))
    return bits


def _from_bits(bits: int) -> CpuSet:
    return frozenset(cpu for cpu, bit in enumerate(bin(bits)[:1:-1]) if bit == "1")


def too_high(cpu: str) -> UserError:
    return UserError(f"CPU {cpu} is above the limit of {MAX_CPU:,}", "Check the number against `epyc-tune topology`.")


def ranges(cpus: Iterable[int]) -> List[Tuple[int, int]]:
    """The first and last CPU of each run of consecutive CPUs."""
    runs: List[Tuple[int, int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1] = (runs[-1][0], cpu)
        else:
            runs.append((cpu, cpu))
    return runs


def to_text(cpus: Iterable[int]) -> str:
    """The kernel's list format, such as 0-3,8. An empty set gives an empty string."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges(cpus))


def from_mask(mask: str) -> CpuSet:
    """Read the kernel's hexadecimal form."""
    return _from_bits(int(mask.replace(",", ""), 16))


def to_mask(cpus: Iterable[int]) -> str:
    """The kernel rejects a mask that lacks a comma after every 32 bits."""
    value = sum(1 << cpu for cpu in set(cpus))
    shifts = range(0, max(value.bit_length(), 1), 32)
    return ",".join(f"{value >> shift & 0xFFFFFFFF:08x}" for shift in reversed(shifts))


def union(sets: Iterable[CpuSet]) -> CpuSet:
    return NO_CPUS.union(*sets)
