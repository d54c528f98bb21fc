"""The sockets, dies and buses that a guest sees, on sizes that are no multiple of a CCX."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from machines import EPYC_7702, GENOA, M32, M32_TEXT, ROOT, machine, plan_for
from test_vm_audit import CARDS
from test_vm_formats import qemu_options
from test_vm_libvirt import accepted, vm
from test_vm_placement import NPS4, place, warnings
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Shape
from tuned_epyc.machine.model import Device
from tuned_epyc.vm import audit
from tuned_epyc.vm.formats import libvirt, libvirt_changes, qemu

EPYC_9654 = machine(sockets=2, ccxs=12, cores=8, processor=GENOA)


@pytest.mark.parametrize(
    ("host", "vcpus", "shape", "said"),
    [
        (EPYC_7702, 12, Shape(1, 2, 3, 2), ""),
        (EPYC_7702, 20, Shape(1, 5, 2, 2), "fewer CCXs, so the guest takes 5, with 2 cores in each. Use 16 or 24."),
        (EPYC_7702, 5, Shape(1, 1, 5, 1), "CCXs, so the guest sees 1 L3 cache, though it has 2. Use 8."),
        (M32, 10, Shape(1, 1, 5, 2), "CCXs, so the guest sees 1 L3 cache, though it has 2. Use 8 or 16."),
        (EPYC_9654, 40, Shape(1, 4, 5, 2), "fewer CCXs, so the guest takes 4, with 5 cores in each. Use 32 or 48."),
        (
            EPYC_9654,
            100,
            Shape(1, 10, 5, 2),
            "fewer CCXs, so the guest takes 10, with 5 cores in each. Use 96 or 112.",
        ),
        (EPYC_9654, 182, Shape(1, 13, 7, 2), "sockets, so the guest sees one, though it has 2. Use 176 or 192."),
        (EPYC_9654, 188, Shape(2, 1, 47, 2), "CCXs, so the guest sees 2 L3 caches, though it has 12. Use 176 or 192."),
        (EPYC_9654, 212, Shape(2, 1, 53, 2), "CCXs, so the guest sees 2 L3 caches, though it has 14. Use 192 or 224."),
        (NPS4, 52, Shape(1, 2, 13, 2), "CCXs, so the guest sees 2 L3 caches, though it has 8. Use 48 or 64."),
    ],
)
def test_what_a_guest_sees_and_is_told(host, vcpus, shape, said):
    spec = f"name=g,vcpus={vcpus},memory=4G"
    assert place(host, spec)[0].shape == shape
    found = re.findall(r"do not divide evenly over (.*?\..*?\.)", warnings(host, spec))
    assert found == ([said] if said else [])


def test_with_no_whole_ccx_free_no_size_is_offered():
    assert "Leave whole CCXs free for it." in warnings(M32, "vcpus=14,memory=1G", housekeeping="0-1,8-9,16-17,24-25")


def test_further_ccxs_are_taken_only_if_they_are_empty():
    host = machine(ccxs=5, cores=8, processor=GENOA)
    alone, crowded = place(host, "vcpus=40,memory=1G")[0], place(host, "vcpus=40,memory=1G", "vcpus=2,memory=1G")[0]
    dense = place(host, "vcpus=40,memory=1G,packing=dense")[0]
    assert [len(host.ccxs_in(g.cpus)) for g in (alone, crowded, dense)] == [4, 3, 3]
    assert (alone.shape.dies, crowded.shape.dies, dense.shape.dies) == (4, 1, 1)


def test_an_l3_that_spans_nodes_and_sockets_is_one_die():
    assert place(NPS4._replace(ccxs=(NPS4.online,)), "vcpus=192,memory=8G")[0].shape == Shape(1, 1, 96, 2)


@pytest.mark.parametrize("taken", [2, 16])
def test_the_largest_guest_that_is_offered_has_true_sockets_and_dies(taken):
    defined = [
        libvirt_xml.parse(libvirt.new(g, True, None), "new") for g in place(EPYC_9654, f"vcpus={taken},memory=1G")
    ]
    with pytest.raises(UserError) as refusal:
        place(EPYC_9654, "vcpus=400,memory=1G", defined=defined)
    assert "The largest guest that would fit is --vcpus 320 " in refusal.value.fix
    assert place(EPYC_9654, "vcpus=320,memory=1G", defined=defined)[0].shape == Shape(2, 10, 8, 2)


@pytest.mark.parametrize("vcpus", [100, 182])
def test_the_audit_accepts_what_release_1_3_0_wrote(vcpus):
    """That release filled CCXs in steps of the largest common divisor, and made each step a die or a socket."""
    old = libvirt_xml.parse(Path(ROOT, f"tests/unit/data/guest-of-{vcpus}-1.3.0.xml").read_text(), "1.3.0")
    assert old.shape.sockets * old.shape.dies > len(EPYC_9654.ccxs_in(old.cpus))
    assert audit.faults(plan_for(EPYC_9654, "kvm-host"), [old]) == []


@pytest.mark.parametrize(("vcpus", "is_told"), [(4, True), (12, True), (16, False)])
def test_an_emulated_l3_is_told(vcpus, is_told):
    said = vm("--vcpus", vcpus, "--memory", "1G", "--format", "libvirt", host=M32_TEXT).stderr
    assert ("the L3 is emulated, so the guest sees QEMU's size" in said) == is_told


BOTH = "name=g,vcpus=16,memory=2G,device=21:00.0,device=c1:00.0,device=c1:00.1"
CELLS = (("0000:21:00.0", 0), ("0000:c1:00.0", 1), ("0000:c1:00.1", 1))


def test_devices_on_two_nodes_get_a_cell_and_an_expander_bus_each():
    (g,) = place(CARDS, BOTH)
    xml = accepted(libvirt.new(g, True, None))
    assert libvirt_xml.parse(xml, "libvirt").device_cells == CELLS
    assert [bus.get("busNr") for bus in ElementTree.fromstring(xml).findall(".//target[@busNr]")] == ["254", "252"]
    assert re.findall(r"function='0x(\d)'( multi)?.*\n *</hostdev>", xml) == [("0", ""), ("0", " multi"), ("1", "")]
    assert libvirt.retune(xml, g, True, None) == xml
    assert libvirt.retune(xml.replace("<node>1", "<node>0"), g, True, None) == xml
    assert [value for option, value in qemu_options(qemu.script(g, True, None)) if option == "-device"][3:] == [
        "pxb-pcie,id=expander1,bus=pcie.0,bus_nr=252,numa_node=1",
        "pcie-root-port,id=port253,bus=expander1,chassis=253",
        "vfio-pci,host=0000:c1:00.0,bus=port253,addr=0.0,multifunction=on",
        "vfio-pci,host=0000:c1:00.1,bus=port253,addr=0.1,multifunction=on",
    ]


def test_a_guest_that_moves_to_one_node_keeps_its_buses_but_not_their_cells():
    old, (g,) = libvirt.new(place(CARDS, BOTH)[0], True, None), place(CARDS, BOTH + ",node=1")
    new = libvirt_xml.parse(accepted(libvirt.retune(old, g, True, None)), "libvirt")
    assert (new.device_cells, audit.faults(plan_for(CARDS, "kvm-host"), [new])) == ((), [])
    assert re.findall(r"index (\d) loses its <node>", " ".join(libvirt_changes.warnings(g, old))) == ["1", "3"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [("vcpus=2", "too few cores"), ("vcpus=8,mode=shared", "stays in one node"), ("vcpus=6", "Use 4 or 8.")],
)
def test_a_small_guest_with_devices_on_two_nodes(keys, words):
    assert words in warnings(CARDS, keys + ",memory=1G,device=21:00.0,device=c1:00.0")


def test_a_guest_has_a_cell_at_each_device_though_other_nodes_are_nearer_to_most():
    cards = [Device(f"0000:{bus}:00.0", "gpu", (), NPS4.nodes[n].cpus) for bus, n in (("11", 1), ("12", 1), ("f1", 7))]
    (g,) = place(NPS4._replace(devices=tuple(cards)), "vcpus=16,memory=2G,device=11:00.0,device=12:00.0,device=f1:00.0")
    assert [cell.node for cell in g.cells] == [1, 7]


@pytest.mark.parametrize(
    ("kind", "cells", "words"), [("q35", CELLS, "addresses in the guest change"), ("pc", (), "only the q35")]
)
def test_a_retune_moves_devices_behind_expander_buses_and_says_so(kind, cells, words):
    (g,) = place(CARDS, BOTH)
    plain = libvirt.new(place(CARDS, BOTH + ",node=0")[0], True, None).replace("q35", kind)
    old = plain.replace("</source>", "</source><address type='pci' bus='0x05' slot='0x01'/>", 1)
    assert libvirt_xml.parse(accepted(libvirt.retune(old, g, True, None)), "libvirt").device_cells == cells
    assert words in " ".join(libvirt_changes.warnings(g, old))
