"""Finds the PCI devices that guests pass through."""

import re
from typing import Dict, List, Optional, Sequence, Tuple

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.machine.model import Device, DeviceKind, Topology

# An adapter with hundreds of virtual functions also uses the bus numbers that follow its own.
_MOST_FURTHER_BUSES = 3


def find(topology: Topology, name: str) -> Optional[Device]:
    """A capture lacks the virtual functions that were made after it. Each is as near to a CPU as its parent is."""
    listed = topology.device(name)
    match = re.fullmatch(r"(?:([0-9a-f]{4}):)?([0-9a-f]{2}):([01][0-9a-f]\.[0-7])", name.lower())
    if listed or not match:
        return listed
    segment, bus = match.group(1) or "0000", int(match.group(2), 16)
    for back in range(min(bus, _MOST_FURTHER_BUSES) + 1):
        for parent in topology.devices:
            if parent.address.startswith(f"{segment}:{bus - back:02x}:") and (not back or parent.kind == "network"):
                return Device(f"{segment}:{bus:02x}:{match.group(3)}", DeviceKind.VIRTUAL_FUNCTION, (), parent.cpus)
    return None


def known(topology: Topology, addresses: Sequence[str]) -> Tuple[Device, ...]:
    return tuple(filter(None, (find(topology, address) for address in addresses)))


def functions(topology: Topology, card: str) -> List[str]:
    """The addresses of a whole card, such as 0000:c1:00. A card that the topology lacks gets function 0."""
    return sorted({d.address for d in topology.devices if d.address.startswith(card + ".")}) or [card + ".0"]


def require(topology: Topology, name: str) -> Device:
    device = find(topology, name)
    if device is None or not device.address:
        fix = "Give an address from `lspci -D`, such as 0000:c1:00.0. USB and other chipset devices are not supported."
        raise UserError(f"the host has no PCI device {quoted(name)}", fix)
    return device


def cards(addresses: Sequence[str]) -> List[Dict[int, str]]:
    """Groups the addresses by their slot in the guest, each under its function there.

    A GPU's driver expects its audio function beside it. A slot needs a function 0, so any other device gets its own.
    """
    found: Dict[str, Dict[int, str]] = {}
    for address in sorted(addresses):
        first = address[:-1] + "0"
        if first in addresses:
            found.setdefault(first, {})[int(address[-1])] = address
        else:
            found[address] = {0: address}
    return list(found.values())
