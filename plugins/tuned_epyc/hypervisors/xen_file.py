"""The syntax of xl.cfg: reads its settings, and edits them in place."""

import bisect
import re
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Sequence, Tuple, TypeVar

from tuned_epyc.errors import UserError, quoted

T = TypeVar("T")

# These are the tokens of xl's own lexer, libxlu_cfg_l.l, except that we also take a carriage return as white space.
_TOKEN = re.compile(
    r"""(?P<space>[ \t\r]+) | (?P<comment>\#(?:[^\r\n]|\r(?!\n))*)
    | (?P<key>[a-z][._0-9a-z]*) | (?P<number>[0-9][0-9a-fx]*)
    | (?P<string>"(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*') | (?P<sign>\+=|[=,;\[\]\n]) | (?P<other>\S+|.)""",
    re.VERBOSE,
)
_ESCAPES = dict(zip("\\\"'abfnrtv", "\\\"'\a\b\f\n\r\t\v"))
_REST = re.compile(r"([ \t]*;?[ \t]*)(\r*\n|\r*\Z)?")  # What follows a statement on its line.
_MOST_DEPTH = 16
_SYNTAX = 'Write KEY = VALUE, where a value is a number, a "string" or a [list]. xl.cfg is not Python.'


class _Token(NamedTuple):
    kind: str  # A sign is its own kind.
    text: str
    start: int
    end: int


class _Statement(NamedTuple):
    key: str
    value: Any  # A string, or a list of values. xl too keeps a number as a string.
    start: int
    value_start: int
    end: int
    adds: bool


class _Edit(NamedTuple):
    start: int
    end: int
    text: str  # What takes the place of that stretch.
    removes: bool  # The statement or comment goes.


def literal(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    escaped = {char: "\\" + letter for letter, char in _ESCAPES.items() if char != "'"}
    return '"' + "".join(escaped.get(char, char) for char in value) + '"'


class File:
    """A parsed xl.cfg. Each edit returns a new File."""

    def __init__(self, text: str, source: str = "xl.cfg") -> None:
        self.text, self.source = text, source
        tokens = [
            _Token(m.group() if m.lastgroup == "sign" else m.lastgroup or "", m.group(), *m.span())
            for m in _TOKEN.finditer(text)
        ]
        self._comments = [token for token in tokens if token.kind == "comment"]
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._statements: Dict[str, List[_Statement]] = {}
        end = len(text.rstrip())
        rest = [_Token("end", "", end, end), *(t for t in reversed(tokens) if t.kind not in ("space", "comment"))]
        for statement in self._parse(rest):
            self._statements.setdefault(statement.key, []).append(statement)

    def _parse(self, rest: List[_Token]) -> Iterator[_Statement]:
        """`rest` is a stack of the tokens that are still to be read, with the next token last."""
        while self._skip(rest, "\n", ";") != "end":
            key, sign, first = self._take(rest, "key"), self._take(rest, "=", "+="), rest[-1]
            value, end = self._value(rest, 0)
            yield _Statement(key.text, value, key.start, first.start, end, sign.kind == "+=")
            rest.append(self._take(rest, "\n", ";", "end"))

    def _value(self, rest: List[_Token], depth: int) -> Tuple[Any, int]:
        """Returns the value, and the place where its text ends."""
        token = self._take(rest, "number", "string", *("[" if depth < _MOST_DEPTH else ""))
        if token.kind == "number":
            return token.text, token.end
        if token.kind == "string":
            return re.sub(r"\\(.)", lambda m: _ESCAPES.get(m.group(1), m.group()), token.text[1:-1]), token.end
        items = []
        while self._skip(rest, "\n") != "]":
            items.append(self._value(rest, depth + 1)[0])
            if self._skip(rest, "\n") != "]":
                self._take(rest, ",")
        return items, rest.pop().end

    @staticmethod
    def _skip(rest: List[_Token], *kinds: str) -> str:
        """Returns the kind of the first token that is not skipped."""
        while rest[-1].kind in kinds:
            rest.pop()
        return rest[-1].kind

    def _take(self, rest: List[_Token], *kinds: str) -> _Token:
        token = rest.pop()
        if token.kind not in kinds:
            found = {"end": "end of the file", "\n": "end of the line"}.get(token.kind, quoted(token.text))
            raise UserError(f"unexpected {found}", _SYNTAX).at(self._place(token.start))
        return token

    def _place(self, start: int) -> str:
        line = self.text.count("\n", 0, start) + 1
        return f"{self.source}:{line}"

    def __contains__(self, key: str) -> bool:
        return key in self._statements

    def get(self, key: str, read: Callable[[Any], T], default: T) -> T:
        """The key's value as `read` converts it. As in xl, the last `=` wins, and `+=` appends."""
        if key not in self:
            return default
        parts: List[Any] = []
        try:
            for statement in self._statements[key]:
                if statement.adds and parts and type(parts[0]) is not type(statement.value):
                    raise UserError("+= joins a string and a list", "Write both as lists, or both as strings.")
                parts = parts if statement.adds else []
                parts.append(statement.value)
            return read("".join(parts) if isinstance(parts[0], str) else [item for part in parts for item in part])
        except UserError as error:
            raise error.at(self.place_of(key)) from None

    def place_of(self, key: str) -> str:
        return f"{self._place(self._statements[key][-1].start)}: {key}"

    def comments(self, wanted: Callable[[str], bool], read: Callable[[List[str]], T]) -> T:
        """The wanted comments as `read` converts them."""
        found = [token for token in self._comments if wanted(token.text)]
        try:
            return read([token.text for token in found])
        except UserError as error:
            raise error.at(self._place(found[0].start)) from None

    def with_value(self, key: str, value: Any) -> "File":
        """Sets the key where it last stands, or at the end. None removes the key."""
        if key not in self:
            return self if value is None else self.with_lines([f"{key} = {literal(value)}"])
        statements, starts, edits = self._statements[key], [comment.start for comment in self._comments], []
        for old in statements:
            # Comments between the items of a list move to the lines above the key.
            inside = self._comments[bisect.bisect(starts, old.start) : bisect.bisect(starts, old.end - 1)]
            kept = "".join(comment.text + self._newline for comment in inside)
            head = self.text[old.start : old.value_start].replace("+=", "=")
            stays = old is statements[-1] and value is not None
            edits.append(_Edit(old.start, old.end, kept + head + literal(value) if stays else kept, not stays))
        return self._edited(edits)

    def _edited(self, edits: Sequence[_Edit]) -> "File":
        """Copies the text only once, since a key can repeat thousands of times. The edits are in the text's order."""
        done: List[str] = []
        indent, starts_line, end = "", True, 0  # The indent is not yet in `done`, since its line may go.
        for edit in edits:
            piece, end = indent + self.text[end : edit.start] + edit.text, edit.end
            done.append(piece.rstrip(" \t"))
            indent, starts_line = piece[len(done[-1]) :], done[-1].endswith("\n") if done[-1] else starts_line
            rest = _REST.match(self.text, end) if edit.removes else None
            if rest:  # Its semicolon goes too, and so does its line if that is now blank.
                indent, end = ("", rest.end()) if starts_line and rest[2] is not None else (indent, rest.end(1))
        return File("".join([*done, indent, self.text[end:]]), self.source)

    def with_comments(self, ours: Callable[[str], bool], lines: List[str]) -> "File":
        """Replaces the comments that `ours` picks."""
        if self.comments(ours, list) == lines:
            return self
        return self._edited([_Edit(c.start, c.end, "", True) for c in self._comments if ours(c.text)]).with_lines(lines)

    def with_lines(self, lines: Sequence[str]) -> "File":
        ending = self._newline if self.text and not self.text.endswith("\n") else ""
        return File(self.text + ending + "".join(line + self._newline for line in lines), self.source)
