"""Decides whether a run enacts the workloads file, so that a saved edit never goes live at a device's event.

The first run of a boot enacts the file, and so does the first run after a user has chosen the profile. The unit
therefore need not know who started it, and loses nothing when a restart cuts a run short.
"""

import hashlib
from typing import List

from tuned_epyc import files
from tuned_epyc.bridge import published
from tuned_epyc.errors import FAULTS, UserError
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.planning import settings_file
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import decision, journal
from tuned_epyc.reconciler.decision import Decision
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.workloads import file, record

PATH = RUN_FOLDER + "/enacted"  # When the profile was chosen, and a digest of the file that was last enacted.
NOT_APPLIED = "The workloads file has changes that are not applied. Run `epyc-tune apply`."


def decide(host: Host, plan: Plan, chosen_at: int, is_unattended: bool, outcome: Outcome) -> Decision:
    """`chosen_at` must be read before the plan, so that a later choice of the profile counts as new."""
    mark = (host.get(PATH) or "").split() or _mark_of_earlier_release(host, chosen_at)
    if not is_unattended or mark[:1] != [str(chosen_at)]:
        mark = [str(chosen_at), _digest(host)]
        try:
            host.provide(PATH, " ".join(mark) + "\n")
        except OSError as error:
            outcome.notes.append(f"cannot save {PATH} ({error.strerror}), so a device's event may enact a later edit")
    found = decision.decide(host, plan)
    # The digest is taken after the file is read, so that an edit which was saved in between is noticed.
    if not is_unattended or mark[1:] == [_digest(host)]:
        return found
    try:
        kept = decision.kept(host, plan)
    except FAULTS:
        return found  # The record is damaged, so only the file can keep the services on isolated CPUs.
    if found.refusal or record.to_text(found.placement.workloads) != record.to_text(kept.placement.workloads):
        outcome.notes.append(NOT_APPLIED)
    return kept


def _mark_of_earlier_release(host: Host, chosen_at: int) -> List[str]:
    """Release 1.5 leaves a journal and no mark. A file that is newer than the plan may then be a draft."""
    is_edited = (
        host.exists(journal.PATH) and not chosen_at and host.changed_at(file.PATH) > host.changed_at(published.PLAN)
    )
    return [str(chosen_at)] if is_edited else []


def _digest(host: Host) -> str:
    try:
        data = files.read_limited(host.path(file.PATH), "workloads file", settings_file.LIMIT_MB)
    except UserError:
        return "unread"
    return hashlib.sha256(data).hexdigest()
