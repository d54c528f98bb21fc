"""Puts passed-through devices behind PCI expander buses, from which a guest learns each device's NUMA cell."""

from typing import Dict, List
from xml.etree import ElementTree

from tuned_epyc.errors import UserError
from tuned_epyc.vm import dependents
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.xmledit import Element


def unattached(old: ElementTree.Element, guest: Guest) -> Dict[int, List[str]]:
    """For each cell, the devices that still need its expander bus. Devices that are all in one cell need none."""
    loose = {address for address, bus in dependents.passed_through(old) if bus is None}
    homes = guest.device_cells
    cells = sorted(set(homes.values()))
    found = {cell: [address for address in homes if homes[address] == cell and address in loose] for cell in cells}
    return {cell: addresses for cell, addresses in found.items() if addresses and len(cells) > 1}


def is_q35(old: ElementTree.Element) -> bool:
    return any("q35" in each.get("machine", "") for each in old.findall("os/type"))


def attach(root: Element, old: ElementTree.Element, guest: Guest) -> None:
    """`old` is the same domain as `root`, read by ElementTree."""
    devices = root.child("devices")
    twins = dict(zip(old.findall("devices/*"), devices.all()))
    _follow_devices(old, twins, guest)
    index, lowest = dependents.bus_numbers(old)
    holders = dict(zip((address for address, _ in dependents.passed_through(old)), dependents.holders(old)))
    for cell, addresses in unattached(old, guest).items() if is_q35(old) else ():
        bus = index = index + 1
        lowest -= 1 + len(addresses)  # The expander bus takes a number, and so does each root port below it.
        expander = devices.add("controller").set(type="pci", index=bus, model="pcie-expander-bus")
        expander.add("target").set(busNr=lowest).add("node").write(cell)
        for slot, address in enumerate(addresses):
            index += 1
            _plug(devices.add("controller").set(type="pci", index=index, model="pcie-root-port"), bus, slot)
            _plug(twins[holders[address]], index, 0)


def _follow_devices(old: ElementTree.Element, twins: Dict[ElementTree.Element, Element], guest: Guest) -> None:
    """Ties each expander bus that the domain has to the cell of the devices behind it."""
    homes = guest.device_cells
    for address, bus in dependents.passed_through(old):
        if bus is not None and address in homes:
            twins[bus].child("target").child("node").write(homes[address])
    cells = [str(cell) for cell in range(len(guest.cells))] if len(guest.cells) > 1 else []
    targets = [target for bus in twins.values() if bus.tag == "controller" for target in bus.all("target")]
    for node in (node for target in targets for node in target.all("node") if node.text not in cells):
        problem = f"a PCI expander bus is tied to guest cell {node.text}, which the retuned guest does not have"
        raise UserError(problem, "Take the <node> element out of that controller.")


def _plug(device: Element, bus: int, slot: int) -> None:
    place = {"domain": "0x0000", "bus": f"{bus:#04x}", "slot": f"{slot:#04x}", "function": "0x0"}
    device.child("address").set(type="pci", **place, multifunction=None)
