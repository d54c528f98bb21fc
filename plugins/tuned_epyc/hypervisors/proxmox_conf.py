"""The syntax of Proxmox's VMID.conf, as parse_vm_config in its qemu-server reads it."""

import re
from typing import Callable, Container, Dict, List, Mapping, Optional, TypeVar
from urllib.parse import unquote

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors import wishes

_Value = TypeVar("_Value")

_ADOPTED = "# tuned-epyc adopted"
_SECTION = re.compile(r"\[([^\]]*)\]\s*")
_SETTING = re.compile(r"([a-z][a-z_-]*[0-9]*):\s*(\S.*)")


class Conf:
    """The guest's settings as they will be at its next start, or, without `with_pending`, as they are now."""

    def __init__(self, text: str, source: str, with_pending: bool = True) -> None:
        self.source = source
        self.values: Dict[str, str] = {}
        self.pending: List[str] = []  # The keys that [PENDING] changes or deletes.
        self._numbers: Dict[str, int] = {}
        self._lines = text.split("\n")
        self._end = next((n for n, line in enumerate(self._lines) if _SECTION.fullmatch(line)), len(self._lines))
        section = None
        for number, line in enumerate(self._lines, 1):
            header = _SECTION.fullmatch(line)
            if header:
                section = header.group(1).lower()
            elif line.strip() and line[0] != "#" and (section is None or (section == "pending" and with_pending)):
                self._take(number, line, section is not None)

    def _take(self, number: int, line: str, is_pending: bool) -> None:
        setting = _SETTING.fullmatch(line.rstrip())
        if not setting:
            problem = f"{self.source}, line {number}: {quoted(line)} is not a setting of Proxmox"
            raise UserError(problem, "Write `key: value`, as in /etc/pve/qemu-server/VMID.conf.")
        key, value = setting.groups()
        deletes = is_pending and key == "delete"
        for name in re.findall(r"[\w-]+", value) if deletes else [key]:
            self.values.pop(name, None)
            self._numbers[name] = number
            self.pending += [name] if is_pending else []
        if not deletes:
            self.values[key] = value

    def place(self, key: str) -> str:
        return f"{self.source}, line {self._numbers[key]}" if key in self._numbers else self.source

    def read(self, key: str, parser: Callable[[str], _Value], default: str = "") -> _Value:
        try:
            return parser(self.values.get(key, default))
        except UserError as error:
            raise error.at(self.place(key)) from None

    def is_on(self, key: str) -> bool:
        return self.values.get(key, "").lower() in ("1", "on", "yes", "true")

    def numbered(self, prefix: str) -> List[str]:
        """Keys such as net0 and net1, for the prefix net."""
        return sorted(key for key in self.values if re.fullmatch(f"{prefix}[0-9]+", key))

    def marks(self) -> wishes.Wishes:
        found = wishes.NONE
        for number, line in enumerate(self._lines[: self._end], 1):
            try:
                found = wishes.parse(wishes.marks(wishes.from_comment([_decoded(line)])), found)
            except UserError as error:
                raise error.at(f"{self.source}, line {number}") from None
        return found

    @property
    def is_adopted(self) -> bool:
        return _ADOPTED in map(_decoded, self._lines[: self._end])

    def with_adoption(self, is_adopted: bool) -> str:
        main = _marked(self._lines[: self._end], _ADOPTED.__eq__, [_ADOPTED] * is_adopted, "")
        return "\n".join(main + self._lines[self._end :])

    def with_pending(self, changes: Mapping[str, Optional[str]], dropped: Container[str]) -> str:
        """Makes the changes wait for the guest's next start, and forgets what was pending for the `dropped` keys."""
        lines = [*self._lines, *([""] if self._lines[-1] else [])]
        headers = [n for n, line in enumerate(lines) if _SECTION.fullmatch(line)] + [len(lines)]
        start = next((n for n in headers[:-1] if lines[n].strip().lower() == "[pending]"), None)
        start, end = (headers[0],) * 2 if start is None else (start, headers[headers.index(start) + 1])
        old = [(match[1], match[2]) for match in map(_SETTING.fullmatch, map(str.rstrip, lines[start:end])) if match]
        # In `delete`, an exclamation mark before a key forces the deletion.
        deleted = [word for key, value in old if key == "delete" for word in re.findall(r"!?[\w-]+", value)]
        deleted = [word for word in deleted if word.lstrip("!") not in changes and word.lstrip("!") not in dropped]
        deleted += [key for key, value in changes.items() if value is None]
        new = {**{key: value for key, value in old if key not in dropped}, **changes, "delete": ",".join(deleted)}
        section = [f"{key}: {value}" for key, value in sorted(new.items()) if value]
        if not section and start == end:
            return "\n".join(self._lines)
        rest = lines[:start] + (["[PENDING]", *section, ""] if section else []) + lines[end:]
        return "\n".join(rest).rstrip("\n") + "\n"

    def edited(self, changes: Mapping[str, Optional[str]], marks: List[str]) -> str:
        """Sets keys in the main section, or removes those that map to None. All other lines stay as they are."""
        ending = "\r" if self._lines[0].endswith("\r") else ""
        left = {key: f"{key}: {value}{ending}" for key, value in changes.items() if value is not None}
        lines = []
        for line in self._lines[: self._end]:
            key = line.partition(":")[0]
            if key in left:
                lines.append(left.pop(key))
            elif key not in changes:
                lines.append(line)
        if not lines or (lines[-1].strip() and self._end == len(self._lines)):
            lines = [*lines[:-1], *(line.rstrip("\r") + ending for line in lines[-1:]), ""]
        end = max((n for n, line in enumerate(lines, 1) if line.strip()), default=0)
        lines[end:end] = left.values()
        return "\n".join(_marked(lines, wishes.is_comment, marks, ending) + self._lines[self._end :])


def _marked(lines: List[str], is_ours: Callable[[str], bool], marks: List[str], ending: str) -> List[str]:
    old = [line for line in lines if is_ours(_decoded(line))]
    if [_decoded(line) for line in old] == marks:
        return lines
    rest = [line for line in lines if line not in old]
    top = next(n for n, line in enumerate(rest) if not line.startswith("#"))
    return rest[:top] + [mark + ending for mark in marks] + rest[top:]


def _decoded(line: str) -> str:
    """Proxmox keeps comments as the guest's notes, and writes them back with a colon as %3A."""
    return "# " + unquote(line[1:]).strip() if line.startswith("#") else ""


def properties(value: str, default_key: str = "") -> Dict[str, str]:
    """Reads a list such as `host,flags=+aes`, in which one value may come without its key."""
    items = (item.partition("=") for item in value.split(",") if item.strip())
    return {key if equals else default_key: text if equals else key for key, equals, text in items}


def with_property(value: str, default_key: str, new: str) -> str:
    """Replaces the value that may come without its key, and keeps the others."""
    if properties(value, default_key).get(default_key) == new:
        return value
    others = (f"{key}={text}" for key, text in properties(value, default_key).items() if key != default_key)
    return ",".join([new, *others])
