"""Seeded random hosts and mixes of guests."""

import itertools
import random
import re
from collections import Counter

import pytest

from machines import GENOA, ROME, machine, plan_for
from test_vm_placement import asked, place
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml, wishes
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import within
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm import audit, guest, packing
from tuned_epyc.vm.formats import libvirt
from tuned_epyc.vm.pool import pool_for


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
    assert unexpected_faults(plan, [libvirt_xml.parse(libvirt.new(g, True, None), "new") for g in guests]) == []


def unexpected_faults(plan, domains):
    """A guest with unequal shares of its CCXs cannot see its true L3 caches. The audit must say so of just those."""
    host, found = plan.topology, audit.faults(plan, domains)
    told = [fault for fault in found if "size that divides evenly" in fault.message]
    asking = (each for each in domains if each.wishes.dies and not each.wishes.is_shared)
    uneven = {each.name for each in asking if len(set(map(len, host.ccxs_in(each.cpus)))) > 1}
    assert {fault.guest for fault in told} == uneven
    return [fault for fault in found if fault not in told]


def check_topology(host, g):
    """Siblings are always true. Sockets and dies are true where the shares are equal, and never too many."""
    sockets, guest_dies, cores, threads = g.shape
    assert sockets * guest_dies * cores * threads == len(g.pins)
    own = frozenset(g.pins)
    assert sockets <= len(within(host.sockets, own))
    assert sockets * guest_dies <= len(host.ccxs_in(own))
    levels = [(threads, host.cores), (cores * threads, host.ccxs), (guest_dies * cores * threads, host.sockets)]
    for size, parts in levels:
        if parts is host.cores or len(set(map(len, within(parts, own)))) == 1:
            for first in range(0, len(g.pins), size):
                assert any(part >= set(g.pins[first : first + size]) for part in parts)
    if not g.floating:
        assert len(host.cores_in(own)) == len(g.pins) // threads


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
    (g,) = place(host, f"vcpus={vcpus},memory={memory}", **settings)
    assert len(g.pins) == int(vcpus)
    assert (g.shape.sockets, g.shape.sockets * g.shape.dies) == (
        len(within(host.sockets, g.cpus)),
        len(host.ccxs_in(g.cpus)),
    )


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
    # Without dies, no guest takes further CCXs for the sake of equal shares.
    guests = place(host, *(f"vcpus={size},memory=1G,dies=off" for size in sizes), housekeeping=",".join(map(str, kept)))
    assert spread(host, [g.cpus for g in guests]) == min(spread(host, cpus) for cpus in all_layouts(free, sizes))


def check_every_size(host):
    """Also run on each captured EPYC. Returns how many sizes fit."""
    plan, placed = plan_for(host, "kvm-host"), 0
    for vcpus in range(1, len(host.online - plan.reserved) + 1):
        pool, requests = asked(host, [f"vcpus={vcpus},memory=64M"])
        if pool.cores_for(requests[0]) <= sum(map(len, pool.usable(requests[0]))):
            (g,) = guest.from_claims(pool, packing.pack(pool, requests))
            own, placed = frozenset(g.pins), placed + 1
            assert g.shape.sockets <= len(within(host.sockets, own)), vcpus
            assert g.shape.sockets * g.shape.dies <= len(host.ccxs_in(own)), vcpus
            written = libvirt_xml.parse(libvirt.new(g, True, None), "new")
            assert unexpected_faults(plan, [written]) == [], vcpus
            assert packing.repack(pool, requests[0], written.cpus).cpus == g.cpus, vcpus
    return placed


@pytest.mark.parametrize(
    "host",
    [
        machine(sockets=2, ccxs=5, cores=8, processor=GENOA),
        machine(sockets=2, nodes=4, ccxs=2, cores=3, processor=ROME),
    ],
)
def test_every_size_has_few_enough_sockets_and_dies(host):
    assert check_every_size(host) > len(host.cores)


WISHES = ["", "threads=1", "realtime", "exclusive-l3", "packing=dense", "dies=off", "node=0", "mode=floating"]
WISHES += ["mode=shared", "mode=shared", "mode=shared,packing=dense"]


@pytest.mark.parametrize("seed", range(60))
def test_guests_that_come_one_by_one_pass_the_audit_and_stay_where_they_are(seed):
    rng = random.Random(seed)
    host, settings, _ = random_case(rng)
    plan, defined = plan_for(host, "kvm-host", **settings), []
    for number in range(8):
        spec = f"name=g{number},vcpus={rng.choice([1, 2, 2, 4, 6, 8, 10])},memory=1G,{rng.choice(WISHES)}"
        pool, (wanted,) = asked(host, [spec], defined=defined, **settings)
        try:
            (g,) = guest.from_claims(pool, packing.pack(pool, [wanted]))
        except UserError as refusal:
            assert "does not fit" in refusal.problem
            continue
        xml = libvirt.new(g, True, None)
        defined.append(libvirt_xml.parse(xml, "new"))
        assert wishes.marks(defined[-1].wishes) == wishes.marks(wanted.wishes)
        again = pool_for(plan, defined, None, defined[-1:])
        assert guest.from_claims(again, [packing.repack(again, wanted, defined[-1].cpus)]) == [g]
        assert libvirt.retune(xml, g, True, None) == xml
    kinds = {fault.kind for fault in unexpected_faults(plan, defined)}
    # With no housekeeping, emulator threads run on a core that is spare when their guest is placed.
    assert kinds <= ({"emulator"} if settings["housekeeping"] == "none" else set())
