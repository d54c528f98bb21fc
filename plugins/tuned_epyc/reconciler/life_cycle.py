"""What the unit does, and what `reset` does. A step that fails is reported, and the steps after it still run."""

from tuned_epyc.bootloader import additions, boot_record, grub, grub_mkconfig, loaders
from tuned_epyc.bridge import active_profile, last_good, limits_driver, published, waiting
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.errors import UserError, one_line, quoted
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import service
from tuned_epyc.owners import loans
from tuned_epyc.reconciler import concerns, edits, journal, preloading
from tuned_epyc.reconciler.concerns import drop_ins, guests
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.reconciler.reconcile import place_threads, reconcile, reconcile_part
from tuned_epyc.workloads import record

GRACE_SECONDS = 15


def dry_run(host: Host) -> Outcome:
    outcome = Outcome([], [], [])
    plan = published.read_plan(host)
    if plan:
        preloading.preload(host, plan, outcome, dry_run=True)
    reconcile(host, plan, journal.Journal(host), outcome, dry_run=True)
    if plan is None and _has_workloads(host) and not _is_ours(host, active_profile.load(host)):
        _remove_workloads(host, outcome, dry_run=True)
    return outcome


def apply(host: Host, is_unattended: bool = False) -> Outcome:
    """An unattended run enacts an edit of the workloads file only at a boot, or if the profile was just chosen."""
    # A restart of TuneD withdraws the plan and publishes it again. Waiting for the new plan means that nothing moves.
    # At a boot, the wait keeps the workloads' services from starting before a TuneD that is slow to publish.
    if host.exists(journal.PATH) or _has_workloads(host):
        waiting.until(host, lambda: host.exists(published.PLAN), GRACE_SECONDS)
    outcome = Outcome([], [], [])
    with journal.locked(host) as locked:
        chosen_at = host.changed_at(published.CHOSEN)
        plan = published.read_plan(host)
        if plan:
            if not plan.is_dynamic:
                _end_loans(host, outcome)
            with outcome.attempt("load the HSMP driver"):
                limits_driver.load(host, plan)
            with outcome.attempt("load the modules of preload_modules"):
                preloading.preload(host, plan, outcome)
            reconcile(host, plan, locked, outcome, edits.decide(host, plan, chosen_at, is_unattended, outcome))
        else:
            _put_back(host, locked, outcome)
            with outcome.attempt("record why there is no plan"):
                _explain_absence(host, outcome)
    return outcome


def hand_over(host: Host) -> Outcome:
    """Puts the originals back at once, while TuneD waits to apply a profile that is not ours. Any later, they would
    overwrite that profile's values, and its plugins would have kept ours as their originals."""
    outcome = Outcome([], [], [])
    with journal.locked(host) as locked:
        if host.exists(published.PLAN):
            raise UserError("a profile of ours is still applied", "Leave it with `tuned-adm profile OTHER`.")
        _put_back(host, locked, outcome)
    return outcome


def _put_back(host: Host, locked: journal.Journal, outcome: Outcome) -> None:
    _end_loans(host, outcome)
    reconcile(host, None, locked, outcome)


def _end_loans(host: Host, outcome: Outcome) -> None:
    with outcome.attempt("end the loans"):
        host.remove(loans.PATH)


def _has_workloads(host: Host) -> bool:
    return host.exists(record.PATH) or bool(drop_ins.installed(host))


def _forget(host: Host, outcome: Outcome) -> None:
    """Removes what would bring the tuning back at the next start of our profile."""
    _remove_workloads(host, outcome)
    place_threads(host, outcome, service.stop)
    with outcome.attempt("forget which workloads file was enacted"):
        host.remove(edits.PATH)
        host.remove(published.CHOSEN)
    if host.exists(guests.HOOK):
        with outcome.attempt("remove our hook from libvirt"):
            host.remove(guests.HOOK)
            outcome.changes.append(f"{guests.HOOK}: our hook -> absent")
    with outcome.attempt("remove the copy of the settings"):
        last_good.forget(host)


def _remove_workloads(host: Host, outcome: Outcome, dry_run: bool = False) -> None:
    """Goes by the files' names and not by the journal, since they may come from an earlier boot."""
    for unit in drop_ins.installed(host):
        with outcome.attempt(f"remove the drop-in of {unit}"):
            if not dry_run:
                drop_ins.DropInKnob(unit).write(host, "")
            outcome.changes.append(f"{unit}: a workload's drop-in -> no drop-in")
            outcome.notes.append(f"if {unit} is running, it keeps its workload's CPUs until it restarts")
    if host.exists(record.PATH):
        with outcome.attempt("remove the record of the workloads"):
            if not dry_run:
                host.remove(record.PATH)
            outcome.changes.append("workloads: placed -> none")


def _explain_absence(host: Host, outcome: Outcome) -> None:
    """TuneD stays up when a profile fails to load, and only logs the reason. So the unit loads the profile to see."""
    active = active_profile.load(host)
    if active.error and _is_ours(host, active):
        outcome.failures.append(f"the profile did not load: {one_line(active.error)}")
        host.save(published.REFUSED, f"{active.error}\n")
        return
    host.remove(published.REFUSED)
    outcome.notes.append("no plan is published, so nothing of ours is applied")
    if outcome.changes and active.names and not active.is_ours:
        outcome.notes.append(f"if {' '.join(active.names)} sets any of these too, run `systemctl restart tuned`")
    if not active.is_ours:  # While TuneD is only stopped, the placement stays for its next start.
        _forget(host, outcome)
    if not active.is_ours and (boot_record.is_installed(host) or host.exists(additions.PATH)):
        _clear_boot_entry(host, False, outcome)


def _is_ours(host: Host, active: Active) -> bool:
    """Treats a profile that is missing or broken as ours while our boot arguments are still installed."""
    return active.is_ours or (active.error is not None and boot_record.is_installed(host))


def pin_threads(host: Host, unit: str) -> Outcome:
    if not any(placed.workload.has_unit(unit) for placed in record.read(host)):
        raise UserError(f"{quoted(unit)} belongs to no workload", "Name it in `units`, and run `epyc-tune apply`.")
    outcome = Outcome([], [], [])
    place_threads(host, outcome)
    return outcome


def follow_guests(host: Host, outcome: Outcome) -> None:
    """Does the unit's work for guests that have just been adopted or moved."""
    with outcome.attempt("install the hook and confine the containers"), journal.locked(host) as locked:
        plan = published.read_plan(host)
        if plan:
            reconcile_part(host, plan, locked, outcome, concerns.GUESTS)
        else:
            outcome.notes.append("no profile of ours is applied, so no guest is placed again when it starts or arrives")


def mend_bls_entries(host: Host) -> Outcome:
    outcome = Outcome([], [], [])
    with outcome.attempt("put the arguments back in the BLS entries"):
        loader = loaders.find(host)
        if isinstance(loader, grub.Grub) and host.exists(grub_mkconfig.BLS_SCRIPT) and loader.mend_bls_entries():
            outcome.changes.append("put $tuned_params back in the BLS entries")
    return outcome


def reset(host: Host) -> Outcome:
    outcome = Outcome([], list(boot_record.damage(host)), [])
    ours = boot_record.is_installed(host)  # This answer stands only if the next step fails.
    with outcome.attempt("load the active profile"):
        ours = _is_ours(host, active_profile.load(host))
    if ours:
        with outcome.attempt("turn the profile off"):
            names = " ".join(active_profile.names(host))
            _turn_off(host)
            outcome.changes.append(f"turned off the profile {names}")
            outcome.notes.extend(active_profile.way_back(host))
    _clear_boot_entry(host, ours, outcome)
    outcome.notes.extend(loaders.leftovers(host))
    with outcome.attempt("withdraw the plan"):
        published.withdraw(host)
        host.remove(published.REFUSED)
    with outcome.attempt("restore the original values"), journal.locked(host) as locked:
        _put_back(host, locked, outcome)
    _forget(host, outcome)
    host.run("systemctl", "stop", systemd.UNIT, systemd.LINK_WATCH)
    host.run("systemctl", "reset-failed", systemd.UNIT)
    if boot_record.still_running(host):
        outcome.notes.append("the running kernel keeps its boot arguments until the next boot")
    return outcome


def _turn_off(host: Host) -> None:
    if systemd.is_active(host, systemd.TUNED) and host.run("tuned-adm", "off").status:
        # tuned-adm needs D-Bus. Without it, SIGHUP makes the daemon roll back and read the emptied files.
        active_profile.forget(host)
        host.run("systemctl", "kill", "--kill-who=main", "--signal=HUP", systemd.TUNED)
        waiting.until(host, lambda: not host.exists(published.PLAN), GRACE_SECONDS)
    active_profile.forget(host)


def _clear_boot_entry(host: Host, ours: bool, outcome: Outcome) -> None:
    """Our arguments outlast our profile if it did not load, or if the boot loader's files could not be written."""
    failures = len(outcome.failures)
    with outcome.attempt("take the arguments out of the boot entry"):
        if loaders.clear(host, bool(active_profile.names(host)) and not ours):
            outcome.changes.append("took the arguments out of the boot entry")
    if len(outcome.failures) == failures:  # Otherwise the record stays as it is, so that the unit tries again.
        with outcome.attempt("record that the boot arguments are gone"):
            boot_record.note_withdrawn(host)
