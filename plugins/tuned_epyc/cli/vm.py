"""Place virtual machines on whole cores and CCXs, and print the result for libvirt, QEMU, Proxmox,
Nova or Xen. Also retunes a guest's file, and audits guests. Nothing is defined or started."""

import argparse
import sys
from typing import List, Optional, Sequence

from tuned_epyc.bridge import published
from tuned_epyc.cli import defined_guests, described, options, ownership, vm_output, vm_placing
from tuned_epyc.cli.vm_output import Result
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import guest_files, stored, wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.vm import audit, cautions, cautions_intent, report
from tuned_epyc.vm.supply import Others
from tuned_epyc.workloads.room import pages_by_node

EXAMPLE = """epyc-tune vm --topology 'pack:2 l3:4 core:8 pu:2' --vcpus 16 --memory 32G --count 4
epyc-tune vm --guest name=db,vcpus=32,memory=128G --guest vcpus=4,memory=8G,count=6
epyc-tune vm --domain db.xml --diff
epyc-tune vm --audit"""

_SIZING = ("vcpus", "memory", "count", "name", "device")
_CONFLICTS = {
    "audit": (*_SIZING, "guest", *wishes.KEYS, "diff", "output"),
    "guest": _SIZING,
    "domain": ("guest", "count", "name", "device"),
    "diff": ("output",),
}
_WITHOUT_LIBVIRT = ("proxmox", "nova", "xen")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--vcpus", metavar="N", help="the vCPUs of a guest")
    add("--memory", metavar="SIZE", help="the memory of a guest, such as 16G")
    add("--count", metavar="K", help="the number of guests of this size (default: 1)")
    add("--name", help="the guest's name; with --count, NAME-1, NAME-2 and so on (default: guest-1, ...)")
    add("--device", metavar="PCI", action="append", help="pass this device through, and place the guest near it")
    add("--guest", metavar="SPEC", action="append", help="such as name=db,vcpus=16,memory=64G,count=2; repeatable")
    add("--mode", choices=wishes.MODES, help="a CPU for each vCPU (default), floating in a CCX, or shared with others")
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
    defined_guests.add_arguments(parser)
    add("--domcapabilities", metavar="FILE", help="saved output of `virsh domcapabilities`, for SEV")
    add("--format", choices=vm_output.FORMATS, help="the output (default: text; with --domain, the file's own)")
    add("--output", metavar="DIR", help="write a file for each guest into this folder")
    options.add_plan(parser, "kvm-host")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    plan = options.plan_from(args, profiles.KVM_HOST, follow_active=False)
    plan = plan._replace(topology=described.without_made_up_memory(plan.topology, args.topology))
    live = Host() if args.topology is None else None
    source = guest_files.read(args.domain, plan.topology) if args.domain is not None else None
    _choose_format(args, source[1] if source and not args.audit else None)
    warnings = list(plan.warnings)
    defined, others = _defined(args, plan, live, source, warnings), _others(args, plan, warnings)
    if args.audit:
        faults = audit.faults(plan, defined, others, live)
        warnings += dict.fromkeys(audit.unchecked(plan.topology, defined))
        return _show_audit(args, plan, defined, others, faults, warnings)
    if source is None:
        result = vm_placing.place(args, plan, defined, others, live, warnings)
    else:
        result = vm_placing.retune(args, plan, defined, others, live, source, warnings)
    if args.domcapabilities is not None and all(each.wishes.sev == "off" for each in result.guests):
        problem = "--domcapabilities is for SEV, and with sev = off the guests would not be encrypted"
        raise UserError(problem, "Add --sev sev, sev-es or snp, or leave out --domcapabilities.")
    warnings += [*_cautions(args, result, live), *cautions.about_emulators(result.guests, others.owners)]
    vm_output.show(args, result, warnings)
    options.warn(dict.fromkeys(warnings))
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
    if args.audit and args.format not in (None, "text", "json", "svg"):
        raise UserError(f"--audit cannot print the {args.format} format", "Use --format text, json or svg.")
    host_only = args.format in ("nova", "xen") and given.isdisjoint([*_SIZING, *wishes.KEYS])
    if not (given & {"audit", "guest", "domain"} or given >= {"vcpus", "memory"} or host_only):
        raise UserError("a guest needs a size", "Give --vcpus and --memory, or --guest, --domain or --audit.")


def _choose_format(args: argparse.Namespace, old: Optional[Domain]) -> None:
    args.format = args.format or (old.hypervisor if old else "text")
    if args.diff and (old is None or args.format != old.hypervisor):
        raise UserError("--diff works only on a guest's own file", "Give --domain FILE, and no other --format.")
    if args.output is not None and args.format not in vm_output.SUFFIXES:
        raise UserError("--output needs a format with a file per guest", "Use --format libvirt, qemu, proxmox or xen.")


def _defined(
    args: argparse.Namespace, plan: Plan, live: Optional[Host], source: Optional[vm_placing.Source], warnings: List[str]
) -> List[Domain]:
    known = defined_guests.saved(args, plan.topology) + ([source[1]] if source and args.audit else [])
    if live:
        known = defined_guests.with_proxmox(known, plan.topology, live, warnings)
    formats = {args.format, *(domain.hypervisor for domain in known)}
    if args.connect is not None or (live and not stored.is_proxmox_node(live) and formats.isdisjoint(_WITHOUT_LIBVIRT)):
        return defined_guests.with_libvirts(args, known, args.audit and not known, warnings)
    if args.audit and not known and not live:
        raise UserError("with --topology there are no guests to audit", "Name them with --existing or --connect.")
    return known


def _others(args: argparse.Namespace, plan: Plan, warnings: List[str]) -> Others:
    """The workloads are where the next boot will have them. Until then, their live threads hold cores too."""
    # The active plan decides where the workloads are, whatever profile and settings the guests are planned under.
    active = published.read_plan(Host()) if args.topology is None else None
    workloads = ownership.next_placement(args, active if active and active.isolated else plan, warnings).workloads
    return Others(ownership.owners(args, plan, workloads), pages_by_node(None, workloads))


def _show_audit(
    args: argparse.Namespace,
    plan: Plan,
    defined: List[Domain],
    others: Others,
    faults: List[audit.Fault],
    warnings: List[str],
) -> int:
    if args.format == "json":
        options.print_json(report.audit_json(defined, faults))
    elif args.format == "svg":
        print(report.as_svg(plan, [], defined, [f"{fault.guest}: {fault.message}" for fault in faults], others.owners))
    else:
        print(report.audit_text(defined, faults, terminal.wants_colour(sys.stdout)))
    options.warn(warnings)
    return EXIT_FAILED if faults else EXIT_OK


def _cautions(args: argparse.Namespace, result: Result, live: Optional[Host]) -> Sequence[str]:
    plan, guests = result.plan, result.guests
    active = published.read_plan(live) if live else None
    unbalanced = plan.boot_cpus("isolcpus", "domain")
    if live:
        unbalanced |= live.cpus("isolated") | (active or plan).boot_cpus("isolcpus", "domain")
    return [
        *cautions.about_host(plan.topology, result.others),
        *cautions.about_active(active, guests),
        *cautions.grouped((g.name, text) for g in guests for text in cautions_intent.about_wishes(plan, g, bool(live))),
        *cautions.about_balancing(guests, unbalanced, one_list=args.format == "proxmox"),
        *cautions.grouped((g.name, text) for g in guests for text in vm_output.cautions(args.format, result, g)),
    ]
