"""Reads the file of a libvirt, Proxmox or Xen guest, or of an LXC container."""

import os
import re
from typing import NamedTuple

from tuned_epyc import files
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import containers, libvirt_xml, proxmox_guests, xen_domain
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology

_LIMIT_MB = 4
# The first line that is neither empty nor a comment starts with `key:` for Proxmox, and with `key =` for Xen.
_FIRST_KEY = re.compile(r"[A-Za-z][\w-]*\s*(:|\+?=)")


class GuestFile(NamedTuple):
    text: str
    domain: Domain


def read(path: str, topology: Topology) -> GuestFile:
    if not os.path.lexists(path):
        problem = f"cannot read the domain file {path}: it does not exist"
        raise UserError(problem, "Give the path of a file. " + libvirt_xml.DUMP)
    text = read_text(path)
    return GuestFile(text, parse(text, path, topology))


def parse(text: str, source: str, topology: Topology) -> Domain:
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), "")
    key = _FIRST_KEY.match(first)
    if not first.startswith("<") and containers.is_container(text):
        return containers.parse(text, source)
    if key is None:
        return libvirt_xml.parse(text, source)
    return (proxmox_guests.parse if key.group(1) == ":" else xen_domain.parse)(text, source, topology)


def read_text(path: str, what: str = "domain file") -> str:
    try:
        return files.read_limited(path, what, _LIMIT_MB).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"the {what} {path} is not UTF-8 text", "Save it as UTF-8.") from None
