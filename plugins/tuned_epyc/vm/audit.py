"""Finds the faults in the placement of guests that are already defined."""

import itertools
from typing import Iterator, List, NamedTuple, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import quoted
from tuned_epyc.machine.model import Topology, split_by
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import audit_topology, choices, supply
from tuned_epyc.vm.domain import Domain
from tuned_epyc.vm.request import Request

_Faults = Iterator[Tuple[str, str]]


class Fault(NamedTuple):
    guest: str
    kind: str
    message: str


def faults(plan: Plan, domains: Sequence[Domain], beside: supply.Others = supply.NOBODY) -> List[Fault]:
    found: List[Fault] = []
    for domain in domains:
        # A running guest is listed twice if its saved configuration differs. The second entry is the saved one.
        is_first = domain is next(other for other in domains if other.name == domain.name)
        for kind, message in _of_domain(plan, domain, domains, beside):
            if Fault(domain.name, kind, message) not in found:
                found.append(Fault(domain.name, kind, message if is_first else f"at the guest's next start, {message}"))
    return list(dict.fromkeys(found))


def _of_domain(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: supply.Others) -> _Faults:
    topology = plan.topology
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
        yield from _split_ccxs(plan, domain, domains, beside)
        yield from _memory(topology, domain)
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
        if domain.cpus & other.cpus:
            yield "overlap", f"the guest shares {_cpus(domain.cpus & other.cpus)} with {name}"
        if siblings & other.cpus:
            yield "split-core", f"the guest shares a core with {name}, which has {_cpus(siblings & other.cpus)}"
        if domain.emulator & other.cpus:
            yield "emulator", f"the emulator or I/O threads run on {_cpus(domain.emulator & other.cpus)} of {name}"


def _against_workloads(domain: Domain, owners: Sequence[Owner]) -> _Faults:
    for owner in owners:
        shared = (domain.cpus | domain.emulator) & owner.held
        if owner.kind == table.WORKLOAD and shared:
            yield "overlap", f"the guest is pinned to {_cpus(shared)} of {owner}"


def _within(domain: Domain) -> _Faults:
    for cpus, members in itertools.groupby(sorted(map(sorted, domain.allowed))):
        if len(list(members)) > len(cpus):
            crowd = [vcpu for vcpu, allowed in enumerate(domain.allowed) if allowed == frozenset(cpus)]
            yield "overlap", f"the guest's {_vcpus(crowd)} share {_cpus(frozenset(cpus))}"
    if domain.emulator & domain.cpus and domain.emulator_pinned:
        yield "emulator", f"the emulator or I/O threads run beside the vCPUs, on {_cpus(domain.emulator & domain.cpus)}"


def _split_ccxs(plan: Plan, domain: Domain, domains: Sequence[Domain], beside: supply.Others) -> _Faults:
    """Reports a guest only if it would fit in fewer CCXs now, on the same nodes and with no other guest moved."""
    topology = plan.topology
    used = len(topology.ccxs_in(domain.cpus))
    if used == 1:
        return
    nodes = union(zone.cpus for zone in zones_of(topology) if zone.cpus & domain.cpus)
    cores = min(len(topology.cores_in(domain.cpus)), len(domain.allowed))
    request = Request(domain.name, cores * topology.threads_per_core, domain.memory)
    free = supply.pool_for(plan, domains, None, domain, beside).only(nodes)
    for claim in choices.good_claims(free, request, keep_apart=True)[:1]:
        least = len(topology.ccxs_in(claim.cpus))
        if least < used:
            yield "split-ccx", f"the guest is spread over {used} CCXs, and would fit in {least}: {_cpus(claim.cpus)}"


def _memory(topology: Topology, domain: Domain) -> _Faults:
    zones = zones_of(topology)
    for number, bank in enumerate(domain.banks):
        cpus = union(domain.allowed[vcpu] for vcpu in bank.vcpus)
        near = {zone.id for zone in zones if zone.cpus & cpus}
        what = f"the memory of cell {number}" if len(domain.banks) > 1 else "the guest's memory"
        home = f"its vCPUs' node {cpulist.to_text(near)}"
        if cpus and not bank.nodes and len(zones) > 1:
            yield "memory", f"{what} is not bound to {home}"
        elif cpus and bank.nodes and bank.nodes != near:
            yield "memory", f"{what} is bound to node {cpulist.to_text(bank.nodes)}, not to {home}"
