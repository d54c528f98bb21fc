"""Compares the topology that a pinned guest sees with the host topology under its vCPUs."""

import itertools
from typing import Iterator, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.vm.formats import hypervisors


def mismatches(topology: Topology, domain: Domain) -> Iterator[str]:
    hypervisor = hypervisors.named(domain.hypervisor)
    if hypervisor.shows_topology:
        yield from _siblings(topology, domain)
        yield from _caches(topology, domain)
    # Without a pin for each vCPU no cell can be tied to a node, so only a guest that has no cells is at fault.
    if hypervisor.pins_each_vcpu or len(domain.banks) == 1:
        yield from _cells(topology, domain)


def _first_across(domain: Domain, size: int, parts: CpuSets) -> Optional[str]:
    """Splits the vCPUs into groups of `size`, and returns the first group whose host CPUs span several `parts`."""
    for first in range(0, len(domain.allowed), size):
        group = domain.allowed[first : first + size]
        if len(within(parts, union(group))) > 1:
            return cpulist.to_text(range(first, first + len(group)))
    return None


def _siblings(topology: Topology, domain: Domain) -> Iterator[str]:
    threads = domain.shape.threads
    apart = _first_across(domain, threads, topology.cores) if threads > 1 else None
    pinned_singly = all(len(cpus) == 1 for cpus in domain.allowed)
    if apart:
        yield f"vCPUs {apart} appear to the guest as SMT siblings, but run on different cores"
    elif pinned_singly and max(map(len, topology.cores_in(domain.cpus))) > threads:
        yield "the guest runs on SMT siblings, but sees them as separate cores"
    if threads > 1 and not domain.topoext and generations.is_amd(topology.processor):
        yield "the guest sees no SMT siblings, because its CPU lacks the topoext feature"


def _caches(topology: Topology, domain: Domain) -> Iterator[str]:
    size = domain.shape.cores * domain.shape.threads
    # A guest's die cannot span cells, even where the host's L3 spans nodes.
    parts = [part for node in topology.nodes for part in topology.ccxs_in(node.cpus & domain.cpus)]
    shares = [sum(1 for cpus in domain.allowed if cpus & part) for part in parts]
    across = _first_across(domain, size, topology.ccxs)
    # Dies all have one size, so they can show only equal shares, and only one for each CCX.
    could_show = len(set(shares)) == 1 and len(parts) == len(topology.ccxs_in(domain.cpus))
    is_wanted = domain.wishes.dies and not domain.wishes.is_shared
    if across and could_show and is_wanted:
        yield f"vCPUs {across} appear to the guest to share an L3, but run in different CCXs"
    elif could_show and not across and shares[0] > size:
        yield f"{shares[0]} vCPUs share each L3, but the guest sees one L3 per {units.count(size, 'vCPU')}"
    if domain.cache_passthrough and any(ccx & domain.cpus and ccx - domain.cpus for ccx in topology.ccxs):
        yield "cache passthrough shows the guest a whole L3, but the guest has only part of a CCX"


def _cells(topology: Topology, domain: Domain) -> Iterator[str]:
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
