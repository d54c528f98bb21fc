"""Tells a saved edit of the workloads file from the placement in force, by which all other checks judge."""

from typing import Dict, Iterator, List, NamedTuple, Tuple

from tuned_epyc.errors import FAULTS
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import decision
from tuned_epyc.reconciler.decision import Decision
from tuned_epyc.verify.check import Check, none_of
from tuned_epyc.workloads import file, record
from tuned_epyc.workloads.model import Placed


class InForce(NamedTuple):
    workloads: Decision
    unapplied: List[Check]  # The failed workloads.applied, if `apply` would change the placement.


def in_force(host: Host, plan: Plan) -> InForce:
    asked = decision.decide(host, plan)
    try:
        now = decision.recorded(host, plan)
    except FAULTS:
        return InForce(asked, [])  # The unit's own statement fails workloads.applied for a damaged record.
    old, new = now.placement.workloads, asked.placement.workloads
    if record.to_text(old) == record.to_text(new):
        return InForce(asked, [])
    faults = list(_differences(old, new)) or [say("the workloads are in another order, or have other cores in reserve")]
    expected = say("the placement follows {}", safe(file.PATH))
    fix = say("Run `epyc-tune apply`, or take the edit back. A boot or `tuned-adm profile` enacts the file too.")
    return InForce(now._replace(refusal=asked.refusal), [none_of("workloads.applied", expected, faults, fix)])


def _differences(old: List[Placed], new: List[Placed]) -> Iterator[str]:
    before, after = ({placed.name: placed for placed in each} for each in (old, new))
    for name in map(Name, {**before, **after}):
        if name not in before:
            yield say("{} is not placed; expected on CPUs {}", name, after[name].cpus)
        elif name not in after:
            yield say("{} is on CPUs {}; expected no such workload", name, before[name].cpus)
        else:
            yield from (say("{} has {}; expected {}", name, *pair) for pair in _changes(before[name], after[name]))


def _changes(old: Placed, new: Placed) -> Iterator[Tuple[str, str]]:
    was, now = _lines(old), _lines(new)
    for key in sorted({*was, *now}):
        if was.get(key) != now.get(key):
            yield was.get(key, say("no {}", safe(key))), now.get(key, say("no {}", safe(key)))
    if old.cpus != new.cpus:
        yield say("CPUs {}", old.cpus), say("CPUs {}", new.cpus)


def _lines(placed: Placed) -> Dict[str, str]:
    """A key is safe, since the file is refused for a key that is not ours."""
    return {entry.key: say("{} = {}", safe(entry.key), entry.text) for entry in placed.workload.entries}
