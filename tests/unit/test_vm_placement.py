"""The published guest layouts, and the placement rules on deliberately awkward hosts."""

import pytest

from machines import EPYC_7702, GENOA, M32, machine, plan_for, without
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors.domain import Shape
from tuned_epyc.machine import dies
from tuned_epyc.machine.model import Device, Node, Processor, in_order
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm import guest, guest_warnings, intent, packing, request
from tuned_epyc.vm.pool import pool_for

NAPLES = Processor("AMD EPYC 7601 32-Core Processor", 0x17, 0x01)
NPS4 = machine(sockets=2, nodes=4, ccxs=4, memory=32 * GIB)


def asked(topology, specs, floating=False, defined=(), **settings):
    plan = plan_for(topology, "kvm-host", **settings)
    usual = intent.defaults(plan)._replace(mode="floating" if floating else "pinned")
    requests = request.expand([request.parse_order(spec, usual) for spec in specs], topology)
    return pool_for(plan, defined, None), [intent.settled(topology, each) for each in requests]


def place(topology, *specs, **options):
    pool, requests = asked(topology, specs, **options)
    return guest.from_claims(pool, packing.pack(pool, requests))


def warnings(topology, *specs, **settings):
    return " ".join(
        guest_warnings.about_guests(*asked(topology, specs, **settings), place(topology, *specs, **settings))
    )


def pins_of(cores):
    return tuple(cpu for core in cores for cpu in (core, core + 128))


def test_one_guest_of_240_vcpus():
    (big,) = place(EPYC_7702, "vcpus=240,memory=200G", hugepages="200G", hugepage_size="1G")
    assert big.pins == pins_of([*range(4, 64), *range(68, 128)])
    assert big.shape == Shape(sockets=2, dies=15, cores=4, threads=2)
    assert big.cells == ((0, range(120), 100 * GIB, (10, 32)), (1, range(120, 240), 100 * GIB, (32, 10)))
    assert cpulist.to_text(big.emulator) == "0-3,64-67,128-131,192-195"


@pytest.mark.parametrize(
    ("count", "vcpus", "first_core"),
    [(2, 120, 4), (4, 56, 4), (10, 24, 4), (14, 16, 8), (30, 8, 4), (60, 4, 4), (120, 2, 4)],
)
def test_published_rows(count, vcpus, first_core):
    guests = place(EPYC_7702, f"vcpus={vcpus},memory=1G,count={count}")
    cores = vcpus // 2
    starts = [node + first_core + index * cores for node in (0, 64) for index in range(count // 2)]
    assert [g.pins for g in guests] == [pins_of(range(start, start + cores)) for start in starts]
    assert [[cell.node for cell in g.cells] for g in guests] == [[start // 64] for start in starts]


def test_the_interleaved_host():
    firsts = (0, 2, 4, 6, 1, 3, 5, 7)
    order = [first + 8 * core + 64 * thread for first in firsts for core in range(8) for thread in range(2)]
    host = machine(sockets=2, nodes=4, ccxs=2, numbering=order, processor=NAPLES)
    (big,) = place(host, "vcpus=128,memory=64G", housekeeping="none")
    assert big.pins[:4] + big.pins[16:18] == (0, 64, 8, 72, 2, 66)
    assert big.pins == tuple(order)
    assert [(cell.node, cell.vcpus) for cell in big.cells] == [(n, range(16 * n, 16 * n + 16)) for n in range(8)]
    assert big.shape == Shape(2, 8, 4, 2)
    assert "no CPU is left for the emulator" in warnings(host, "vcpus=128,memory=64G", housekeeping="none")


def test_guests_get_a_die_each_while_there_is_room():
    guests = place(EPYC_7702, "vcpus=2,memory=1G,count=16")
    assert len({min(g.cpus) // 8 for g in guests}) == 16


def test_then_a_ccx_each():
    guests = place(EPYC_7702, "vcpus=2,memory=1G,count=30")
    assert len({min(g.cpus) // 4 for g in guests}) == 30


def test_a_full_host_shares_no_more_l3s_than_it_must():
    guests = place(EPYC_7702, "vcpus=12,memory=1G,count=16")
    ccxs = [{cpu % 128 // 4 for cpu in g.cpus} for g in guests]
    assert all(len(own) == 2 for own in ccxs)
    assert sum(any(own & other for other in ccxs if other is not own) for own in ccxs) == 4


def test_a_mix_that_first_fit_would_split():
    guests = place(EPYC_7702, "vcpus=48,memory=1G,count=2", "vcpus=36,memory=1G,count=4")
    assert [len(g.cells) for g in guests] == [1] * 6


def test_one_vcpu_gets_a_core_and_its_sibling_takes_the_emulator():
    (small,) = place(EPYC_7702, "vcpus=1,memory=1G")
    assert (small.pins, small.emulator, small.shape) == ((4,), {132}, Shape(1, 1, 1, 1))


def test_an_odd_count_has_no_false_siblings():
    (odd,) = place(EPYC_7702, "vcpus=3,memory=1G")
    assert (odd.pins, odd.shape) == ((4, 5, 6), Shape(1, 1, 3, 1))


def test_a_core_with_an_offline_sibling_is_not_given_as_two_threads():
    assert place(without(M32, [9]), "vcpus=6,memory=1G")[0].pins == (10, 11, 12, 13, 14, 15)


def test_floating_vcpus_stay_in_one_ccx():
    (loose,) = place(M32, "vcpus=16,memory=1G", floating=True)
    assert [cpulist.to_text(cpus) for cpus in loose.allowed] == ["16-23"] * 8 + ["24-31"] * 8
    assert (loose.shape, loose.whole_ccxs) == (Shape(1, 2, 8, 1), False)


def test_memory_can_force_a_second_node():
    (wide,) = place(EPYC_7702, "vcpus=8,memory=200G")
    assert [(cell.node, len(cell.vcpus), cell.memory) for cell in wide.cells] == [(0, 4, 100 * GIB), (1, 4, 100 * GIB)]


def test_memory_is_rounded_up_to_equal_cells_of_whole_pages():
    settings = {"hugepages": "200G", "hugepage_size": "1G"}
    assert place(EPYC_7702, "vcpus=240,memory=101G", **settings)[0].memory == 102 * GIB
    assert "rounded up to 102G" in warnings(EPYC_7702, "vcpus=240,memory=101G", **settings)


def test_nodes_come_from_one_socket_or_evenly_from_both():
    assert {cell.node // 4 for cell in place(NPS4, "vcpus=96,memory=6G")[0].cells} == {0}
    (six_nodes,) = place(NPS4, "vcpus=192,memory=6G")
    assert six_nodes.shape == Shape(2, 12, 4, 2)


def test_the_whole_of_an_uneven_host():
    (big,) = place(NPS4, "vcpus=240,memory=64G")
    assert [len(cell.vcpus) for cell in big.cells] == [24, 32, 32, 32] * 2
    assert {cell.memory for cell in big.cells} == {8 * GIB}


def test_a_guest_goes_near_its_device_before_others_take_the_place():
    host = NPS4._replace(devices=(Device("0000:c1:00.0", "gpu", (), NPS4.nodes[6].cpus),))
    guests = place(host, "vcpus=32,memory=1G,count=5", "vcpus=8,memory=1G,device=c1:00.0")
    assert [cell.node for cell in guests[-1].cells] == [6]
    assert 6 in [cell.node for cell in place(host, "vcpus=64,memory=2G,device=c1:00.0")[0].cells]


def test_a_full_node_sends_the_guest_to_the_same_socket_with_a_warning():
    host = NPS4._replace(devices=(Device("0000:c1:00.0", "gpu", (), NPS4.nodes[4].cpus),))
    assert place(host, "vcpus=32,memory=1G,device=c1:00.0")[0].cells[0].node == 5
    assert "0000:c1:00.0 has no room" in warnings(host, "vcpus=32,memory=1G,device=c1:00.0")


@pytest.mark.parametrize("numbered", [True, False])
def test_nodes_without_memory(numbered):
    host = machine(nodes=4, ccxs=2, cores=3)
    bare = (Node(n.id if numbered else None, n.cpus, 0) if n.id in (0, 3) else n for n in host.nodes)
    host = host._replace(nodes=tuple(bare))
    guests = place(host, "vcpus=6,memory=1G,count=7", hugepages="16G")
    assert {cell.node for g in guests for cell in g.cells} == {1, 2}
    assert "CPUs 3-5,18-23,27-29,42-47 have no local memory" in warnings(host, "vcpus=42,memory=2G")
    assert place(host, "vcpus=12,memory=1G")[0].cpus == host.nodes[1].cpus


def test_dies_are_reported_or_guessed():
    assert dies.are_guessed(EPYC_7702)
    assert len(dies.of(EPYC_7702)) == 16
    genoa = machine(processor=GENOA)
    assert (dies.of(genoa), dies.are_guessed(genoa)) == (genoa.ccxs, False)
    crossed = M32._replace(dies=in_order([M32.ccxs[0] | M32.ccxs[2], M32.ccxs[1] | M32.ccxs[3]]))
    assert cpulist.to_text(place(crossed, "vcpus=16,memory=1G")[0].cpus) == "8-15,24-31"


@pytest.mark.parametrize(
    ("specs", "settings", "free", "largest"),
    [
        (["vcpus=242,memory=1G"], {}, "node 0 has 120 CPUs and 121.6 GiB", "--vcpus 240 --memory 249036M"),
        (["vcpus=8,memory=300G"], {}, "node 1 has 120 CPUs and 121.6 GiB", "--vcpus 240 --memory 249036M"),
        (["vcpus=56,memory=1G,count=5"], {"hugepages": "8G"}, "8 CPUs and 2 GiB of 2M", "--vcpus 16 --memory 4G"),
        (
            ["vcpus=8,memory=70G"],
            {"hugepages": "node0:64G, node1:2G"},
            "node 1 has 120 CPUs and 2 GiB of 2M huge pages",
            "--vcpus 240 --memory 4G, or for the most memory --vcpus 120 --memory 64G",
        ),
    ],
)
def test_a_refusal_names_what_is_free_and_what_would_fit(specs, settings, free, largest):
    with pytest.raises(UserError) as refusal:
        place(EPYC_7702, *specs, **settings)
    assert free in refusal.value.problem
    assert largest in refusal.value.fix


def test_the_largest_guest_is_exact():
    assert place(EPYC_7702, "vcpus=240,memory=249036M")[0].memory == 249036 * MIB
    with pytest.raises(UserError):
        place(EPYC_7702, "vcpus=240,memory=249037M")


@pytest.mark.parametrize(
    ("shape", "needed"), [(Shape(2, 15, 4, 2), False), (Shape(2, 16, 4, 2), True), (Shape(2, 11, 6, 2), True)]
)
def test_apic_ids_can_outgrow_the_count_of_vcpus(shape, needed):
    assert shape.needs_x2apic == needed
