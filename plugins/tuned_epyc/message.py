"""Text whose type says how much of it may leave the machine in a report.

Each type here is a str, so all other code, and JSON, treats it as plain text. A report hides a plain str. An f-string
or a str method returns a plain str, so a mistake hides text and never shows it.
"""

import re
from typing import Iterable, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.errors import one_line
from tuned_epyc.words import Word


class Message(str):
    """Remembers its template, which a report keeps, and its values, which a report judges by their own types."""

    template: str
    values: Tuple[object, ...]

    def __add__(self, other: str) -> "Message":
        return say("{}{}", self, other)

    def join(self, parts: Iterable[str]) -> "Message":
        pieces = [piece for part in parts for piece in (self, part)][1:]
        return _message("{}" * len(pieces), tuple(pieces))


class Name(str):
    """A name or a path. A report keeps the parts that are public, and gives each other part a stand-in."""


class Argument(str):
    """A kernel argument. A report keeps only the arguments that tune."""


class ErrorText(str):
    """The text of an error. A report keeps only the file and line that it blames, and the system's reason."""


def say(template: str, *values: object) -> Message:
    """Like str.format. The template must be a literal. Numbers, CPU sets and Words are safe values."""
    return _message(template, tuple(map(_typed, values)))


def safe(text: str) -> Message:
    """Vouches for text that no site can choose: a constant of ours, or one of a closed set such as the governors."""
    return _message(text.replace("{", "{{").replace("}", "}}"), ())


def counted(number: int, noun: str) -> Message:
    """The noun must be a literal."""
    return safe(units.count(number, noun))


def sized(number: int) -> Message:
    return safe(units.human_size(number))


def listed(items: Sequence[str], most: int, separator: str = ", ") -> Message:
    """The first few items, and a count of the others. The separator must be a literal."""
    return safe(separator).join(items[:most]) + (say(" and {} more", len(items) - most) if items[most:] else "")


def as_names(text: str) -> Message:
    """For text in which each word is a name or a number."""
    return say(" ").join(map(Name, text.split(" ")))


def as_cgroup(path: str) -> Message:
    """Only a standard top slice is public. The rest of the path may name services, users or customers."""
    top = re.match(r"/(init\.scope|(system|user|machine|qemu|kubepods)\.slice)(/|\Z)|/", path)
    return safe(top.group() if top else "") + path[top.end() if top else 0 :]


def why(error: Exception) -> str:
    """The error's text. It stays a Message if the error was raised with nothing but a Message."""
    text = error.args[0] if len(error.args) == 1 else None
    return text if isinstance(text, Message) else ErrorText(one_line(error))


def _typed(value: object) -> object:
    if isinstance(value, frozenset):
        return safe(cpulist.to_text(value))
    if isinstance(value, Word):
        return safe(value.value)
    return value if isinstance(value, (str, int, float)) else str(value)


def _message(template: str, values: Tuple[object, ...]) -> Message:
    message = Message(template.format(*values))
    message.template, message.values = template, values
    return message
