"""The options that shape a guest beside its size, and the same as keys of --guest."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from machines import EPYC_7702, GENOA, M32, M32_TEXT, ROME, machine, plan_for
from test_vm_audit import CARDS
from test_vm_formats import qemu_options
from test_vm_libvirt import CAPABILITIES, accepted, retuned, vm
from test_vm_placement import NAPLES, NPS4, place, warnings
from test_vm_shapes import EPYC_9654
from tuned_epyc import cpulist
from tuned_epyc.cli import main
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Shape
from tuned_epyc.machine import hwloc
from tuned_epyc.units import GIB, MIB
from tuned_epyc.vm.formats import libvirt

SIZE = ("--vcpus", 12, "--memory", "4G")
ASKED = ["threads=1", "realtime=on", "node=1", "sev=sev", "page-size=1G", "dies=off", "exclusive-l3=on", "mode=shared"]


def defined(guests):
    return [libvirt_xml.parse(libvirt.new(g, True, None), "new") for g in guests]


@pytest.mark.parametrize("wish", [*ASKED, "packing=dense"])
def test_an_option_and_its_key_give_the_same_guests(wish):
    def guests(*arguments):
        return json.loads(vm(*arguments, "--format", "json").stdout)["guests"]

    spec = "vcpus=12,memory=4G,count=2"
    by_option = guests(*SIZE, "--count", 2, f"--{wish}")
    assert by_option == guests("--guest", f"{spec},{wish}") == guests("--guest", spec, f"--{wish}")
    assert by_option != guests("--guest", spec)


@pytest.mark.parametrize("wish", [wish for wish in ASKED if "sev" not in wish])
def test_a_wish_outlasts_libvirt_and_a_retune(tmp_path, wish):
    xml = accepted(vm(*SIZE, f"--{wish}", "--format", "libvirt").stdout)
    assert retuned(tmp_path, xml, "--diff").stdout == ""
    vm("--audit", "--domain", tmp_path / "in.xml")


def test_a_key_overrides_the_option_and_an_option_the_mark(tmp_path):
    done = vm("--threads", 1, "--guest", "vcpus=4,memory=1G,threads=2,exclusive_l3", "--format", "libvirt")
    assert "threads='2' exclusive-l3='on'/>" in done.stdout
    cleared = retuned(tmp_path, done.stdout, "--threads", "auto", "--exclusive-l3", "off").stdout
    assert "epyc:" not in accepted(cleared)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--threads 3", "threads: '3' is not a valid value"),
        ("--threads 2 --vcpus 3", "3 vCPUs cannot fill cores of 2 threads"),
        ("--threads 2 --topology 'pack:1 l3:4 core:4 pu:1'", "no SMT"),
        ("--threads 1 --vcpus 122", "every vCPU takes a whole core"),
        ("--node 2", "no node 2 with both CPUs and memory\nChoose from 0-1"),
        ("--node first", "names no NUMA node"),
        ("--node 1 --vcpus 122", "does not fit in node 1"),
        ("--page-size 4M", "Write 2M or 1G, or 4K"),
        ("--page-size 1G --set hugepages=16G", "0 GiB of 1G huge pages"),
        ("--dies 2", "dies: '2' is not a valid value"),
        ("--packing tight", "spread, dense"),
        ("--realtime --mode floating", "real-time vCPUs could keep each other off"),
        ("--realtime --mode shared", "real-time vCPUs could keep each other off"),
        ("--exclusive-l3 --mode shared", "cannot have an L3 of its own"),
        ("--mode shared --vcpus 122", "largest guest that would fit is --vcpus 120"),
        ("--exclusive-l3 --count 31 --vcpus 2", "only CCXs that are wholly free"),
    ],
)
def test_a_wish_that_cannot_be_met(arguments, cause):
    words = shlex.split(arguments)
    host = {"host": words.pop()} if "--topology" in words else {}
    size = ["--memory", "1G", *([] if "--vcpus" in words else ["--vcpus", 4])]
    done = vm(*size, *(word for word in words if word != "--topology"), status=2, **host)
    assert (done.stdout, cause in done.stderr) == ("", True), done.stderr


def test_one_thread_on_each_core_leaves_the_siblings_idle():
    (g,) = place(M32, "vcpus=4,memory=1G,threads=1")
    assert (g.pins, g.shape, cpulist.to_text(g.emulator)) == ((8, 10, 12, 14), Shape(1, 1, 4, 1), "0-7")
    assert warnings(M32, "vcpus=4,memory=1G,threads=1") == ""


def test_a_real_time_guest(tmp_path):
    done = vm("--vcpus", 4, "--memory", "1G", "--realtime", "--format", "libvirt", host=M32_TEXT)
    root = ElementTree.fromstring(accepted(done.stdout))
    assert [(s.get("vcpus"), s.get("scheduler")) for s in root.iter("vcpusched")] == [
        (str(n), "fifo") for n in range(4)
    ]
    assert [pin.get("cpuset") for pin in root.iter("vcpupin")] == ["8", "10", "12", "14"]
    assert None not in [root.find(path) for path in ("memoryBacking/locked", "features/pmu[@state='off']")]
    assert "Set guests = dedicated" in done.stderr
    assert "tick" not in vm("--vcpus", 4, "--memory", "1G", "--realtime", "--set", "guests=dedicated").stderr
    assert "vcpusched" not in retuned(tmp_path, done.stdout, "--realtime", "off", host=M32_TEXT).stdout
    script = vm("--vcpus", 4, "--memory", "1G", "--realtime", "--format", "qemu").stdout
    assert ("-overcommit", "mem-lock=on") in qemu_options(script)
    assert 'chrt -f -p 1 "$thread"' in script
    assert script.index("\nepyc-tune apply") > script.rindex("\npin ")


def test_nodes_limit_where_a_guest_goes():
    assert [cell.node for cell in place(NPS4, "vcpus=8,memory=1G,node=5")[0].cells] == [5]
    assert [cell.node for cell in place(NPS4, "vcpus=64,memory=1G,node=2+7")[0].cells] == [2, 7]
    assert "is not among the guest's nodes" in warnings(CARDS, "vcpus=8,memory=1G,node=0,device=c1:00.0")


def test_each_page_size_is_counted_apart(tmp_path):
    settings = {"hugepages": "200G", "hugepage_size": "1G"}
    huge, plain = place(EPYC_7702, "vcpus=8,memory=100G,node=0", "vcpus=8,memory=21G,node=0,page-size=4k", **settings)
    assert (huge.page_bytes, plain.page_bytes) == (GIB, None)
    with pytest.raises(UserError, match=r"node 0 has 120 CPUs and 21\.6 GiB"):
        place(EPYC_7702, "vcpus=8,memory=22G,node=0,page-size=4K", **settings)
    done = retuned(tmp_path, libvirt.new(huge, True, None), "--page-size", "4K")
    assert "hugepages" not in accepted(done.stdout)
    assert "the pages change from 1G to 4K. To keep them, give --page-size 1G." in done.stderr
    assert place(EPYC_7702, "vcpus=8,memory=1G,page-size=2M")[0].page_bytes == 2 * MIB


def test_no_later_guest_enters_an_exclusive_l3():
    own = place(M32, "name=own,vcpus=2,memory=1G,exclusive-l3")
    rest = "vcpus=2,memory=1G,packing=dense,count={}"
    assert min(cpu for g in place(M32, rest.format(8), defined=defined(own)) for cpu in g.cpus) == 16
    for specs, known in [([rest.format(9)], defined(own)), ([rest.format(9), "vcpus=2,memory=1G,exclusive-l3"], [])]:
        with pytest.raises(UserError, match="does not fit"):
            place(M32, *specs, defined=known)


@pytest.mark.parametrize(("packing", "used", "of_the_next"), [("spread", 22, 2), ("dense", 3, 1)])
@pytest.mark.parametrize("at_once", [True, False])
def test_dense_packing_leaves_whole_ccxs(packing, used, of_the_next, at_once):
    small = []
    for count in [22] if at_once else [1] * 22:
        spec = f"name=s{len(small)},vcpus=2,memory=1G,packing={packing},count={count}"
        small += defined(place(EPYC_9654, spec, defined=small))
    assert len(EPYC_9654.ccxs_in(cpulist.union(d.cpus for d in small))) == used
    assert len(EPYC_9654.ccxs_in(place(EPYC_9654, "vcpus=16,memory=1G", defined=small)[0].cpus)) == of_the_next


def test_shared_guests_overcommit_the_ccxs_that_pinned_guests_leave():
    specs = ("name=s,vcpus=6,memory=1G,mode=shared,count=4", "vcpus=8,memory=1G")
    *shared, pinned = place(M32, *specs)
    assert cpulist.to_text(pinned.cpus) == "8-15"
    assert [set(map(cpulist.to_text, g.allowed)) for g in shared] == [{"16-23"}] * 2 + [{"24-31"}] * 2
    assert "overcommitted, with 1.5 vCPUs for each CPU" in warnings(M32, *specs)
    known = defined([*shared[:3], pinned])
    assert cpulist.to_text(place(M32, "vcpus=6,memory=1G,mode=shared", defined=known)[0].cpus) == "24-31"
    with pytest.raises(UserError, match="does not fit"):
        place(M32, "vcpus=2,memory=1G", defined=known)


def test_a_shared_guest_that_is_larger_than_a_ccx_shares_a_node():
    (g,) = place(EPYC_7702, "vcpus=12,memory=1G,mode=shared")
    assert (set(map(cpulist.to_text, g.allowed)), g.shape) == ({"4-63,132-191"}, Shape(1, 1, 12, 1))
    assert "the vCPUs move over 15 CCXs" in warnings(EPYC_7702, "vcpus=12,memory=1G,mode=shared")


def test_memory_is_never_overcommitted():
    with pytest.raises(UserError, match="does not fit"):
        place(EPYC_7702, "vcpus=2,memory=70G,mode=shared,count=3")


def test_guests_of_one_command_differ_in_sev(tmp_path):
    (tmp_path / "caps.xml").write_text(CAPABILITIES)
    specs = [word for mode in ("off", "sev", "sev-snp") for word in ("--guest", f"vcpus=2,memory=1G,sev={mode}")]
    done = vm(*specs, "--set", "sev=sev-es", "--domcapabilities", tmp_path / "caps.xml", "--format", "libvirt")
    assert re.findall(r"<name>|<policy>\w+", done.stdout) == [
        *["<name>"] * 2,
        "<policy>0x0003",
        "<name>",
        "<policy>0x00030000",
    ]
    assert "'guest-3': the host needs sev = snp" in done.stderr


def test_snp_memory_is_ordinary_and_may_not_be_bound():
    done = vm(*SIZE, "--set", "sev=snp", "--set", "hugepages=16G", "--format", "json")
    assert json.loads(done.stdout)["guests"][0]["hugepage_bytes"] is None
    assert "cannot come from huge pages" in done.stderr
    assert "can be bound only from Linux 6.19" in done.stderr


@pytest.mark.parametrize("form", ["text", "json", "libvirt", "qemu", "proxmox", "nova", "xen"])
def test_every_format_refuses_snp_on_rome(form, monkeypatch, capsys):
    monkeypatch.setattr(hwloc, "load", lambda source: machine(processor=ROME))
    assert main.main(["vm", *map(str, SIZE), "--topology", M32_TEXT, "--set", "sev=snp", "--format", form]) == 2
    assert "Rome processors cannot run sev = snp" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("processor", "mode", "lacks"),
    [
        (ROME, "snp", True),
        (ROME, "sev-es", False),
        (NAPLES, "sev-es", True),
        (NAPLES, "sev", False),
        (GENOA, "snp", False),
    ],
)
def test_the_plan_warns_of_a_mode_that_the_processor_lacks(processor, mode, lacks):
    said = " ".join(plan_for(machine(processor=processor), "kvm-host", sev=mode).warnings)
    assert ("No such guest will start" in said) == lacks


@pytest.mark.parametrize(("address", "node"), [("c1:02.3", 1), ("0000:c2:00.0", 1), ("21:00.1", 0)])
def test_a_virtual_function_is_as_near_as_its_parent(address, node):
    spec = f"vcpus=2,memory=1G,device={address}"
    assert place(CARDS, spec)[0].cells[0].node == node
    assert f"taken for a virtual function on node {node}" in warnings(CARDS, spec)


def test_a_shared_guest_that_takes_the_last_free_core_is_told_and_passes_the_audit(tmp_path):
    host = ("--set", "housekeeping=none")
    done = vm("--vcpus", 20, "--memory", "1G", "--mode", "shared", "--format", "libvirt", *host, host=M32_TEXT)
    assert "no core is left for a pinned guest" in done.stderr
    assert "no core is left" not in warnings(M32, "vcpus=2,memory=1G,mode=shared,count=2")
    (tmp_path / "all.xml").write_text(done.stdout)
    vm("--audit", "--domain", tmp_path / "all.xml", *host, host=M32_TEXT)
