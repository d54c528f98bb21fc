"""The options that several commands share, and the plan that they describe."""

import argparse
import json
import math
import os
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist, files
from tuned_epyc.bridge import active_profile, limits_driver, published
from tuned_epyc.cli.main import record_value
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, located, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc, what_if
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import plan, profiles, settings, settings_file
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.archive import Report

# Defaults for the options that plan_in_force reads, in a command that works only on this machine.
THIS_MACHINE = {"topology": None, "profile": None, "config": None, "set": (), "workloads": None}
# With --as alone, this is the value of --topology. The machine is then planned offline, but with its own files.
HERE = "this machine"
_MADE_UP = "This machine is made up. Plan again on the real one before you use the result."


def add_topology(parser: argparse.ArgumentParser) -> None:
    about = f"another machine: hwloc XML, a report, a sysfs snapshot, or a description like '{what_if.EXAMPLE}'"
    parser.add_argument("--topology", metavar="FILE", help=about)
    about = "show the machine as it would be under these firmware settings, such as nps=4,smt=off,l3-as-numa=on"
    parser.add_argument("--as", dest="what_if", metavar="SETTINGS", action=_WhatIf, help=about)


class _WhatIf(argparse.Action):
    """Settings add up. They also make the command plan offline, so that nothing acts on a machine that is made up."""

    def __call__(self, parser: object, args: argparse.Namespace, value: Any, option: Optional[str] = None) -> None:
        args.what_if = [*(getattr(args, "what_if", None) or []), value]
        args.topology = HERE if getattr(args, "topology", None) is None else args.topology


def has_own_files(args: argparse.Namespace) -> bool:
    """This host's settings and workloads, such as their CPU lists, say nothing about another machine."""
    return args.topology is None or args.topology is HERE


def refuse_made_up(args: argparse.Namespace, what: str) -> None:
    if args.topology is not None and (load(args)[0].is_made_up or hwloc.is_description(args.topology)):
        raise UserError(f"{what} cannot act on a machine that is made up", f"Leave out {what}, or --as and --topology.")


def marked(args: argparse.Namespace, text: str) -> str:
    """A file for a made-up machine says so in a comment, since it outlasts the warning."""
    if args.topology is None or not load(args)[0].is_made_up:
        return text
    comment = f"<!-- {_MADE_UP} -->" if text.startswith("<") else f"# {_MADE_UP}"
    return re.sub(r"\A((#!|<\?xml).*\n)?", lambda first: f"{first[0]}{comment}\n", text)


def add_plan(parser: argparse.ArgumentParser, default: str) -> None:
    """Adds --topology, --profile, --config, --set, --workloads and --existing. `default` names the default profile."""
    add_settings(parser, default)
    about = "the workloads (default: /etc/tuned/epyc-workloads.conf; none with --topology)"
    parser.add_argument("--workloads", metavar="FILE", help=about)
    about = "files of further guests: libvirt, Proxmox or Xen"
    parser.add_argument("--existing", metavar="FILE", nargs="+", action="append", help=about)


def add_settings(parser: argparse.ArgumentParser, default: str) -> None:
    add_topology(parser)
    about = f"lowlatency, hpc, kvm-host, eda or a child (default: {default})"
    parser.add_argument("--profile", metavar="P", help=about)
    about = "the settings (default: the profile's file in /etc/tuned; with --topology, a report's own or none)"
    parser.add_argument("--config", metavar="FILE", help=about)
    about = "override a setting; repeatable"
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help=about)


def add_format(parser: argparse.ArgumentParser, *formats: str) -> None:
    parser.add_argument("--format", choices=formats, default=formats[0], help="the output (default: %(default)s)")


def add_output(parser: argparse.ArgumentParser) -> None:
    about = "replace this file with the result in one step, and print nothing; a missing folder is made"
    parser.add_argument("--output", metavar="FILE", help=about)


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number from 1 to 999999999")
    return int(text)


def add_near(parser: argparse.ArgumentParser) -> None:
    meaning = "only cores near this interface, adapter or PCI address; repeatable"
    parser.add_argument("--near", metavar="DEVICE", action="append", default=[], help=meaning)


def add_command(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help=meaning)


def command(args: argparse.Namespace) -> List[str]:
    words: List[str] = args.command
    return words[1:] if words[:1] == ["--"] else words


def runnable(words: List[str]) -> List[str]:
    if not words:
        raise UserError("there is no command to run", "Give it after --, as in `-- ./solver input.dat`.")
    if not shutil.which(words[0]):
        raise UserError(f"cannot run {quoted(words[0])}", _why_not(words[0]))
    return words


def _why_not(program: str) -> str:
    if os.path.isfile(program):
        return "Make it executable." if "/" in program else f"It is not on the PATH; write ./{program}."
    if re.search(r"[\s=]", program):
        return "Do not quote the whole command. Use `sh -c` for shell syntax, and `env` to set a variable."
    return "There is no such program. Check its name and the PATH."


def refuse(args: argparse.Namespace, names: Iterable[str], what: str) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and value is not False:  # The value of --max-us 0 equals False, but was given.
            raise UserError(f"--{name.replace('_', '-')} has no effect on {what}", "Leave that option out.")


def cpus_from(host: Host, text: Optional[str]) -> Optional[cpulist.CpuSet]:
    """The value of --cpus."""
    present = host.cpus("online") | host.cpus("present")
    with located("--cpus"):
        return None if text is None else cpulist.parse(cpulist.spell_out(text, present))


def check_output(path: Optional[str]) -> None:
    """Call this first, so that a long run does not end with nowhere to put its result."""
    if path is None:
        return
    # The output is renamed into place, which would destroy a link or a device such as /dev/stdout.
    if not os.path.basename(path) or (os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode)):
        raise UserError(f"--output {path} is not a plain file", "Name a file, or leave out --output.")
    folder = next(str(each) for each in Path(path).absolute().parents if os.path.lexists(each))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UserError(f"--output: cannot make a file in {folder}", "Name another file, or run it as root.")


def deliver(path: Optional[str], text: str) -> None:
    if path is None:
        print(text)
    else:
        files.replace(path, text + "\n")


def topology_from(args: argparse.Namespace) -> Topology:
    return load(args)[0]


def load(args: argparse.Namespace) -> Tuple[Topology, Optional[Report]]:
    """Reads the machine only once in a command, since its file may be a pipe."""
    if "machine" not in args:
        topology, report = _read(None if has_own_files(args) else args.topology)
        settings = getattr(args, "what_if", None)
        args.machine = (topology if settings is None else what_if.under(topology, ",".join(settings))), report
        warn(_about_made_up(topology, args.machine[0]))
    found: Tuple[Topology, Optional[Report]] = args.machine
    return found


def _about_made_up(before: Topology, after: Topology) -> Warnings:
    is_vague = any(
        len(after.nodes_of(new.cpus)) > len(before.nodes_of(old.cpus))
        for old, new in zip(before.devices, after.devices)
    )
    return Warnings(
        _MADE_UP if after.is_made_up else None,
        "It is not known which new node each device is on, so each counts as near several." if is_vague else None,
    )


def _read(source: Optional[str]) -> Tuple[Topology, Optional[Report]]:
    if source is None or not hwloc.is_file(source):
        return hwloc.load(source), None
    data = hwloc.read_file(source)
    if not archive.is_packed(data):
        return hwloc.from_capture(data, source), None
    report = archive.unpack(data, source)
    return report.topology, report


class Chosen(NamedTuple):
    profile: str
    entries: List[settings.Entry]
    reasons: List[str]
    warnings: Warnings
    is_default: bool  # Nothing names the profile.


def settings_from(
    args: argparse.Namespace, report: Optional[Report], default: str, follow_active: bool = True
) -> Chosen:
    """The profile is the first of: --profile; with follow_active, the report's or the active profile; `default`."""
    given: Dict[str, object] = {}
    for entry in (entry for option in args.set for entry in settings_file.overridden([], [option])):
        record_value(given, f"--set {entry.key}", entry.text)
    if args.profile is not None:
        named, reasons, warnings = _named_profile(args.profile)
    else:
        active = (report or published.read_plan(Host())) if follow_active else None
        named, reasons, warnings = (active and active.profile) or "", [], NO_WARNINGS
    entries = settings_file.overridden(_entries(args, named or default, report), args.set)
    return Chosen(named or default, entries, reasons, warnings, not named)


def plan_from(args: argparse.Namespace, default: str, follow_active: bool = True) -> Plan:
    """Computes a new plan."""
    topology, report = load(args)
    profile, entries, reasons, warnings, _ = settings_from(args, report, default, follow_active)
    made = plan.from_entries(topology, profile, entries)
    about_limits = limits_driver.warning(Host(), made, entries) if args.topology is None else None
    return made._replace(reasons=(*made.reasons, *reasons), warnings=Warnings(made.warnings, warnings, about_limits))


def _named_profile(name: str) -> Tuple[str, List[str], Warnings]:
    """Our own profile for the name and, if the name is that of a child, reasons and warnings to add to the plan."""
    try:
        return profiles.full_name(name), [], NO_WARNINGS
    except UserError:
        found = active_profile.base_of(Host(), name)
        if found is None:
            raise
    base, warnings = found
    return base, [f"{name} includes {base}. What its own sections add, such as boot arguments, is not shown."], warnings


def plan_in_force(args: argparse.Namespace, default: str) -> Plan:
    """The published plan. Computes a new plan if none is published, or if an option such as --set asks for that."""
    asks_for_another = args.set or any(option is not None for option in (args.topology, args.profile, args.config))
    return (None if asks_for_another else published.read_plan(Host())) or plan_from(args, default)


def _entries(args: argparse.Namespace, profile: str, report: Optional[Report]) -> List[settings.Entry]:
    if args.config is not None:
        return settings_file.read(args.config)
    if report:
        return report.entries(profile)
    return settings_file.read_if_present(profiles.settings_path(profile)) if has_own_files(args) else []


def warn(warnings: Iterable[str]) -> None:
    label = terminal.paint("warning:", terminal.YELLOW, terminal.wants_colour(sys.stderr))
    sys.stdout.flush()
    for warning in warnings:
        print(label, terminal.printable(warning), file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def without_made_up_memory(topology: Topology, source: Optional[str]) -> Topology:
    """Marks memory as unknown if a synthetic description gives no size, since hwloc then invents 1 GB a node."""
    if source is None or source is HERE or os.path.exists(source) or "memory" in source.lower():
        return topology
    return topology._replace(nodes=tuple(node._replace(memory=None) for node in topology.nodes))


def between(low: float, high: int) -> Callable[[str], float]:
    def number(word: str) -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{quoted(word)} is not a number from {low:g} to {high}, with no unit")
        return value

    return number
