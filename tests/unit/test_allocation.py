"""Workloads, guests and jobs share one allocator, so the same size gets the same span."""

import itertools
import random

import pytest

from machines import EPYC_7702, GENOA, M32, machine, plan_for
from test_vm_placement import place as place_guests
from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, union
from tuned_epyc.jobs import choice
from tuned_epyc.machine import allocation, dies
from tuned_epyc.machine.allocation import Offer
from tuned_epyc.machine.model import in_order, within
from workload_cases import cpus, place

ROME_7402 = machine(sockets=2, ccxs=8, cores=3)


def span(topology, used):
    return len(within(dies.of(topology), used)), len(topology.ccxs_in(used))


def narrowest_possible(topology, free, size):
    """The fewest dies, and then CCXs, in which any node has that many free cores. It tries each kind of die."""
    spans = []
    for node in topology.nodes:
        parts = within(dies.of(topology), node.cpus & free)
        kinds = [tuple(sorted(len(topology.cores_in(ccx)) for ccx in topology.ccxs_in(die))) for die in parts]
        counts = {kind: kinds.count(kind) for kind in kinds}
        for taken in itertools.product(*(range(count + 1) for count in counts.values())):
            ccxs = sorted((cores for kind, n in zip(counts, taken) for cores in kind * n), reverse=True)
            spans += [(sum(taken), n) for n, cores in enumerate(itertools.accumulate(ccxs), 1) if cores >= size]
    return min(spans)


def check_equal_spans(topology, **settings):
    """Also run on each captured machine. Tries the sizes around a CCX and a die, a whole node, and a few others."""
    plan = plan_for(topology, **settings)
    most = max(len(topology.cores_in(node.cpus & plan.isolated)) for node in topology.nodes)
    ccx = max(len(topology.cores_in(each)) for each in topology.ccxs)
    for size in {1, ccx, ccx + 1, 2 * ccx, most, *random.Random(0).choices(range(1, most + 1), k=4)}:
        if size <= most:
            # Without dies, no guest takes further CCXs for the sake of equal shares.
            spec = f"vcpus={size},threads=1,memory=64M,dies=off"
            used = {
                "workload": place(plan, f"[a]\ncores = {size}").workloads[0].occupied,
                "guest": place_guests(topology, spec, housekeeping=cpulist.to_text(plan.housekeeping))[0].cpus,
                "job": choice.choose(topology, plan.isolated, size, [], NO_CPUS).cpus,
            }
            found = {kind: (len(topology.cores_in(own)), span(topology, own)) for kind, own in used.items()}
            assert found == dict.fromkeys(used, (size, narrowest_possible(topology, plan.isolated, size)))


@pytest.mark.parametrize("housekeeping", ["auto", "core-per-node"])
@pytest.mark.parametrize(
    "topology",
    [
        M32,
        ROME_7402,
        EPYC_7702,
        machine(sockets=2, nodes=2, ccxs=3, cores=8, numbering="alternate", processor=GENOA),
        machine(nodes=2, cores=[2, 4, 3, 3, 4, 1], threads=1),
    ],
)
def test_a_workload_a_guest_and_a_job_get_equally_few_dies_and_ccxs(topology, housekeeping):
    check_equal_spans(topology, housekeeping=housekeeping)


def test_two_whole_ccxs_take_one_die():
    assert cpus(place(plan_for(ROME_7402), "[a]\nccxs = 2")) == {"a": "6-11"}


def test_a_workload_that_grew_across_dies_keeps_its_cores():
    plan, placement = plan_for(ROME_7402), None
    for text, expected in [("ccxs = 1", "3-5"), *[("ccxs = 2", "3-8")] * 2, ("ccxs = 2\nhugepages = 1G", "3-8")]:
        placement = place(plan, f"[a]\n{text}", placement)
        assert (cpus(placement), placement.warnings) == ({"a": expected}, ())


def l3_as_numa():
    topology = machine(nodes=6, ccxs=1, threads=1)
    return topology._replace(dies=in_order(topology.ccxs[n] | topology.ccxs[n + 1] for n in (0, 2, 4)))


def nps0():
    topology = machine(sockets=2, threads=1)
    return topology._replace(nodes=(topology.nodes[0]._replace(cpus=topology.online),))


@pytest.mark.parametrize("topology", [machine(sockets=2, nodes=2, ccxs=2, threads=1), l3_as_numa(), nps0()])
@pytest.mark.parametrize("seed", range(5))
def test_brute_force_finds_no_narrower_pick(topology, seed):
    rng = random.Random(seed)
    offers = [Offer(slot, rng.randint(1, 4)) for slot in allocation.slots_of(topology)]
    levels = (topology.sockets, [node.cpus for node in topology.nodes], dies.of(topology), topology.ccxs)
    costs = {
        some: tuple(len(within(parts, union(offer.slot.cpus for offer in some))) for parts in levels)
        for count in range(1, len(offers) + 1)
        for some in itertools.combinations(offers, count)
    }
    everything = sum(offer.size for offer in offers)
    for size in range(1, everything + 1):
        enough = {some: cost for some, cost in costs.items() if sum(offer.size for offer in some) >= size}
        pick = allocation.narrowest(offers, size)
        assert pick.cost == enough[tuple(sorted(pick.offers))] == min(enough.values())
    assert allocation.narrowest(offers, everything + 1) is None


def test_a_job_on_a_full_machine_gets_every_free_core_and_shares_those_beside_them():
    topology = machine(ccxs=8, threads=1)
    busy = topology.online - cpulist.parse("9-11,13-15")
    assert cpulist.to_text(choice.choose(topology, topology.online, 8, [], busy).cpus) == "8-15"
