"""What to say when the plan sets a limit and the machine has no HSMP driver.

Only the limit is refused. If the profile were, a kernel upgrade that loses the driver would leave the host untuned.
"""

from typing import List, Optional, Sequence

from tuned_epyc.errors import FAULTS, UserError, one_line
from tuned_epyc.host import hsmp
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles, settings_file
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Entry


def refusal(host: Host, plan: Plan, entries: Optional[Sequence[Entry]] = None) -> Optional[UserError]:
    keys = [key for key in ("boost_limit", "power_limit") if str(getattr(plan.settings, key)) != "default"]
    if not keys or host.exists(hsmp.DEVICE):
        return None
    fix = f"Load the driver, or write {' and '.join(key + ' = default' for key in keys)}."
    error = UserError(f"{' and '.join(keys)} cannot be set, since {hsmp.MISSING}", fix)
    return error.at(place(host, plan, keys[0], entries))


def warning(host: Host, plan: Plan, entries: Optional[Sequence[Entry]] = None) -> List[str]:
    error = refusal(host, plan, entries)
    return [one_line(error)] if error else []


def place(host: Host, plan: Plan, key: str, entries: Optional[Sequence[Entry]] = None) -> str:
    """A plan keeps no line numbers, so without `entries` this looks in the host's settings file as it is now."""
    path = host.path(profiles.settings_path(plan.profile))
    try:
        return {entry.key: entry.place for entry in entries or settings_file.read(path)}[key]
    except FAULTS:
        return path
