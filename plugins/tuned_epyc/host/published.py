"""What TuneD's side leaves under /run for the unit and the commands."""

import fcntl
import json
from typing import ContextManager, Optional

from tuned_epyc import files
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.planning import stored
from tuned_epyc.planning.plan import Plan

RUN_FOLDER = "/run/tuned-epyc"
PLAN = RUN_FOLDER + "/plan.json"
REFUSED = RUN_FOLDER + "/refused"
_AWAITED = RUN_FOLDER + "/awaited.lock"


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


def awaited(host: Host) -> ContextManager[None]:
    """A promise to read the plan after this block. It is a lock, so that it ends with a killed process."""
    return files.locked(host.path(_AWAITED), fcntl.LOCK_SH)


def is_awaited(host: Host) -> bool:
    """Ask after publishing or withdrawing: whoever waits then is sure to see the change."""
    try:
        with files.locked(host.path(_AWAITED), fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)
