"""Makes the machine match a plan and, where the plan no longer asks for a change, puts the original back."""

import contextlib
import errno
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc import units
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import concerns, knobs
from tuned_epyc.reconciler.journal import Entry, Journal
from tuned_epyc.reconciler.knobs import Key, Knob, Statement, Want


class Outcome(NamedTuple):
    changes: List[str]
    notes: List[str]
    failures: List[str]


def reconcile(host: Host, plan: Optional[Plan], journal: Journal, dry_run: bool = False) -> Outcome:
    run = _Run(host, journal, dry_run)
    statements: List[Statement] = []
    first: List[Statement] = []
    errors: List[Tuple[str, OSError]] = []
    if plan:
        context = concerns.context(host, plan, journal)
        for concern in concerns.FIRST:
            found, failed = concerns.statements(context, [concern])
            for statement in found:
                run.enforce(statement)
            first, errors = first + found, errors + failed
        context = context._replace(fixed=frozenset(journal.fixed))
        statements, more_errors = concerns.statements(context, concerns.REST)
        errors += more_errors
    run.outcome.failures.extend(f"{name}: {error}" for name, error in errors)
    if not errors:  # Otherwise what is still wanted is not known.
        wanted = {want.knob.key for statement in first + statements for want in statement.wants}
        journal.fixed &= wanted
        run.restore([key for key in journal.entries if key not in wanted])
    for statement in statements:
        run.enforce(statement)
    return run.outcome


class _Run:
    def __init__(self, host: Host, journal: Journal, dry_run: bool) -> None:
        self.host, self.journal, self.dry_run = host, journal, dry_run
        self.outcome = Outcome([], [], [])

    def enforce(self, statement: Statement) -> None:
        due = [want for want in statement.wants if self._is_due(want)]
        self.outcome.notes.extend([*statement.notes, *(want.note for want in due if want.note)])
        if statement.unavailable:
            self.outcome.notes.append(f"{statement.id} is unavailable: {statement.unavailable}")
        if self.dry_run:
            self.outcome.changes.extend(_change(want.knob, want.actual, want.values[0]) for want in due)
            return
        # All originals are saved first: changing one knob can change another, as stopping a service stops its socket.
        self._begin({want.knob.key: self._original(want) for want in due})
        errors = [(want.knob, self._write(want)) for want in self._left_by_prepare(due)]
        self.journal.save()
        self._fail(statement.id, [_Failure(knob, error) for knob, error in errors if error])

    def _is_due(self, want: Want) -> bool:
        entry = self.journal.entries.get(want.knob.key)
        interrupted = entry is not None and entry.written is None
        return interrupted or not (want.complies or want.knob.key in self.journal.fixed)

    def _original(self, want: Want) -> str:
        """A value that someone else has set since our last write is the new original."""
        entry = self.journal.entries.get(want.knob.key)
        return entry.original if entry and entry.written in (None, want.actual) else want.actual

    def _begin(self, originals: Dict[Key, str]) -> None:
        self.journal.entries.update({key: Entry(original, None) for key, original in originals.items()})
        self.journal.save()

    def _left_by_prepare(self, due: List[Want]) -> List[Want]:
        try:
            done = due[0].knob.prepare(self.host, due) if due else {}
        except OSError:
            return due  # The write that it concerns meets the error again.
        for want in due:
            key = want.knob.key
            if key in done:
                self.journal.entries[key] = self.journal.entries[key]._replace(written=done[key])
                self.outcome.changes.append(_change(want.knob, want.actual, done[key]))
        return [want for want in due if want.knob.key not in done]

    def _write(self, want: Want) -> Optional[OSError]:
        knob, entries = want.knob, self.journal.entries
        error = self._first_that_fits(knob, want.values)
        try:
            now = knob.read(self.host)
        except OSError as unreadable:
            return error or unreadable
        if now is None or (error and error.errno in knob.refusals):
            del entries[knob.key]
            self.journal.fixed.update([knob.key] if now is not None else [])
            return None
        if not error or knob.is_atomic:
            entries[knob.key] = Entry(entries[knob.key].original, now)
        if not error:
            self.outcome.changes.append(_change(knob, want.actual, now))
        return error

    def _first_that_fits(self, knob: Knob, values: Iterable[str]) -> Optional[OSError]:
        failure = None
        for value in values:
            try:
                knob.write(self.host, value)
                return None
            except OSError as error:
                failure = error
                if error.errno != errno.ENOSPC:
                    break
        return failure

    def restore(self, keys: List[Key]) -> None:
        """Newest first. A value that someone else has changed since is theirs, and stays."""
        entries = self.journal.entries
        found = {key: knobs.from_key(key).read(self.host) for key in reversed(keys)}
        ours = {key: now for key, now in found.items() if now is not None and _needs_undoing(entries[key], now)}
        if self.dry_run:
            self.outcome.changes.extend(_change(knobs.from_key(k), now, entries[k].original) for k, now in ours.items())
            return
        for key in found.keys() - ours.keys():
            del entries[key]
        self._begin({key: entries[key].original for key in ours})
        for kind in {type(knobs.from_key(key)) for key in ours}:
            with contextlib.suppress(OSError):  # The write that it concerns meets the error again.
                kind.prepare_restore(self.host, {key: entries[key].original for key in ours if key[0] == kind.kind})
        failures = [self._put_back(knobs.from_key(key), now) for key, now in ours.items()]
        self.journal.save()
        self._fail("restore", [failure for failure in failures if failure])

    def _put_back(self, knob: Knob, now: str) -> Optional["_Failure"]:
        original = self.journal.entries[knob.key].original
        error = None if knob.is_atomic and now == original else self._first_that_fits(knob, [original])
        if error and error.errno not in knob.refusals and knob.read(self.host) is not None:
            return _Failure(knob, error)
        del self.journal.entries[knob.key]
        if not error and now != original:
            self.outcome.changes.append(_change(knob, now, original))
        return None

    def _fail(self, name: str, failures: List["_Failure"]) -> None:
        """One line for each cause, however many knobs it stopped."""
        by_cause: Dict[str, List[Knob]] = {}
        for knob, error in failures:
            by_cause.setdefault(knob.explain(error), []).append(knob)
        for cause, stopped in by_cause.items():
            others = f" and {units.count(len(stopped) - 1, 'other')}" if len(stopped) > 1 else ""
            self.outcome.failures.append(f"{name}: cannot set {stopped[0]}{others}: {cause}")


class _Failure(NamedTuple):
    knob: Knob
    error: OSError


def _needs_undoing(entry: Entry, now: str) -> bool:
    return entry.written is None or entry.written == now != entry.original


def _change(knob: Knob, before: str, after: str) -> str:
    return f"{knob}: {knob.show(before)} -> {knob.show(after)}"
