"""Readers for the simple values of settings."""

import re
from typing import Callable, NamedTuple, Optional, Tuple, TypeVar, Union

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.machine.model import CpuSets, in_order

POLICIES = ("auto", "ccx-per-socket", "ccx-per-node", "core-per-socket", "core-per-node", "none")

_SWITCH = {"true": "on", "yes": "on", "y": "on", "1": "on", "false": "off", "no": "off", "n": "off", "0": "off"}

_SYNONYMS = {"sev-snp": "snp"}

# These bounds of boost_limit and power_limit only catch a wrong unit. The processor has narrower ones, and reading the
# limit back shows them.
_MHZ = range(400, 10000)
_WATTS = range(10, 2000)
_UNSET = ("default", "none", "off")

W = TypeVar("W", bound=str)


def _invalid(text: str, fix: str) -> UserError:
    return UserError(f"{quoted(text)} is not a valid value", fix)


def choice(*valid: W) -> Callable[[str], W]:
    def read(text: str) -> W:
        word = text.lower().replace("_", "-")
        word = (_SWITCH if "on" in valid else _SYNONYMS).get(word, word)
        if word not in valid:
            raise _invalid(text, suggest(word, valid))
        return valid[valid.index(word)]

    return read


def switch(text: str) -> bool:
    word = _SWITCH.get(text.lower(), text.lower())
    if word not in ("on", "off"):
        raise _invalid(text, suggest(word, ("true", "false")))
    return word == "on"


def cpus(text: str) -> CpuSet:
    found = cpulist.parse(text)
    if not found:
        raise UserError(f"{quoted(text)} leaves no CPU", "Name the CPUs first and exclusions after, as in 8-31,^16.")
    return found


def policy_or_cpus(text: str) -> Union[str, CpuSet]:
    return choice(*POLICIES)(text) if text[0].isalpha() else cpus(text)


def cpu_groups(text: str) -> CpuSets:
    groups = []
    room = 2 * cpulist.MAX_CPU
    for part in filter(None, map(str.strip, text.split(";"))):
        groups.append(cpus(part))
        room -= len(groups[-1])
        if room < 0:  # Stop early, or a long file of repeated ranges could use up all memory.
            raise UserError("the lists repeat CPUs", "Put each CPU in exactly one list.")
    return in_order(groups)


def words(text: str) -> Tuple[str, ...]:
    """Splits at commas, semicolons and spaces, strips quotes, and drops repeats."""
    found = (word.strip("\"'") for word in re.split(r"[,;\s]+", text))
    return tuple(dict.fromkeys(word for word in found if word))


def patterns(text: str) -> Tuple[str, ...]:
    if text.lower() == "none":
        return ()
    for word in words(text):
        # The patterns end up on irqbalance's command line, so allow only safe characters.
        if not re.fullmatch(r"[A-Za-z0-9_.:@/*?\[\]+-]+", word):
            fix = "Write names or globs, such as vfio-* mlx5_comp[0-3]*, with ? for any unusual character."
            raise UserError(f"{quoted(word)} is not a name or pattern", fix)
    return words(text)


def nanoseconds(text: str) -> Optional[int]:
    if text.lower() == "default":
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise _invalid(text, "Write up to 999999999 nanoseconds, or default.")
    return int(text)


def queues(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,4}", text) and int(text):
        return str(int(text))
    if text.lower() not in ("housekeeping", "default"):
        raise _invalid(text, "Write housekeeping, a count of 1 or more, or default.")
    return text.lower()


class Boost(NamedTuple):
    """The limit of each set of CPUs in MHz, or None to leave it."""

    housekeeping: Optional[int] = None
    isolated: Optional[int] = None

    def __str__(self) -> str:
        if self.housekeeping == self.isolated:
            return str(self.isolated or "default")
        return ", ".join(f"{name}:{limit}" for name, limit in zip(self._fields, self) if limit)


def parse_boost(text: str) -> Boost:
    tight = re.sub(r"(?<=[0-9])\s*mhz\b", "", re.sub(r" ?[:=] ?", ":", " ".join(text.lower().split())))
    if tight in _UNSET:
        return Boost()
    pairs = [part.rpartition(":")[::2] for part in re.split(r"[,;\s]+", tight) if part]
    found = {name: int(number) for name, number in pairs if _is_in(number, _MHZ)}
    if len(found) == len(pairs) and list(found) == [""]:
        return Boost(found[""], found[""])
    if len(found) == len(pairs) and found and set(found) <= set(Boost._fields):
        return Boost(**found)
    fix = "Write MHz for all cores, such as 3700; or for each set: housekeeping:2000, isolated:3700; or default."
    raise _invalid(text, fix)


def parse_power(text: str) -> str:
    word = re.sub(r"(?<=[0-9])\s*w(atts)?$", "", text.lower())
    if word in _UNSET:
        return "default"
    if word != "max" and not _is_in(word, _WATTS):
        raise _invalid(text, "Write watts for each socket, such as 280; max; or default.")
    return word.lstrip("0")


def _is_in(text: str, bounds: range) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,4}", text)) and int(text) in bounds


def check_boost(boost: Boost, isolated: CpuSet) -> None:
    if boost.housekeeping != boost.isolated and not isolated:
        fix = f"Write boost_limit = {boost.isolated or boost.housekeeping} for all cores, or set housekeeping = auto."
        raise UserError("boost_limit names a set of CPUs, but nothing is isolated", fix)
