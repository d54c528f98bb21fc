"""Reads and prints memory sizes, and prints counts such as "2 cores"."""

import re

from tuned_epyc.errors import UserError, quoted

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"t": TIB, "g": GIB, "m": MIB, "k": KIB}


def parse_size(text: str) -> int:
    """Bytes from 512M, 16G, 16 GB or 1.5TiB. Units are binary however they are spelled, as in the kernel."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?([kmgt])(?:i?b)?", text.strip().lower())
    if not match:
        raise UserError(f"{quoted(text)} is not a size", "Write a number and a unit, such as 512M or 16G.")
    return int(float(match.group(1)) * _UNITS[match.group(2)])


def exact_size(size: int) -> str:
    """A form that parse_size reads back to the same whole number of KiB."""
    letter, unit = next((item for item in _UNITS.items() if size % item[1] == 0), ("k", KIB))
    return f"{size // unit}{letter.upper()}"


def human_size(size: int) -> str:
    letter, unit = next((item for item in _UNITS.items() if size >= item[1]), ("k", KIB))
    return f"{round(size / unit, 1):g} {letter.upper()}iB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
