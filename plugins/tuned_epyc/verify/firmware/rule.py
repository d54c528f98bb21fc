"""A rule is one piece of firmware advice.

Which rules are listed never depends on the machine, so that a profile has the same checks everywhere."""

from typing import Callable, NamedTuple, Tuple


class Unseen(Exception):
    """Linux cannot see the setting. The message says why."""


class Finding(NamedTuple):
    good: bool
    actual: str  # Must name its subject, because verify's brief output shows it without `expected`.
    details: Tuple[str, ...] = ()


class Rule(NamedTuple):
    id: str
    expected: str
    fix: str
    look: Callable[[], Finding]  # May raise Unseen.
    is_by_hand: bool = False  # Only a person can check it, so --strict does not fail it.
