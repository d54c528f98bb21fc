"""Reduces text to what is known to be safe.

A word stays only if the vocabulary has it. A secret can be made of such words or of numbers too, so the places in a
message that hold a site's own text are emptied first: quotations, assignments, cgroups and addresses."""

import re
from typing import Any, Dict, Iterable, Match, Set

from tuned_epyc.planning import kernel_args
from tuned_epyc.verify.report import vocabulary

REMOVED = "removed"

_IDENTIFIERS = re.compile(
    r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"  # UUID
    r"|(?:[0-9a-f]{2}:){5,}[0-9a-f]{2}|(?:[0-9a-f]{2}-){5,}[0-9a-f]{2}"  # MAC
    r"|(?:[0-9a-f]{4}:){3,}[0-9a-f]{4}"  # InfiniBand GUID
    r"|(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|[0-9a-f:]{0,39}::[0-9a-f:]{1,39}(?:\.[0-9]+){0,3}"  # IPv6
    r"|(?:[0-9]{1,3}\.){3}[0-9]{1,3}"  # IPv4
    r"|(?<=CPU )[0-9]{5,}"  # No CPU has such a number, so a refusal is repeating something else.
    r"|[0-9a-f]{16,}|(?=[0-9]*[a-f])[0-9a-f]{12,}",  # Machine and container ids. Up to 15 decimal digits are a size.
    re.IGNORECASE,
)
_NAMED_BY_MAC = re.compile(r"(enx|wlx|wwx|ibx)[0-9a-f]{4,}", re.IGNORECASE)
# An apostrophe follows a word, and opens nothing. A quotation that is never closed takes in the rest of the text.
_QUOTATION = re.compile(r"""(?<![\w`)])(['"])((?:\\.|(?!\1).)*)\1?""", re.DOTALL)
_ASSIGNMENT = re.compile(r"([\w.-]{1,64})=([^\s;'`]*[^\s;'`.,)])")
_SYSTEMD_ASSIGNMENT = re.compile(
    r"(?:AllowedCPUs|CPUAffinity|--cpuset-cpus)=[0-9,-]+|code=(?:exited|killed|dumped)|status=[0-9]{1,3}/[A-Z]+"
)
_SMALL_NUMBERS = re.compile(r"[0-9]{1,4}[A-Za-z%]{0,3}(?:[-,][0-9]{1,4})*")
# A cgroup's name may hold any character, so it runs up to the words that our messages put after it, or to the end.
_CGROUP_OF_TASK = re.compile(
    r"(\(pid [^)]*\) in (?:/(?:system|user|machine|qemu|kubepods)\.slice)?)(/.*?)"
    r"(?= may use CPUs | is pinned to | at real-time priority |, [^,]{0,15} \(pid [0-9]| and [0-9]+ more$|\Z)",
    re.DOTALL,
)
# A path outside the system's folders is a cgroup or the site's own, and may name services, users or customers.
_PRIVATE_PATH = re.compile(
    r"(?<![^\s'\"(])(?!/(?:etc|boot|usr|lib|run|var|proc|dev|sys(?!/fs/cgroup/))\b|/init\.scope)"
    r"((?:/sys/fs/cgroup)?(?:/(?:system|user|machine|qemu|kubepods)\.slice)?)/[^\s'\"]*[^\s'\".,;:)]"
)
# PCI addresses and CPU masks are hexadecimal, so no vocabulary has them.
_HARDWARE = re.compile(
    r"(\b[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b"
    r"|\b[0-9a-f]{1,8}(?:,[0-9a-f]{8})+\b|\b[0-9a-f]{1,8}(?= \(CPUs ))"
)
_WORD = re.compile(r"\w+(?:-\w+)*")


class Scrubber:
    """Use one Scrubber for a whole report, so that a name gets the same placeholder in every file."""

    def __init__(self, host_names: Iterable[str]) -> None:
        whole = [name for name in host_names if name not in ("", "(none)")]
        parts = sorted({part for name in whole for part in (name, *name.split(".", 1)) if part}, key=len, reverse=True)
        names = "|".join(map(re.escape, parts)) or "(?!)"
        self._host = re.compile(rf"(?<![a-z0-9])(?:{names})(?![a-z0-9])(?:\.[a-z0-9-]+)*", re.IGNORECASE)
        self._interfaces: Dict[str, str] = {}
        self._placeholders: Dict[str, str] = {}
        self._allowed: Set[str] = set()

    def allow(self, word: str) -> None:
        """Adds a word that the caller knows to be the kernel's own."""
        self._allowed.add(word)

    def placeholder(self, name: str) -> str:
        """The placeholder is valid as the name of an interface, a unit, a workload, a thread or a kernel argument."""
        return self._placeholders.setdefault(name, f"name{len(self._placeholders) + 1}")

    def host_name(self, text: str) -> str:
        return self._host.sub(REMOVED, text)

    def text(self, text: str) -> str:
        text = _QUOTATION.sub(self._quotation, _CGROUP_OF_TASK.sub(_cgroup, text))
        text = _NAMED_BY_MAC.sub(self._interface, text)
        text = _PRIVATE_PATH.sub(rf"\1/{REMOVED}", _ASSIGNMENT.sub(self._assignment, text))
        return self._words(self.host_name(_IDENTIFIERS.sub(REMOVED, text)))

    def name(self, name: str) -> str:
        """For a field that is one name. A name with a space or other odd character goes whole."""
        return self.text(name) if re.fullmatch(r"[\w.:@/*?\[\]+-]*", name) else self.placeholder(name)

    def argument(self, argument: str) -> str:
        """For one kernel argument, or a piece of a quoted argument."""
        name, equals, value = argument.partition("=")
        if kernel_args.name(name) not in vocabulary.TUNING_ARGUMENTS:
            return self.placeholder(name) + (equals and f"={REMOVED}")
        return argument if not value or self._is_tuning_value(value) else f"{name}={REMOVED}"

    def tree(self, data: Any, *kept: str) -> Any:
        """Scrubs every string in JSON data, except under the keys in `kept`, whose values no site chooses."""
        if isinstance(data, dict):
            return {key: value if key in kept else self.tree(value, *kept) for key, value in data.items()}
        if isinstance(data, list):
            return [self.tree(item, *kept) for item in data]
        return self.text(data) if isinstance(data, str) else data

    def is_public(self, text: str) -> bool:
        """Whether the text is only known words and numbers, with no address among them."""
        return not _IDENTIFIERS.search(text) and all(map(self._is_known, _WORD.findall(text)))

    def is_simple(self, value: str) -> bool:
        """Whether a value that no parser has accepted can stay: one known word, or a list of small numbers."""
        return bool(re.fullmatch(r"[A-Za-z_-]*", value) or _SMALL_NUMBERS.fullmatch(value)) and self.is_public(value)

    def _is_known(self, word: str) -> bool:
        return word in self._allowed or all(map(vocabulary.has, re.findall(r"[^_-]+", word)))

    def _is_tuning_value(self, value: str) -> bool:
        return bool(re.fullmatch(r"[\w,:/-]+", value)) and self.is_public(value)

    def _words(self, text: str) -> str:
        parts = _HARDWARE.split(text)
        parts[::2] = [_WORD.sub(lambda word: self._word(word.group()), part) for part in parts[::2]]
        return "".join(parts)

    def _word(self, word: str) -> str:
        if self._is_known(word):
            return word
        # A driver names each queue's IRQ after the interface, and patterns in the settings rely on that.
        first, _, rest = word.partition("-")
        if first in self._placeholders and rest and self._is_known(rest):
            return f"{self._placeholders[first]}-{rest}"
        return self.placeholder(word)

    def _quotation(self, match: Match[str]) -> str:
        quote, text = match.groups()
        return quote + (text if self.is_simple(text) else REMOVED) + quote

    def _assignment(self, match: Match[str]) -> str:
        name, value = match.groups()
        is_tuning = kernel_args.name(name) in vocabulary.TUNING_ARGUMENTS and self._is_tuning_value(value)
        return match.group() if is_tuning or _SYSTEMD_ASSIGNMENT.fullmatch(match.group()) else f"{name}={REMOVED}"

    def _interface(self, match: Match[str]) -> str:
        return self._interfaces.setdefault(match.group().lower(), f"{match.group(1)}-{len(self._interfaces)}")


def _cgroup(match: Match[str]) -> str:
    before, cgroup = match.groups()
    return match.group() if cgroup in ("/", "/init.scope") else f"{before}/{REMOVED}"
