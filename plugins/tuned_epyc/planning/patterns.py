"""Tells which shell patterns, for the names of threads and IRQs, cannot mean what their writer meant."""

import functools
import re
from typing import FrozenSet, Iterable, Iterator, Optional, Sequence, Set, Tuple

from tuned_epyc.errors import UserError, quoted

_LONGEST = 256  # The time that fnmatch takes grows with the square of a pattern's length.
_MOST_STARS = 8  # Before Python 3.9, it also grows exponentially with the count of stars.
_MOST_PATTERNS = 1024

_PART = re.compile(r"\[(?:!.|[^!])[^]]*\]|.")  # As in fnmatch, a ] that comes first does not close the brackets.
_ANY = frozenset(map(chr, range(128)))
_SHELL = "Use * for any text, ? for any one character, and [0-3] or [!0] for a choice of characters."


def check(pattern: str) -> None:
    if len(pattern) > _LONGEST or pattern.count("*") > _MOST_STARS:
        fix = f"Use up to {_LONGEST} characters and {_MOST_STARS} stars."
        raise UserError(f"{quoted(pattern)} is too long for a pattern", fix)
    outside = simplified(pattern)
    if "[" in outside:
        fix = "Close it, with no comma or space inside, as in [123]. For a [ in the name itself, write ?."
        raise UserError(f"{quoted(pattern)} has a [ that is not closed", fix)
    if re.search(r"[{}]", outside):
        fix = "Write a pattern for each name, or one for all, as in worker-[0-3]. For a brace in the name, write ?."
        raise UserError(f"{quoted(pattern)} has braces, which are not expanded", fix)
    # After a letter or a digit, .* can be meant as it stands, as in 0000:c1:00.*.
    if re.search(r"^\^|\$$|[\\|]|[.?]\+|(?<![^\W_])(?<![?*])\.\*", outside) or re.search(r"\[\^|\[\[:", pattern):
        raise UserError(f"{quoted(pattern)} is a regular expression, and not a shell pattern", _SHELL)
    for part in _PART.findall(pattern):
        # [8-15] is no range of numbers, and a backward range stops Python before 3.10.
        is_backward = any(first > last for first, last in re.findall(r"(?=(.)-(.))", part[1:-1]))
        if is_backward or re.search(r"[0-9]{2}-[0-9]|[0-9]-[0-9]{2}|[0-9]\.\.[0-9]", part):
            fix = "Brackets match one character. For 8 to 15, write two patterns, with [8-9] and 1[0-5]."
            raise UserError(f"{quoted(pattern)} has a range that is not of single characters in order", fix)


def check_irqs(patterns: Sequence[str], is_cut: bool) -> None:
    if is_cut:
        raise UserError("a # cuts a pattern short", "Write ? for a # in a name, or put a space before a comment.")
    if len(patterns) > _MOST_PATTERNS:
        raise UserError(f"there are over {_MOST_PATTERNS} patterns", "Cover several names with one, as in mlx5_comp*.")
    for pattern in patterns:
        check(pattern)


def simplified(pattern: str) -> str:
    """The pattern with a ? in place of each pair of brackets."""
    return "".join("?" if len(part) > 1 else part for part in _PART.findall(pattern))


def shadowed(earlier: Iterable[str], later: Sequence[str]) -> Iterator[Tuple[str, str]]:
    """The pairs of an earlier and a later pattern in which the earlier matches every name that the later does."""
    for wide in earlier:
        start = re.split(r"[*?\[]", wide)[0]
        if start != wide and len(wide) <= _LONGEST:
            alike = (narrow for narrow in later if narrow.startswith(start) and len(narrow) <= _LONGEST)
            yield from ((wide, narrow) for narrow in alike if _covers(wide, narrow))


def _covers(wide: str, narrow: str) -> bool:
    """Walks through `narrow`, and keeps the positions in `wide` that the parts so far can lead to."""
    parts = _parts(wide)
    reached: Set[int] = {0}
    for part in _parts(narrow):
        reached |= {index + 1 for index in reached if parts[index : index + 1] == (None,)}
        waiting = [(index, parts[index]) for index in reached if index < len(parts)]
        reached = {index + (own is not None) for index, own in waiting if own is None or (part and part <= own)}
    return any(parts[index:] in ((), (None,)) for index in reached)


@functools.lru_cache(maxsize=4096)
def _parts(pattern: str) -> Tuple[Optional[FrozenSet[str]], ...]:
    """The characters that each part matches, or None for a run of stars."""
    return tuple(None if part == "*" else _members(part) for part in _PART.findall(re.sub(r"\*+", "*", pattern)))


def _members(part: str) -> FrozenSet[str]:
    if len(part) == 1:
        return _ANY if part == "?" else frozenset(part)
    is_negated = part[1] == "!"
    ranges = re.findall(r"(.)(?:-(.))?", part[1 + is_negated : -1])
    named = frozenset(each for first, last in ranges for each in _ANY | {first} if first <= each <= (last or first))
    return _ANY - named if is_negated else named
