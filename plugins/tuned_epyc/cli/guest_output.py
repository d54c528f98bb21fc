"""Prints or saves what `vm` has placed, in the chosen format."""

import argparse
import difflib
import os
import sys
from typing import Dict, Mapping, Sequence, Tuple

from tuned_epyc import files
from tuned_epyc.cli import options
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, quoted
from tuned_epyc.hypervisors import guest_files, libvirt_daemon
from tuned_epyc.planning.settings import Sev
from tuned_epyc.render import terminal
from tuned_epyc.vm import report, sev
from tuned_epyc.vm.changes import Change
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.sev import Launch

REPORTS = ("text", "json", "svg")


def choose_format(args: argparse.Namespace, own: str = "") -> None:
    """`own` is the hypervisor of the guests that are retuned."""
    prints_files = args.diff or args.output is not None or (args.domain and not args.defragment)
    args.format = args.format or (own if own and prints_files else "text")
    if args.diff and args.format != own:
        raise UserError("--diff works only on a guest's own file", "Give --domain FILE, and no other --format.")
    if args.output is not None and hypervisors.named(args.format).suffix is None:
        raise UserError("--output needs a format with a file per guest", "Use --format libvirt, qemu, proxmox or xen.")
    if (args.keep_shape or args.defragment or args.apply) and args.format not in (*REPORTS, own):
        problem = f"the guests cannot keep their shape, or be changed, in the {args.format} format"
        raise UserError(problem, "Leave out --format.")


def show(args: argparse.Namespace, result: Result, warnings: Warnings) -> Warnings:
    """Returns `warnings`, with any that the output adds."""
    if args.format in REPORTS:
        show_report(args, result, warnings)
        return warnings
    hypervisor = hypervisors.named(args.format)
    found, guessed = launches(args, result, hypervisor)
    texts = hypervisor.documents(result._replace(launches=found))
    return Warnings(warnings, guessed, deliver(args, [each.name for each in result.guests], texts))


def show_report(args: argparse.Namespace, result: Result, warnings: Warnings, more: Mapping[str, object] = {}) -> None:
    """`more` has further fields for JSON."""
    if args.format == "text":
        print(report.as_text(result, terminal.wants_colour(sys.stdout)))
    elif args.format == "json":
        options.print_json({**report.as_json(result.plan, result.guests, warnings), **more})
    else:
        print(report.as_svg(result, warnings))


def check_sev(args: argparse.Namespace, result: Result) -> None:
    if args.domcapabilities is not None and all(each.wishes.sev == Sev.OFF for each in result.guests):
        problem = "--domcapabilities is for SEV, and with sev = off the guests would not be encrypted"
        raise UserError(problem, "Add --sev sev, sev-es or snp, or leave out --domcapabilities.")


def launches(args: argparse.Namespace, result: Result, hypervisor: Hypervisor) -> Tuple[Dict[Sev, Launch], Warnings]:
    modes = sorted({each.wishes.sev for each in result.guests} - {Sev.OFF})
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


def deliver(args: argparse.Namespace, names: Sequence[str], texts: Sequence[str]) -> Warnings:
    hypervisor, texts = hypervisors.named(args.format), [options.marked(args, text) for text in texts]
    if args.output is not None:
        _save(
            args.output, {f"{name}{hypervisor.suffix}": text for name, text in zip(names, texts)}, hypervisor.file_mode
        )
        return NO_WARNINGS
    sys.stdout.write("\n".join(texts))
    in_a_row = f"The output holds {len(texts)} files in a row. Use --output DIR to save each one."
    return Warnings(in_a_row if len(texts) > 1 else None)


def show_diff(change: Change, title: str) -> None:
    before, after = (text.splitlines(keepends=True) for text in (change.source.stored, change.text))
    for line in difflib.unified_diff(before, after, title, title):
        sys.stdout.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")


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
