"""The workloads, the guests and the owners that a command's options describe."""

import argparse
from typing import List, Optional, Sequence, Tuple

from tuned_epyc.bridge import published
from tuned_epyc.cli import options
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import guest_files, libvirt_daemon, stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import guests, table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.decision import Decision, decide, offline
from tuned_epyc.workloads import file, record
from tuned_epyc.workloads.model import Placed, Workload


def add_connect(parser: argparse.ArgumentParser) -> None:
    about = f"libvirt's address (default: {libvirt_daemon.DEFAULT_URI}; none with --topology)"
    parser.add_argument("--connect", metavar="URI", help=about)


def asked_for(args: argparse.Namespace) -> List[Workload]:
    if args.workloads is not None:
        return file.read(args.workloads)
    return file.installed(Host()) if options.has_own_files(args) else []


def existing(args: argparse.Namespace, topology: Topology) -> List[Domain]:
    return [guest_files.read(path, topology).domain for group in args.existing or [] for path in group]


def with_hosts(
    args: argparse.Namespace, known: List[Domain], topology: Topology, live: Optional[Host], asks_libvirt: bool
) -> Tuple[List[Domain], Warnings]:
    """Adds the host's guests to those `known` from files. --connect asks libvirt even without `asks_libvirt`."""
    asks_libvirt = asks_libvirt or args.connect is not None
    in_files = stored.proxmox_guests if asks_libvirt else stored.guests
    listed, warnings = in_files(live, topology) if live else ([], NO_WARNINGS)
    known = _merged(known, listed)
    try:
        listed = libvirt_daemon.domains(args.connect or libvirt_daemon.DEFAULT_URI) if asks_libvirt else []
    except UserError as error:
        # An audit that has no guests to check must not pass.
        if args.connect is not None or (getattr(args, "audit", False) and not known):
            raise
        unseen = f"Guests that are already defined were not taken into account: {error.problem}"
        return known, Warnings(warnings, unseen)
    return _merged(known, listed), warnings


def _merged(known: List[Domain], listed: List[Domain]) -> List[Domain]:
    """A guest from a file replaces the host's guest of the same name."""
    return known + [each for each in listed if all(each.name != other.name for other in known)]


def decision(args: argparse.Namespace, plan: Plan, given: Sequence[Domain]) -> Decision:
    """What `apply` would enact beside the given guests. If the installed file is refused, that is the last good
    placement. A file that --workloads names has none, so its refusal is raised."""
    if args.topology is not None:
        return Decision(offline(plan, asked_for(args), given), None, [])
    found = decide(Host(), plan, args.workloads, given)
    if found.refusal and args.workloads is not None:
        raise found.refusal
    return found


def in_force(args: argparse.Namespace, plan: Plan, given: Sequence[Domain]) -> List[Placed]:
    """The workloads as they are placed now, unless an option asks about another machine or file."""
    if args.topology is None and args.workloads is None:
        return record.read(Host())
    return decision(args, plan, given).placement.workloads


def running(args: argparse.Namespace, plan: Plan, workloads: Sequence[Placed]) -> List[Owner]:
    """The owners apart from defined guests, for a command that finds those itself."""
    return table.live(Host(), plan, workloads) if args.topology is None else table.of_workloads(workloads)


def everyone(
    args: argparse.Namespace, plan: Plan, workloads: Sequence[Placed], given: Sequence[Domain]
) -> Tuple[List[Owner], Warnings]:
    if args.topology is None:
        return guests.and_others(Host(), plan, workloads, given)
    return guests.added(plan, table.of_workloads(workloads), given), NO_WARNINGS


def about_inactive(args: argparse.Namespace, plan: Plan) -> Warnings:
    is_assumed = args.topology is None and args.profile is None and not Host().exists(published.PLAN)
    warning = f"No epyc profile is active. These are the CPUs that {plan.profile} would give."
    return Warnings(warning if is_assumed else None)
