"""Parses GRUB's script language, and expands its words."""

import collections
import re
from typing import Any, Callable, Deque, List, NamedTuple, Sequence, Tuple

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_VARIABLE = r"\$(?:\{[^}]*\}|\w+|[?#@*])"
_TOKEN = re.compile(
    rf"""[^\S\n]+|\\\n|#[^\n]*|([;\n{{}}]|(?:{_QUOTED}|\\.|{_VARIABLE}|[^\s;{{}}'"\\])+)|(.)""", re.DOTALL
)
_PIECE = re.compile(rf"{_QUOTED}|\\.|{_VARIABLE}", re.DOTALL)
_PIECE_IN_QUOTES = re.compile(rf'\\[$"\\\n]|{_VARIABLE}')
_SEPARATORS = (";", "\n")
_PARTS = ("then", "elif", "else", "fi", "do", "done")
# While a word is split, these stand for a space in quotes, and for quotes that may be empty.
_SPACE, _QUOTES = "\1", "\2"


class Command(NamedTuple):
    words: List[str]  # As they were written.
    blocks: List[List[Any]]  # Lists of commands: the body of an entry, or the conditions and branches of an `if`.


def parse(text: str) -> List[Command]:
    """Raises ValueError if a quote, a brace, an `if` or a loop is not closed."""
    tokens = _TOKEN.findall(text)
    if any(stray for _, stray in tokens):
        raise ValueError("a quote is not closed")
    return _block(collections.deque(token for token, _ in tokens if token), ())[0]


def _block(tokens: Deque[str], ends: Sequence[str]) -> Tuple[List[Command], str]:
    """The commands up to one of the ends, and the end that was met."""
    found: List[Command] = []
    while tokens:
        token = tokens.popleft()
        if token in ends:
            return found, token
        if token == "{" and found:
            found[-1].blocks.append(_block(tokens, ["}"])[0])
        elif token in (*_PARTS, "{", "}"):
            raise ValueError(f"'{token}' is out of place")
        elif token not in _SEPARATORS:
            found.append(_command(token, tokens))
    if ends:
        raise ValueError("it ends inside a block")
    return found, ""


def _command(first: str, tokens: Deque[str]) -> Command:
    command, end = Command([first], []), ""
    while first in ("if", "for", "while", "until") and end not in ("fi", "done"):
        block, end = _block(tokens, _PARTS)
        command.blocks.append(block)
    while not end and tokens and tokens[0] not in (*_SEPARATORS, "{", "}"):
        command.words.append(tokens.popleft())
    return command


def expand(words: Sequence[str], value_of: Callable[[str], str]) -> List[str]:
    """Takes out quotes and puts in variables. As in a shell, a variable outside quotes can give several words."""

    def piece(text: str) -> str:
        if text[0] == "$":
            return value_of(text.strip("${}"))
        if text[0] == "\\":
            return text[1].strip("\n").replace(" ", _SPACE)
        inside = text[1:-1] if text[0] == "'" else _PIECE_IN_QUOTES.sub(lambda m: piece(m.group()), text[1:-1])
        return re.sub(r"\s", _SPACE, inside) + _QUOTES

    line = " ".join(_PIECE.sub(lambda match: piece(match.group()), word) for word in words)
    return [word.replace(_SPACE, " ").replace(_QUOTES, "") for word in line.split()]
