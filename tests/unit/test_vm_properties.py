"""Seeded random hosts and mixes of guests."""

import itertools
import random
import re
from collections import Counter

import pytest

from machines import GENOA, ROME, machine, plan_for
from test_vm_placement import place
from tuned_epyc.errors import UserError
from tuned_epyc.machine import dies
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm import audit, domain
from tuned_epyc.vm.formats import libvirt


def random_case(rng):
    shape = {"sockets": rng.choice([1, 2]), "nodes": rng.choice([1, 2, 4]), "threads": rng.choice([1, 2, 2])}
    cores = [rng.choice([2, 3, 4, 8]) for _ in range(rng.choice([2, 3, 4]))]
    numbering = rng.choice(["apart", "adjacent", "alternate"])
    host = machine(**shape, cores=cores, numbering=numbering, memory=32 * GIB, processor=rng.choice([ROME, GENOA]))
    settings = {"housekeeping": rng.choice(["auto", "auto", "core-per-node", "none"])}
    if rng.random() < 0.5:
        settings.update(hugepages=f"{rng.choice([50, 75])}%", hugepage_size=rng.choice(["2M", "1G"]))
    count = rng.randint(1, 6)
    most = max(len(host.online) * 3 // 2 // count, 1)
    specs = [f"vcpus={rng.randint(1, most + 1) // 2 * 2 or 1},memory={rng.randint(200, 20000)}M" for _ in range(count)]
    return host, settings, specs + ["vcpus=3,memory=1G"] * (rng.random() < 0.2)


def fitting_case(seed):
    """Guests are dropped until the rest fit."""
    host, settings, specs = random_case(random.Random(seed))
    while True:
        try:
            return host, settings, specs, place(host, *specs, floating=seed % 5 == 0, **settings)
        except UserError:
            specs = specs[1:] or ["vcpus=1,memory=1G"]


@pytest.mark.parametrize("seed", range(120))
def test_the_rules_hold(seed):
    host, settings, specs, guests = fitting_case(seed)
    plan = plan_for(host, "kvm-host", **settings)
    kept = plan.reserved
    for core in host.cores:
        assert sum(bool(core & set(g.pins)) for g in guests) + bool(core & kept) <= 1
    used = Counter()
    for spec, g in zip(specs, guests):
        vcpus, size, unit = re.fullmatch(r"vcpus=(\d+),memory=(\d+)(.)", spec).groups()
        assert len(set(g.pins)) == len(g.pins) == int(vcpus)
        check_topology(host, g)
        check_memory(host, g, int(size) * {"M": MIB, "G": GIB}[unit])
        assert all(g.emulator.isdisjoint(other.pins) for other in guests)
        used.update({cell.node: cell.memory for cell in g.cells})
    pages = plan.hugepages
    limits = {n: count * pages.page_bytes for n, count in pages.pages} if pages else dict.fromkeys(used, 31 * GIB)
    assert all(used[node] <= limits[node] for node in used)
    assert audit.faults(plan, [domain.parse(libvirt.new(g, True, None), "new") for g in guests]) == []


def check_topology(host, g):
    sockets, guest_dies, cores, threads = g.shape
    assert sockets * guest_dies * cores * threads == len(g.pins)
    levels = [(threads, host.cores), (cores * threads, host.ccxs), (guest_dies * cores * threads, host.sockets)]
    for size, parts in levels:
        for first in range(0, len(g.pins), size):
            assert any(part >= set(g.pins[first : first + size]) for part in parts)
    if not g.floating:
        assert len(host.cores_in(frozenset(g.pins))) == len(g.pins) // threads


def check_memory(host, g, asked):
    page = g.page_bytes or 2 * MIB
    assert len({cell.memory for cell in g.cells}) == 1
    assert g.cells[0].memory % page == 0
    assert asked <= g.memory < asked + len(g.cells) * page
    assert [vcpu for cell in g.cells for vcpu in cell.vcpus] == list(range(len(g.pins)))
    nodes = {node.id: node.cpus for node in host.nodes}
    assert all(g.pins[vcpu] in nodes[cell.node] for cell in g.cells for vcpu in cell.vcpus)
    assert len({cell.node for cell in g.cells}) == len(g.cells)


@pytest.mark.parametrize("seed", range(30))
def test_the_guest_that_a_refusal_offers_does_fit(seed):
    host, settings, _ = random_case(random.Random(seed))
    with pytest.raises(UserError) as refusal:
        place(host, "vcpus=2000,memory=1G", **settings)
    vcpus, memory = re.search(r"--vcpus (\d+) --memory (\w+)", refusal.value.fix).groups()
    assert len(place(host, f"vcpus={vcpus},memory={memory}", **settings)[0].pins) == int(vcpus)


def spread(host, guests):
    """Nodes, guests with unequal cells, dies and CCXs, summed over sets of CPUs."""
    levels = ([node.cpus for node in host.nodes], dies.of(host), host.ccxs)
    nodes, ccds, ccxs = (sum(bool(part & cpus) for cpus in guests for part in level) for level in levels)
    unequal = sum(len({len(part & cpus) for part in levels[0]} - {0}) > 1 for cpus in guests)
    return nodes, unequal, ccds, ccxs


def all_layouts(cpus, sizes):
    if not sizes:
        yield []
        return
    for own in map(frozenset, itertools.combinations(cpus, sizes[0])):
        for rest in all_layouts(cpus - own, sizes[1:]):
            yield [own, *rest]


@pytest.mark.parametrize("seed", range(60))
def test_brute_force_finds_nothing_tighter(seed):
    rng = random.Random(seed)
    nodes, cores = rng.choice([(1, [2, 3, 2, 3]), (1, [3, 3, 3]), (2, [2, 3]), (2, [1, 2, 2]), (3, [1, 2])])
    host = machine(nodes=nodes, cores=cores, threads=1, processor=rng.choice([ROME, GENOA]))
    kept = {0, *rng.sample(sorted(host.online), 2)}
    free = host.online - kept
    total = rng.randint(len(free) - 2, len(free))
    cuts = [0, *sorted(rng.sample(range(1, total), rng.randint(0, 2))), total]
    sizes = [high - low for low, high in zip(cuts, cuts[1:])]
    guests = place(host, *(f"vcpus={size},memory=1G" for size in sizes), housekeeping=",".join(map(str, kept)))
    assert spread(host, [g.cpus for g in guests]) == min(spread(host, cpus) for cpus in all_layouts(free, sizes))
