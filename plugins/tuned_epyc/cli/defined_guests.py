"""The options that say where to find guests that are already defined."""

import argparse
from typing import List, Optional, Tuple

from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import guest_files, libvirt_daemon, stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, uri = parser.add_argument, libvirt_daemon.DEFAULT_URI
    files = "files of further guests: libvirt, Proxmox or Xen"
    add("--existing", metavar="FILE", nargs="+", action="append", help=files)
    add("--connect", metavar="URI", help=f"libvirt's address (default: {uri}; none with --topology)")


def saved(args: argparse.Namespace, topology: Topology) -> List[Domain]:
    return [guest_files.read(path, topology).domain for group in args.existing or [] for path in group]


def with_hosts(
    args: argparse.Namespace, known: List[Domain], topology: Topology, live: Optional[Host], asks_libvirt: bool
) -> Tuple[List[Domain], Warnings]:
    """Adds the host's guests to those `known` from files. --connect asks libvirt even without `asks_libvirt`."""
    listed, warnings = stored.proxmox_guests(live, topology) if live else ([], NO_WARNINGS)
    known = _merged(known, listed)
    if args.connect is None and not asks_libvirt:
        return known, warnings
    try:
        return _merged(known, libvirt_daemon.domains(args.connect or libvirt_daemon.DEFAULT_URI)), warnings
    except UserError as error:
        # An audit that has no guests to check must not pass.
        if args.connect is not None or (getattr(args, "audit", False) and not known):
            raise
        unseen = f"Guests that are already defined were not taken into account: {error.problem}"
        return known, Warnings(warnings, unseen)


def _merged(known: List[Domain], listed: List[Domain]) -> List[Domain]:
    """A guest from a file replaces the host's guest of the same name."""
    return known + [each for each in listed if all(each.name != other.name for other in known)]
