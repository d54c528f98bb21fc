"""The one type for an error that a user can mend, the one type for warnings, and the exit statuses."""

import contextlib
from typing import Iterable, Iterator, Tuple, Union

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_REBOOT = 3


class UserError(Exception):
    """Says what is wrong and, on the next line, what to do about it."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}\n{fix}")
        self.problem = problem
        self.fix = fix

    def at(self, place: str) -> "UserError":
        return UserError(f"{place}: {self.problem}", self.fix)


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Puts the place, such as a file and line, before the problem of a UserError from the block."""
    try:
        yield
    except UserError as error:
        raise error.at(place) from None


class Warnings(Tuple[str, ...]):
    """What a user should know about a result that is still given. Each sentence appears once, in order.

    A function returns its warnings, and its caller joins them to its own: `Warnings(earlier, "A sentence.")`. A part
    that is None adds nothing, so a sentence can depend on a condition.
    """

    def __new__(cls, *parts: Union[str, Iterable[str], None]) -> "Warnings":
        sentences = (text for part in parts if part for text in ([part] if isinstance(part, str) else part))
        return tuple.__new__(cls, dict.fromkeys(sentences))


NO_WARNINGS = Warnings()

# What a failed read or write raises, and what a file with unexpected content does.
FAULTS = (OSError, ValueError, LookupError, UserError)


def one_line(error: Exception) -> str:
    return f"{error.problem}. {error.fix}" if isinstance(error, UserError) else str(error)


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns a fix that names the nearest valid word, or every valid word if none is near."""
    import difflib  # This module is slow to import, and only a mistake needs it.

    choices = list(valid)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(choices)}."


def quoted(text: str) -> str:
    """Shortens and quotes a user's text for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
