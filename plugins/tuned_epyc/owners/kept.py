"""What the keeper remembers: the threads that it has pinned, and the containers that are a workload's."""

from typing import Any, Dict, List, NamedTuple, Optional

from tuned_epyc import stored_json
from tuned_epyc.errors import FAULTS
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.stored_json import field

PATH = RUN_FOLDER + "/kept.json"
SCHEMA_VERSION = 1


class Pin(NamedTuple):
    pid: int
    tid: int
    started: str  # The kernel reuses tids, so a thread is known by its tid and this time.
    name: str
    workload: str
    cpu: Optional[int]  # None for a thread that only inherited its name, and so gets no core.
    priority: int  # The FIFO priority that we gave it, or 0.
    home: str  # The CPUs that it goes back to if it leaves the workload.
    own_policy: int  # Its scheduling before we changed it.
    own_priority: int


class Kept(NamedTuple):
    pins: Dict[int, Pin]  # By tid.
    containers: Dict[str, str]  # From a container's id to its workload.


def read(host: Host) -> Kept:
    """A missing or damaged file counts as empty. The keeper then adopts the threads that are on their cores already."""
    try:
        return stored_json.load(host.read(PATH), _from_json, PATH, "record of the keeper", "")
    except FAULTS:
        return Kept({}, {})


def to_json(kept: Kept) -> Dict[str, Any]:
    pins = [pin._asdict() for pin in kept.pins.values()]
    return {"schema_version": SCHEMA_VERSION, "pins": pins, "containers": kept.containers}


def _from_json(data: Any) -> Kept:
    stored_json.check_version(data, SCHEMA_VERSION)
    containers = field(data, "containers", dict)
    pins = {pin.tid: pin for pin in field(data, "pins", List[Pin])}
    return Kept(pins, {key: field(containers, key, str) for key in containers})
