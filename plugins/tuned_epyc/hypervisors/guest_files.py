"""Reads the file of a libvirt, Proxmox or Xen guest."""

import os
import re
from typing import Tuple

from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml, proxmox_guests, xen_domain
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology

# The first line that is neither empty nor a comment starts with `key:` for Proxmox, and with `key =` for Xen.
_FIRST_KEY = re.compile(r"[A-Za-z][\w-]*\s*(:|\+?=)")


def read(path: str, topology: Topology) -> Tuple[str, Domain]:
    """Returns the file's text and the guest that it describes."""
    if not os.path.lexists(path):
        problem = f"cannot read the domain file {path}: it does not exist"
        raise UserError(problem, "Give the path of a file. " + libvirt_xml.DUMP)
    text = libvirt_xml.read_text(path)
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), "")
    key = _FIRST_KEY.match(first)
    if key is None:
        return text, libvirt_xml.parse(text, path)
    return text, (proxmox_guests.parse if key.group(1) == ":" else xen_domain.parse)(text, path, topology)
