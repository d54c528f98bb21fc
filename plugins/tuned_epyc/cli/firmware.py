"""Judge a BIOS's settings, as a Redfish client saved them, against what a profile wants, and
print the PATCH body that mends them. It contacts no BMC, and changes nothing.

exit status: 0 no item is wrong; 1 an item is wrong; 2 bad usage or input"""

import argparse
import json
import re
import sys
from typing import Optional, Tuple

from tuned_epyc import stored_json
from tuned_epyc.bios import change, dump, judging, output, registry, vendors, wants
from tuned_epyc.bios.judging import Bios, Dmi, Status
from tuned_epyc.bios.wants import Known
from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.machine import generations, hwloc, stored
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles, settings
from tuned_epyc.render import terminal
from tuned_epyc.verify.firmware import seen
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.archive import Report

EXAMPLE = """epyc-tune firmware --bios bios.json --profile hpc
epyc-tune firmware --bios bios.json --registry registry.json --format redfish > body.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bios", metavar="FILE", required=True, help="the saved Bios resource, or Dell's export")
    parser.add_argument("--registry", metavar="FILE", help="its attribute registry, which has the values and the locks")
    options.add_settings(parser, "the report's or the active profile, or else lowlatency")
    about = f"accept this cost, and put the change in the body: {', '.join(wants.COSTS)}; repeatable"
    parser.add_argument("--give-up", metavar="NAME", action="append", default=[], help=about)
    options.add_format(parser, "text", "json", "redfish")
    options.add_output(parser)


def run(args: argparse.Namespace) -> int:
    options.check_output(args.output)
    host, given_up = Host(), change.losses_named(args.give_up)
    saved = dump.read(args.bios)
    described = registry.read(args.registry, saved)
    table = vendors.load(host.path(vendors.USERS_TABLE))
    bios = Bios(saved, vendors.of(saved, described.labels if described else {}, table), described)
    topology, report = options.load(args)
    chosen = options.settings_from(args, report, profiles.LOWLATENCY)
    known, seen_by, doubts = _view(host, bios, args.topology, topology, report)
    # CPU lists say nothing about the firmware, and cannot be read without their machine.
    entries = [entry for entry in chosen.entries if entry.key not in settings.CPU_KEYS]
    items = judging.judge(bios, wants.of(chosen.profile, settings.build(chosen.profile, entries), known), known.states)
    found = output.Judgement(bios, chosen.profile, seen_by, change.of(bios, items, given_up))
    no_profile = f"No profile is active, so the advice is that of {chosen.profile}. --profile names another."
    warnings = Warnings(no_profile if chosen.is_default else None, chosen.warnings, bios.doubts(), doubts)
    if args.format == "text":
        text = output.to_text(found, args.output is None and terminal.wants_colour(sys.stdout))
    elif args.format == "json":
        text = json.dumps({**output.to_json(found, warnings), **stored.made_up_json(topology)}, indent=2)
    else:
        text = json.dumps(found.change.body, indent=2)
        warnings = Warnings(warnings, output.sending(found), found.change.notes, output.left_out(found))
    options.deliver(args.output, text)
    options.warn(warnings)
    return EXIT_FAILED if found.having(Status.WRONG) else EXIT_OK


def _view(
    host: Host, bios: Bios, source: Optional[str], topology: Topology, report: Optional[Report]
) -> Tuple[Known, str, Warnings]:
    """What Linux sees of the dump's server, and where that comes from. Another machine's APIC ids must never count."""
    if source is None:
        known, name = seen.on_host(host, topology), "this machine"
        if not known.topology:
            return Known(), "", Warnings()
    elif topology.is_made_up or hwloc.is_description(source):
        return Known(topology), "", Warnings()
    elif not generations.is_amd(topology.processor):
        raise UserError(f"{source} is not a machine with AMD's processors", "Give --topology the dump's own server.")
    elif report and archive.FIRMWARE in report.members:
        place, name = f"{archive.FIRMWARE} in {source}", source
        known = stored_json.load(
            report.members[archive.FIRMWARE],
            lambda data: seen.from_json(data, topology),
            place,
            "report",
            archive.AGAIN,
        )
    else:
        known, name = seen.in_topology(topology), source
    dmi = _dmi_of_host(host) if source is None else _dmi_in(report)
    differences = ", ".join(bios.differences(known, dmi))
    if differences:
        problem = f"The dump is not of {name}, or not of the same boot: they differ in {differences}."
        return Known(), "", Warnings(f"{problem} What Linux sees there is not used.")
    return known, name if known.states else "", Warnings()


def _dmi_of_host(host: Host) -> Dmi:
    """Only root can read the serial number."""
    names = ("product_name", "product_serial", "sys_vendor", "board_vendor", "bios_vendor")
    model, serial, *makers = (host.get(f"/sys/class/dmi/id/{name}") or "" for name in names)
    return Dmi(" ".join(makers).strip(), model, serial)


def _dmi_in(report: Optional[Report]) -> Dmi:
    xml = report.members[archive.TOPOLOGY].decode("utf-8", "replace") if report else ""
    info = dict(re.findall(r'<info name="DMI(\w+)" value="([^"]*)"', xml))
    return Dmi(f"{info.get('SysVendor', '')} {info.get('BoardVendor', '')}".strip(), info.get("ProductName", ""))
