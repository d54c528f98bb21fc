"""Adds our arguments to command lines that belong to the administrator, and records which words are ours.

A word that was there before is the administrator's, and is never doubled or taken out."""

import contextlib
import itertools
import json
import os
import re
from typing import Any, Callable, Dict, List, Match, NamedTuple, Pattern, Sequence

from tuned_epyc import cmdline, stored_json
from tuned_epyc.bootloader import boot_record
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host

PATH = "/var/lib/tuned-epyc/additions.json"
SCHEMA_VERSION = 1
# Each new kernel gets its command line from this file. Without the file, it gets that of the running kernel.
SOURCE = "/etc/kernel/cmdline"


class Syntax(NamedTuple):
    """How a boot loader reads one kind of file."""

    lines: Pattern[str]  # Its first group matches the arguments on a line.
    split: Callable[[str], List[str]] = cmdline.WORD.findall  # Gives the words as they are written.

    def words(self, text: str) -> List[str]:
        return self.split(" ".join(self.lines.findall(text)))


ALL_LINES = Syntax(re.compile(r"^(?![ \t]*#)(.*\S)", re.MULTILINE))
FIRST_LINE = Syntax(re.compile(r"\A(.*\S)"))
OPTIONS = Syntax(re.compile(r"^[ \t]*options([ \t].*\S)", re.MULTILINE))


class Addition(NamedTuple):
    path: str
    words: List[str]
    created: str  # If we had to create the file, its command line without our words.


Record = Dict[str, Addition]


def read(host: Host) -> Record:
    text = host.read_if_present(PATH)
    fix = f"Take our arguments out of {SOURCE} and the entries by hand, and delete it."
    return {} if text is None else stored_json.load(text, _from_json, PATH, "record of boot arguments", fix)


def _from_json(data: Any) -> Record:
    stored_json.check_version(data, SCHEMA_VERSION)
    return {each.path: each for each in stored_json.field(data, "files", List[Addition])}


def _save(host: Host, record: Record) -> None:
    if not any(each.words or each.created for each in record.values()):
        host.remove(PATH)
    elif record != read(host):
        data = {"schema_version": SCHEMA_VERSION, "files": [each._asdict() for each in record.values()]}
        host.save(PATH, json.dumps(data, indent=1) + "\n")


def words_in(record: Record, path: str) -> List[str]:
    """An entry that is not in the record was made later, from SOURCE, and so has the words that we put there."""
    found = record.get(path) or record.get(SOURCE)
    return found.words if found else []


def arguments_in(text: str, syntax: Syntax) -> List[str]:
    return cmdline.split(" ".join(syntax.lines.findall(text)))


def running_arguments(host: Host) -> List[str]:
    """The running kernel's, without those that the boot loader adds by itself."""
    words = cmdline.split(host.get("/proc/cmdline") or "")
    return [word for word in words if not word.startswith(("initrd=", "BOOT_IMAGE="))]


def provide_source(host: Host, arguments: Sequence[str]) -> None:
    """Creates SOURCE if it is absent. Otherwise a new kernel would get our arguments for good, from the running one."""
    if not host.exists(SOURCE):
        _write_source(host, arguments, [])


def refresh_source(host: Host, arguments: Sequence[str]) -> None:
    """A SOURCE that we created stands in for the running kernel's command line, so until someone edits it, it follows
    the default entry as that would."""
    ours = read(host).get(SOURCE)
    if ours and ours.created and host.read_if_present(SOURCE) == _source_line(ours):
        _write_source(host, arguments, ours.words)


def _write_source(host: Host, arguments: Sequence[str], words: List[str]) -> None:
    vendors = arguments_in(host.read_if_present("/usr/lib/kernel/cmdline") or "", ALL_LINES)
    ours = Addition(SOURCE, words, " ".join(f'"{word}"' if " " in word else word for word in vendors or arguments))
    _save(host, {**read(host), SOURCE: ours})
    host.provide(SOURCE, _source_line(ours) + "\n")


def _source_line(ours: Addition) -> str:
    return _replaced(ALL_LINES.lines, [], ours.words, ours.created)


def update(host: Host, files: Dict[str, Syntax], arguments: Sequence[str], then: Callable[[], bool] = bool) -> bool:
    """Puts the arguments in each file, in place of those that we added before, and returns whether anything changed.
    If any file would not read back as it should, none is written. The old words stay in the record until `then` has
    succeeded too."""
    old, changed = read(host), False
    new: Record = {}
    texts = {}
    for path in filter(host.exists, files):
        syntax, text, ours = files[path], host.read_exactly(path), words_in(old, path)
        bare = _edited(path, syntax, ours, [], text)
        # A rescue entry stays untuned. So does an entry with no options, where ours would replace the loader's own.
        is_spared = "rescue" in os.path.basename(path) or not (path == SOURCE or syntax.lines.search(text))
        words = [] if is_spared else cmdline.lacking(arguments, arguments_in(bare, syntax))
        new[path] = Addition(path, words, old[path].created if path in old else "")
        if words != ours or cmdline.lacking(words, arguments_in(text, syntax)):
            texts[path] = _edited(path, syntax, [], words, bare)
    # While the files change, the record has both the old words and the new, so that a kill loses track of none.
    both = {path: each._replace(words=_union(words_in(old, path), each.words)) for path, each in new.items()}
    _save(host, {**old, **both})
    for path, text in texts.items():
        changed |= host.replace(path, text)
    changed |= then()
    _save(host, new)
    return changed


def _union(first: List[str], second: List[str]) -> List[str]:
    return first + [word for word in second if word not in first]


def _edited(path: str, syntax: Syntax, old: Sequence[str], new: Sequence[str], text: str) -> str:
    """The text with the new words in place of the old, once the boot loader's way of reading it has confirmed that."""
    edited = _replaced(syntax.lines, old, new, text)
    if edited == text:
        return text
    with contextlib.suppress(ValueError):
        kept = cmdline.without(syntax.words(text), old)
        end = len(cmdline.for_kernel(kept))
        if syntax.words(edited) == [*kept[:end], *new, *kept[end:]]:
            return edited
    problem = f"{path} would not read back with its own arguments and ours, so it stays as it is"
    raise UserError(problem, "Look there for an open quote, a comment or a stray backslash, and try again.")


def _replaced(lines: Pattern[str], old: Sequence[str], new: Sequence[str], text: str) -> str:
    """Our words go last, so that they win, but before a --, which hands the rest to init."""
    for word in old:
        for start, end in [each.span() for each in _kernel_words(lines, text) if each.group() == word][-1:]:
            text = text[: start - (text[start - 1 : start] == " ")] + text[end:]
    ends = [word.end() for word in _kernel_words(lines, text)]
    if not ends:
        return " ".join(new) + "\n" + text if new else text
    return text[: ends[-1]] + "".join(f" {word}" for word in new) + text[ends[-1] :]


def _kernel_words(lines: Pattern[str], text: str) -> List[Match[str]]:
    words = (word for line in lines.finditer(text) for word in cmdline.WORD.finditer(text, *line.span(1)))
    return list(itertools.takewhile(lambda word: word.group() != cmdline.END, words))


def remove_source_if_spare(host: Host) -> None:
    """A SOURCE that we created goes once the running kernel, which then takes its place, has none of our arguments."""
    record = read(host)
    if SOURCE not in record or not record[SOURCE].created:
        return
    line = record[SOURCE].created
    if host.read_if_present(SOURCE) == line:
        if boot_record.still_running(host) - set(cmdline.split(line)):
            return
        host.remove(SOURCE)
    _save(host, {})
