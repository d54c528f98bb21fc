"""A plan as JSON: what `plan --format json` prints and what the plugin publishes."""

from typing import Any, Dict, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.errors import Warnings
from tuned_epyc.machine import stored as stored_machine
from tuned_epyc.planning import kernel_args, profiles, settings
from tuned_epyc.planning.hugepages import Reservation
from tuned_epyc.planning.plan import Plan
from tuned_epyc.stored_json import check_version, field

SCHEMA_VERSION = 1


def to_json(plan: Plan) -> Dict[str, Any]:
    pages = plan.hugepages
    return {
        "schema_version": SCHEMA_VERSION,
        "profile": plan.profile,
        "housekeeping": cpulist.to_text(plan.housekeeping),
        "isolated": cpulist.to_text(plan.isolated),
        "boot_args": list(plan.boot_args),
        "warnings": list(plan.warnings),
        "reasons": list(plan.reasons),
        "hugepages": pages
        and {
            "page_bytes": pages.page_bytes,
            "at_boot": pages.at_boot,
            "nodes": [{"id": node, "pages": count} for node, count in pages.pages],
        },
        "settings": settings.to_text(plan.settings),
        "topology": stored_machine.to_json(plan.topology),
    }


def from_json(data: Any) -> Plan:
    """Raises ValueError or UserError for a plan that is damaged, or comes from a newer release."""
    check_version(data, SCHEMA_VERSION)
    profile, texts = profiles.full_name(field(data, "profile", str)), field(data, "settings", dict)
    plan = Plan(
        profile=profile,
        topology=stored_machine.from_json(field(data, "topology", dict)),
        settings=settings.build(profile, [settings.Entry(key, field(texts, key, str), "settings") for key in texts]),
        housekeeping=cpulist.parse(field(data, "housekeeping", str)),
        isolated=cpulist.parse(field(data, "isolated", str)),
        hugepages=None if field(data, "hugepages", Optional[dict]) is None else _reservation(data["hugepages"]),
        boot_args=tuple(field(data, "boot_args", List[str])),
        reasons=tuple(field(data, "reasons", List[str])),
        warnings=field(data, "warnings", Warnings),
    )
    if not plan.housekeeping or sorted([*plan.housekeeping, *plan.isolated]) != sorted(plan.topology.online):
        raise ValueError("'housekeeping' and 'isolated' do not divide the online CPUs between them")
    for name in kernel_args.ISOLATING:
        plan.boot_cpus(name)  # Parsed now, so that the message about a bad CPU list names the file.
    return plan


def _reservation(data: Any) -> Reservation:
    pages = tuple((field(node, "id", int), field(node, "pages", int)) for node in field(data, "nodes", list))
    return Reservation(field(data, "page_bytes", int), pages, field(data, "at_boot", bool))
