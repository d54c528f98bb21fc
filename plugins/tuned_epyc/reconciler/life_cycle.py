"""What the unit does, and what `reset` does."""

from tuned_epyc.bootloader import boot_entry, boot_record
from tuned_epyc.bridge import active_profile, published, waiting
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler import journal
from tuned_epyc.reconciler.reconcile import Outcome, reconcile

GRACE_SECONDS = 15


def dry_run(host: Host) -> Outcome:
    return reconcile(host, published.read_plan(host), journal.Journal(host), dry_run=True)


def apply(host: Host) -> Outcome:
    _wait_for_new_plan(host)
    with journal.locked(host) as locked:
        plan = published.read_plan(host)
        outcome = reconcile(host, plan, locked)
        if plan is None:
            _explain_absence(host, outcome)
    return outcome


def _explain_absence(host: Host, outcome: Outcome) -> None:
    """TuneD stays up when a profile fails to load, and only logs why."""
    active = active_profile.load(host)
    if active.error and _concerns_us(host, active):
        host.save(published.REFUSED, f"{active.error}\n")
        outcome.failures.append(f"the profile did not load: {active.error.problem}. {active.error.fix}")
        return
    host.remove(published.REFUSED)
    outcome.notes.append("no plan is published, so nothing of ours is applied")
    if outcome.changes and active.names and not active.is_ours:
        outcome.notes.append(f"if {' '.join(active.names)} sets any of these too, run `systemctl restart tuned`")


def _wait_for_new_plan(host: Host) -> None:
    """A restart of TuneD withdraws the plan and publishes it again. Waiting that out means that nothing moves."""
    waiting.until(host, lambda: host.exists(published.PLAN) or not host.exists(journal.PATH), GRACE_SECONDS)


def _concerns_us(host: Host, active: Active) -> bool:
    """One that cannot even be found is ours if our tuning was never taken out."""
    return active.is_ours or (active.error is not None and boot_record.is_installed(host))


def reset(host: Host) -> Outcome:
    active = active_profile.load(host)
    ours = _concerns_us(host, active)
    done = []
    if ours:
        _turn_off(host)
        done.append(f"turned off the profile {' '.join(active.names)}")
    record = boot_record.read(host)
    # After a refusal at boot, no later profile takes our arguments out.
    stranded = boot_record.is_installed(host) and record.arguments == boot_entry.tuned_arguments(host)
    if (ours or stranded) and boot_entry.clear(host):
        done.append("took the arguments out of the boot entry")
    boot_record.note_withdrawn(host)
    with journal.locked(host) as locked:
        published.withdraw(host)
        host.remove(published.REFUSED)
        outcome = reconcile(host, None, locked)
    host.run("systemctl", "stop", systemd.UNIT, systemd.LINK_WATCH)
    host.run("systemctl", "reset-failed", systemd.UNIT)
    if set(record.arguments + record.earlier) & set((host.get("/proc/cmdline") or "").split()):
        outcome.notes.append("the running kernel keeps its boot arguments until the next boot")
    return outcome._replace(changes=done + outcome.changes)


def _turn_off(host: Host) -> None:
    if systemd.is_active(host, systemd.TUNED) and host.run("tuned-adm", "off").status:
        # With no D-Bus, a reload makes the daemon roll back and read the emptied files.
        _forget_profiles(host)
        host.run("systemctl", "kill", "--kill-who=main", "--signal=HUP", systemd.TUNED)
        waiting.until(host, lambda: not host.exists(published.PLAN), GRACE_SECONDS)
    _forget_profiles(host)


def _forget_profiles(host: Host) -> None:
    """What `tuned-adm off` leaves."""
    if active_profile.names(host):
        host.save("/etc/tuned/profile_mode", "manual\n")
        host.save(active_profile.ACTIVE, "")
        host.save(active_profile.POST_LOADED, "")
