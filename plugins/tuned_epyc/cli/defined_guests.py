"""The options that say where to find guests that are already defined."""

import argparse
from typing import List, Sequence

from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import guest_files, libvirt_daemon, stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--existing",
        metavar="FILE",
        nargs="+",
        action="append",
        help="files of further guests: libvirt, Proxmox or Xen",
    )
    add(
        "--connect",
        metavar="URI",
        help=f"libvirt's address (default: {libvirt_daemon.DEFAULT_URI}; none with --topology)",
    )


def saved(args: argparse.Namespace, topology: Topology, more: Sequence[str] = ()) -> List[Domain]:
    paths = [*(path for group in args.existing or [] for path in group), *more]
    return [guest_files.read(path, topology)[1] for path in paths]


def with_proxmox(known: List[Domain], topology: Topology, live: Host, warnings: List[str]) -> List[Domain]:
    listed, unread = stored.proxmox_guests(live, topology)
    warnings += unread
    return _merged(known, listed)


def _merged(known: List[Domain], listed: List[Domain]) -> List[Domain]:
    """A guest from a file replaces the host's guest of the same name."""
    return known + [each for each in listed if all(each.name != other.name for other in known)]


def with_libvirts(args: argparse.Namespace, known: List[Domain], is_needed: bool, warnings: List[str]) -> List[Domain]:
    try:
        listed = libvirt_daemon.domains(args.connect or libvirt_daemon.DEFAULT_URI)
    except UserError as error:
        if args.connect is not None or is_needed:
            raise
        warnings.append(f"Guests that are already defined were not taken into account: {error.problem}")
        return known
    return _merged(known, listed)
