"""Makes the machine match a plan and, where the plan no longer asks for a change, puts the original back."""

import contextlib
import errno
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Set

from tuned_epyc import units
from tuned_epyc.errors import FAULTS, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import service
from tuned_epyc.keeper.service import Line
from tuned_epyc.owners import kept
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import concerns, decision, knobs, stalls
from tuned_epyc.reconciler.concerns import keeper
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.reconciler.knobs import Context, Entry, Key, Knob, Statement, Want
from tuned_epyc.reconciler.outcome import Outcome


def reconcile(
    host: Host,
    plan: Optional[Plan],
    journal: Journal,
    outcome: Outcome,
    workloads: Optional[decision.Decision] = None,
    dry_run: bool = False,
) -> None:
    """Without `workloads`, it goes by the workloads file."""
    run = _Run(host, journal, outcome, dry_run)
    statements: List[Statement] = []
    if keeper.has_pins(journal.entries) and not dry_run:
        with outcome.attempt("adopt the named threads"):
            service.once(host)
    if plan:
        context = concerns.context(host, plan, journal, workloads)
        outcome.notes.extend(context.workloads.placement.warnings)
        outcome.failures.extend(context.workloads.about_refusal)
        earlier = len(outcome.changes)
        run.settle(context, concerns.QUEUES)
        if outcome.changes[earlier:]:
            context = concerns.context(host, plan, journal, context.workloads)
        for concern in concerns.FIRST:
            run.enforce(run.read(context, concern))
        context = context._replace(kernel_managed=frozenset(journal.kernel_managed))
        statements = [statement for concern in concerns.REST for statement in run.read(context, concern)]
    run.restore_unwanted(lambda kind: not plan or kind not in concerns.QUEUES.kinds)
    run.enforce(statements)
    if plan and dry_run:
        outcome.changes.extend(keeper.due(context))
    elif plan and (service.is_needed(plan, context.workloads.ready) or host.exists(kept.PATH)):
        place_threads(host, outcome)


def place_threads(host: Host, outcome: Outcome, step: Callable[[Host], List[Line]] = service.once) -> None:
    """Comes last, since a thread can have its CPU only once the cpusets allow it."""
    with outcome.attempt("place the workloads' threads"):
        for text, is_failure in step(host):
            (outcome.failures if is_failure else outcome.changes).append(text)


def reconcile_part(host: Host, plan: Plan, journal: Journal, outcome: Outcome, concern: concerns.Concern) -> None:
    """Does only one concern's part of `reconcile`. It goes by the recorded placement, so that no edit of the file takes
    effect just because a service has started."""
    context = concerns.context(host, plan, journal, decision.recorded(host, plan))
    _Run(host, journal, outcome, dry_run=False).settle(context, concern)


class _Run:
    def __init__(self, host: Host, journal: Journal, outcome: Outcome, dry_run: bool) -> None:
        self.host, self.journal, self.outcome, self.dry_run = host, journal, outcome, dry_run
        self.wanted: Set[Key] = set()
        self.unread_kinds: Set[str] = set()
        self.failed: Dict[str, List[Knob]] = {}  # The knobs that the present step could not set, by cause.

    def read(self, context: Context, concern: concerns.Concern) -> List[Statement]:
        statements, errors = concern.read(context)
        self.wanted.update(want.knob.key for statement in statements for want in statement.wants)
        if errors:
            self.unread_kinds.update(concern.kinds)
            self.outcome.failures.extend(f"{concern.name}: {one_line(error)}" for error in errors)
        return statements

    def settle(self, context: Context, concern: concerns.Concern) -> None:
        """Serves only a concern that shares its kinds of knob with no other."""
        statements = self.read(context, concern)
        self.restore_unwanted(lambda kind: kind in concern.kinds)
        self.enforce(statements)

    def enforce(self, statements: List[Statement]) -> None:
        for statement in statements:
            due = [want for want in statement.wants if self._is_due(want)]
            self.outcome.notes.extend([*statement.warnings, *(want.warning for want in due if want.warning)])
            if statement.unavailable:
                self.outcome.notes.append(f"{statement.id} is unavailable: {statement.unavailable}")
            self._write_all(due, restoring=False)
            if statement.if_refused and any(want.knob.key in self.journal.kernel_managed for want in due):
                self.outcome.notes.append(f"{statement.id} is unavailable: {statement.if_refused}")
            self._report_failed(statement.id)

    def _is_due(self, want: Want) -> bool:
        entry = self.journal.entries.get(want.knob.key)
        interrupted = entry is not None and entry.written is None
        return interrupted or not (want.complies or want.knob.key in self.journal.kernel_managed)

    def restore_unwanted(self, covers: Callable[[str], bool]) -> None:
        """Undoes the newest change first, since a later change can depend on an earlier one."""
        entries, due = self.journal.entries, []
        self.journal.kernel_managed -= set(self._unwanted(self.journal.kernel_managed, covers))
        for key in reversed(self._unwanted(entries, covers)):
            knob, entry = knobs.from_key(key), entries[key]
            with self._trying(knob):
                now = knob.read(self.host)
                if now is not None and (entry.written is None or entry.written == now != entry.original):
                    due.append(Want(knob, now, False, [entry.original]))
                else:
                    del entries[key]  # The knob is gone, is back already, or holds a value that someone else chose.
        self._write_all(due, restoring=True)
        self._report_failed("restore")

    def _unwanted(self, keys: Iterable[Key], covers: Callable[[str], bool]) -> List[Key]:
        """A concern that could not read the machine may still want any knob of its kinds, so those are left alone."""
        return [key for key in keys if covers(key[0]) and key not in self.wanted and key[0] not in self.unread_kinds]

    def _write_all(self, wants: List[Want], restoring: bool) -> None:
        due = []
        for want in wants:
            with self._trying(want.knob):
                stalls.check(self.host, want)
                if self.dry_run:
                    self._report_change(want, want.values[0])
                else:
                    due.append(want)
        if self.dry_run:
            return
        # All originals are saved first: changing one knob can change another, as stopping a service stops its socket.
        before = dict(self.journal.entries)
        self.journal.entries.update({want.knob.key: Entry(self._original(want), None) for want in due})
        if not self._save() and not restoring:
            self.journal.entries = before  # A change that is not in the journal could never be undone.
            return
        for kind in {type(want.knob) for want in due}:
            with contextlib.suppress(*FAULTS):  # The write of the knob at fault meets the error again, and reports it.
                kind.prepare(self.host, [want for want in due if type(want.knob) is kind])
        for want in due:
            with self._trying(want.knob):
                self._write(want, restoring)
        self._save()

    def _original(self, want: Want) -> str:
        """A value that someone else has set since our last write is the new original."""
        if want.original is not None:
            return want.original
        entry = self.journal.entries.get(want.knob.key)
        return entry.original if entry and entry.written in (None, want.actual) else want.actual

    def _save(self) -> bool:
        try:
            self.journal.save()
        except OSError as error:
            self.outcome.failures[:] = dict.fromkeys([*self.outcome.failures, f"cannot save the journal: {error}"])
            return False
        return True

    def _write(self, want: Want, restoring: bool) -> None:
        """Writes one knob and reads it back. The journal and the user get what was read, even if the write failed."""
        knob, entries, error = want.knob, self.journal.entries, None
        try:
            is_back = restoring and knob.is_atomic and want.actual == want.values[0]
            value = want.actual if is_back else self._write_first_that_fits(want)
        except OSError as failure:
            error = failure
        now = knob.read(self.host)
        if now is None or (error and error.errno in knob.refusals):
            del entries[knob.key]
            self.journal.kernel_managed.update([] if now is None or restoring else [knob.key])
            return
        if not error and knob.normalise(self.host, now) != knob.normalise(self.host, value):
            error = OSError(f"it reads back as {knob.show(now)}, and not as {knob.show(value)}")
        if (restoring or not knob.is_journaled) and not error:
            del entries[knob.key]
        elif knob.is_atomic or not error:
            entries[knob.key] = entries[knob.key]._replace(written=now)
        if now != want.actual or not (error or restoring):
            self._report_change(want, now)
        if error:
            raise error

    def _write_first_that_fits(self, want: Want) -> str:
        for value in want.values[:-1]:
            try:
                want.knob.write(self.host, value)
                return value
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        want.knob.write(self.host, want.values[-1])
        return want.values[-1]

    @contextlib.contextmanager
    def _trying(self, knob: Knob) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            self.failed.setdefault(knob.explain(error), []).append(knob)

    def _report_change(self, want: Want, after: str) -> None:
        self.outcome.changes.append(f"{want.knob}: {want.knob.show(want.actual)} -> {want.knob.show(after)}")

    def _report_failed(self, step: str) -> None:
        """Gives one line for each cause, however many knobs that cause stopped."""
        for cause, stopped in self.failed.items():
            others = f" and {units.count(len(stopped) - 1, 'other')}" if len(stopped) > 1 else ""
            self.outcome.failures.append(f"{step}: cannot set {stopped[0]}{others}: {cause}")
        self.failed.clear()
