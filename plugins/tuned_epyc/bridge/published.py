"""What TuneD's side leaves under /run for the unit and the commands."""

import json
from typing import Optional

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.planning import stored
from tuned_epyc.planning.plan import Plan

PLAN = RUN_FOLDER + "/plan.json"
REFUSED = RUN_FOLDER + "/refused"


def read_plan(host: Host) -> Optional[Plan]:
    try:
        return stored.from_json(json.loads(host.read(PLAN)))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{PLAN} is damaged ({error!r})", "Run `systemctl restart tuned` to publish it again."
        ) from None


def publish(host: Host, plan: Plan) -> None:
    host.save(PLAN, json.dumps(stored.to_json(plan), indent=1) + "\n")
    host.remove(REFUSED)


def withdraw(host: Host) -> None:
    host.remove(PLAN)
