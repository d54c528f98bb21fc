"""Parses the text of trace_pipe into records, and puts them in the order of their times."""

import re
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.jitter.blame.events import EVENTS

_LINE = re.compile(r" *(.*?)-(\d+) +\[(\d{3,})\] (\S{4,5}) +(\d+)\.(\d{6}): (?:(\w+): ?(.*)|<stack trace>)$")
_FRAME = re.compile(r" => (\w+)")
_LOST = re.compile(r"CPU:\d+ \[LOST (?:(\d+) )?EVENTS\]")
_PATTERNS = {event.name: re.compile(event.pattern) for event in EVENTS}
_WITH_STACK = {event.name for event in EVENTS if event.with_stack}
_MOST_HELD = 10000


class Record(NamedTuple):
    at_ns: int
    cpu: int
    tid: int  # The task that was running. In an interrupt, that task is a bystander.
    comm: str  # The kernel looks this name up when we read, so it can be `<...>` or a later name.
    in_interrupt: bool
    event: str
    fields: Dict[str, str]
    stack: List[str]  # The innermost function comes first.


class Reader:
    def __init__(self) -> None:
        self.lost = 0
        self._rest = b""
        self._held: List[Record] = []
        self._awaiting_stack: Dict[int, Record] = {}
        self._stack: List[str] = []

    def parse(self, data: bytes) -> List[Record]:
        """Returns the new records, and holds them for `release`. A record's stack may arrive with the next call."""
        whole, _, self._rest = (self._rest + data).rpartition(b"\n")
        found = [record for record in map(self._line, whole.decode("utf-8", "replace").split("\n")) if record]
        self._held += found
        return found

    def release(self, until_ns: float) -> List[Record]:
        """The kernel merges its CPUs' buffers as we read, so a sender's record can arrive after the receiver's."""
        self._held.sort(key=lambda record: record.at_ns)
        count = max(sum(record.at_ns <= until_ns for record in self._held), len(self._held) - _MOST_HELD)
        due, self._held = self._held[:count], self._held[count:]
        return due

    def _line(self, line: str) -> Optional[Record]:
        frame = _FRAME.match(line)
        if frame:
            self._stack.append(frame.group(1))
            return None
        self._stack = []
        match, lost = _LINE.match(line), _LOST.match(line)
        if not match:
            self.lost += int(lost.group(1) or 1) if lost else 0
            return None
        comm, tid, cpu, flags, seconds, microseconds, event, text = match.groups()
        if event is None:
            owner = self._awaiting_stack.pop(int(cpu), None)
            self._stack = owner.stack if owner else []
            return None
        fields = _PATTERNS[event].match(text) if event in _PATTERNS else None
        if not fields:
            return None
        at_ns = int(seconds + microseconds) * 1000
        record = Record(at_ns, int(cpu), int(tid), comm, flags[2] != ".", event, fields.groupdict(), [])
        if event in _WITH_STACK:
            self._awaiting_stack[record.cpu] = record
        return record
