"""Readers for the simple values of settings."""

import re
from typing import Callable, Optional, Tuple, Union

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.machine.model import CpuSets, in_order

POLICIES = ("auto", "ccx-per-socket", "ccx-per-node", "core-per-socket", "core-per-node", "none")

_SWITCH = {"true": "on", "yes": "on", "y": "on", "1": "on", "false": "off", "no": "off", "n": "off", "0": "off"}

_SYNONYMS = {"sev-snp": "snp"}


def choice(*valid: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        word = text.lower().replace("_", "-")
        word = (_SWITCH if "on" in valid else _SYNONYMS).get(word, word)
        if word not in valid:
            raise UserError(f"{quoted(text)} is not a valid value", suggest(word, valid))
        return word

    return read


def switch(text: str) -> bool:
    word = _SWITCH.get(text.lower(), text.lower())
    if word not in ("on", "off"):
        raise UserError(f"{quoted(text)} is not a valid value", suggest(word, ("true", "false")))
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
            raise UserError(f"{quoted(word)} is not a name or pattern", "Write names or globs, such as vfio-* mlx5_*.")
    return words(text)


def nanoseconds(text: str) -> Optional[int]:
    if text.lower() == "default":
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UserError(f"{quoted(text)} is not a valid value", "Write up to 999999999 nanoseconds, or default.")
    return int(text)


def queues(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,4}", text) and int(text):
        return str(int(text))
    if text.lower() not in ("housekeeping", "default"):
        raise UserError(f"{quoted(text)} is not a valid value", "Write housekeeping, a count of 1 or more, or default.")
    return text.lower()
