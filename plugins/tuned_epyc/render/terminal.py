"""Colour and wrapping for a terminal."""

import os
import textwrap
from typing import List, Sequence, TextIO

BOLD, RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = "1", "31", "32", "33", "34", "35", "36"
WIDTH = 100

Table = List[List[str]]  # The first row has the titles. A table with no other row is not shown.


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, code: str, colour: bool) -> str:
    return f"\033[{code}m{text}\033[0m" if colour else text


def wrap(text: str, first: str = "", rest: str = "  ") -> List[str]:
    """Never breaks inside a word, so that CPU lists and kernel arguments can be copied."""
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def table(rows: Table, colour: bool, words: Sequence[str] = ()) -> List[str]:
    """The first column, and the columns whose titles are in `words`, are aligned on the left."""
    if len(rows) < 2:
        return []
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = [str.ljust if not index or title in words else str.rjust for index, title in enumerate(rows[0])]
    cells = ([align(cell, width) for align, cell, width in zip(aligns, row, widths)] for row in rows)
    lines = [printable("  ".join(row).rstrip()) for row in cells]
    return [paint(lines[0], BOLD, colour), *lines[1:]]


def printable(text: str) -> str:
    """Replaces control characters, so that a name from a capture or a process cannot send escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)
