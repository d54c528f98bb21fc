"""Prints, or saves, what `epyc-tune vm` has placed."""

import argparse
import difflib
import os
import sys
from typing import Dict, List, NamedTuple, Optional, Sequence

from tuned_epyc import files
from tuned_epyc.cli import options
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.hypervisors import libvirt_daemon, libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import generations
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.vm import report, sev
from tuned_epyc.vm.cautions_intent import about_cache
from tuned_epyc.vm.formats import libvirt, libvirt_changes, nova, proxmox, qemu, xen
from tuned_epyc.vm.guest import Guest

FORMATS = ("text", "json", "svg", "libvirt", "qemu", "proxmox", "nova", "xen")
SUFFIXES = {"libvirt": ".xml", "qemu": ".sh", "proxmox": ".conf", "xen": ".cfg"}


class Result(NamedTuple):
    plan: Plan
    guests: List[Guest]
    others: List[Domain]  # The guests that are already defined.
    original: Optional[str]  # The file that is being retuned, if it is in the format that is printed.
    owners: Sequence[Owner]


def show(args: argparse.Namespace, result: Result, warnings: List[str]) -> None:
    """Prints or saves the result in the chosen format, and may append to `warnings`."""
    plan, guests = result.plan, result.guests
    if args.format == "text":
        print(report.as_text(plan, guests, result.others, terminal.wants_colour(sys.stdout), result.owners))
    elif args.format == "json":
        options.print_json(report.as_json(plan, guests, warnings))
    elif args.format == "svg":
        print(report.as_svg(plan, guests, result.others, warnings, result.owners))
    elif args.format == "nova":
        kept = table.held(owner for owner in result.owners if owner.kind == Kind.WORKLOAD)
        print(nova.document(plan, guests, kept), end="")
    else:
        _deliver(args, result, _documents(args, result, warnings), warnings)


def cautions(name: str, result: Result, guest: Guest) -> List[str]:
    """What the format of this name cannot express, and what a retune changes in the guest's file."""
    topology, original = result.plan.topology, result.original
    if name == "nova":
        return list(nova.cautions(topology, guest))
    if name in ("proxmox", "xen"):
        return list((proxmox.cautions if name == "proxmox" else xen.cautions)(topology, guest, original))
    return [*about_cache(guest), *(libvirt_changes.cautions(guest, original) if original else ())]


def _documents(args: argparse.Namespace, result: Result, warnings: List[str]) -> List[str]:
    plan, guests, original, topology = result.plan, result.guests, result.original, result.plan.topology
    modes = sorted({guest.wishes.sev for guest in guests} - {"off"})
    if args.format == "proxmox":
        return [proxmox.retune(original, guest, topology) if original else proxmox.config(guest) for guest in guests]
    if args.format == "xen":
        if modes:
            raise UserError("Xen's xl.cfg has no setting for SEV", "Use --sev off.")
        if original:
            return [xen.retune(original, guests[0], topology)]
        return [xen.dom0(plan) + xen.config(guest, topology) for guest in guests] or [xen.dom0(plan)]
    amd, launches = generations.is_amd(topology.processor), {m: _launch(args, plan, m, warnings) for m in modes}
    if original:
        return [libvirt.retune(original, guest, amd, launches.get(guest.wishes.sev)) for guest in guests]
    write = qemu.script if args.format == "qemu" else libvirt.new
    return [write(guest, amd, launches.get(guest.wishes.sev)) for guest in guests]


def _launch(args: argparse.Namespace, plan: Plan, mode: str, warnings: List[str]) -> sev.Launch:
    path = args.domcapabilities
    if path is not None:
        return sev.from_capabilities(mode, libvirt_xml.read_text(path, "capabilities file"), path)
    if args.connect is not None or (args.topology is None and args.format == "libvirt"):
        uri = args.connect or libvirt_daemon.DEFAULT_URI
        return sev.from_capabilities(mode, libvirt_daemon.capabilities(uri), f"libvirt at {uri}")
    warnings.append("cbitpos and reducedPhysBits are guessed from the CPU generation. Give --domcapabilities FILE.")
    return sev.usual(mode, plan.topology.processor)


def _deliver(args: argparse.Namespace, result: Result, documents: List[str], warnings: List[str]) -> None:
    if args.output is not None:
        names = (guest.name + SUFFIXES[args.format] for guest in result.guests)
        _save(args.output, dict(zip(names, documents)), 0o755 if args.format == "qemu" else 0o644)
    elif args.diff and result.original is not None:
        before, after = (text.splitlines(keepends=True) for text in (result.original, documents[0]))
        for line in difflib.unified_diff(before, after, args.domain, args.domain):
            sys.stdout.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    else:
        sys.stdout.write("\n".join(documents))
        if len(documents) > 1:
            warnings.append(f"The output holds {len(documents)} files in a row. Use --output DIR to save each one.")


def _save(folder: str, documents: Dict[str, str], mode: int) -> None:
    """Writes nothing if any existing file differs, because that file may have been edited by hand."""
    for name, text in documents.items():
        path = os.path.join(folder, name)
        if "/" in name or len(name.encode("utf-8", "replace")) > 250:
            raise UserError(f"{quoted(name)} cannot name a file", "Give the guest a shorter name, without /.")
        if os.path.lexists(path) and libvirt_xml.read_text(path, "file") != text:
            raise UserError(f"{path} exists with different content", "Move it away, or give another --output.")
    for name, text in documents.items():
        # A retuned domain can contain a VNC or SPICE password, which only the owner may read.
        files.replace(os.path.join(folder, name), text, 0o600 if "passwd" in text else mode)
        print(os.path.join(folder, name))
