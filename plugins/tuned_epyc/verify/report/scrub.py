"""Reduces text to what is known to be safe. The type of a text, from `message`, says how much of it that is."""

import errno
import os
import re
from typing import Any, Dict, Iterable, Match

from tuned_epyc.message import Argument, ErrorText, Message, Name
from tuned_epyc.planning import kernel_args, profiles
from tuned_epyc.verify.report import public
from tuned_epyc.workloads import file

REMOVED = "removed"

# These are made of numbers, which are otherwise public.
_IDENTIFIERS = (
    r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"  # UUID
    r"|(?:[0-9a-f]{2}:){5,}[0-9a-f]{2}|(?:[0-9a-f]{2}-){5,}[0-9a-f]{2}"  # MAC
    r"|(?:[0-9a-f]{4}:){3,}[0-9a-f]{4}"  # InfiniBand GUID
    r"|(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|[0-9a-f:]{0,39}::[0-9a-f:]{0,39}(?:\.[0-9]+){0,3}"  # IPv6
    r"|(?:[0-9]{1,3}\.){3}[0-9]{1,3}"  # IPv4
    r"|[0-9a-f]{16,}|(?=[0-9]*[a-f])[0-9a-f]{12,}"  # Machine and container ids. Up to 15 decimal digits are a size.
)
_NAMED_BY_MAC = r"(?:enx|wlx|wwx|ibx)[0-9a-f]{4,}"
_PCI_ADDRESS = r"\b[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b"
_MASK = re.compile(r"\b[0-9a-f]{1,8}(?:,[0-9a-f]{8})* \(CPUs [0-9,-]*\)")
_SMALL_NUMBERS = re.compile(r"[0-9]{1,4}[A-Za-z%]{0,3}(?:[-,][0-9]{1,4})*")
_WORD = re.compile(r"\w+(?:-\w+)*")
_OUR_FILES = "|".join(
    re.escape(os.path.basename(p)) for p in (*map(profiles.settings_path, profiles.DEFAULTS), file.PATH)
)
_PLACE = re.compile(rf"(?:{_OUR_FILES}), line [0-9]+")
_SYSTEM_REASON = re.compile("|".join(map(re.escape, sorted(map(os.strerror, errno.errorcode), reverse=True))))


class Scrubber:
    """Use one Scrubber for a whole report, so that a name gets the same placeholder in every file."""

    def __init__(self, host_names: Iterable[str]) -> None:
        whole = [name for name in host_names if name not in ("", "(none)")]
        parts = sorted({part for name in whole for part in (name, *name.split(".", 1)) if part}, key=len, reverse=True)
        names = "|".join(map(re.escape, parts)) or "(?!)"
        self._host = rf"(?<![a-z0-9])(?:{names})(?![a-z0-9])(?:\.[a-z0-9-]+)*"
        self._special = re.compile(f"({_NAMED_BY_MAC}|{_IDENTIFIERS}|{_PCI_ADDRESS}|{self._host})", re.IGNORECASE)
        self._interfaces: Dict[str, str] = {}
        self._placeholders: Dict[str, str] = {}
        self._names: Dict[str, str] = {}  # Each whole name that has a placeholder in it.

    def show(self, value: Any) -> Any:
        """Hides a value, unless its type says that all or part of it is safe."""
        if isinstance(value, Message):
            return value.template.format(*map(self.show, value.values))
        if isinstance(value, Name):
            return self.name(value)
        if isinstance(value, Argument):
            return self.argument(value)
        if isinstance(value, ErrorText):
            return self._excerpt(value)
        return value if isinstance(value, (int, float)) or value == "" else REMOVED

    def placeholder(self, name: str) -> str:
        """The placeholder is valid as the name of an interface, a unit, a workload, a thread or a kernel argument."""
        return self._placeholders.setdefault(name, f"name{len(self._placeholders) + 1}")

    def host_name(self, text: str) -> str:
        return re.sub(self._host, REMOVED, text, flags=re.IGNORECASE)

    def text(self, text: str) -> str:
        """For text that is only names and numbers. Never give it a sentence: a secret can be made of public words."""
        parts = self._special.split(text)
        return "".join(self._whole(part) if i % 2 else _WORD.sub(self._word, part) for i, part in enumerate(parts))

    def name(self, name: str) -> str:
        """For a field that is one name. A name with a space or other odd character goes whole."""
        shown = self.text(name) if re.fullmatch(r"[<>]?[\w.,:@/*?\[\]+-]*", name) else self.placeholder(name)
        return shown if shown == name else self._names.setdefault(name, shown)

    def argument(self, argument: str) -> str:
        """For one kernel argument, or a piece of a quoted argument."""
        name, equals, value = argument.partition("=")
        if kernel_args.name(name) not in public.TUNING_ARGUMENTS:
            return self.placeholder(name) + (equals and f"={REMOVED}")
        return argument if re.fullmatch(r"[\w,:/-]*", value) and self.is_public(value) else f"{name}={REMOVED}"

    def line(self, line: str) -> str:
        """For a line that has lost its type, as in the journal. A single word that is not known hides the line."""
        masks, parts = _MASK.findall(line), _MASK.split(line)
        words = _WORD.findall(" ".join(self._special.sub(" ", part) for part in parts))
        if _PLACE.search(line) or not all(public.has(word) or word in self._placeholders for word in words):
            return self._excerpt(line)
        return "".join(self.text(part) + mask for part, mask in zip(parts, [*masks, ""]))

    def tree(self, data: Any, *kept: str) -> Any:
        """Takes every string in JSON data for a name, except under the keys in `kept`, whose values no site chooses."""
        if isinstance(data, dict):
            return {key: value if key in kept else self.tree(value, *kept) for key, value in data.items()}
        if isinstance(data, list):
            return [self.tree(item, *kept) for item in data]
        return self.name(data) if isinstance(data, str) else data

    def is_public(self, text: str) -> bool:
        """Whether the text is only public words and numbers, with no address among them."""
        return not re.search(_IDENTIFIERS, text, re.IGNORECASE) and all(map(public.has, _WORD.findall(text)))

    def is_simple(self, value: str) -> bool:
        """Whether a value that no parser has accepted can stay: one public word, or a list of small numbers."""
        return bool(re.fullmatch(r"[A-Za-z_-]*", value) or _SMALL_NUMBERS.fullmatch(value)) and self.is_public(value)

    def _excerpt(self, text: str) -> str:
        """Copies only a place in our files, the names that have placeholders, and the reasons of strerror(3)."""
        names = [self._names[word] for word in re.findall(r"[\w.@-]*\w", text) if word in self._names]
        return ": ".join(dict.fromkeys([*_PLACE.findall(text), *names, REMOVED, *_SYSTEM_REASON.findall(text)]))

    def _whole(self, part: str) -> str:
        if re.fullmatch(_NAMED_BY_MAC, part, re.IGNORECASE):
            return self._interfaces.setdefault(part.lower(), f"{part[:3]}-{len(self._interfaces)}")
        return part if re.fullmatch(_PCI_ADDRESS, part) else self.placeholder(part)

    def _word(self, match: Match[str]) -> str:
        word = match.group()
        if public.has(word):
            return word
        # A driver names each queue's IRQ after the interface, and patterns in the settings rely on that.
        first, _, rest = word.partition("-")
        if word not in self._placeholders and first in self._placeholders and public.has(rest):
            return f"{self._placeholders[first]}-{rest}"
        return self.placeholder(word)
