"""Network interfaces, and their counts of queues, which ethtool calls channels."""

import glob
import os
from typing import List, NamedTuple, Tuple

from tuned_epyc.host.system import Host

_CLASS = "/sys/class/net"
_GET_CHANNELS, _SET_CHANNELS = 0x3C, 0x3D  # The requests of `ethtool -l` and `ethtool -L`.


class Channels(NamedTuple):
    """In the order of the kernel's struct ethtool_channels."""

    rx: int
    tx: int
    other: int
    combined: int


def exists(host: Host, interface: str) -> bool:
    return interface in host.names(_CLASS)


def interfaces(host: Host, name: str) -> List[str]:
    """The present interfaces of a NIC that is given by interface, PCI address or InfiniBand adapter."""
    if exists(host, name):
        return [name]
    devices = [f"/sys/bus/pci/devices/{prefix}{glob.escape(name.lower())}" for prefix in ("", "0000:")]
    devices.append(f"/sys/class/infiniband/{glob.escape(name)}/device")
    paths = (path for device in devices for part in ("", "/virtio*") for path in host.glob(f"{device}{part}/net/*"))
    return [os.path.basename(path) for path in paths]


def channels(host: Host, interface: str) -> Tuple[Channels, Channels]:
    """The most that the driver allows, and the present counts."""
    words = host.ethtool(interface, [_GET_CHANNELS, *[0] * 8])
    return Channels(*words[1:5]), Channels(*words[5:])


def set_channels(host: Host, interface: str, counts: Channels) -> None:
    host.ethtool(interface, [_SET_CHANNELS, *[0] * 4, *counts])
