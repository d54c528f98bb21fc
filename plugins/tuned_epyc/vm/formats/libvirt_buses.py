"""Puts passed-through devices behind PCI expander buses, from which a guest learns each device's NUMA cell."""

from typing import Dict, List
from xml.etree import ElementTree

from tuned_epyc.hypervisors import devices, libvirt_xml
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.xmledit import Element


def unattached(old: ElementTree.Element, guest: Guest) -> Dict[int, List[str]]:
    """For each cell, the devices that still need its expander bus. Devices that are all in one cell need none."""
    loose = {address for address, _, bus in libvirt_xml.passed_through(old) if bus is None}
    homes = guest.device_cells
    cells = sorted(set(homes.values()))
    found = {cell: [address for address in homes if homes[address] == cell and address in loose] for cell in cells}
    return {cell: addresses for cell, addresses in found.items() if addresses and len(cells) > 1}


def is_q35(old: ElementTree.Element) -> bool:
    return any("q35" in each.get("machine", "") for each in old.findall("os/type"))


def stranded(old: ElementTree.Element, guest: Guest) -> List[ElementTree.Element]:
    """The expander buses whose cell goes, and that have no device to follow to another cell."""
    following = [bus for address, _, bus in libvirt_xml.passed_through(old) if address in guest.device_cells]
    cells = len(guest.cells) if len(guest.cells) > 1 else 0
    tied = ((bus, bus.findtext("target/node")) for bus in old.findall("devices/controller") if bus not in following)
    return [bus for bus, node in tied if node and node.strip() not in map(str, range(cells))]


def attach(root: Element, old: ElementTree.Element, guest: Guest) -> None:
    """`old` is the same domain as `root`, read by ElementTree."""
    parent = root.child("devices")
    twins = dict(zip(old.findall("devices/*"), parent.all()))
    for gone in (twins[each].child("target") for each in stranded(old, guest)):
        gone.remove(gone.all("node"))
    for address, _, above in libvirt_xml.passed_through(old):
        if above is not None and address in guest.device_cells:
            twins[above].child("target").child("node").write(guest.device_cells[address])
    index, lowest = libvirt_xml.bus_numbers(old)
    holders = {address: holder for address, holder, _ in libvirt_xml.passed_through(old)}
    for cell, addresses in unattached(old, guest).items() if is_q35(old) else ():
        cards, bus = devices.cards(addresses), index + 1
        index, lowest = bus + len(cards), lowest - 1 - len(cards)  # The bus takes a number, as does each root port.
        expander = parent.add("controller").set(type="pci", index=bus, model="pcie-expander-bus")
        expander.add("target").set(busNr=lowest).add("node").write(cell)
        for slot, card in enumerate(cards):
            _plug(parent.add("controller").set(type="pci", index=bus + 1 + slot, model="pcie-root-port"), bus, slot, 0)
            for function, address in card.items():
                plug = _plug(twins[holders[address]], bus + 1 + slot, 0, function)
                plug.set(multifunction="on" if len(card) > 1 and not function else None)


def _plug(device: Element, bus: int, slot: int, function: int) -> Element:
    place = {"domain": "0x0000", "bus": f"{bus:#04x}", "slot": f"{slot:#04x}", "function": hex(function)}
    return device.child("address").set(type="pci", **place)
