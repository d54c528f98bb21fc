"""Compares what a pinned guest is told of its CPUs with where they are."""

import itertools
from typing import Iterator, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.vm.domain import Domain


def mismatches(topology: Topology, domain: Domain) -> Iterator[str]:
    yield from _siblings(topology, domain)
    yield from _caches(topology, domain)
    yield from _cells(topology, domain)


def _first_across(domain: Domain, size: int, parts: CpuSets) -> Optional[str]:
    """The first run of vCPUs that does not lie inside one part."""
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
        yield f"vCPUs {apart} are told that they are siblings, and are on different cores"
    elif pinned_singly and max(map(len, topology.cores_in(domain.cpus))) > threads:
        yield "it runs on SMT siblings, and is told that they are separate cores"
    if threads > 1 and not domain.topoext and generations.is_amd(topology.processor):
        yield "without the topoext feature it sees no siblings"


def _caches(topology: Topology, domain: Domain) -> Iterator[str]:
    size = domain.shape.cores * domain.shape.threads
    # A guest's die cannot span cells, even where the host's L3 spans nodes.
    parts = [part for node in topology.nodes for part in topology.ccxs_in(node.cpus & domain.cpus)]
    shares = [sum(1 for cpus in domain.allowed if cpus & part) for part in parts]
    across = _first_across(domain, size, topology.ccxs)
    if across:
        yield f"vCPUs {across} are told that they share an L3, and run in different CCXs"
    elif len(set(shares)) == 1 and shares[0] > size:
        yield f"{shares[0]} vCPUs share each L3, and it is told of one for each {units.count(size, 'vCPU')}"
    if domain.cache_passthrough and any(ccx & domain.cpus and ccx - domain.cpus for ccx in topology.ccxs):
        yield "cache passthrough shows it a whole L3, and it has only part of a CCX"


def _cells(topology: Topology, domain: Domain) -> Iterator[str]:
    zones = zones_of(topology)
    homes = [[z for z in zones if any(z.cpus & domain.allowed[v] for v in bank.vcpus)] for bank in domain.banks]
    for number, spanned in enumerate(homes):
        if len(spanned) > 1:
            what = f"cell {number}" if len(homes) > 1 else "it has no NUMA cells, and"
            yield f"{what} spans host nodes {cpulist.to_text(zone.id for zone in spanned)}"
    for one, other in itertools.combinations([n for n, spanned in enumerate(homes) if len(spanned) == 1], 2):
        true = topology.distance(homes[one][0].node, homes[other][0].node)
        told = dict(domain.banks[one].distances).get(other, dict(domain.banks[other].distances).get(one, 20))
        if told != true:
            yield f"cells {one} and {other} are told a distance of {told}, and the host's is {true}"
            return
