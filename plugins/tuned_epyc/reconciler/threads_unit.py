"""What epyc-threads@.service does at each start of a workload's service: it pins the named threads as they appear."""

import time
from typing import FrozenSet, List, Tuple

from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.owners import snapshot, threads
from tuned_epyc.reconciler import concerns, journal, reconcile
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import Placed

SECONDS = 30
_LOOK_SECONDS = 0.25


def pin(host: Host, unit: str) -> Outcome:
    outcome = Outcome([], [], [])
    placed = next((placed for placed in record.read(host) if unit in placed.workload.units), None)
    if placed is None:
        raise UserError(f"{quoted(unit)} belongs to no workload", "Name it in `units`, and run `epyc-tune apply`.")
    pinned: FrozenSet[int] = frozenset()
    deadline = time.monotonic() + SECONDS
    while True:
        found, missing = _look(host, placed)
        if found - pinned:
            _pin_now(host, outcome)
        # It ends only when a look finds nothing new, since more threads may match the same pattern.
        if (found <= pinned and not missing) or time.monotonic() > deadline:
            break
        pinned = found
        host.sleep(_LOOK_SECONDS)
    if missing:
        outcome.notes.append(f"after {SECONDS} s, {placed.name} has no thread named {' or '.join(missing)}")
    return outcome


def _look(host: Host, placed: Placed) -> Tuple[FrozenSet[int], List[str]]:
    """The ids of the named threads, and the patterns that have no thread yet."""
    own = snapshot.take(host, [placed]).threads
    return frozenset(thread.task.tid for thread in own if thread.role(placed)), threads.missing(placed, own)


def _pin_now(host: Host, outcome: Outcome) -> None:
    """Holds the lock only for the writes, so that the wait holds up no other run."""
    with journal.locked(host) as locked:
        plan = published.read_plan(host)
        if plan:
            reconcile.reconcile_part(host, plan, locked, outcome, concerns.NAMED_THREADS)
        else:
            outcome.notes.append("no plan is published, so the threads are pinned when TuneD next starts")
