"""Parses GRUB's script language, and expands its words."""

import collections
import re
from typing import Any, Callable, Deque, Iterator, List, Match, NamedTuple, Sequence, Tuple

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
    spans: List[Tuple[int, int]]  # Where each word starts and ends in the text.

    @property
    def loads_kernel(self) -> bool:
        return self.words[0] in ("linux", "linux16", "linuxefi")


def parse(text: str) -> List[Command]:
    """Raises ValueError if a quote, a brace, an `if` or a loop is not closed."""
    tokens = [token for token in _TOKEN.finditer(text) if token.lastindex]
    if any(token.group(2) for token in tokens):
        raise ValueError("a quote is not closed")
    try:
        return _block(collections.deque(tokens), ())[0]
    except RecursionError:
        raise ValueError("its blocks are nested too deeply") from None


def _block(tokens: Deque[Match[str]], ends: Sequence[str]) -> Tuple[List[Command], str]:
    """The commands up to one of the ends, and the end that was met."""
    found: List[Command] = []
    while tokens:
        match = tokens.popleft()
        token = match.group()
        if token in ends:
            return found, token
        if token == "{" and found:
            found[-1].blocks.append(_block(tokens, ["}"])[0])
        elif token in (*_PARTS, "{", "}"):
            raise ValueError(f"'{token}' is out of place")
        elif token not in _SEPARATORS:
            found.append(_command(match, tokens))
    if ends:
        raise ValueError("it ends inside a block")
    return found, ""


def _command(first: Match[str], tokens: Deque[Match[str]]) -> Command:
    words, blocks, end = [first], [], ""
    while first.group() in ("if", "for", "while", "until") and end not in ("fi", "done"):
        block, end = _block(tokens, _PARTS)
        blocks.append(block)
    while not end and tokens and tokens[0].group() not in (*_SEPARATORS, "{", "}"):
        words.append(tokens.popleft())
    return Command([word.group() for word in words], blocks, [word.span() for word in words])


def walk(commands: Sequence[Command]) -> Iterator[Command]:
    """Each command, and those in its blocks, in the order of the text."""
    for command in commands:
        yield command
        for block in command.blocks:
            yield from walk(block)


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
