"""Each kind of audit fault, made by editing a sound domain, and the memory that defined guests leave free."""

import pytest

from machines import EPYC_7702, plan_for
from test_vm_placement import place
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_xml, wishes
from tuned_epyc.machine.model import Device
from tuned_epyc.units import GIB
from tuned_epyc.vm import audit, memory
from tuned_epyc.vm.formats import libvirt
from tuned_epyc.vm.pool import pool_for

PLAN = plan_for(EPYC_7702, "kvm-host")


def xmls(*specs, **settings):
    return [libvirt.new(g, True, None) for g in place(EPYC_7702, *specs, **settings)]


def edited(xml, *changes):
    for old, new in zip(changes[::2], changes[1::2]):
        assert old in xml
        xml = xml.replace(old, new)
    return libvirt_xml.parse(xml, "test")


# SMALL is on cores 4-5, and WHOLE on cores 8-11.
SMALL, WHOLE = xmls("name=small,vcpus=4,memory=1G")[0], xmls("name=whole,vcpus=8,memory=1G,count=30")[1]
(WIDE,) = xmls("name=wide,vcpus=240,memory=8G")


def test_sound_guests_have_no_faults():
    assert audit.faults(PLAN, [edited(SMALL), edited(WHOLE)]) == []
    assert audit.faults(PLAN, [edited(WIDE)]) == []


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        (("cpuset='4'", "cpuset='8'"), "overlap", "CPU 8 with 'whole-2'"),
        (("cpuset='132'", "cpuset='4'"), "overlap", "vCPUs 0-1 share CPU 4"),
        (("cpuset='4'", "cpuset='8'"), "split-core", "which has CPU 136"),
        (("cpuset='4'", "cpuset='3'"), "host-cpus", "CPU 3"),
        (("cpuset='4'", "cpuset='900'"), "absent-cpus", "CPU 900"),
        (("cpuset='4'", "cpuset='0-255'"), "unpinned", "vCPU 0 "),
        (("<vcpupin vcpu='3' cpuset='133'/>", ""), "unpinned", "vCPU 3 "),
        (("cpuset='5'", "cpuset='12'", "cpuset='133'", "cpuset='140'"), "split-ccx", "2 CCXs, and would fit in 1"),
        (
            ("cpuset='5'", "cpuset='12'", "cpuset='133'", "cpuset='140'"),
            "topology",
            "vCPUs 0-3 appear to the guest to sh",
        ),
        (("nodeset='0'", "nodeset='1'"), "memory", "bound to node 1, not to its vCPUs' node 0"),
        (("<memory mode='strict' nodeset='0'/>", ""), "memory", "not bound"),
        (("<emulatorpin cpuset='0-3,128-131'/>", ""), "emulator", "not pinned"),
        (("cpuset='0-3,128-131'", "cpuset='5'"), "emulator", "beside the vCPUs, on CPU 5"),
        (("cpuset='0-3,128-131'", "cpuset='9'"), "emulator", "CPU 9 of 'whole-2'"),
        (("cpuset='132'", "cpuset='6'"), "topology", "vCPUs 0-1 appear to the guest as SMT siblings"),
        (("cores='2' threads='2'", "cores='4' threads='1'"), "topology", "separate cores"),
        (("dies='1' cores='2'", "dies='2' cores='1'"), "topology", "4 vCPUs share each L3"),
        (("policy='require'", "policy='disable'"), "topology", "topoext"),
        (("level='3' mode='emulate'", "mode='passthrough'"), "topology", "part of a CCX"),
    ],
)
def test_faults_of_a_small_guest(changes, kind, words):
    found = audit.faults(PLAN, [edited(SMALL, *changes), edited(WHOLE)])
    assert [f for f in found if (f.guest, f.kind) == ("small", kind) and words in f.message], found


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (("value='32'", "value='20'"), "a distance of 20 between cells 0 and 1, but the host's is 32"),
        (("cpus='0-119'", "cpus='0-127'", "cpus='120-239'", "cpus='128-239'"), "cell 0 spans host nodes 0-1"),
        (("numa>", "other>"), "no NUMA cells"),
        (("cellid='1' mode='strict' nodeset='1'", "cellid='1' mode='strict' nodeset='0'"), "cell 1 is bound to node 0"),
    ],
)
def test_faults_of_a_guest_with_cells(changes, words):
    assert words in " ".join(fault.message for fault in audit.faults(PLAN, [edited(WIDE, *changes)]))


def test_an_l3_that_spans_nodes_is_no_lie():
    host = EPYC_7702._replace(ccxs=(EPYC_7702.online,))
    (g,) = place(host, "vcpus=200,memory=2G")
    assert audit.faults(plan_for(host, "kvm-host"), [edited(libvirt.new(g, True, None))]) == []


def test_a_core_shared_with_the_host():
    plan = plan_for(EPYC_7702, "kvm-host", housekeeping="0-3,128-132")
    found = audit.faults(plan, [edited(xmls("vcpus=1,memory=1G")[0])])
    assert [(f.kind, f.message) for f in found] == [("split-core", "the guest shares a core with the host's CPU 132")]


def test_a_fault_in_the_saved_configuration_says_so():
    found = audit.faults(PLAN, [edited(SMALL)._replace(running=True), edited(SMALL, "nodeset='0'", "nodeset='1'")])
    assert [fault.message.startswith("at the guest's next start") for fault in found] == [True]


def test_defined_guests_count_against_the_memory_of_their_node():
    defined = [edited(xmls("vcpus=8,memory=100G")[0])]
    assert place(EPYC_7702, "vcpus=16,memory=20G", defined=defined * 2)[0].cells[0].node == 0
    assert place(EPYC_7702, "vcpus=16,memory=30G", defined=defined)[0].cells[0].node == 1


def test_a_guest_that_names_no_page_size_counts_against_the_hosts_pages():
    settings = {"hugepages": "200G", "hugepage_size": "1G"}
    bare = edited(xmls("vcpus=8,memory=4G", **settings)[0], "<page size='1048576' unit='KiB'/>", "")
    pool = pool_for(plan_for(EPYC_7702, "kvm-host", **settings), [bare], None)
    assert pool.free_bytes[GIB] == (96 * GIB, 100 * GIB)


def test_on_a_live_host_it_gets_the_kernels_default_size(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("HugePages_Surp:        0\nHugepagesize:    1048576 kB\n")
    bare = edited(SMALL, "<nosharepages/>", "<hugepages/>")
    assert memory.with_page_size(PLAN, Host(str(tmp_path)), bare).page_bytes == GIB


def test_free_huge_pages_of_a_live_host(tmp_path):
    for node, free in enumerate([10, 40]):
        folder = tmp_path / f"sys/devices/system/node/node{node}/hugepages/hugepages-1048576kB"
        folder.mkdir(parents=True)
        (folder / "free_hugepages").write_text(f"{free}\n")
    settings = {"hugepages": "200G", "hugepage_size": "1G"}
    plan, known = plan_for(EPYC_7702, "kvm-host", **settings), edited(xmls("vcpus=8,memory=4G", **settings)[0])
    running = known._replace(running=True)

    def room(defined, retuned=None):
        return [
            size // GIB
            for size in pool_for(plan, defined, Host(str(tmp_path)), [retuned] if retuned else []).free_bytes[GIB]
        ]

    assert (room([]), room([known]), room([running]), room([running], known)) == ([10, 40], [6, 40], [10, 40], [14, 40])


def messages(plan, domains, kind, live=None):
    return {(f.guest, f.message) for f in audit.faults(plan, domains, live=live) if f.kind == kind}


@pytest.mark.parametrize(
    ("settings", "size", "words"),
    [
        ({}, 70, "140 GiB of ordinary memory, and the node has 128 GiB"),
        ({"hugepages": "100G"}, 30, "60 GiB of 2M huge pages, and the node has 50 GiB"),
    ],
)
def test_memory_that_does_not_add_up_on_a_node(settings, size, words):
    plan = plan_for(EPYC_7702, "kvm-host", **settings)
    pair = xmls("name=a,vcpus=8,memory=1G,node=0,count=2", **settings)
    large = [edited(xml, ">1048576<", f">{size << 20}<") for xml in pair]
    assert messages(plan, large, "memory") == {(n, f"the guests of node 0 need {words}") for n in ("a-1", "a-2")}
    assert messages(plan, [large[0], large[0], edited(pair[1])], "memory") == set()


def test_reserved_pages_are_neither_ordinary_memory_nor_pages_of_another_size():
    plan = plan_for(EPYC_7702, "kvm-host", hugepages="200G", hugepage_size="1G")
    ordinary, small_pages = xmls("name=a,vcpus=8,memory=30G")[0], xmls("name=a,vcpus=8,memory=1G,page-size=2M")[0]
    assert "30 GiB of ordinary memory, and the node has 28 GiB" in str(messages(plan, [edited(ordinary)], "memory"))
    assert "1 GiB of 2M huge pages, and the node has none" in str(messages(plan, [edited(small_pages)], "memory"))


def test_on_a_live_host_the_kernels_count_of_pages_decides(tmp_path):
    folder = tmp_path / "sys/devices/system/node/node0/hugepages/hugepages-1048576kB"
    folder.mkdir(parents=True)
    wanting = [edited(xmls("name=a,vcpus=8,memory=4G,page-size=1G")[0])]
    for pages, count in [(3, 1), (4, 0)]:
        (folder / "nr_hugepages").write_text(f"{pages}\n")
        assert len(messages(PLAN, wanting, "memory", Host(str(tmp_path)))) == count


CARDS = EPYC_7702._replace(
    devices=tuple(Device(f"0000:{bus}:00.0", "network", (), n.cpus) for bus, n in zip(("21", "c1"), EPYC_7702.nodes))
)


def with_cards(*specs):
    return [libvirt.new(g, True, None) for g in place(CARDS, *specs)]


def test_one_device_in_two_guests_and_a_device_far_from_its_guest():
    plan = plan_for(CARDS, "kvm-host")
    a, b = with_cards("name=a,vcpus=8,memory=1G,device=21:00.0", "name=b,vcpus=8,memory=1G,device=c1:00.0")
    assert audit.faults(plan, [edited(a), edited(a), edited(b)]) == []
    assert messages(plan, [edited(a), edited(b, "0xc1", "0x21")], "device") == {
        ("a", "'b' also has the device 0000:21:00.0, so only one of the two can run"),
        ("b", "'a' also has the device 0000:21:00.0, so only one of the two can run"),
        ("b", "the device 0000:21:00.0 is on node 0, where the guest has no vCPU"),
    }
    assert "0000:21:02.0 is on node 0" in str(
        messages(plan, [edited(b, "0xc1' slot='0x00", "0x21' slot='0x02")], "device")
    )
    assert "lacks the device 0000:55:00.0" in audit.unchecked(CARDS, [edited(b, "0xc1", "0x55")])[0]


def test_an_expander_bus_in_the_wrong_cell():
    (both,) = with_cards("name=a,vcpus=16,memory=1G,device=21:00.0,device=c1:00.0")
    plan = plan_for(CARDS, "kvm-host")
    assert audit.faults(plan, [edited(both)]) == []
    wrong = "the device 0000:c1:00.0 is on node 1, but its expander bus puts it in the guest's cell 0"
    assert messages(plan, [edited(both, "<node>1", "<node>0")], "device") == {("a", wrong)}
    assert messages(plan, [edited(both, "<node>1", "<node>2")], "stale")


def test_only_guests_that_are_both_marked_may_share():
    a, b = xmls("name=a,vcpus=4,memory=1G,mode=shared,packing=dense,count=2")
    assert edited(a).cpus == edited(b).cpus
    assert audit.faults(PLAN, [edited(a), edited(b)]) == []
    assert {name for name, _ in messages(PLAN, [edited(a), edited(b, " mode='shared'", "")], "overlap")} == {
        "a-1",
        "a-2",
    }


def test_a_neighbour_in_an_exclusive_l3():
    own, other = xmls("name=a,vcpus=2,memory=1G,packing=dense,count=2")
    assert audit.faults(PLAN, [edited(own), edited(other)]) == []
    found = messages(PLAN, [edited(own, "packing='dense'", "exclusive-l3='on'"), edited(other)], "overlap")
    assert found == {("a-1", "the guest should have its L3 to itself, but 'a-2' has CPUs 5,133")}


@pytest.mark.parametrize(
    ("added", "kind", "words"),
    [
        ("<vcpusched vcpus='0-1' scheduler='fifo' priority='1'/>", "realtime", "siblings of the real-time vCPUs 0-1"),
        ("<vcpusched vcpus='0-9' scheduler='batch'/>", "stale", "<vcpusched> names vCPUs"),
        ("<cachetune vcpus='4'><cache id='0' level='3' type='both' size='1024'/></cachetune>", "stale", "<cachetune>"),
    ],
)
def test_tuning_that_does_not_match_the_pins(added, kind, words):
    assert words in str(messages(PLAN, [edited(SMALL, "</cputune>", added + "</cputune>")], kind))


def test_real_time_vcpus_that_float():
    (xml,) = xmls("name=a,vcpus=4,memory=1G,mode=floating")
    fifo = edited(xml, "</cputune>", "<vcpusched vcpus='3' scheduler='rr' priority='1'/></cputune>")
    assert messages(PLAN, [fifo], "realtime") == {("a", "no CPU is kept for the real-time vCPU 3 alone")}


def test_one_core_in_each_ccx_is_split_though_the_shares_are_equal():
    (xml,) = xmls("name=a,vcpus=5,memory=1G,dies=off")
    thin = edited(xml)._replace(allowed=tuple(frozenset([cpu]) for cpu in range(4, 24, 4)), wishes=wishes.NONE)
    assert "spread over 5 CCXs, and would fit in 2" in str(messages(PLAN, [thin], "split-ccx"))
