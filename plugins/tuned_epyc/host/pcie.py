"""The width of the PCIe links that lead to a device."""

from typing import Iterator, List, NamedTuple, Optional

from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Device, DeviceKind, Topology

_DEVICES = "/sys/bus/pci/devices"
_WIDEST = 32  # The kernel gives 0, 63 or 255 for a width that it does not know.


class Link(NamedTuple):
    address: str  # The NIC or GPU. The link itself may be further up, at a switch.
    width: int
    most: int  # The most lanes that both ends of the link have.


def links(host: Host, topology: Topology) -> List[Link]:
    """For each NIC and GPU whose link can be read, the link on its way that has lost the most lanes, or else its own.

    The whole way counts, since many GPUs and some NICs have a switch of their own between the chip and the slot.
    """
    devices = (d for d in topology.devices if d.address and d.kind in (DeviceKind.NETWORK, DeviceKind.GPU))
    ways = (list(_on_the_way(host, device)) for device in devices)
    return [min(way, key=lambda link: link.width / link.most) for way in ways if way]


def _on_the_way(host: Host, device: Device) -> Iterator[Link]:
    """In sysfs a device's folder lies in that of the port above it, and a switch is two folders, one for each port."""
    folder = host.real_path(f"{_DEVICES}/{device.address}")
    # A read would wake a device that sleeps, and a virtual function has no link of its own.
    if host.get(f"{folder}/power/runtime_status") == "suspended" or host.exists(f"{folder}/physfn"):
        return
    # An idle Radeon with a display drops lanes as well as speed. AMD's compute GPUs are of another PCI class.
    is_radeon = (device.vendor, device.pci_class) == ("1002", "0300")
    while True:
        port = folder.rpartition("/")[0]
        width = _width(host, folder, "current")
        own, slot = _width(host, folder, "max"), _width(host, port, "max")
        if not (width and own and slot):
            return
        if is_radeon and (host.get(f"{folder}/current_link_speed") or "").startswith("2.5 "):
            return
        yield Link(device.address, width, min(own, slot))
        folder = port.rpartition("/")[0]


def _width(host: Host, folder: str, which: str) -> Optional[int]:
    text = host.get(f"{folder}/{which}_link_width") or ""
    return int(text) if text.isdecimal() and int(text) <= _WIDEST else None
