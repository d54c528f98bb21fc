"""Reads the value of `threads`: patterns, each with an optional count and priority."""

import re
from typing import Dict, Tuple

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.planning import patterns
from tuned_epyc.workloads.model import NamedThread

NAME_BYTES = 15

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,;\s])+""")
_FORM = (
    "Write NAME, NAME:fifoN with N from 1 to 99, or NAME:x4:fifoN for a pool of 4 cores. "
    "For a colon in the name itself, write ?."
)


def parse(text: str, has_pools: bool = True) -> Tuple[NamedThread, ...]:
    """Without `has_pools`, :x4 is a part of the name, as it is in a record of release 1.5.0."""
    text = re.sub(r"(?i) ?: ?fifo(?: (?=[0-9]))?", ":fifo", " ".join(text.split()))
    text = re.sub(r"(?i) ?: ?x ?(?=[0-9])", ":x", text) if has_pools else text
    threads: Dict[str, NamedThread] = {}
    for thread in (_thread(re.sub("[\"']", "", word), has_pools) for word in _WORD.findall(text)):
        if thread.pattern in threads:
            raise UserError(f"{quoted(thread.pattern)} is named twice", "For two cores, name it once and add :x2.")
        threads[thread.pattern] = thread
    return tuple(threads.values())


def _thread(word: str, has_pools: bool) -> NamedThread:
    pool = re.fullmatch(r"(.*):x0*([1-9][0-9]{0,3})((?::fifo[0-9]*)?)", word) if has_pools else None
    rest = pool[1] + pool[3] if pool else word
    match = re.fullmatch(r"(?i)(.*):((?:fifo|rr)(?![a-z]).*)", rest)
    pattern, policy = match.groups() if match else (rest, "")
    if not re.fullmatch(r"|fifo[1-9][0-9]?", policy) or re.fullmatch(r"|.*:[0-9]+", pattern):
        raise UserError(f"{quoted(word)} is not a thread's name and priority", _FORM)
    return NamedThread(pattern, int(policy[4:] or 0), int(pool[2]) if pool else 0)


def check(text: str) -> None:
    """Refuses a pattern that is cut, or that no thread can match."""
    if re.search("[\"']", re.sub("\"[^\"]*\"|'[^']*'", "", text)):
        fix = "Close it. A # after a space starts a comment even in quotes, so write ? for that space."
        raise UserError(f"{quoted(text)} has a quote that is not closed", fix)
    split = re.search(r"(?i)(?:[*?\]]\s+x|[^\s,;:]\s+fifo)[0-9]+(?!\S)", text)
    if split:
        fix = "Join them with a colon, as in worker-*:x4:fifo50. For a thread with such a name, write [x]4 or [f]ifo50."
        raise UserError(f"{quoted(split[0].split()[-1])} stands apart from the name before it", fix)
    for pattern, priority, count in parse(text):
        patterns.check(pattern)
        plain = patterns.simplified(pattern)
        if re.search(r":(xN?$|x-?[0-9]|fifo[0-9]|[0-9]+x$)", plain):
            raise UserError(f"{quoted(pattern)} has a count or a priority that is wrong, or is repeated", _FORM)
        if not priority and not count and not re.fullmatch(r"[^#]*(#[0-9*?][0-9*?-]*)?", plain):
            fix = "Put a space before a comment, or write [#] for a # in the name."
            raise UserError(f"the # in {quoted(pattern)} could start a comment, or be a part of the name", fix)
        if len(plain.replace("*", "").encode()) > NAME_BYTES:
            fix = f"Write {quoted(pattern.encode()[:NAME_BYTES].decode(errors='ignore') + '*')}."
            raise UserError(f"the kernel cuts a thread's name to 15 bytes, so {quoted(pattern)} never matches", fix)
