"""Reads the file of a libvirt, Proxmox or Xen guest."""

import os
import re
from typing import Tuple

from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Topology
from tuned_epyc.vm import domain
from tuned_epyc.vm.domain import Domain
from tuned_epyc.vm.formats import proxmox, xen

# The first line that is neither empty nor a comment starts with `key:` for Proxmox, and with `key =` for Xen.
_FIRST_KEY = re.compile(r"[A-Za-z][\w-]*\s*(:|\+?=)")


def read(path: str, topology: Topology) -> Tuple[str, Domain]:
    """Returns the file's text and the guest that it describes."""
    if not os.path.lexists(path):
        problem = f"cannot read the domain file {path}: it does not exist"
        raise UserError(problem, "Give the path of a file. " + domain.DUMP)
    text = domain.read_text(path)
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), "")
    key = _FIRST_KEY.match(first)
    if key is None:
        return text, domain.parse(text, path)
    return text, (proxmox.parse if key.group(1) == ":" else xen.parse)(text, path, topology)
