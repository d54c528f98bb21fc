"""The base of every kind, status and mode."""

import enum


class Word(str, enum.Enum):
    """One of a fixed set of words. It prints as its value, in text and in JSON, on every version of Python."""

    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        """argparse lists an option's choices by their repr."""
        return str.__repr__(self)
