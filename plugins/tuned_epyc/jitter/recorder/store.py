"""The record, in SQLite. Its times are nanoseconds since 1970.

A stretch says that every interruption of its CPUs is there. Whatever no stretch covers was not recorded.
"""

import contextlib
import json
import os
import sqlite3
import urllib.parse
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.blame.actors import Actor
from tuned_epyc.jitter.blame.attribution import Interruption, Origin
from tuned_epyc.jitter.blame.reasons import Reason
from tuned_epyc.jitter.recorder.storms import LONGEST_SUM_NS, Row

FOLDER = "/var/lib/epyc-record"
PATH = FOLDER + "/record.sqlite"
SCHEMA_VERSION = 1
MOST_EVENTS, _MOST_STRETCHES = 2000000, 20000

_SOURCE = "workload, process, thread, unit, reason_id, reason, remedy, function"
_LABELS = "workload, process, unit, reason_id"
_SCHEMA = f"""
BEGIN;
CREATE TABLE sources (id INTEGER PRIMARY KEY AUTOINCREMENT, {_SOURCE}, last_ns DEFAULT 0, UNIQUE ({_SOURCE}));
CREATE TABLE totals ({_LABELS}, interrupts DEFAULT 0, preemptions DEFAULT 0, last_ns DEFAULT 0, UNIQUE ({_LABELS}));
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, source, pid, cpu, at_ns, is_preemption, length_ns, times,
    span_ns);
CREATE INDEX events_by_time ON events (at_ns);
CREATE TABLE stretches (id INTEGER PRIMARY KEY AUTOINCREMENT, first_ns, last_ns, lost, about);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class Setup(NamedTuple):
    """How the machine was set up during a stretch."""

    workloads: Dict[int, str]  # For each recorded CPU, its workload or an empty string.
    kernel: str
    profile: Optional[str]
    warnings: Sequence[str]


class Stretch(NamedTuple):
    first_ns: int
    last_ns: int
    lost: int  # The records of the trace that were lost just before it.
    setup: Setup


class Total(NamedTuple):
    workload: str
    process: str
    unit: str
    reason: str
    interrupts: int
    preemptions: int


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def save(self, row: Row) -> None:
        seen, (actor, reason) = row.seen, row.seen.origin
        source = row.workload, actor.process, actor.thread, actor.unit, *reason
        found, last_ns = self._row("sources", _SOURCE, source), seen.at_ns + seen.span_ns
        self._run("UPDATE sources SET last_ns = max(last_ns, ?) WHERE id = ?", (last_ns, found))
        total = self._row("totals", _LABELS, (row.workload, actor.process, actor.unit, reason.id))
        count = "preemptions" if seen.is_preemption else "interrupts"
        rise = f"UPDATE totals SET {count} = {count} + ?, last_ns = max(last_ns, ?) WHERE rowid = ?"
        self._run(rise, (seen.times - row.saved, last_ns, total))
        event = (row.id or None, found, actor.pid, *seen[:3], *seen[4:])
        row.id = self._run("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", event).lastrowid or 0
        row.saved = seen.times

    def _row(self, table: str, columns: str, values: Sequence[str]) -> int:
        """Finds the row with these values, or adds it."""
        found = self._run(f"SELECT rowid FROM {table} WHERE {columns.replace(',', ' = ? AND')} = ?", values).fetchone()
        adding = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(values))})"
        return int(found[0] if found else self._run(adding, values).lastrowid or 0)

    def begin(self, stretch: Stretch) -> int:
        about = json.dumps(stretch.setup._asdict())
        return self._run("INSERT INTO stretches VALUES (NULL, ?, ?, ?, ?)", (*stretch[:3], about)).lastrowid or 0

    def extend(self, stretch_id: int, last_ns: int) -> None:
        self._run("UPDATE stretches SET last_ns = ? WHERE id = ?", (last_ns, stretch_id))

    def prune(self, now_ns: int, age_ns: int) -> None:
        """SQLite reuses the room of what is deleted, so the file stops growing."""
        surplus = f"FROM events WHERE id <= (SELECT max(id) FROM events) - {MOST_EVENTS}"
        last_ns = self._run(f"SELECT ifnull(max(at_ns + span_ns), 0) {surplus}").fetchone()[0]
        horizon = (max(now_ns - age_ns, min(last_ns + 1, now_ns)),)
        self._run(f"DELETE {surplus}")
        self._run("DELETE FROM events WHERE at_ns < ?1 AND at_ns + span_ns < ?1", horizon)
        for table in ("sources", "totals"):
            self._run(f"DELETE FROM {table} WHERE last_ns < ?", horizon)
        self._run("UPDATE stretches SET first_ns = ?1, lost = 0 WHERE first_ns < ?1", horizon)
        newest = self._run("SELECT ifnull(max(id), 0) FROM stretches").fetchone()[0]
        emptied = "DELETE FROM stretches WHERE (id < ? AND last_ns <= first_ns) OR id <= ?"
        self._run(emptied, (newest, newest - _MOST_STRETCHES))

    def stretches(self, since_ns: int) -> List[Stretch]:
        """Those that end after that time, in order. Times that come again after a step of the clock are cut off."""
        asked = "SELECT first_ns, min(last_ns, ?) AS until, lost, about FROM stretches WHERE until > max(?, first_ns)"
        rows = self._run(asked + " ORDER BY first_ns", (self.recorded_until(), since_ns))
        return [Stretch(first, last, lost, _setup(about)) for first, last, lost, about in rows]

    def recorded_until(self) -> int:
        return int((self._run("SELECT last_ns FROM stretches ORDER BY id DESC LIMIT 1").fetchone() or [0])[0])

    def events(self, since_ns: int, until_ns: int) -> Iterator[Tuple[Interruption, str]]:
        """Each comes with its CPU's workload. A sum counts if any part of it lies between the times."""
        asked = (
            f"SELECT {_SOURCE}, pid, cpu, at_ns, is_preemption, length_ns, times, span_ns FROM events "
            "JOIN sources ON sources.id = source WHERE at_ns BETWEEN ? AND ? AND at_ns + span_ns >= ? ORDER BY at_ns"
        )
        for row in self._run(asked, (since_ns - LONGEST_SUM_NS, until_ns, since_ns)):
            workload, process, thread, unit = row[:4]
            origin = Origin(Actor(process, thread, row[8], unit, not process), Reason(*row[4:8]))
            yield Interruption(row[9], row[10], bool(row[11]), origin, *row[12:]), workload

    def totals(self, since_ns: int) -> List[Total]:
        """The whole counts of the culprits that have been seen since that time, the latest first."""
        asked = f"SELECT {_LABELS}, interrupts, preemptions FROM totals WHERE last_ns >= ? ORDER BY last_ns DESC"
        return [Total(*row) for row in self._run(asked, (since_ns,))]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN")
        yield
        self._run("COMMIT")


def _setup(text: str) -> Setup:
    try:
        data = json.loads(text)
        workloads = {int(cpu): name for cpu, name in data["workloads"].items()}
        return Setup(workloads, data["kernel"], data["profile"], data["warnings"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise sqlite3.DatabaseError("a stretch is damaged") from None


@contextlib.contextmanager
def for_reading(host: Host) -> Iterator[Store]:
    try:
        os.close(os.open(host.path(PATH), os.O_RDONLY))
    except PermissionError:
        raise UserError(f"you may not read {PATH}", "Use sudo, or join the group systemd-journal.") from None
    except FileNotFoundError:
        raise UserError("nothing has been recorded", "Run `sudo systemctl enable --now epyc-record`.") from None
    with _opened(host, "ro") as database:
        yield Store(database)


@contextlib.contextmanager
def for_writing(host: Host) -> Iterator[Store]:
    os.makedirs(host.path(FOLDER), 0o750, exist_ok=True)
    os.close(os.open(host.path(PATH), os.O_RDONLY | os.O_CREAT, 0o640))
    with _opened(host, "rw") as database:
        # With this log a reader never holds up the recorder, and a commit outlasts a kill without waiting for the disk.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 0")
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            database.executescript(_SCHEMA)
        # SQLite deletes the log's files when a writer is the last to close. Without them only root could read the
        # record, so a connection that cannot delete them closes last.
        with _opened(host, "ro"), contextlib.closing(database):
            yield Store(database)


@contextlib.contextmanager
def _opened(host: Host, mode: str) -> Iterator[sqlite3.Connection]:
    address = f"file:{urllib.parse.quote(host.path(PATH))}?mode={mode}"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
                raise UserError(f"{PATH} comes from a newer tuned-profiles-epyc", "Upgrade this package.")
            yield database
    except sqlite3.Error as error:
        fix = f"Make room on its disk. If it is damaged, move {FOLDER} away and run `systemctl restart epyc-record`."
        raise UserError(f"cannot use {PATH}: {error}", fix) from None
