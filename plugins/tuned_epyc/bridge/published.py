"""The published plan: our TuneD plugin writes it under /run, and the unit and the commands read it."""

import json
from typing import Optional

from tuned_epyc import stored_json
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.planning import stored
from tuned_epyc.planning.plan import Plan

PLAN = RUN_FOLDER + "/plan.json"
CHOSEN = RUN_FOLDER + "/chosen"  # Its time is when a user last chose the profile.
REFUSED = RUN_FOLDER + "/refused"  # Why the profile did not load. The unit writes this file.


def read_plan(host: Host, path: str = PLAN) -> Optional[Plan]:
    """None when no plan is published."""
    fix = "Run `systemctl restart tuned` to publish the plan again."
    try:
        return stored_json.load(host.read(path), stored.from_json, path, "plan", fix)
    except FileNotFoundError:
        return None


def publish(host: Host, plan: Plan) -> None:
    host.save(PLAN, json.dumps(stored.to_json(plan), indent=1) + "\n")
    host.remove(REFUSED)


def withdraw(host: Host) -> None:
    host.remove(PLAN)
