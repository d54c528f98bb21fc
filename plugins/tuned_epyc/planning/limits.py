"""The settings `boost_limit` and `power_limit`."""

import re
from typing import NamedTuple, Optional

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted

# These bounds only catch a wrong unit. The processor has narrower ones, and reading the limit back shows them.
_MHZ = range(400, 10000)
_WATTS = range(10, 2000)
_UNSET = ("default", "none", "off")


class Boost(NamedTuple):
    """The limit of each set of CPUs in MHz, or None to leave it."""

    housekeeping: Optional[int] = None
    isolated: Optional[int] = None

    def __str__(self) -> str:
        if self.housekeeping == self.isolated:
            return str(self.isolated or "default")
        return ", ".join(f"{name}:{limit}" for name, limit in zip(self._fields, self) if limit)


def parse_boost(text: str) -> Boost:
    tight = re.sub(r"(?<=[0-9])\s*mhz\b", "", re.sub(r"\s*[:=]\s*", ":", text.lower()))
    if tight in _UNSET:
        return Boost()
    pairs = [part.rpartition(":")[::2] for part in re.split(r"[,;\s]+", tight) if part]
    found = {name: int(number) for name, number in pairs if _is_in(number, _MHZ)}
    if len(found) == len(pairs) and list(found) == [""]:
        return Boost(found[""], found[""])
    if len(found) == len(pairs) and found and set(found) <= set(Boost._fields):
        return Boost(**found)
    fix = "Write MHz for all cores, such as 3700; or for each set: housekeeping:2000, isolated:3700; or default."
    raise UserError(f"{quoted(text)} is not a valid value", fix)


def parse_power(text: str) -> str:
    word = re.sub(r"(?<=[0-9])\s*w(atts)?$", "", text.lower())
    if word in _UNSET:
        return "default"
    if word != "max" and not _is_in(word, _WATTS):
        raise UserError(
            f"{quoted(text)} is not a valid value", "Write watts for each socket, such as 280; max; or default."
        )
    return word.lstrip("0")


def _is_in(text: str, bounds: range) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,4}", text)) and int(text) in bounds


def check(boost: Boost, isolated: CpuSet) -> None:
    if boost.housekeeping != boost.isolated and not isolated:
        fix = f"Write boost_limit = {boost.isolated or boost.housekeeping} for all cores, or set housekeeping = auto."
        raise UserError("boost_limit names a set of CPUs, but nothing is isolated", fix)
