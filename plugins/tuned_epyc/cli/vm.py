"""Place virtual machines on whole cores and CCXs, and print the result for libvirt, QEMU, Proxmox,
Nova or Xen. Also retunes a guest's file, and audits guests. Nothing is defined or started."""

import argparse
import difflib
import os
import sys
from typing import Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import files
from tuned_epyc.bridge import published
from tuned_epyc.cli import options, ownership
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, NO_WARNINGS, UserError, Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices, guest_files, libvirt_daemon, stored, wishes
from tuned_epyc.hypervisors.domain import Domain, HypervisorName, number
from tuned_epyc.hypervisors.guest_files import GuestFile
from tuned_epyc.hypervisors.wishes import Mode, Wishes
from tuned_epyc.owners import guests as defined_owners
from tuned_epyc.owners import table
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.render import terminal
from tuned_epyc.vm import audit, guest, guest_warnings, intent, memory, packing, report, request, sev
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.pool import Others, pool_for
from tuned_epyc.vm.request import Order, Request
from tuned_epyc.vm.sev import Launch
from tuned_epyc.workloads.model import pages_by_node

EXAMPLE = """epyc-tune vm --topology 'pack:2 l3:4 core:8 pu:2' --vcpus 16 --memory 32G --count 4
epyc-tune vm --guest name=db,vcpus=32,memory=128G --guest vcpus=4,memory=8G,count=6
epyc-tune vm --domain db.xml --diff
epyc-tune vm --audit"""

_REPORTS = ("text", "json", "svg")
_FORMATS = (*_REPORTS, *HypervisorName)
_SIZING = ("vcpus", "memory", "count", "name", "device")
_CONFLICTS = {
    "audit": (*_SIZING, "guest", *wishes.KEYS, "diff", "output"),
    "guest": _SIZING,
    "domain": ("guest", "count", "name", "device"),
    "diff": ("output",),
}


class _Inventory(NamedTuple):
    """The host, and everything that is on it already."""

    plan: Plan
    live: Optional[Host]  # None with --topology.
    defined: List[Domain]
    others: Others


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--vcpus", metavar="N", help="the vCPUs of a guest")
    add("--memory", metavar="SIZE", help="the memory of a guest, such as 16G")
    add("--count", metavar="K", help="the number of guests of this size (default: 1)")
    add("--name", help="the guest's name; with --count, NAME-1, NAME-2 and so on (default: guest-1, ...)")
    add("--device", metavar="PCI", action="append", help="pass this device through, and place the guest near it")
    add("--guest", metavar="SPEC", action="append", help="such as name=db,vcpus=16,memory=64G,count=2; repeatable")
    add("--mode", choices=list(Mode), help="a CPU for each vCPU (default), floating in a CCX, or shared with others")
    add("--threads", metavar="N", help="vCPUs on each core: 1, 2 or auto (default)")
    add("--realtime", nargs="?", const="on", metavar="off", help="FIFO vCPUs with a core each, and locked memory")
    add("--node", metavar="NODES", help="use only these NUMA nodes of the host")
    add("--sev", metavar="MODE", help="off, sev, sev-es or snp (default: the sev setting)")
    add("--page-size", metavar="SIZE", help="2M or 1G, or 4K for ordinary memory (default: as the settings reserve)")
    add("--dies", metavar="off", help="show the guest no die for each CCX (default: on, except for Windows)")
    add("--exclusive-l3", nargs="?", const="on", metavar="off", help="keep all others out of the guest's CCXs")
    add("--packing", metavar="dense", help="fill CCXs that are in use first (default: spread)")
    add("--domain", metavar="FILE", help="retune this file of a libvirt, Proxmox or Xen guest, and print it")
    add("--diff", action="store_true", help="with --domain, print only the changes")
    add("--audit", action="store_true", help="check the defined guests; exit 1 on a fault")
    ownership.add_connect(parser)
    add("--domcapabilities", metavar="FILE", help="saved output of `virsh domcapabilities`, for SEV")
    add("--format", choices=_FORMATS, help="the output (default: text; with --domain, the file's own)")
    add("--output", metavar="DIR", help="write a file for each guest into this folder")
    options.add_plan(parser, "kvm-host")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    plan = options.plan_from(args, profiles.KVM_HOST, follow_active=False)
    plan = plan._replace(topology=options.without_made_up_memory(plan.topology, args.topology))
    source = guest_files.read(args.domain, plan.topology) if args.domain is not None else None
    _choose_format(args, source.domain if source and not args.audit else None)
    inventory, warnings = _inventory(args, plan, source)
    if args.audit:
        return _audit(args, inventory, warnings)
    result, placing = _retune(args, inventory, source) if source else _place(args, inventory)
    if args.domcapabilities is not None and all(each.wishes.sev == Sev.OFF for each in result.guests):
        problem = "--domcapabilities is for SEV, and with sev = off the guests would not be encrypted"
        raise UserError(problem, "Add --sev sev, sev-es or snp, or leave out --domcapabilities.")
    about_host = guest_warnings.about_host(result, hypervisors.named(args.format), inventory.live)
    options.warn(_show(args, result, Warnings(warnings, placing, about_host)))
    return EXIT_OK


def _check_usage(args: argparse.Namespace) -> None:
    given = {name.replace("_", "-") for name, value in vars(args).items() if value not in (None, False)}
    for name in ("connect", "output"):
        if getattr(args, name) == "":
            raise UserError(f"--{name} is empty", "Give it a value, and check for an unset shell variable.")
    for name, others in _CONFLICTS.items():
        for other in others:
            if {name, other} <= given:
                raise UserError(f"--{name} and --{other} do not go together", "Use only one of the two options.")
    if args.audit and args.format not in (None, *_REPORTS):
        raise UserError(f"--audit cannot print the {args.format} format", "Use --format text, json or svg.")
    host_only = hypervisors.named(args.format).configures_host and given.isdisjoint([*_SIZING, *wishes.KEYS])
    if not (given & {"audit", "guest", "domain"} or given >= {"vcpus", "memory"} or host_only):
        raise UserError("a guest needs a size", "Give --vcpus and --memory, or --guest, --domain or --audit.")


def _choose_format(args: argparse.Namespace, old: Optional[Domain]) -> None:
    args.format = args.format or (old.hypervisor if old else "text")
    if args.diff and (old is None or args.format != old.hypervisor):
        raise UserError("--diff works only on a guest's own file", "Give --domain FILE, and no other --format.")
    if args.output is not None and hypervisors.named(args.format).suffix is None:
        raise UserError("--output needs a format with a file per guest", "Use --format libvirt, qemu, proxmox or xen.")


def _inventory(args: argparse.Namespace, plan: Plan, source: Optional[GuestFile]) -> Tuple[_Inventory, Warnings]:
    """The workloads are where the next boot will have them. Until then, their live threads hold cores too."""
    live = Host() if args.topology is None else None
    known = ownership.existing(args, plan.topology) + ([source.domain] if source and args.audit else [])
    if args.audit and not known and not live and args.connect is None:
        raise UserError("with --topology there are no guests to audit", "Name them with --existing or --connect.")
    involved = map(hypervisors.named, {args.format, *(domain.hypervisor for domain in known)})
    asks_libvirt = live and not stored.is_proxmox_node(live) and all(h.shares_host_with_libvirt for h in involved)
    defined, unseen = ownership.with_hosts(args, known, plan.topology, live, bool(asks_libvirt))
    # The active plan decides where the workloads are, whatever profile and settings the guests are planned under.
    active = published.read_plan(live) if live else None
    # With --topology, the workloads do not make way for a guest that is being audited or moved.
    staying = [each for each in defined if not args.audit and not (source and each.name == source.domain.name)]
    decision = ownership.decision(args, active if active and active.isolated else plan, staying)
    workloads = decision.placement.workloads
    others = Others(ownership.running(args, plan, workloads), pages_by_node(None, workloads))
    return _Inventory(plan, live, defined, others), Warnings(plan.warnings, unseen, decision.about_refusal)


def _audit(args: argparse.Namespace, inventory: _Inventory, warnings: Warnings) -> int:
    plan, live, defined, others = inventory
    faults = audit.faults(plan, defined, others, live)
    if args.format == "json":
        options.print_json(report.audit_json(defined, faults))
    elif args.format == "svg":
        print(report.as_svg(Result(plan, [], defined, others.owners), [f"{f.guest}: {f.message}" for f in faults]))
    else:
        print(report.audit_text(defined, faults, terminal.wants_colour(sys.stdout)))
    options.warn(Warnings(warnings, audit.unchecked(plan.topology, defined)))
    return EXIT_FAILED if faults else EXIT_OK


def _wishes(args: argparse.Namespace, usual: Wishes) -> Wishes:
    given = {key: getattr(args, key.replace("-", "_")) for key in wishes.KEYS}
    return wishes.parse({key: text for key, text in given.items() if text is not None}, usual)


def _place(args: argparse.Namespace, inventory: _Inventory) -> Tuple[Result, Warnings]:
    plan, _, defined, others = inventory
    usual = _wishes(args, intent.defaults(plan))
    if args.vcpus is None:
        orders = [request.parse_order(text, usual) for text in args.guest or []]
    else:
        vcpus, copies = number(args.vcpus, "--vcpus"), 1 if args.count is None else number(args.count, "--count")
        orders = [Order(vcpus, request.memory(args.memory), copies, args.name, tuple(args.device or ()), usual)]
    asked = request.expand(orders, plan.topology, (known.name for known in defined))
    guests, warnings = _fit(inventory, [intent.settled(plan.topology, each) for each in asked])
    return Result(plan, guests, defined, others.owners), warnings


def _retune(args: argparse.Namespace, inventory: _Inventory, source: GuestFile) -> Tuple[Result, Warnings]:
    plan, live, defined, others = inventory
    old = memory.with_page_size(plan, live, source.domain)
    request.check_name(old.name)
    vcpus = len(old.allowed) if args.vcpus is None else number(args.vcpus, "--vcpus")
    size = old.memory if args.memory is None else request.memory(args.memory)
    is_in_place = args.format == old.hypervisor
    wished = _wishes(args, intent.defaults(plan, old, is_in_place))
    asked = Request(old.name, vcpus, size, devices.known(plan.topology, old.devices), wished)
    guests, warnings = _fit(inventory, [intent.settled(plan.topology, asked, old)], old)
    everyone = defined_owners.added(plan, others.owners, defined)
    owners = [owner for owner in everyone if owner.name != old.name or owner.kind == table.Kind.WORKLOAD]
    rest = [other for other in defined if other.name != old.name]
    return Result(plan, guests, rest, owners, source.text if is_in_place else None), warnings


def _fit(inventory: _Inventory, requests: List[Request], old: Optional[Domain] = None) -> Tuple[List[Guest], Warnings]:
    """Keeps off the cores of ordinary users' work, unless the guests then do not fit. `old` is a guest to retune."""
    plan, live, defined, others = inventory
    pool = pool_for(plan, defined, live, old, others)
    try:
        claims = [packing.repack(pool, requests[0], old.cpus)] if old else packing.pack(pool, requests)
    except UserError:
        if not any(owner.gives_way for owner in others.owners):
            raise
        firm = others._replace(owners=table.firm(others.owners))
        guests, warnings = _fit(inventory._replace(others=firm), requests, old)
        return guests, Warnings(*(table.about_sharing(others.owners, g.cpus, g.name) for g in guests), warnings)
    guests = guest.from_claims(pool, claims)
    changes = guest_warnings.about_retune(plan, old, guests[0], bool(live)) if old else None
    return guests, Warnings(changes, guest_warnings.about_guests(pool, requests, guests))


def _show(args: argparse.Namespace, result: Result, warnings: Warnings) -> Warnings:
    """Prints or saves the result in the chosen format. Returns `warnings`, with any that the output adds."""
    if args.format == "text":
        print(report.as_text(result, terminal.wants_colour(sys.stdout)))
    elif args.format == "json":
        options.print_json(report.as_json(result.plan, result.guests, warnings))
    elif args.format == "svg":
        print(report.as_svg(result, warnings))
    else:
        hypervisor = hypervisors.named(args.format)
        launches, guessed = _launches(args, result, hypervisor)
        return Warnings(warnings, guessed, _deliver(args, result._replace(launches=launches), hypervisor))
    return warnings


def _launches(args: argparse.Namespace, result: Result, hypervisor: Hypervisor) -> Tuple[Dict[Sev, Launch], Warnings]:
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


def _deliver(args: argparse.Namespace, result: Result, hypervisor: Hypervisor) -> Warnings:
    documents = hypervisor.documents(result)
    if args.output is not None:
        names = (f"{each.name}{hypervisor.suffix}" for each in result.guests)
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
