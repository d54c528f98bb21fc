"""Finds this host's guests, running or shut off, in the files of libvirt and Proxmox.

Nothing here runs a program or opens a socket, so the unit can use it at boot, before libvirt has started. A parser is
imported only when there is a file for it, because `run` comes here at the start of every job.
"""

import os
import re
from typing import Callable, Iterable, List, Tuple

from tuned_epyc.errors import FAULTS, Warnings, one_line
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology

_LIBVIRT = "/etc/libvirt/qemu"
_LIBVIRT_RUNNING = "/run/libvirt/qemu"
_PROXMOX = "/etc/pve/qemu-server"


def guests(host: Host, topology: Topology) -> Tuple[List[Domain], Warnings]:
    """Never raises for a file. A damaged file gives a warning, and its guest is left out."""
    libvirt, warnings = _read_each(host.glob(_LIBVIRT + "/*.xml"), lambda path: _libvirt_guest(host, path))
    proxmox, more = proxmox_guests(host, topology)
    return libvirt + proxmox, Warnings(warnings, more)


def is_proxmox_node(host: Host) -> bool:
    """/etc/pve is empty while pve-cluster is stopped, so the qm command counts too."""
    return host.exists(_PROXMOX) or host.exists("/usr/sbin/qm")


def proxmox_guests(host: Host, topology: Topology) -> Tuple[List[Domain], Warnings]:
    if is_proxmox_node(host) and not os.access(host.path(_PROXMOX), os.R_OK):
        fix = "Start pve-cluster, and run as root."
        return [], Warnings(f"Cannot read {_PROXMOX}, so Proxmox's guests are not seen. {fix}")
    paths = (f"{_PROXMOX}/{name}" for name in host.names(_PROXMOX) if re.fullmatch(r"[0-9]+\.conf", name))
    return _read_each(paths, lambda path: _proxmox_guest(host, path, topology))


def _read_each(paths: Iterable[str], read: Callable[[str], List[Domain]]) -> Tuple[List[Domain], Warnings]:
    domains, warnings = [], []
    for path in paths:
        try:
            domains += read(path)
        except FAULTS as error:
            name = os.path.basename(path)
            warnings.append(f"The CPUs and memory of the guest in {name} are not counted: {one_line(error)}")
    return domains, Warnings(warnings)


def _libvirt_guest(host: Host, path: str) -> List[Domain]:
    """The guest as it will next start. Only root may read libvirt's files, so a refusal is no cause for a warning."""
    try:
        text = host.read(path)
    except (PermissionError, FileNotFoundError):
        return []
    from tuned_epyc.hypervisors import libvirt_xml

    running = host.exists(f"{_LIBVIRT_RUNNING}/{os.path.basename(path)}")
    return [libvirt_xml.parse(text, path)._replace(running=running)]


def _proxmox_guest(host: Host, path: str, topology: Topology) -> List[Domain]:
    from tuned_epyc.hypervisors.proxmox_guests import versions

    return versions(host, path, topology)
