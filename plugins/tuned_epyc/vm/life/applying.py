"""Carries out changes of guests, one guest at a time."""

from typing import Callable, ContextManager, List, Sequence

from tuned_epyc import files
from tuned_epyc.cpulist import NO_CPUS
from tuned_epyc.errors import quoted
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.vm.changes import Change
from tuned_epyc.vm.life import originals
from tuned_epyc.vm.life.manager import Manager
from tuned_epyc.vm.life.originals import Undoing


def locked(host: Host) -> ContextManager[None]:
    """Covers planning and changing. libvirt's hook must not wait for this lock, whose holder may wait for libvirt."""
    return files.locked(host.path(RUN_FOLDER + "/guests.lock"))


def apply(manager: Manager, changes: Sequence[Change]) -> Outcome:
    def make(change: Change) -> None:
        if change.text != change.source.stored:
            originals.save(manager, change.source, change.text)
        manager.change(change.source, change.text, change.live)

    return _each(changes, make)


def undo(manager: Manager, steps: Sequence[Undoing]) -> Outcome:
    failures = {step.change.source.key: step.failure for step in steps if step.failure}

    def make(change: Change) -> None:
        manager.change(change.source, change.text, change.live)
        if change.source.key not in failures:
            originals.forget(manager, change.source)

    outcome = _each([step.change for step in steps], make)
    outcome.failures.extend(failures.values())
    return outcome


def _each(changes: Sequence[Change], make: Callable[[Change], None]) -> Outcome:
    """The outcome's changes are the names of the guests that were changed. A guest that fails keeps its cores, so a
    later guest that was to have them is left as it is too."""
    outcome, kept = Outcome([], [], []), NO_CPUS
    done: List[str] = outcome.changes
    for change in changes:
        old, now = change.source.domain, change.source.running
        with outcome.attempt(f"change {quoted(old.name)}"):
            if not kept.isdisjoint(change.domain.cpus - old.cpus):
                raise OSError("a guest that could not be changed still has its new cores")
            make(change)
            done.append(old.name)
        if old.name not in done:
            kept |= old.cpus | (now or old).cpus
    return outcome
