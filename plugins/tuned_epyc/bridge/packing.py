"""The plan as the value of TuneD's variable epyc_plan."""

import base64
import json
import zlib

from tuned_epyc.errors import UserError
from tuned_epyc.planning import stored
from tuned_epyc.planning.plan import Plan


def pack(plan: Plan) -> str:
    """Encodes the plan as base64, because TuneD would take JSON's braces and colons for its own syntax."""
    return base64.b64encode(zlib.compress(json.dumps(stored.to_json(plan)).encode())).decode()


def unpack(packed: str) -> Plan:
    try:
        return stored.from_json(json.loads(zlib.decompress(base64.b64decode(packed)).decode()))
    except (ValueError, zlib.error):
        fix = "Use or include epyc-lowlatency, epyc-hpc, epyc-kvm-host or epyc-eda; epyc-common does not work alone."
        raise UserError("the variable epyc_plan holds no plan", fix) from None
