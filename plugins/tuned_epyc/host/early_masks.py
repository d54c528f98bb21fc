"""The unit's side of systemd/generator, which masks the safe services before systemd loads them."""

import os
from typing import Dict, List, Optional

from tuned_epyc.host import published, systemd
from tuned_epyc.host.concerns import services
from tuned_epyc.host.concerns.services import UnitKnob
from tuned_epyc.host.journal import Entry, Journal
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Properties
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan

# The profile's name, then a line for each unit with its knob's arguments.
RECORD = "/var/lib/tuned-epyc/trimmed"
# The generator's copy of it. At each reload of systemd it masks what is here.
MASKED = "/run/tuned-epyc.masked"

_NEEDERS = ("RequiredBy", "RequisiteOf", "BoundBy")


def take_over(host: Host, journal: Journal) -> List[str]:
    """Makes the generator's masks ours, as if the unit had set them. Gives notes."""
    text = host.get(MASKED)
    if not text:
        return []
    listed = [UnitKnob(*row) for row in map(str.split, text.splitlines()) if len(row) > 1]
    knobs = [knob for knob in listed if knob.key not in journal.entries]
    units = _show(host, knobs)
    needs = _needs(units)
    outlook = _drop_record(host) if needs else ""
    journal.entries.update({knob.key: Entry(services.HELD_BACK, None) for knob in knobs})
    journal.save()
    for knob in knobs:
        name = knob.arguments[0]
        # Not by systemctl, after which newer versions ask for a reload.
        host.link(f"{services.MASKS}/{name}", os.devnull)
        journal.entries[knob.key] = Entry(services.HELD_BACK, services.value_of(host, name, units[name]))
    journal.save()
    host.save(MASKED, "")  # Or no reload could undo a mask.
    return [f"{need}, which was masked before it could start; {outlook}" for need in needs]


def _drop_record(host: Host) -> str:
    """Gives what that means for the next boot. A failure must not keep the masks out of the journal."""
    try:
        host.remove(RECORD)
    except OSError as error:
        return f"every boot will do that until you delete {RECORD}: {error}"
    return "the next boot will not do that"


def remember(host: Host, plan: Optional[Plan], journal: Journal) -> List[str]:
    """Leaves the record for the next boot, or none. Gives notes."""
    try:
        _keep_record(host, plan, journal)
    except OSError as error:
        return [f"cannot update {RECORD}, so the next boot may be slower: {error}"]
    return []


def _keep_record(host: Host, plan: Optional[Plan], journal: Journal) -> None:
    knobs = _trimmed(plan, journal) if plan and _is_current(host, plan) else []
    if plan and knobs:
        text = "\n".join([plan.profile, *(" ".join(knob.arguments) for knob in knobs)])
        if host.get(RECORD) == text and not _edited_after(host, plan, RECORD):
            return
        if not _needs(_show(host, knobs)):
            host.save(RECORD, text + "\n")
            return
    host.remove(RECORD)


def _is_current(host: Host, plan: Plan) -> bool:
    """The next boot makes the same plan. Of a child profile, the generator could not tell."""
    return host.get(profiles.ACTIVE) == plan.profile and not _edited_after(host, plan, published.PLAN)


def _edited_after(host: Host, plan: Plan, path: str) -> bool:
    settings = host.path(profiles.settings_path(plan.profile))
    return os.path.exists(settings) and os.stat(settings).st_mtime_ns > os.stat(host.path(path)).st_mtime_ns


def _trimmed(plan: Plan, journal: Journal) -> List[UnitKnob]:
    safe = plan.settings.trim_services.safe_part.units
    return [
        UnitKnob(*key[1:])
        for key, entry in journal.entries.items()
        if key[0] == UnitKnob.kind and key[2] in safe and entry.written == services.TRIMMED
    ]


def _show(host: Host, knobs: List[UnitKnob]) -> Dict[str, Properties]:
    return systemd.show_by_name(host, [knob.arguments[0] for knob in knobs], "ActiveState", "Job", *_NEEDERS)


def _needs(units: Dict[str, Properties]) -> List[str]:
    """By units outside these, running or not: one boot does not tell what the next will start."""
    pairs = ((other, name) for name, unit in units.items() for link in _NEEDERS for other in unit[link].split())
    return sorted({f"{other} needs {name}" for other, name in pairs if other not in units})
