"""What a child profile's [variables] tell: which of our profiles it includes, and which settings it misplaces."""

import logging
import os
import re
from typing import List, Optional, Tuple

from tuned_epyc.bridge.active_profile import Options, variables_of
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.planning.profiles import full_name, settings_path
from tuned_epyc.planning.settings import Settings


def base_of(host: Host, name: str) -> Optional[Tuple[str, List[str]]]:
    """The profile of ours that a child includes, and warnings. None if TuneD has no profile of this name."""
    logging.disable(logging.CRITICAL)
    try:
        variables = variables_of(host, [name])
    except Exception as error:  # The loader raises whatever its parser does, and TuneD may not be installed.
        if not any(host.exists(f"/etc/tuned/{folder}{name}/tuned.conf") for folder in ("", "profiles/")):
            return None
        raise UserError(f"TuneD cannot load the profile {name}: {error}", "Mend it, or name one of ours.") from None
    finally:
        logging.disable(logging.NOTSET)
    match = re.fullmatch(r"\$\{f:epyc:plan:([\w-]+)\}", variables.get("epyc_plan", ""))
    if not match:
        raise UserError(f"the profile {name} includes no epyc profile", "Add include=epyc-lowlatency to its [main].")
    base = full_name(match.group(1))
    return base, ignored_settings(host, base, variables)


def ignored_settings(host: Host, profile: str, variables: Options) -> List[str]:
    """Stock profiles take settings from [variables], or from a file that it includes, so people put ours there."""
    ours, included = settings_path(profile), os.path.normpath(variables.get("include", ""))
    text = host.get(included) if os.path.isabs(included) and included != ours else None
    found = [(key, value, "[variables]") for key, value in variables.items()]
    found += [(key, value, included) for key, value in re.findall(r"(?m)^\s*(\w+)\s*=(.*)", text or "")]
    return [
        f"{key} in the profile's {where} has no effect on the plan. Set it in {ours}."
        for key, value, where in found
        if key in Settings._fields and "epyc_plan" not in value  # A value that comes from the plan agrees with it.
    ]
