"""The record of the placement in force. It holds each workload's lines too, so it can stand in for a refused file."""

import json
from typing import Any, Dict, List, Sequence

from tuned_epyc import cpulist, stored_json
from tuned_epyc.errors import UserError, quoted, suggest
from tuned_epyc.host.system import Host
from tuned_epyc.planning.settings import Entry
from tuned_epyc.stored_json import field
from tuned_epyc.workloads import file
from tuned_epyc.workloads.model import Placed

PATH = "/var/lib/tuned-epyc/workloads.json"
SCHEMA_VERSION = 1


def to_json(placed: Placed) -> Dict[str, Any]:
    """This is also an item of `workloads` in the JSON of `plan`."""
    return {
        "name": placed.name,
        "cpus": cpulist.to_text(placed.cpus),
        "threads": placed.threads,
        **({"pools": placed.pools} if placed.pools else {}),
        "node": placed.node,
        "cores": [cpulist.to_text(core) for core in placed.cores],
        "irq_core": cpulist.to_text(placed.irq_core),
        "held": cpulist.to_text(placed.held),
        "hugepages": placed.pages,
        **({"slice": placed.slice} if placed.slice else {}),
        "settings": {entry.key: entry.text for entry in sorted(placed.workload.entries)},
    }


def to_text(workloads: Sequence[Placed]) -> str:
    """Empty when there is no workload, and so no record."""
    data = {"schema_version": SCHEMA_VERSION, "workloads": [to_json(placed) for placed in workloads]}
    return json.dumps(data, indent=1) if workloads else ""


def read(host: Host) -> List[Placed]:
    text = host.read_if_present(PATH)
    return [] if text is None else parse(text)


def named(workloads: Sequence[Placed], name: str) -> Placed:
    placed = {each.name: each for each in workloads}
    if name not in placed:
        fix = f"Add it to {file.PATH}, and run `sudo epyc-tune apply`."
        raise UserError(f"no workload {quoted(name)} is placed", f"{suggest(name, placed)} {fix}" if placed else fix)
    return placed[name]


def parse(text: str) -> List[Placed]:
    fix = "Run `epyc-tune apply`, which places the workloads afresh."
    return stored_json.load(text, _from_json, PATH, "record of workloads", fix)


def _from_json(data: Any) -> List[Placed]:
    stored_json.check_version(data, SCHEMA_VERSION)
    return [_placed(item) for item in field(data, "workloads", list)]


def _placed(data: Any) -> Placed:
    texts, threads = field(data, "settings", dict), field(data, "threads", dict)
    pools = field(data, "pools", dict) if "pools" in data else {}
    entries = [Entry(key, field(texts, key, str), PATH) for key in texts]
    workload = file.restore(field(data, "name", str), PATH, entries, bool(pools))
    placed = Placed(
        workload=workload.partitioned("slice" in data),
        node=field(data, "node", int),
        cores=tuple(map(cpulist.parse, field(data, "cores", List[str]))),
        irq_core=cpulist.parse(field(data, "irq_core", str)),
        held=cpulist.parse(field(data, "held", str)),
        threads={pattern: field(threads, pattern, int) for pattern in threads},
        pages=field(data, "hugepages", int),
        pools={pattern: field(pools, pattern, List[int]) for pattern in pools},
    )
    has_cores = len(placed.cores) >= placed.workload.fewest_cores and all(placed.cores)
    sizes = {pattern: len(placed.pools.get(pattern, [])) for pattern in [*threads, *pools]}
    if not has_cores or sizes != {t.pattern: t.count for t in workload.threads} or not set(pools) <= set(threads):
        raise ValueError(f"the cores or threads of {placed.name} are missing")
    return placed
