"""Finds the faults in the placement of guests that are already defined."""

import itertools
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import choices, memory
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.guest_warnings import grouped
from tuned_epyc.vm.pool import NOBODY, Others, pool_for
from tuned_epyc.vm.request import Request
from tuned_epyc.words import Word


class Kind(Word):
    UNPINNED = "unpinned"
    ABSENT_CPUS = "absent-cpus"
    HOST_CPUS = "host-cpus"
    SPLIT_CORE = "split-core"
    SPLIT_CCX = "split-ccx"
    OVERLAP = "overlap"
    EMULATOR = "emulator"
    REALTIME = "realtime"
    MEMORY = "memory"
    DEVICE = "device"
    TOPOLOGY = "topology"
    OVERRIDE = "override"
    STALE = "stale"


_Faults = Iterator[Tuple[Kind, str]]  # The kind and the message of each fault of one guest.


class Fault(NamedTuple):
    guest: str
    kind: Kind
    message: str


def faults(plan: Plan, domains: Sequence[Domain], beside: Others = NOBODY, live: Optional[Host] = None) -> List[Fault]:
    found: List[Fault] = []
    for domain in (domain for domain in domains if not domain.is_container):
        # A running guest is listed twice if its saved configuration differs. The second entry is the saved one.
        is_first = domain is next(other for other in domains if other.name == domain.name)
        for kind, message in _of_domain(plan, domain, domains, beside):
            if Fault(domain.name, kind, message) not in found:
                found.append(Fault(domain.name, kind, message if is_first else f"at the guest's next start, {message}"))
    return list(dict.fromkeys([*found, *_overdrawn(plan, domains, live, beside)]))


def unchecked(topology: Topology, domains: Sequence[Domain]) -> Warnings:
    found: Dict[str, List[str]] = {}
    for domain in domains:
        lacking = (address for address in domain.devices if not devices.find(topology, address))
        texts = [f"the topology lacks the device {address}, so its node was not checked." for address in lacking]
        found.setdefault(domain.name, []).extend([*domain.unchecked, *texts])
    unsized = "The topology gives no memory sizes, so the guests' memory was not added up."
    return Warnings(grouped(found), unsized if any(node.memory is None for node in topology.nodes) else None)


def _of_domain(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: Others) -> _Faults:
    topology = plan.topology
    yield from ((Kind.OVERRIDE, message) for message in domain.overrides)
    yield from ((Kind.STALE, message) for message in domain.stale)
    yield from ((Kind.DEVICE, message) for message in _contested(domain, domains))
    if not domain.is_pinned(topology):
        unpinned = _vcpus([n for n, cpus in enumerate(domain.allowed) if not cpus or cpus >= topology.online])
        yield Kind.UNPINNED, f"nothing keeps {unpinned} off the CPUs of the host and of other guests"
    elif domain.cpus - topology.online:
        yield Kind.ABSENT_CPUS, f"the guest is pinned to offline or missing {_cpus(domain.cpus - topology.online)}"
    else:
        others = [other for other in domains if other.name != domain.name and other.is_pinned(topology)]
        yield from _against_host(plan, domain)
        yield from _against_others(topology, domain, others)
        yield from _against_workloads(domain, beside.owners)
        yield from _within(domain)
        yield from _realtime(topology, domain)
        yield from _exclusive(plan, domain, others, beside.owners)
        yield from _split_ccxs(plan, domain, domains, beside)
        yield from ((Kind.MEMORY, message) for message in _misbound(topology, domain))
        yield from ((Kind.DEVICE, message) for message in _far(topology, domain))
        yield from ((Kind.TOPOLOGY, message) for message in _mismatches(topology, domain))


def _cpus(cpus: CpuSet) -> str:
    return ("CPUs " if len(cpus) > 1 else "CPU ") + cpulist.to_text(cpus)


def _vcpus(vcpus: Sequence[int]) -> str:
    return "v" + _cpus(frozenset(vcpus))


def _siblings(topology: Topology, cpus: CpuSet) -> CpuSet:
    return topology.whole_cores(cpus) - cpus


def _against_host(plan: Plan, domain: Domain) -> _Faults:
    host = plan.reserved
    if domain.cpus & host:
        yield Kind.HOST_CPUS, f"the guest's vCPUs run on the host's {_cpus(domain.cpus & host)}"
    beside = _siblings(plan.topology, domain.cpus - host) & host - domain.cpus
    if beside:
        yield Kind.SPLIT_CORE, f"the guest shares a core with the host's {_cpus(beside)}"
    if host and not domain.emulator_pinned:
        yield Kind.EMULATOR, "the emulator or I/O threads are not pinned, so they may run on any guest's CPUs"


def _against_others(topology: Topology, domain: Domain, others: Sequence[Domain]) -> _Faults:
    siblings = _siblings(topology, domain.cpus)
    for other in others:
        name = quoted(other.name)
        may_share = domain.wishes.is_shared and other.wishes.is_shared
        if domain.cpus & other.cpus and not may_share:
            yield Kind.OVERLAP, f"the guest shares {_cpus(domain.cpus & other.cpus)} with {name}"
        if siblings & other.cpus and not may_share:
            yield Kind.SPLIT_CORE, f"the guest shares a core with {name}, which has {_cpus(siblings & other.cpus)}"
        if domain.emulator & other.cpus:
            yield Kind.EMULATOR, f"the emulator or I/O threads run on {_cpus(domain.emulator & other.cpus)} of {name}"


def _against_workloads(domain: Domain, owners: Sequence[Owner]) -> _Faults:
    for owner in owners:
        shared = (domain.cpus | domain.emulator) & owner.held
        if owner.kind == table.Kind.WORKLOAD and shared:
            yield Kind.OVERLAP, f"the guest is pinned to {_cpus(shared)} of {owner}"


def _within(domain: Domain) -> _Faults:
    for cpus, members in itertools.groupby(sorted(map(sorted, domain.allowed))):
        if len(list(members)) > len(cpus):
            crowd = [vcpu for vcpu, allowed in enumerate(domain.allowed) if allowed == frozenset(cpus)]
            yield Kind.OVERLAP, f"the guest's {_vcpus(crowd)} share {_cpus(frozenset(cpus))}"
    if domain.emulator & domain.cpus and domain.emulator_pinned:
        shared = _cpus(domain.emulator & domain.cpus)
        yield Kind.EMULATOR, f"the emulator or I/O threads run beside the vCPUs, on {shared}"


def _realtime(topology: Topology, domain: Domain) -> _Faults:
    loose = [vcpu for vcpu in domain.realtime_vcpus if len(domain.allowed[vcpu]) > 1]
    doubled = union(core for core in topology.cores_in(domain.cpus) if len(core) > 1)
    paired = [vcpu for vcpu in domain.realtime_vcpus if domain.allowed[vcpu] & doubled]
    if loose:
        yield Kind.REALTIME, f"no CPU is kept for the real-time {_vcpus(loose)} alone"
    elif paired and (domain.wishes.threads or 1) == 1:
        yield Kind.REALTIME, f"other vCPUs run on the SMT siblings of the real-time {_vcpus(paired)}"


def _exclusive(plan: Plan, domain: Domain, others: Sequence[Domain], owners: Sequence[Owner]) -> _Faults:
    ccxs = plan.topology.whole_ccxs(domain.cpus)
    users = [("the host", plan.reserved), *((quoted(other.name), other.cpus) for other in others)]
    users += [(str(owner), owner.held) for owner in owners if owner.kind == table.Kind.WORKLOAD]
    for name, cpus in users:
        if domain.wishes.exclusive_l3 and cpus & ccxs:
            yield Kind.OVERLAP, f"the guest should have its L3 to itself, but {name} has {_cpus(cpus & ccxs)}"


def _split_ccxs(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: Others) -> _Faults:
    """Reports a guest only if it would fit in fewer CCXs now, on the same nodes and with no other guest moved.

    A guest with equal shares of two cores or more is reported only if it would have equal shares there too.
    """
    topology = plan.topology
    shares = [len(topology.cores_in(part)) for part in topology.ccxs_in(domain.cpus)]
    if len(shares) == 1 or domain.wishes.is_shared:
        return
    zones = [zone for zone in zones_of(topology) if zone.cpus & domain.cpus]
    cores = min(sum(shares), len(domain.allowed))
    passed = devices.known(topology, domain.devices)
    wishes = domain.wishes._replace(threads=None, page_size=domain.page_bytes)
    request = Request(domain.name, cores * topology.threads_per_core, domain.memory, passed, wishes)
    free = pool_for(plan, domains, None, [domain], beside).only(union(zone.cpus for zone in zones))
    for claim in choices.good_claims(free, request, keep_apart=True)[:1]:
        is_even = len(set(shares)) == 1 < shares[0] and wishes.dies
        better = choices.evened(free, claim) if is_even else claim
        least = len(topology.ccxs_in(better.cpus))
        if least < len(shares) and (better.is_even or not is_even):
            where = _cpus(better.cpus)
            yield Kind.SPLIT_CCX, f"the guest is spread over {len(shares)} CCXs, and would fit in {least}: {where}"


def _overdrawn(plan: Plan, domains: Sequence[Domain], live: Optional[Host], beside: Others) -> Iterator[Fault]:
    """A fault for each guest on a node whose memory does not add up."""
    accounts = memory.capacity(plan, live, beside.pages)
    sized = [memory.with_page_size(plan, live, domain) for domain in domains]
    shares = memory.needs(plan.topology, accounts, sized)
    for page, there in accounts.items():
        what = f"{units.exact_size(page)} huge pages" if page else "ordinary memory"
        for node, size in there.items():
            users = {name: own[page, node] for name, own in shares.items() if own[page, node]}
            if sum(users.values()) > size:
                need, has = units.human_size(sum(users.values())), units.human_size(size) if size > 0 else "none"
                text = f"the guests of node {node} need {need} of {what}, and the node has {has}"
                yield from (Fault(name, Kind.MEMORY, text) for name in users)


def _misbound(topology: Topology, domain: Domain) -> Iterator[str]:
    zones = zones_of(topology)
    banks = domain.banks
    if not hypervisors.named(domain.hypervisor).pins_each_vcpu and all(bank.nodes for bank in banks):
        # One list of CPUs spans all cells, so the cells are judged as one.
        banks = (banks[0]._replace(nodes=union(bank.nodes for bank in banks)),)
    for number, bank in enumerate(banks):
        cpus = domain.cpus_of(bank)
        near = {zone.id for zone in zones if zone.cpus & cpus}
        what = f"the memory of cell {number}" if len(banks) > 1 else "the guest's memory"
        home = f"its vCPUs' node {cpulist.to_text(near)}"
        if cpus and not bank.nodes and len(zones) > 1:
            yield f"{what} is not bound to {home}"
        elif cpus and bank.nodes and bank.nodes != near:
            yield f"{what} is bound to node {cpulist.to_text(bank.nodes)}, not to {home}"


def _contested(domain: Domain, domains: Sequence[Domain]) -> Iterator[str]:
    for other in (other for other in domains if other.name != domain.name):
        for address in sorted(set(domain.devices) & set(other.devices)):
            yield f"{quoted(other.name)} also has the device {address}, so only one of the two can run"


def _far(topology: Topology, domain: Domain) -> Iterator[str]:
    zones, told = zones_of(topology), dict(domain.device_cells)
    cells = [domain.cpus_of(bank) for bank in domain.banks]
    for device in devices.known(topology, domain.devices):
        homes = [zone for zone in zones if zone.cpus & device.cpus]
        near = [number for number, cpus in enumerate(cells) if any(zone.cpus & cpus for zone in homes)]
        where = f"the device {device.address} is on node {cpulist.to_text(zone.id for zone in homes)}"
        if not near and any(domain.wishes.allows(zone.id) for zone in homes):
            yield f"{where}, where the guest has no vCPU"
        elif near and told.get(device.address, near[0]) not in near:
            yield f"{where}, but its expander bus puts it in the guest's cell {told[device.address]}"


def _mismatches(topology: Topology, domain: Domain) -> Iterator[str]:
    """Compares the topology that a pinned guest sees with the host topology under its vCPUs."""
    hypervisor = hypervisors.named(domain.hypervisor)
    if hypervisor.shows_topology:
        yield from _seen_siblings(topology, domain)
        yield from _seen_caches(topology, domain)
    # Without a pin for each vCPU no cell can be tied to a node, so only a guest that has no cells is at fault.
    if hypervisor.pins_each_vcpu or len(domain.banks) == 1:
        yield from _seen_cells(topology, domain)


def _first_across(domain: Domain, size: int, parts: CpuSets) -> Optional[str]:
    """Splits the vCPUs into groups of `size`, and returns the first group whose host CPUs span several `parts`."""
    for first in range(0, len(domain.allowed), size):
        group = domain.allowed[first : first + size]
        if len(within(parts, union(group))) > 1:
            return cpulist.to_text(range(first, first + len(group)))
    return None


def _seen_siblings(topology: Topology, domain: Domain) -> Iterator[str]:
    threads = domain.shape.threads
    apart = _first_across(domain, threads, topology.cores) if threads > 1 else None
    pinned_singly = all(len(cpus) == 1 for cpus in domain.allowed)
    if apart:
        yield f"vCPUs {apart} appear to the guest as SMT siblings, but run on different cores"
    elif pinned_singly and max(map(len, topology.cores_in(domain.cpus))) > threads:
        yield "the guest runs on SMT siblings, but sees them as separate cores"
    if threads > 1 and not domain.topoext and generations.is_amd(topology.processor):
        yield "the guest sees no SMT siblings, because its CPU lacks the topoext feature"


def _seen_caches(topology: Topology, domain: Domain) -> Iterator[str]:
    size = domain.shape.cores * domain.shape.threads
    # A guest's die cannot span cells, even where the host's L3 spans nodes.
    parts = [part for node in topology.nodes for part in topology.ccxs_in(node.cpus & domain.cpus)]
    shares = [sum(1 for cpus in domain.allowed if cpus & part) for part in parts]
    across = _first_across(domain, size, topology.ccxs)
    # Dies all have one size, so they can show only equal shares, and only one for each CCX.
    could_show = len(set(shares)) == 1 and len(parts) == len(topology.ccxs_in(domain.cpus))
    if across and domain.wishes.dies and not domain.wishes.is_shared:
        fix = "" if could_show else "; give it a size that divides evenly, or accept that with --dies off"
        yield f"vCPUs {across} appear to the guest to share an L3, but run in different CCXs{fix}"
    elif could_show and not across and shares[0] > size:
        yield f"{shares[0]} vCPUs share each L3, but the guest sees one L3 per {units.count(size, 'vCPU')}"
    if domain.cache_passthrough and any(ccx & domain.cpus and ccx - domain.cpus for ccx in topology.ccxs):
        yield "cache passthrough shows the guest a whole L3, but the guest has only part of a CCX"


def _seen_cells(topology: Topology, domain: Domain) -> Iterator[str]:
    zones = zones_of(topology)
    homes = [[z for z in zones if any(z.cpus & domain.allowed[v] for v in bank.vcpus)] for bank in domain.banks]
    for number, spanned in enumerate(homes):
        if len(spanned) > 1:
            what = f"cell {number}" if len(homes) > 1 else "the guest has no NUMA cells, but"
            yield f"{what} spans host nodes {cpulist.to_text(zone.id for zone in spanned)}"
    for one, other in itertools.combinations([n for n, spanned in enumerate(homes) if len(spanned) == 1], 2):
        true = topology.distance(homes[one][0].node, homes[other][0].node)
        told = dict(domain.banks[one].distances).get(other, dict(domain.banks[other].distances).get(one, 20))
        if told != true:
            yield f"the guest sees a distance of {told} between cells {one} and {other}, but the host's is {true}"
            return
