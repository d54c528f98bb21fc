"""Machines as real hwloc reads them: descriptions, captures and sysfs snapshots."""

import json
import os
import re

import pytest

from machines import EPYC_7702, EPYC_7702_TEXT, M32, M32_TEXT, epyc_tune, machine, plan_for, without
from planner import lstopo, planned, refusal, refused, snapshot, split, warned
from tuned_epyc import process
from tuned_epyc.cpulist import parse, to_text
from tuned_epyc.machine import hwloc, hwloc_xml

LEVELS = ("sockets", "ccxs", "cores", "nodes", "logical_order", "offline")


def shape(topology):
    return [getattr(topology, level) for level in LEVELS]


def test_a_description_and_its_capture_give_the_machine(tmp_path):
    capture = tmp_path / "machine.xml"
    capture.write_bytes(b"\xef\xbb\xbf" + lstopo(EPYC_7702_TEXT).replace("\n", "\r\n").encode())
    assert shape(hwloc.load(EPYC_7702_TEXT)) == shape(hwloc.load(str(capture))) == shape(EPYC_7702)


def test_a_capture_can_come_through_a_pipe():
    done = epyc_tune("topology", "--topology", "/dev/stdin", "--format", "json", input=lstopo(M32_TEXT))
    assert json.loads(done.stdout)["ccxs"] == ["0-7", "8-15", "16-23", "24-31"]


def test_a_snapshot_gives_the_machine_and_nothing_of_this_one(tmp_path):
    wanted = machine(sockets=2, ccxs=2, cores=3, numbering="alternate")
    found = hwloc.load(str(snapshot(tmp_path, wanted)))
    assert shape(found) == shape(wanted)
    assert (found.devices, found.irqs, found.processor.name) == ((), None, "")


def test_this_machine_is_whole_even_from_one_cpu():
    mine = {min(os.sched_getaffinity(0))}
    done = epyc_tune("topology", "--format", "json", preexec_fn=lambda: os.sched_setaffinity(0, mine))
    assert len(parse(json.loads(done.stdout)["online"])) == os.sysconf("SC_NPROCESSORS_ONLN")


def live_export(monkeypatch, source):
    """Runs the real lstopo with the options for the live machine, but makes it read `source`."""
    run = process.run
    monkeypatch.setattr(process, "run", lambda words, *rest, **named: run([*words, "-i", str(source)], *rest, **named))
    return hwloc.run().out


def test_reading_this_machine_does_not_rank_its_cpus(tmp_path, monkeypatch):
    for folder in (snapshot(tmp_path, M32) / "sys/devices/system/cpu").glob("cpu[0-9]*"):
        (folder / "cpufreq").mkdir()
        (folder / "cpufreq/cpuinfo_max_freq").write_text("3000000\n")
    assert "<cpukind" in hwloc.run(str(tmp_path)).out
    version = [int(part) for part in re.findall(r"\d+", process.run(["lstopo-no-graphics", "--version"]).out)]
    assert ("<cpukind" in live_export(monkeypatch, tmp_path)) == (version < [2, 8])


def test_this_machine_is_whole_even_from_a_cpuset(tmp_path, monkeypatch):
    confined, changes = re.subn(r'allowed_cpuset="\w+"', 'allowed_cpuset="0x000000ff"', lstopo(M32_TEXT))
    (tmp_path / "machine.xml").write_text(confined)
    assert (changes, hwloc_xml.parse(live_export(monkeypatch, tmp_path / "machine.xml")).online) == (1, M32.online)


def test_binary_sizes_reach_hwloc_as_bytes(monkeypatch):
    """The hwloc of RHEL 8, RHEL 9 and Debian 11 refuses GiB."""
    run, commands = process.run, []
    monkeypatch.setattr(process, "run", lambda words, *a, **named: commands.append(words) or run(words, *a, **named))
    found = hwloc.load("pack:1 [numa(memory=128GiB)] l3:2(size=32mib) core:2 pu:2")
    assert (found.nodes[0].memory, found.l3_bytes) == (128 << 30, 32 << 20)
    assert "pack:1 [numa(memory=137438953472)] l3:2(size=33554432) core:2 pu:2" in commands[0]


def test_without_an_l3_a_socket_is_a_ccx():
    assert planned(topology="pack:2 core:20 pu:1")["housekeeping"] == "0-1,20-21"


@pytest.mark.parametrize("offline, isolated", [("9", "8,10-31"), ("16-31", "8-15")])
def test_offline_cpus_are_still_isolated_at_the_next_boot(tmp_path, offline, isolated):
    plan = planned(topology=snapshot(tmp_path, without(M32, parse(offline))))
    assert (plan["housekeeping"], plan["isolated"]) == ("0-7", isolated)
    assert plan["boot_args"] == list(plan_for(M32).boot_args)
    assert warned(plan["warnings"], offline, "offline")


@pytest.fixture(params=["dropped", "kept"])
def half_fitted(request, tmp_path):
    """Four nodes, with memory on 1 and 2 only. Whether hwloc shows 0 and 3 depends on its version and input."""
    whole = machine(nodes=4, ccxs=2, cores=3)
    if request.param == "kept":
        nodes = tuple(node if node.id in (1, 2) else node._replace(memory=0) for node in whole.nodes)
        return hwloc.load(str(snapshot(tmp_path, whole._replace(nodes=nodes))))
    description = "pack:1 group:4 [numa(memory=68719476736)] l3:2 core:3 pu:2(indexes=2*24:1*2)"
    node = r'<object type="NUMANode" os_index="[03]".*?</object>'
    xml, removed = re.subn(node, "", lstopo(description), flags=re.DOTALL)
    assert removed == 2
    capture = tmp_path / "machine.xml"
    capture.write_text(xml)
    return hwloc.load(str(capture))


def test_nodes_without_memory(half_fitted):
    plan = plan_for(half_fitted, hugepages="101")
    assert split(plan)[0] == "0-2,24-26"
    assert plan.hugepages.pages == ((1, 51), (2, 50))
    assert warned(plan.warnings, "0-5,18-29,42-47 have no local memory")
    per_node = plan_for(half_fitted, housekeeping="ccx-per-node")
    assert split(per_node)[0] == "0-2,6-8,12-14,18-20,24-26,30-32,36-38,42-44"
    assert to_text(per_node.housekeeping | per_node.isolated) == "0-47"
    assert "Use nodes 1, 2" in refusal(half_fitted, hugepages="node0:8")


def test_movable_irqs_leave_out_nvme_queues(tmp_path):
    for device, irqs in (("0000:01:00.0", range(30, 35)), ("0000:02:00.0", range(40, 72))):
        for irq in irqs:
            (tmp_path / "sys/bus/pci/devices" / device / "msi_irqs" / str(irq)).mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices/0000:02:00.0/nvme").mkdir()
    assert hwloc.movable_irqs(str(tmp_path)) == 5


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda xml: xml[: len(xml) // 2], "is cut off"),
        (lambda xml: "", "is empty"),
        (lambda xml: "Architecture: x86_64\n", "not valid hwloc XML"),
        (lambda xml: xml.replace('<topology version="2.0"', '<topology version="9.0"'), "--export-xml-flags v2"),
    ],
    ids=["cut off", "empty", "lscpu", "newer"],
)
def test_a_damaged_capture_is_refused(tmp_path, damage, message):
    capture = tmp_path / "machine.xml"
    capture.write_text(damage(lstopo(M32_TEXT)))
    assert message in refused(topology=capture)


def test_sources_that_are_no_machine(tmp_path):
    assert "does not exist" in refused(topology=tmp_path / "machine.xml")
    assert "not a sysfs snapshot" in refused(topology=tmp_path)
    assert "hwloc cannot read" in refused(topology="pack:2 sausage:4")


def test_without_hwloc_the_package_is_named(tmp_path):
    assert "apt install hwloc-nox" in refused(env={"PATH": str(tmp_path)})


def test_one_core_cannot_be_split_but_can_be_tuned():
    assert "only one core" in refused(topology="pack:1 core:1 pu:2")
    assert planned(topology="pack:1 core:1 pu:2", profile="hpc")["isolated"] == ""


def test_size_limits(tmp_path):
    huge = tmp_path / "huge.xml"
    with huge.open("wb") as stream:
        stream.truncate(64 * 2**20 + 1)
    assert "limit of 64 MB" in refused(topology=huge)
    assert "limit of 16,383" in refused(topology="pack:1000 core:1000 pu:1000", timeout=60)
    assert "limit of 16,383" in refused(topology="pack:1 core:2 pu:1(indexes=0,16384)")
    assert hwloc_xml.parse(lstopo("pack:1 core:2 pu:1(indexes=0,16383)")).online == {0, 16383}


def test_a_misspelled_profile():
    assert "Did you mean 'epyc-lowlatency'?" in refused(profile="low-latency")
