"""Loads the HSMP driver when the plan sets a limit, and says so if the machine has none.

Only the limit is refused. If the profile were, a kernel upgrade that loses the driver would leave the host untuned.
"""

from typing import List, Optional, Sequence

from tuned_epyc.errors import FAULTS, NO_WARNINGS, UserError, Warnings, one_line
from tuned_epyc.host import hsmp
from tuned_epyc.host.system import Host, output_of
from tuned_epyc.planning import profiles, settings_file
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Entry

MODPROBE = "/sbin/modprobe"  # On Debian it is not on an ordinary user's PATH.
_MODULE = "amd_hsmp"


def _limits(plan: Plan) -> List[str]:
    return [key for key in ("boost_limit", "power_limit") if str(getattr(plan.settings, key)) != "default"]


def load(host: Host, plan: Plan) -> None:
    """The driver loads by itself only where the firmware lists HSMP in ACPI, and most firmware does not."""
    if _limits(plan) and not host.exists(hsmp.DEVICE):
        output_of(host, MODPROBE, _MODULE)


def refusal(host: Host, plan: Plan, entries: Optional[Sequence[Entry]] = None) -> Optional[UserError]:
    keys = _limits(plan)
    if not keys or host.exists(hsmp.DEVICE):
        return None
    fix = f"Provide both and run `epyc-tune apply`, or write {' and '.join(key + ' = default' for key in keys)}."
    error = UserError(f"{' and '.join(keys)} cannot be set, since {hsmp.MISSING}", fix)
    return error.at(place(host, plan, keys[0], entries))


def warning(host: Host, plan: Plan, entries: Optional[Sequence[Entry]] = None) -> Warnings:
    """Says nothing of a driver that is installed and not yet loaded, because the unit will load it."""
    error = refusal(host, plan, entries)
    if error and host.run(MODPROBE, "--dry-run", "--first-time", _MODULE).status:
        return Warnings(one_line(error))
    return NO_WARNINGS


def place(host: Host, plan: Plan, key: str, entries: Optional[Sequence[Entry]] = None) -> str:
    """A plan keeps no line numbers, so without `entries` this looks in the host's settings file as it is now."""
    path = host.path(profiles.settings_path(plan.profile))
    try:
        return {entry.key: entry.place for entry in entries or settings_file.read(path)}[key]
    except FAULTS:
        return path
