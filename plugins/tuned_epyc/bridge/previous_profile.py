"""The profile that was active before ours. TuneD forgets it, and `reset` names it."""

from typing import List

from tuned_epyc.bridge import active_profile
from tuned_epyc.host.system import Host

PATH = "/var/lib/tuned-epyc/previous-profile"


def remember(host: Host, replaced: str) -> None:
    """A boot, a restart and a switch between two profiles of ours all keep the record."""
    if replaced == host.get(active_profile.ACTIVE) or is_ours_or_gone(host, replaced):
        return
    if replaced:
        host.save(PATH, replaced + "\n")
    else:
        host.remove(PATH)


def is_ours_or_gone(host: Host, names: str) -> bool:
    try:
        return "epyc_plan" in active_profile.variables_of(host, names.split())
    except Exception as error:
        # The loader raises whatever its parser does, and some stock profiles load only when they are expanded.
        return any(f"Cannot find profile '{name}'" in str(error) for name in names.split())


def way_back(host: Host) -> List[str]:
    """We do not activate it ourselves, since its own boot arguments and tuning would come as a surprise."""
    names = host.get(PATH)
    if not names:
        return ["no profile is active now; `tuned-adm auto_profile` activates the one that TuneD recommends"]
    return [f"no profile is active now; `tuned-adm profile {names}` brings back the one before ours"]
