"""Each kind of audit fault, made by editing a sound domain, and the memory that defined guests leave free."""

import pytest

from machines import EPYC_7702, plan_for
from test_vm_placement import place
from tuned_epyc.host.system import Host
from tuned_epyc.units import GIB
from tuned_epyc.vm import audit, domain, memory, supply
from tuned_epyc.vm.formats import libvirt

PLAN = plan_for(EPYC_7702, "kvm-host")


def xmls(*specs, **settings):
    return [libvirt.new(g, True, None) for g in place(EPYC_7702, *specs, **settings)]


def edited(xml, *changes):
    for old, new in zip(changes[::2], changes[1::2]):
        assert old in xml
        xml = xml.replace(old, new)
    return domain.parse(xml, "test")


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
    pool = supply.pool_for(plan_for(EPYC_7702, "kvm-host", **settings), [bare], None)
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
        return [size // GIB for size in supply.pool_for(plan, defined, Host(str(tmp_path)), retuned).free_bytes[GIB]]

    assert (room([]), room([known]), room([running]), room([running], known)) == ([10, 40], [6, 40], [10, 40], [14, 40])
