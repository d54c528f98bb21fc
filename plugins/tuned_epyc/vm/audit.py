"""Finds the faults in the placement of guests that are already defined."""

import itertools
from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology, split_by
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import audit_resources, audit_topology, choices, equal_shares, supply
from tuned_epyc.vm.request import Request

_Faults = Iterator[Tuple[str, str]]


class Fault(NamedTuple):
    guest: str
    kind: str
    message: str


def faults(
    plan: Plan, domains: Sequence[Domain], beside: supply.Others = supply.NOBODY, live: Optional[Host] = None
) -> List[Fault]:
    found: List[Fault] = []
    for domain in domains:
        # A running guest is listed twice if its saved configuration differs. The second entry is the saved one.
        is_first = domain is next(other for other in domains if other.name == domain.name)
        for kind, message in _of_domain(plan, domain, domains, beside):
            if Fault(domain.name, kind, message) not in found:
                found.append(Fault(domain.name, kind, message if is_first else f"at the guest's next start, {message}"))
    found += [Fault(name, "memory", text) for name, text in audit_resources.overdrawn(plan, domains, live, beside)]
    return list(dict.fromkeys(found))


def unchecked(topology: Topology, domains: Sequence[Domain]) -> Iterator[str]:
    for domain in domains:
        yield from (f"{quoted(domain.name)}: {text}" for text in domain.unchecked)
        for address in (address for address in domain.devices if not devices.find(topology, address)):
            yield f"{quoted(domain.name)}: the topology lacks the device {address}, so its node was not checked."
    if any(node.memory is None for node in topology.nodes):
        yield "The topology gives no memory sizes, so the guests' memory was not added up."


def _of_domain(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: supply.Others) -> _Faults:
    topology = plan.topology
    yield from domain.faults
    yield from (("device", message) for message in audit_resources.contested(domain, domains))
    if not supply.is_pinned(topology, domain):
        unpinned = _vcpus([n for n, cpus in enumerate(domain.allowed) if not cpus or cpus >= topology.online])
        yield "unpinned", f"nothing keeps {unpinned} off the CPUs of the host and of other guests"
    elif domain.cpus - topology.online:
        yield "absent-cpus", f"the guest is pinned to offline or missing {_cpus(domain.cpus - topology.online)}"
    else:
        others = [other for other in domains if other.name != domain.name and supply.is_pinned(topology, other)]
        yield from _against_host(plan, domain)
        yield from _against_others(topology, domain, others)
        yield from _against_workloads(domain, beside.owners)
        yield from _within(domain)
        yield from _realtime(topology, domain)
        yield from _exclusive(plan, domain, others, beside.owners)
        yield from _split_ccxs(plan, domain, domains, beside)
        yield from (("memory", message) for message in audit_resources.misbound(topology, domain))
        yield from (("device", message) for message in audit_resources.far(topology, domain))
        yield from (("topology", message) for message in audit_topology.mismatches(topology, domain))


def _cpus(cpus: CpuSet) -> str:
    return f"CPU{'s' * (len(cpus) > 1)} {cpulist.to_text(cpus)}"


def _vcpus(vcpus: Sequence[int]) -> str:
    return "v" + _cpus(frozenset(vcpus))


def _siblings(topology: Topology, cpus: CpuSet) -> CpuSet:
    return union(split_by(topology.cores, cpus)) - cpus


def _against_host(plan: Plan, domain: Domain) -> _Faults:
    host = plan.reserved
    if domain.cpus & host:
        yield "host-cpus", f"the guest's vCPUs run on the host's {_cpus(domain.cpus & host)}"
    beside = _siblings(plan.topology, domain.cpus - host) & host - domain.cpus
    if beside:
        yield "split-core", f"the guest shares a core with the host's {_cpus(beside)}"
    if host and not domain.emulator_pinned:
        yield "emulator", "the emulator or I/O threads are not pinned, so they may run on any guest's CPUs"


def _against_others(topology: Topology, domain: Domain, others: Sequence[Domain]) -> _Faults:
    siblings = _siblings(topology, domain.cpus)
    for other in others:
        name = quoted(other.name)
        may_share = domain.wishes.is_shared and other.wishes.is_shared
        if domain.cpus & other.cpus and not may_share:
            yield "overlap", f"the guest shares {_cpus(domain.cpus & other.cpus)} with {name}"
        if siblings & other.cpus and not may_share:
            yield "split-core", f"the guest shares a core with {name}, which has {_cpus(siblings & other.cpus)}"
        if domain.emulator & other.cpus:
            yield "emulator", f"the emulator or I/O threads run on {_cpus(domain.emulator & other.cpus)} of {name}"


def _against_workloads(domain: Domain, owners: Sequence[Owner]) -> _Faults:
    for owner in owners:
        shared = (domain.cpus | domain.emulator) & owner.held
        if owner.kind == Kind.WORKLOAD and shared:
            yield "overlap", f"the guest is pinned to {_cpus(shared)} of {owner}"


def _within(domain: Domain) -> _Faults:
    for cpus, members in itertools.groupby(sorted(map(sorted, domain.allowed))):
        if len(list(members)) > len(cpus):
            crowd = [vcpu for vcpu, allowed in enumerate(domain.allowed) if allowed == frozenset(cpus)]
            yield "overlap", f"the guest's {_vcpus(crowd)} share {_cpus(frozenset(cpus))}"
    if domain.emulator & domain.cpus and domain.emulator_pinned:
        yield "emulator", f"the emulator or I/O threads run beside the vCPUs, on {_cpus(domain.emulator & domain.cpus)}"


def _realtime(topology: Topology, domain: Domain) -> _Faults:
    loose = [vcpu for vcpu in domain.realtime_vcpus if len(domain.allowed[vcpu]) > 1]
    doubled = union(core for core in topology.cores_in(domain.cpus) if len(core) > 1)
    paired = [vcpu for vcpu in domain.realtime_vcpus if domain.allowed[vcpu] & doubled]
    if loose:
        yield "realtime", f"no CPU is kept for the real-time {_vcpus(loose)} alone"
    elif paired and (domain.wishes.threads or 1) == 1:
        yield "realtime", f"other vCPUs run on the SMT siblings of the real-time {_vcpus(paired)}"


def _exclusive(plan: Plan, domain: Domain, others: Sequence[Domain], owners: Sequence[Owner]) -> _Faults:
    ccxs = plan.topology.whole_ccxs(domain.cpus)
    users = [("the host", plan.reserved), *((quoted(other.name), other.cpus) for other in others)]
    users += [(str(owner), owner.held) for owner in owners if owner.kind == Kind.WORKLOAD]
    for name, cpus in users if domain.wishes.exclusive_l3 else ():
        if cpus & ccxs:
            yield "overlap", f"the guest should have its L3 to itself, but {name} has {_cpus(cpus & ccxs)}"


def _split_ccxs(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: supply.Others) -> _Faults:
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
    free = supply.pool_for(plan, domains, None, domain, beside).only(union(zone.cpus for zone in zones))
    for claim in choices.good_claims(free, request, keep_apart=True)[:1]:
        is_even = len(set(shares)) == 1 < shares[0] and wishes.dies
        better = equal_shares.evened(free, claim) if is_even else claim
        least = len(topology.ccxs_in(better.cpus))
        if least < len(shares) and (better.is_even or not is_even):
            where = _cpus(better.cpus)
            yield "split-ccx", f"the guest is spread over {len(shares)} CCXs, and would fit in {least}: {where}"
