"""Prints, or saves, what `epyc-tune vm` has placed."""

import argparse
import difflib
import os
import sys
from typing import Dict, Tuple

from tuned_epyc import files
from tuned_epyc.cli import options
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, quoted
from tuned_epyc.hypervisors import guest_files, libvirt_daemon
from tuned_epyc.hypervisors.domain import HypervisorName
from tuned_epyc.hypervisors.wishes import Sev
from tuned_epyc.render import terminal
from tuned_epyc.vm import report, sev
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.sev import Launch

REPORTS = ("text", "json", "svg")
FORMATS = (*REPORTS, *HypervisorName)


def show(args: argparse.Namespace, result: Result, warnings: Warnings) -> Warnings:
    """Prints or saves the result in the chosen format. Returns `warnings`, with any that the output adds."""
    plan, guests = result.plan, result.guests
    if args.format == "text":
        print(report.as_text(plan, guests, result.others, terminal.wants_colour(sys.stdout), result.owners))
    elif args.format == "json":
        options.print_json(report.as_json(plan, guests, warnings))
    elif args.format == "svg":
        print(report.as_svg(plan, guests, result.others, warnings, result.owners))
    else:
        hypervisor = hypervisors.named(args.format)
        launches, guessed = _launches(args, result, hypervisor)
        return Warnings(warnings, guessed, _deliver(args, result._replace(launches=launches), hypervisor))
    return warnings


def _launches(args: argparse.Namespace, result: Result, hypervisor: Hypervisor) -> Tuple[Dict[Sev, Launch], Warnings]:
    modes = sorted({guest.wishes.sev for guest in result.guests} - {Sev.OFF})
    if not (modes and hypervisor.needs_launch):
        return {}, NO_WARNINGS
    if args.domcapabilities is not None:
        text, source = guest_files.read_text(args.domcapabilities, "capabilities file"), args.domcapabilities
    elif args.connect is not None or (args.topology is None and hypervisor.reports_launch):
        uri = args.connect or libvirt_daemon.DEFAULT_URI
        text, source = libvirt_daemon.capabilities(uri), f"libvirt at {uri}"
    else:
        guessed = "cbitpos and reducedPhysBits are guessed from the CPU generation. Give --domcapabilities FILE."
        return {mode: sev.usual(mode, result.plan.topology.processor) for mode in modes}, Warnings(guessed)
    return {mode: sev.from_capabilities(mode, text, source) for mode in modes}, NO_WARNINGS


def _deliver(args: argparse.Namespace, result: Result, hypervisor: Hypervisor) -> Warnings:
    documents = hypervisor.documents(result)
    if args.output is not None:
        names = (f"{guest.name}{hypervisor.suffix}" for guest in result.guests)
        _save(args.output, dict(zip(names, documents)), hypervisor.file_mode)
    elif args.diff and result.original is not None:
        before, after = (text.splitlines(keepends=True) for text in (result.original, documents[0]))
        for line in difflib.unified_diff(before, after, args.domain, args.domain):
            sys.stdout.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    else:
        sys.stdout.write("\n".join(documents))
        if len(documents) > 1:
            return Warnings(f"The output holds {len(documents)} files in a row. Use --output DIR to save each one.")
    return NO_WARNINGS


def _save(folder: str, documents: Dict[str, str], mode: int) -> None:
    """Writes nothing if any existing file differs, because that file may have been edited by hand."""
    for name, text in documents.items():
        path = os.path.join(folder, name)
        if "/" in name or len(name.encode("utf-8", "replace")) > 250:
            raise UserError(f"{quoted(name)} cannot name a file", "Give the guest a shorter name, without /.")
        if os.path.lexists(path) and guest_files.read_text(path, "file") != text:
            raise UserError(f"{path} exists with different content", "Move it away, or give another --output.")
    for name, text in documents.items():
        # A retuned domain can contain a VNC or SPICE password, which only the owner may read.
        files.replace(os.path.join(folder, name), text, 0o600 if "passwd" in text else mode)
        print(os.path.join(folder, name))
