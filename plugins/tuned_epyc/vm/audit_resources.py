"""Finds faults in the guests' memory and devices, most of which show only when guests are seen together."""

from typing import Iterator, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.errors import quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import memory, supply


def overdrawn(
    plan: Plan, domains: Sequence[Domain], live: Optional[Host], beside: supply.Others
) -> Iterator[Tuple[str, str]]:
    """The name of each guest on a node whose memory does not add up, with the message."""
    accounts = memory.capacity(plan, live, beside.pages)
    sized = [memory.with_page_size(plan, live, domain) for domain in domains]
    for page, there in accounts.items():
        shares = {d.name: memory.by_node(plan.topology, [d]) for d in memory.users(accounts, page, sized)}
        what = f"{units.exact_size(page)} huge pages" if page else "ordinary memory"
        for node, size in there.items():
            names, need = [name for name in shares if shares[name][node]], sum(own[node] for own in shares.values())
            if need > size:
                has = units.human_size(size) if size > 0 else "none"
                text = f"the guests of node {node} need {units.human_size(need)} of {what}, and the node has {has}"
                yield from ((name, text) for name in names)


def misbound(topology: Topology, domain: Domain) -> Iterator[str]:
    zones = zones_of(topology)
    banks = domain.banks
    if domain.hypervisor == "proxmox" and all(bank.nodes for bank in banks):  # Its one list of CPUs spans all cells.
        banks = (banks[0]._replace(nodes=union(bank.nodes for bank in banks)),)
    for number, bank in enumerate(banks):
        cpus = union(domain.allowed[vcpu] for vcpu in bank.vcpus)
        near = {zone.id for zone in zones if zone.cpus & cpus}
        what = f"the memory of cell {number}" if len(banks) > 1 else "the guest's memory"
        home = f"its vCPUs' node {cpulist.to_text(near)}"
        if cpus and not bank.nodes and len(zones) > 1:
            yield f"{what} is not bound to {home}"
        elif cpus and bank.nodes and bank.nodes != near:
            yield f"{what} is bound to node {cpulist.to_text(bank.nodes)}, not to {home}"


def contested(domain: Domain, domains: Sequence[Domain]) -> Iterator[str]:
    for other in domains:
        for address in sorted(set(domain.devices) & set(other.devices)) if other.name != domain.name else ():
            yield f"{quoted(other.name)} also has the device {address}, so only one of the two can run"


def far(topology: Topology, domain: Domain) -> Iterator[str]:
    zones, told = zones_of(topology), dict(domain.device_cells)
    cells = [union(domain.allowed[vcpu] for vcpu in bank.vcpus) for bank in domain.banks]
    for device in devices.known(topology, domain.devices):
        homes = [zone for zone in zones if zone.cpus & device.cpus]
        near = [number for number, cpus in enumerate(cells) if any(zone.cpus & cpus for zone in homes)]
        where = f"the device {device.address} is on node {cpulist.to_text(zone.id for zone in homes)}"
        if not near and any(domain.wishes.allows(zone.id) for zone in homes):
            yield f"{where}, where the guest has no vCPU"
        elif near and told.get(device.address, near[0]) not in near:
            yield f"{where}, but its expander bus puts it in the guest's cell {told[device.address]}"
