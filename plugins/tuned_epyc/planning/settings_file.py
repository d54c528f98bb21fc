"""Reads `key = value` lines, from a variables file or from --set."""

import os
import re
from typing import Dict, Iterable, List, Optional

from tuned_epyc import files
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.planning.settings import Entry
from tuned_epyc.units import MIB

LIMIT_MB = 1

# Turns curly quotes and dashes into ASCII. A CPU list copied from a vendor's PDF often has them.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")
# A # is no part of a name if it starts a word, ends a word, or follows a quote, a priority or a count.
_BEFORE_COMMENT = re.compile(r"""(?i)(.*?(?:^|[\s,;"']|[^#](?=#+(?!\S))|:\s*(?:fifo|x)\s*[0-9]+))#""")
_ALTERNATIVES = ("housekeeping", "isolated_cores")


def read(path: str) -> List[Entry]:
    return from_bytes(files.read_limited(path, "settings file", LIMIT_MB), path)


def from_bytes(data: bytes, path: str) -> List[Entry]:
    return parse(decode(data, path), path)


def decode(data: bytes, path: str) -> str:
    if len(data) > LIMIT_MB * MIB:  # A file from a report archive has not been through read_limited.
        raise UserError(f"{path} is over the limit of {LIMIT_MB} MB", "Check that it is the right file.")
    if b"\0" in data:
        raise UserError(f"{path} is UTF-16, or not text", "Save it as UTF-8.")
    return data.decode("utf-8-sig", "replace")


def lines(text: str) -> List[str]:
    return re.split(r"\r\n?|\n", text)


def read_if_present(path: str) -> List[Entry]:
    """A missing file means the defaults. A broken symbolic link is an error."""
    return read(path) if os.path.lexists(path) else []


def parse(text: str, path: str) -> List[Entry]:
    seen: Dict[str, int] = {}
    entries = []
    for number, line in enumerate(lines(text), 1):
        entry = parse_line(line, f"{path}, line {number}")
        if entry is None:
            continue
        if entry.key in seen:
            problem = f"{path}: {entry.key} is set on line {seen[entry.key]} and again on line {number}"
            raise UserError(problem, "Keep one of the two lines.")
        seen[entry.key] = number
        entries.append(entry)
    return entries


def parse_line(line: str, place: str) -> Optional[Entry]:
    whole = line.translate(_TYPOGRAPHY)
    line = whole.partition("#")[0].strip()
    if not line or line.startswith(";") or line.lower() == "[variables]":
        return None
    key, equals, text = line.partition("=")
    if not equals:
        raise UserError(f"{place}: {quoted(line)} has no '='", "Write key = value, or start a comment with #.")
    key = re.sub(r"[-\s]+", "_", key.strip().lower())
    clear = _BEFORE_COMMENT.match(whole.partition("=")[2])
    uncut = (clear[1] if clear else whole.partition("=")[2]).strip()
    text = uncut if key == "threads" else text.strip()  # Programs do name their threads pool#0, pool#1 and so on.
    if key != "ccx_map":
        # " ;" starts a comment, unless a number follows: then it probably separates CPUs, which must not be dropped.
        text, uncut = (re.split(r"\s;(?!\s*(?:node)?[0-9])", each)[0].strip() for each in (text, uncut))
    is_cut = text != uncut
    if len(text) > 1 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1:
        text = text[1:-1].strip()
    return Entry(key, text, place, is_cut)


def overridden(entries: Iterable[Entry], options: Iterable[str]) -> List[Entry]:
    """Applies --set options to a file's entries. An option for either of _ALTERNATIVES replaces the entries of both."""
    given: Dict[str, Entry] = {}
    for option in options:
        entry = None if "#" in option else parse_line(option, "--set")
        if entry is None:
            raise UserError(f"--set {quoted(option)} is not a setting", "Write --set KEY=VALUE, with no comment.")
        given[entry.key] = entry
    replaced = set(given).union(_ALTERNATIVES if set(given) & set(_ALTERNATIVES) else ())
    return [entry for entry in entries if entry.key not in replaced] + list(given.values())
