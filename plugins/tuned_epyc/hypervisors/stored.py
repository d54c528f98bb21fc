"""Finds this host's guests, running or shut off, in the files of libvirt and Proxmox.

Nothing here runs a program or opens a socket, so the unit can use it at boot, before libvirt has started. A parser is
imported only when there is a file for it, because `run` comes here at the start of every job.
"""

import os
import re
import time
from typing import Callable, Iterable, List, Tuple

from tuned_epyc.errors import FAULTS, UserError, Warnings, one_line
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology

LIBVIRT = "/etc/libvirt/qemu"
LIBVIRT_RUNNING = "/run/libvirt/qemu"
PROXMOX = "/etc/pve/qemu-server"
ARRIVALS = RUN_FOLDER + "/arrivals"  # Our hook saves a guest here, until libvirt has saved it as running.

_CONTAINERS = "/etc/pve/lxc"
_ARRIVAL_SECONDS = 300  # libvirt calls no hook if it gives up before it starts QEMU.


def guests(host: Host, topology: Topology) -> Tuple[List[Domain], Warnings]:
    """Never raises for a file. A damaged file gives a warning, and its guest is left out."""
    paths = (path for folder in (LIBVIRT, LIBVIRT_RUNNING, ARRIVALS) for path in host.glob(folder + "/*.xml"))
    libvirt, warnings = _read_each(sorted(set(map(os.path.basename, paths))), lambda name: _libvirt_guest(host, name))
    proxmox, more = proxmox_guests(host, topology)
    return libvirt + proxmox, Warnings(warnings, more)


def is_proxmox_node(host: Host) -> bool:
    """/etc/pve is empty while pve-cluster is stopped, so the qm command counts too."""
    return host.exists(PROXMOX) or host.exists("/usr/sbin/qm")


def can_read_proxmox(host: Host) -> bool:
    return os.access(host.path(PROXMOX), os.R_OK)


def proxmox_guests(host: Host, topology: Topology) -> Tuple[List[Domain], Warnings]:
    if is_proxmox_node(host) and not can_read_proxmox(host):
        fix = "Start pve-cluster, and run as root."
        return [], Warnings(f"Cannot read {PROXMOX}, so Proxmox's guests are not seen. {fix}")
    paths = proxmox_files(host, PROXMOX) + proxmox_files(host, _CONTAINERS)
    return _read_each(paths, lambda path: _proxmox_guest(host, path, topology))


def proxmox_files(host: Host, folder: str) -> List[str]:
    return [f"{folder}/{name}" for name in host.names(folder) if re.fullmatch(r"[0-9]+\.conf", name)]


def _read_each(paths: Iterable[str], read: Callable[[str], List[Domain]]) -> Tuple[List[Domain], Warnings]:
    domains, warnings = [], []
    for path in paths:
        try:
            domains += read(path)
        except FAULTS as error:
            name = os.path.basename(path)
            warnings.append(f"The CPUs and memory of the guest in {name} are not counted: {one_line(error)}")
    return domains, Warnings(warnings)


def _libvirt_guest(host: Host, file_name: str) -> List[Domain]:
    """The guest as it runs or arrives, and then as it will next start, if that differs."""
    arrival = f"{ARRIVALS}/{file_name}"
    is_arriving = time.time() - host.changed_at(arrival) / 1e9 < _ARRIVAL_SECONDS
    now = _parsed(host, arrival) if is_arriving else []
    later = _parsed(host, f"{LIBVIRT}/{file_name}")
    try:
        now = now or _parsed(host, f"{LIBVIRT_RUNNING}/{file_name}")
    except UserError:
        if not later:
            raise
        now = [later[0]._replace(running=True)]  # libvirt may change the form of its status file.
    return now + [each for each in later if each._replace(running=True) not in now]


def _parsed(host: Host, path: str) -> List[Domain]:
    """Only root may read libvirt's files, so a refusal is no cause for a warning."""
    try:
        text = host.read(path)
    except (PermissionError, FileNotFoundError):
        return []
    from tuned_epyc.hypervisors import libvirt_xml

    return [(libvirt_xml.parse_status if path.startswith(LIBVIRT_RUNNING) else libvirt_xml.parse)(text, path)]


def _proxmox_guest(host: Host, path: str, topology: Topology) -> List[Domain]:
    from tuned_epyc.hypervisors import containers
    from tuned_epyc.hypervisors.proxmox_guests import versions

    if path.startswith(PROXMOX):
        return versions(host, path, topology)
    return [each for each in [containers.parse(host.read(path), path)] if each.cpus]
