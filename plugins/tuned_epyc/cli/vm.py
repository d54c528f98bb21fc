"""Place virtual machines on whole cores and CCXs, and print the result for libvirt, QEMU, Proxmox,
Nova or Xen. Also retunes a libvirt domain, and audits defined ones. Nothing is defined or started."""

import argparse
import sys
from typing import List, Optional, Sequence

from tuned_epyc.bridge import published
from tuned_epyc.cli import defined_guests, described, options, ownership, vm_output
from tuned_epyc.cli.vm_output import Result
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.vm import audit, cautions, domain, guest, packing, report, request, supply
from tuned_epyc.vm.domain import Domain
from tuned_epyc.vm.request import Order, Request
from tuned_epyc.vm.supply import Others
from tuned_epyc.workloads.room import pages_by_node

EXAMPLE = """epyc-tune vm --topology 'pack:2 l3:4 core:8 pu:2' --vcpus 16 --memory 32G --count 4
epyc-tune vm --guest name=db,vcpus=32,memory=128G --guest vcpus=4,memory=8G,count=6
epyc-tune vm --domain db.xml --diff
epyc-tune vm --audit"""

_SIZING = ("vcpus", "memory", "count", "name", "device")
_CONFLICTS = {
    "audit": (*_SIZING, "guest", "mode", "diff", "output"),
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
    add("--mode", choices=("pinned", "floating"), help="pin each vCPU to a CPU (default), or let it float in a CCX")
    add("--domain", metavar="FILE", help="retune this libvirt domain, and print it")
    add("--diff", action="store_true", help="with --domain, print only the changes")
    add("--audit", action="store_true", help="check the defined guests; exit 1 on a fault")
    defined_guests.add_arguments(parser)
    add("--domcapabilities", metavar="FILE", help="saved output of `virsh domcapabilities`, for SEV")
    add("--format", choices=vm_output.FORMATS, help="the output (default: text; libvirt with --domain)")
    add("--output", metavar="DIR", help="write a file for each guest into this folder")
    options.add_plan(parser, "kvm-host")


def run(args: argparse.Namespace) -> int:
    args.format = args.format or ("libvirt" if args.domain is not None and not args.audit else "text")
    _check_usage(args)
    plan = _plan(args)
    warnings = list(plan.warnings)
    defined, others = _defined(args, warnings), _others(args, plan, warnings)
    if args.audit:
        return _audit(args, plan, defined, others, warnings)
    live = Host() if args.topology is None else None
    if args.domain is None:
        result = _place(args, plan, defined, others, live)
    else:
        result = _retune(args, plan, defined, others, live, warnings)
    warnings += [*_cautions(args, result, live), *cautions.about_emulators(result.guests, others.owners)]
    vm_output.show(args, result, warnings)
    options.warn(warnings)
    return EXIT_OK


def _check_usage(args: argparse.Namespace) -> None:
    given = {name for name, value in vars(args).items() if value not in (None, False)}
    for name in ("connect", "output"):
        if getattr(args, name) == "":
            raise UserError(f"--{name} is empty", "Give it a value, and check for an unset shell variable.")
    for name, others in _CONFLICTS.items():
        for other in others:
            if {name, other} <= given:
                raise UserError(f"--{name} and --{other} do not go together", "Use only one of the two options.")
    if args.diff and (args.domain is None or args.format != "libvirt"):
        raise UserError("--diff works only on a domain's libvirt XML", "Give --domain FILE, and no other --format.")
    if args.audit and args.format not in ("text", "json", "svg"):
        raise UserError(f"--audit cannot print the {args.format} format", "Use --format text, json or svg.")
    if args.output is not None and args.format not in vm_output.SUFFIXES:
        raise UserError("--output needs a format with a file per guest", "Use --format libvirt, qemu, proxmox or xen.")
    host_only = args.format in ("nova", "xen") and given.isdisjoint(_SIZING)
    if not (given & {"audit", "guest", "domain"} or given >= {"vcpus", "memory"} or host_only):
        raise UserError("a guest needs a size", "Give --vcpus and --memory, or --guest, --domain or --audit.")


def _plan(args: argparse.Namespace) -> Plan:
    plan = options.plan_from(args, profiles.KVM_HOST, follow_active=False)
    if args.domcapabilities is not None and plan.settings.sev == "off":
        problem = "--domcapabilities is for SEV, and with sev = off the guests would not be encrypted"
        raise UserError(problem, "Add --set sev=sev, sev=sev-es or sev=snp, or leave out --domcapabilities.")
    return plan._replace(topology=described.without_made_up_memory(plan.topology, args.topology))


def _defined(args: argparse.Namespace, warnings: List[str]) -> List[Domain]:
    saved = defined_guests.saved(args, [args.domain] if args.audit and args.domain is not None else [])
    if args.connect is None and (args.topology is not None or args.format in _WITHOUT_LIBVIRT):
        if args.audit and not saved:
            raise UserError("with --topology there are no guests to audit", "Name them with --existing or --connect.")
        return saved
    return defined_guests.with_libvirts(args, saved, args.audit and not saved, warnings)


def _others(args: argparse.Namespace, plan: Plan, warnings: List[str]) -> Others:
    """The workloads are where the next boot will have them. Until then, their live threads hold cores too."""
    # The active plan decides where the workloads are, whatever profile and settings the guests are planned under.
    active = published.read_plan(Host()) if args.topology is None else None
    workloads = ownership.next_placement(args, active if active and active.isolated else plan, warnings).workloads
    return Others(ownership.owners(args, plan, workloads), pages_by_node(None, workloads))


def _audit(args: argparse.Namespace, plan: Plan, defined: List[Domain], others: Others, warnings: List[str]) -> int:
    faults = audit.faults(plan, defined, others)
    if args.format == "json":
        options.print_json(report.audit_json(defined, faults))
    elif args.format == "svg":
        print(report.as_svg(plan, [], defined, [f"{fault.guest}: {fault.message}" for fault in faults], others.owners))
    else:
        print(report.audit_text(defined, faults, terminal.wants_colour(sys.stdout)))
    options.warn(warnings)
    return EXIT_FAILED if faults else EXIT_OK


def _orders(args: argparse.Namespace) -> List[Order]:
    if args.vcpus is None:
        return [request.parse_order(text) for text in args.guest or []]
    vcpus = request.number(args.vcpus, "--vcpus")
    copies = 1 if args.count is None else request.number(args.count, "--count")
    return [Order(vcpus, request.memory(args.memory), copies, args.name, tuple(args.device or ()))]


def _place(args: argparse.Namespace, plan: Plan, defined: List[Domain], others: Others, live: Optional[Host]) -> Result:
    requests = request.expand(_orders(args), plan.topology, (known.name for known in defined))
    pool = supply.pool_for(plan, defined, live, None, others)
    guests = guest.from_claims(pool, packing.pack(pool, requests), args.mode == "floating")
    return Result(plan, requests, guests, defined, None, others.owners)


def _retune(
    args: argparse.Namespace,
    plan: Plan,
    defined: List[Domain],
    others: Others,
    live: Optional[Host],
    warnings: List[str],
) -> Result:
    text, old = domain.read(args.domain)
    warnings += [] if live else cautions.about_assumed_pages(plan, old)
    vcpus = len(old.allowed) if args.vcpus is None else request.number(args.vcpus, "--vcpus")
    memory = old.memory if args.memory is None else request.memory(args.memory)
    wanted = Request(old.name, vcpus, memory, tuple(filter(None, map(plan.topology.device, old.devices))))
    pool = supply.pool_for(plan, defined, live, old, others)
    guests = guest.from_claims(pool, [packing.repack(pool, wanted, old.cpus)], args.mode == "floating")
    rest = [owner for owner in supply.with_defined(plan, others.owners, defined) if owner.name != old.name]
    return Result(plan, [wanted], guests, [other for other in defined if other.name != old.name], text, rest)


def _cautions(args: argparse.Namespace, result: Result, live: Optional[Host]) -> Sequence[str]:
    plan, guests = result.plan, result.guests
    active = published.read_plan(live) if live else None
    unbalanced = plan.boot_cpus("isolcpus", "domain")
    if live:
        unbalanced |= live.cpus("isolated") | (active or plan).boot_cpus("isolcpus", "domain")
    return [
        *cautions.about_host(plan.topology, result.others),
        *cautions.about_active(active, guests),
        *cautions.about_guests(plan.topology, result.requests, guests),
        *cautions.about_balancing(guests, unbalanced, one_list=args.format == "proxmox"),
        *cautions.about_format(args.format, plan.topology, guests),
    ]
