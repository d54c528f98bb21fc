"""The options that say where to find guests that are already defined."""

import argparse
from typing import List, Sequence

from tuned_epyc.errors import UserError
from tuned_epyc.vm import domain, hypervisor
from tuned_epyc.vm.domain import Domain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--existing", metavar="FILE", nargs="+", action="append", help="domain XML of guests unknown to libvirt")
    add("--connect", metavar="URI", help=f"libvirt's address (default: {hypervisor.DEFAULT_URI}; none with --topology)")


def saved(args: argparse.Namespace, more: Sequence[str] = ()) -> List[Domain]:
    return [domain.read(path)[1] for path in [*(path for group in args.existing or [] for path in group), *more]]


def with_libvirts(args: argparse.Namespace, known: List[Domain], is_needed: bool, warnings: List[str]) -> List[Domain]:
    """Adds libvirt's guests. A known guest replaces libvirt's domain of the same name."""
    try:
        listed = hypervisor.domains(args.connect or hypervisor.DEFAULT_URI)
    except UserError as error:
        if args.connect is not None or is_needed:
            raise
        warnings.append(f"Guests that are already defined were not taken into account: {error.problem}")
        return known
    return known + [each for each in listed if all(each.name != other.name for other in known)]
