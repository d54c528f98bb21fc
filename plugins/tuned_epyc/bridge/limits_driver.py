"""What to say when the plan sets a limit and the machine has no HSMP driver.

Only the limit is refused. If the profile were, a kernel upgrade that loses the driver would leave the host untuned.
"""

from typing import List

from tuned_epyc.errors import UserError, one_line
from tuned_epyc.host import hsmp
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan


def require(host: Host, plan: Plan) -> None:
    keys = [key for key in ("boost_limit", "power_limit") if str(getattr(plan.settings, key)) != "default"]
    if keys and not host.exists(hsmp.DEVICE):
        fix = f"Load the driver, or write {keys[0]} = default in {profiles.settings_path(plan.profile)}."
        raise UserError(f"{' and '.join(keys)} cannot be set, since {hsmp.MISSING}", fix)


def warning(host: Host, plan: Plan) -> List[str]:
    try:
        require(host, plan)
    except UserError as error:
        return [one_line(error)]
    return []
