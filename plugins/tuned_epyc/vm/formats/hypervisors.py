"""Finds the hypervisor of a defined guest, or of an output format."""

from typing import Dict

from tuned_epyc.hypervisors.domain import HypervisorName
from tuned_epyc.vm.formats import libvirt, nova, proxmox, qemu, xen
from tuned_epyc.vm.formats.interface import Hypervisor

_BY_NAME: Dict[str, Hypervisor] = {
    HypervisorName.LIBVIRT: libvirt.Libvirt(),
    HypervisorName.QEMU: qemu.Qemu(),
    HypervisorName.PROXMOX: proxmox.Proxmox(),
    HypervisorName.NOVA: nova.Nova(),
    HypervisorName.XEN: xen.Xen(),
}


def named(name: str) -> Hypervisor:
    return _BY_NAME.get(name, Hypervisor())
