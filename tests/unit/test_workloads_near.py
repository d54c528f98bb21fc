"""`near` with the name of another workload."""

import random

import pytest

from machines import EPYC_7F32, GENOA, GUEST, machine, plan_for, without
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Device
from tuned_epyc.workloads import placement, record
from workload_cases import assert_sound, cpus, place, text_of

NIC = Device("0000:c1:00.0", "network", ("eth0",), cpulist.parse("16-31"))
# Housekeeping is 0-3 and 16-19. A die is two CCXs of four cores.
TWO_NODES = plan_for(machine(sockets=2, threads=1)._replace(devices=(NIC,)))


def sharing(name, cores, more=""):
    return f"[{name}]\ncores = {cores}\nshare_l3 = true\n{more}\n"


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ([sharing("feed", 2, "near = eth0"), sharing("b", 2, "near = feed")], {"feed": "20-21", "b": "22-23"}),
        (["[feed]\nnode = 1\n", "[b]\nnear = feed\n"], {"feed": "20-23", "b": "24-27"}),
        (
            ["[feed]\nnode = 1\n", "[b]\nnear = feed\n", "[c]\nnear = b\n"],
            {"feed": "20-23", "b": "24-27", "c": "28-31"},
        ),
    ],
)
def test_a_workload_goes_beside_the_other_in_any_order_of_sections(sections, expected):
    for order in (sections, sections[::-1]):
        found = place(TWO_NODES, "".join(order))
        assert (cpus(found), found.warnings) == (expected, ())


def test_the_die_comes_before_the_node_and_the_socket_before_the_other_socket():
    before = place(TWO_NODES, "[gone]\n[feed]")
    assert cpus(place(TWO_NODES, "[feed]\n[b]\nnear = feed", before)) == {"feed": "8-11", "b": "12-15"}
    found = place(plan_for(machine(2, 2, ccxs=2, threads=1)), "[feed]\nnode = 3\nccxs = 2\n[b]\nnear = feed")
    assert [placed.node for placed in found.workloads] == [3, 2]
    assert found.warnings == ("b found no room on the node of feed, so it is on node 2.",)


def test_the_anchor_leaves_room_in_its_ccx_and_on_its_node():
    found = place(TWO_NODES, sharing("x", 2) + sharing("feed", 2) + sharing("y", 2) + sharing("b", 2, "near = feed"))
    assert cpus(found) == {"x": "4-5", "feed": "8-9", "y": "6-7", "b": "10-11"}
    found = place(TWO_NODES, "[x]\nccxs = 2\n[feed]\n[b]\nnear = feed")
    assert ([placed.node for placed in found.workloads], found.warnings) == ([0, 1, 1], ())


def test_a_full_ccx_gives_a_warning():
    found = place(TWO_NODES, sharing("feed", 3) + sharing("b", 2, "near = feed"))
    assert found.warnings == ("b found no room in the CCX of feed, so it is only on the same node.",)


def test_it_follows_its_anchor_and_nothing_else_moves_it():
    follower = sharing("b", 2, "near = feed")
    first = place(TWO_NODES, sharing("feed", 2) + follower)
    moved = place(TWO_NODES, sharing("feed", 2, "node = 1") + follower, first)
    assert cpus(moved) == {"feed": "20-21", "b": "22-23"}
    assert moved.warnings[1] == "b moves from CPUs 6-7 to 22-23, because feed has moved."
    full = place(TWO_NODES, sharing("feed", 3) + follower)
    assert cpus(place(TWO_NODES, sharing("feed", 1) + follower, full))["b"] == cpus(full)["b"]
    with pytest.raises(UserError, match="no such workload"):
        place(TWO_NODES, follower, first)


def test_it_follows_an_anchor_that_lost_its_cpus_while_the_file_is_refused():
    first = place(TWO_NODES, "[b]\nnear = feed\n[feed]\n[x]")
    found = placement.salvage(plan_for(without(TWO_NODES.topology, range(4, 8))), first.workloads)
    assert [placed.node for placed in first.workloads + found.workloads] == [0, 0, 0, 1, 1, 0]


def test_a_device_outranks_a_workload_of_its_name():
    assert place(TWO_NODES, "[eth0]\nnear = eth0").warnings == ()
    found = place(TWO_NODES, "[eth0]\nnode = 0\n[b]\nnear = eth0")
    assert (found.workloads[1].node, found.warnings[0][:26]) == (1, "b is near the device eth0.")


def _ccxs(plan, placed):
    return plan.topology.whole_ccxs(placed.cpus)


def _assert_no_closer_room(plan, found, placed, anchor):
    """The sections here ask for cores that one CCX can hold."""
    others = [other for other in found.workloads if other is not placed]
    shares = placed.workload.share_l3
    for ccx in plan.topology.ccxs:
        tenants = [other for other in others if other.occupied & ccx]
        free = plan.topology.cores_in((ccx & plan.isolated).difference(*(other.occupied for other in tenants)))
        if len(free) >= placed.workload.cores and all(shares and other.workload.share_l3 for other in tenants):
            assert placed.node == anchor.node or plan.topology.nodes_of(ccx)[0].id != anchor.node
            assert placed.cpus <= _ccxs(plan, anchor) or not ccx & anchor.cpus


@pytest.mark.parametrize("topology", [GUEST, EPYC_7F32, machine(2, 2, 3), machine(2, 1, 3, 8, processor=GENOA)])
@pytest.mark.parametrize("seed", range(3))
def test_random_edits_keep_workloads_close_and_move_only_followers(topology, seed):
    rng, plan, sections, before, checked = random.Random(seed), plan_for(topology), {}, None, 0
    size = len(topology.cores_in(topology.ccxs[0]))
    for _ in range(40):
        number = rng.randrange(7)
        name, lower = f"w{number}", [other for other in sorted(sections) if other < f"w{number}"]
        where = {"near": rng.choice(lower)} if lower and rng.random() < 0.8 else {"node": rng.randrange(2)}
        edited = {**sections, name: {"cores": rng.randint(1, size), "share_l3": rng.random() < 0.7, **where}}
        text = text_of(dict(rng.sample(sorted(edited.items()), len(edited))))
        try:
            after = place(plan, text, before)
        except UserError as error:
            assert f"{name} needs" in error.problem
            continue
        assert_sound(plan, after)
        old, new = ({p.name: p for p in (each.workloads if each else [])} for each in (before, after))
        for placed in after.workloads:
            anchor = new.get(placed.workload.near)
            if placed.name != name and placed.cores != old[placed.name].cores:
                assert _ccxs(plan, anchor) != _ccxs(plan, old[anchor.name])
            if anchor and placed.name not in old:
                _assert_no_closer_room(plan, after, placed, anchor)
                checked += 1
            if anchor and placed.node != anchor.node:
                assert any(warning.startswith(f"{placed.name} found no room on") for warning in after.warnings)
        assert record.to_text(place(plan, text, after).workloads) == record.to_text(after.workloads)
        sections, before = edited, after
    assert checked
