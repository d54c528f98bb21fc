"""Place virtual machines on whole cores and CCXs, and print the result for libvirt, QEMU, Proxmox,
Nova or Xen. Also retunes, repacks and audits guests. Only --apply and --undo change anything."""

import argparse
import sys
from typing import Set

from tuned_epyc.cli import guest_changes, guest_inventory, guest_output, options, ownership
from tuned_epyc.cli.guest_output import REPORTS
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, Warnings
from tuned_epyc.hypervisors import guest_files, wishes
from tuned_epyc.hypervisors.domain import HypervisorName, number
from tuned_epyc.hypervisors.wishes import Mode
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.vm import audit, guest, guest_warnings, intent, packing, report, request
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Result
from tuned_epyc.vm.request import Order

EXAMPLE = """epyc-tune vm --topology 'pack:2 l3:4 core:8 pu:2' --vcpus 16 --memory 32G --count 4
epyc-tune vm --guest name=db,vcpus=32,memory=128G --guest vcpus=4,memory=8G,count=6
epyc-tune vm --domain db.xml --diff
epyc-tune vm --all --apply
epyc-tune vm --defragment
epyc-tune vm --audit"""

_FORMATS = (*REPORTS, *HypervisorName)
_SIZING = ("vcpus", "memory", "count", "name", "device")
_CHANGING = ("defined", "all", "keep-shape", "defragment", "apply", "undo")
_CONFLICTS = {
    "audit": (*_SIZING, "guest", *wishes.KEYS, "diff", "output", *_CHANGING),
    "undo": (*_SIZING, "guest", *wishes.KEYS, "diff", "output", "domain", "keep-shape", "defragment"),
    "guest": (*_SIZING, "domain", *_CHANGING),
    "domain": ("count", "defined", "all", "apply"),
    "defined": ("count", "all"),
    "all": ("count",),
    "defragment": ("count",),
    "diff": ("output",),
    "apply": ("output",),
}
# With --defragment these describe the guest to make room for. Otherwise they would change a guest that exists.
_NOT_IN_A_RETUNE = ("name", "device")
_SEEN_BY_A_GUEST = ("vcpus", "memory", "realtime", "sev", "page-size", "dies", "cpu", "domcapabilities")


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
    add("--cpu", metavar="host", help="give a retuned guest the host's CPU model (default: keep its own)")
    add("--domain", metavar="FILE", nargs="+", action="append", help="retune these libvirt, Proxmox or Xen files")
    add("--defined", metavar="NAME", nargs="+", action="append", help="retune these guests of libvirt or Proxmox")
    add("--all", action="store_true", help="retune every guest that libvirt or Proxmox defines")
    add("--keep-shape", action="store_true", help="change only where a guest runs, and nothing that it sees")
    add("--defragment", action="store_true", help="move few guests, to free whole CCXs or make room for --vcpus")
    add("--apply", action="store_true", help="make the changes, and keep the guests placed from then on")
    add("--undo", action="store_true", help="put back what --apply changed, in every guest or those of --defined")
    add("--diff", action="store_true", help="print only the changes to each guest's definition")
    add("--audit", action="store_true", help="check the defined guests; exit 1 on a fault")
    ownership.add_connect(parser)
    add("--domcapabilities", metavar="FILE", help="saved output of `virsh domcapabilities`, for SEV")
    add("--format", choices=_FORMATS, help="the output (default: text; with --domain, the file's own)")
    add("--output", metavar="DIR", help="write a file for each guest into this folder")
    options.add_plan(parser, "kvm-host")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    for name in (name for name in ("apply", "undo") if getattr(args, name)):
        options.refuse_made_up(args, f"--{name}")
    plan = options.plan_from(args, profiles.KVM_HOST, follow_active=False).once_booted()
    plan = plan._replace(topology=options.without_made_up_memory(plan.topology, args.topology))
    if not args.audit and (args.domain or args.defined or args.all or args.defragment or args.undo):
        return guest_changes.run(args, plan)
    guest_output.choose_format(args)
    return _audit(args, plan) if args.audit else _place(args, plan)


def _check_usage(args: argparse.Namespace) -> None:
    given = {name.replace("_", "-") for name, value in vars(args).items() if value not in (None, False)}
    for name in ("connect", "output"):
        if getattr(args, name) == "":
            raise UserError(f"--{name} is empty", "Give it a value, and check for an unset shell variable.")
    retune = {**dict.fromkeys(("domain", "defined", "all"), _NOT_IN_A_RETUNE), "keep-shape": _SEEN_BY_A_GUEST}
    for name, others in [*_CONFLICTS.items(), *({} if args.defragment else retune).items()]:
        for other in others:
            if {name, other} <= given:
                raise UserError(f"--{name} and --{other} do not go together", "Use only one of the two options.")
    if args.audit and args.format not in (None, *REPORTS):
        raise UserError(f"--audit cannot print the {args.format} format", "Use --format text, json or svg.")
    if args.undo and args.format not in (None, "text", "json"):
        raise UserError(f"--undo cannot print the {args.format} format", "Use --format text or json.")
    _check_subject(args, given)


def _check_subject(args: argparse.Namespace, given: Set[str]) -> None:
    has_guests = bool(given & {"domain", "defined", "all", "defragment", "undo"})
    changing, describing = sorted(given & {"apply", "keep-shape"}), sorted(given & {*_SIZING, *wishes.KEYS})
    if changing and not has_guests:
        raise UserError(f"--{changing[0]} needs guests that exist", "Name them with --defined or --all.")
    if describing and args.defragment and args.vcpus is None:
        problem = f"with --defragment, --{describing[0]} describes the guest to make room for"
        raise UserError(problem, "Give its --vcpus too.")
    host_only = hypervisors.named(args.format).configures_host and given.isdisjoint([*_SIZING, *wishes.KEYS])
    if not (has_guests or given & {"audit", "guest"} or given >= {"vcpus", "memory"} or host_only):
        raise UserError("a guest needs a size", "Give --vcpus and --memory, or --guest, --domain, --all or --audit.")


def _audit(args: argparse.Namespace, plan: Plan) -> int:
    named = [guest_files.read(path, plan.topology).domain for group in args.domain or [] for path in group]
    (_, live, defined, others), warnings = guest_inventory.take(args, plan, named)
    faults = audit.faults(plan, defined, others, live)
    if args.format == "json":
        options.print_json(report.audit_json(plan.topology, defined, faults))
    elif args.format == "svg":
        print(report.as_svg(Result(plan, [], defined, others.owners), [f"{f.guest}: {f.message}" for f in faults]))
    else:
        print(report.audit_text(defined, faults, terminal.wants_colour(sys.stdout)))
    options.warn(Warnings(warnings, audit.unchecked(plan.topology, defined)))
    return EXIT_FAILED if faults else EXIT_OK


def _place(args: argparse.Namespace, plan: Plan) -> int:
    inventory, warnings = guest_inventory.take(args, plan)
    usual = guest_inventory.wished(args, intent.defaults(plan))
    if args.vcpus is None:
        orders = [request.parse_order(text, usual) for text in args.guest or []]
    else:
        vcpus, copies = number(args.vcpus, "--vcpus"), 1 if args.count is None else number(args.count, "--count")
        orders = [Order(vcpus, request.memory(args.memory), copies, args.name, tuple(args.device or ()), usual)]
    asked = request.expand(orders, plan.topology, (known.name for known in inventory.defined))
    asked = [intent.settled(plan.topology, each) for each in asked]
    pool, claims = inventory.fit([], lambda pool: packing.pack(pool, asked))
    result = Result(plan, guest.from_claims(pool, claims), inventory.defined, inventory.others.owners)
    guest_output.check_sev(args, result)
    warnings = Warnings(
        warnings,
        inventory.about_sharing((each.name, each.cpus) for each in result.guests),
        guest_warnings.about_guests(pool, asked, result.guests),
        guest_warnings.about_host(result, hypervisors.named(args.format), inventory.live),
    )
    options.warn(guest_output.show(args, result, warnings))
    return EXIT_OK
