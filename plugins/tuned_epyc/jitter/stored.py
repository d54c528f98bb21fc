"""Saves a jitter run as JSON, and loads it again."""

from typing import Any, Dict, Optional

from tuned_epyc import files, stored_json
from tuned_epyc.jitter import summary
from tuned_epyc.jitter.result import WATCH, Result, Run, Watch

SCHEMA_VERSION = 1
LIMIT_MB = 256


def to_json(run: Result, limit_ns: Optional[int]) -> Dict[str, Any]:
    data = _plain(run)
    if isinstance(run, Watch):
        return {"schema_version": SCHEMA_VERSION, "passed": not run.unmeasured, **data}
    for cpu, entry in zip(run.cpus, data["cpus"]):
        entry.update({name: round(getattr(cpu, name), 6) for name in ("per_second", "lost_percent", "loop_ns")})
    passed = not summary.failures(run, limit_ns)
    return {"schema_version": SCHEMA_VERSION, "passed": passed, "limit_ns": limit_ns, "max_ns": run.max_ns, **data}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if hasattr(value, "_fields"):
        return {stored_json.JSON_NAMES.get(name, name): _plain(item) for name, item in zip(value._fields, value)}
    return value


def load(path: str) -> Result:
    fix = "Save one with `epyc-tune jitter --format json > FILE`."
    return stored_json.load(files.read_limited(path, "saved run", LIMIT_MB), _from_json, path, "saved jitter run", fix)


def _from_json(data: Any) -> Result:
    stored_json.check_version(data, SCHEMA_VERSION)
    run: Result = stored_json.typed(data, "run", Watch if data.get("mode") == WATCH else Run, defaults=True)
    return run
