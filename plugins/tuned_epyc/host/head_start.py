"""What the unit does while TuneD starts. Trimming takes a reload of systemd, which is most of the unit's time."""

from typing import List

from tuned_epyc.errors import UserError
from tuned_epyc.host import journal, published, reconcile, systemd
from tuned_epyc.host.concerns import services
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles, settings, settings_file


def trim(host: Host) -> List[str]:
    """Gives the changes. The run that follows corrects them by the published plan, and reports what fails."""
    # By name, since loading a child profile to see what it includes would take as long as TuneD does.
    profile = host.get(profiles.ACTIVE) or ""
    if profile not in profiles.DEFAULTS:
        return []
    try:
        entries = settings_file.read_if_present(host.path(profiles.settings_path(profile)))
        safe = settings.build(profile, entries).trim_services.safe_part
        with journal.locked(host) as locked:
            if locked.entries or host.exists(published.PLAN):
                return []
            statements = services.trimmed(host, safe)
            # A boot with TuneD masked must stay untuned.
            if not any(statement.wants for statement in statements) or not systemd.is_starting(host, systemd.TUNED):
                return []
            return reconcile.enforce(host, statements, locked).changes
    except (UserError, OSError):
        return []
