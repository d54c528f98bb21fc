"""The plan, and the settings that it came from, as the value of TuneD's variable epyc_plan."""

import base64
import json
import zlib

from tuned_epyc.bridge.last_good import Loaded
from tuned_epyc.errors import UserError
from tuned_epyc.planning import stored


def pack(loaded: Loaded) -> str:
    """Encodes it all as base64, because TuneD would take JSON's braces and colons for its own syntax."""
    refusal = loaded.refusal and [loaded.refusal.problem, loaded.refusal.fix]
    data = [stored.to_json(loaded.plan), loaded.settings, refusal]
    return base64.b64encode(zlib.compress(json.dumps(data).encode())).decode()


def unpack(packed: str) -> Loaded:
    try:
        plan, settings, refusal = json.loads(zlib.decompress(base64.b64decode(packed)).decode())
        return Loaded(stored.from_json(plan), settings, refusal and UserError(*refusal))
    except (ValueError, zlib.error):
        fix = "Use or include epyc-lowlatency, epyc-hpc, epyc-kvm-host or epyc-eda; epyc-common does not work alone."
        raise UserError("the variable epyc_plan holds no plan", fix) from None
