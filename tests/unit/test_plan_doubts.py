"""Generations, and topologies that cannot be true."""

import json

import pytest

from machines import M32, epyc_tune, machine, plan_for
from planner import lstopo, planned, refused, snapshot, warned
from tuned_epyc.machine import generations, hwloc, stored
from tuned_epyc.machine.model import Processor
from tuned_epyc.planning.warnings import about_topology


def epyc(family, model):
    return Processor("AMD EPYC", family, model)


@pytest.mark.parametrize(
    "family, model, most",
    [(0x17, 1, 4), (0x17, 0x31, 4), (0x19, 1, 8), (0x19, 0x11, 8), (0x19, 0xA0, 8), (0x1A, 2, 8), (0x1A, 0x11, 16)],
)
def test_each_generation_has_its_own_limit(family, model, most):
    fits, over = (plan_for(machine(cores=n, processor=epyc(family, model)), "hpc") for n in (most, most + 1))
    assert fits.warnings == ()
    assert warned(over.warnings, f"{most + 1} cores", f"at most {most}", "ccx_map")


@pytest.mark.parametrize("processor", [epyc(0x1A, 0x50), epyc(0x1B, 1), epyc(None, None)])
def test_no_limit_is_assumed_where_none_is_known(processor):
    assert plan_for(machine(cores=32, processor=processor), "hpc").warnings == ()


@pytest.mark.parametrize("name", ["AMD EPYC 9999", "QEMU Virtual CPU version 2.5+", "", "Intel(R) Xeon(R) 8480+"])
def test_an_l3_of_over_32_cores_is_doubted_on_any_processor_but_intels(name):
    found = about_topology(machine(cores=33, processor=Processor(name, 0x1B, 1)))
    assert warned(found, "33 cores appear to share an L3", "ccx_map") == ("Intel" not in name)


def test_zen_6_has_the_kernels_models():
    known = {model: generations.generation(epyc(0x1A, model)) for model in range(256)}
    found = [model for model, generation in known.items() if generation and generation.name == "Zen 6"]
    assert found == [*range(0x50, 0x60), *range(0x80, 0xB0), *range(0xC0, 0xD0), *range(0xD8, 0xF0)]
    parts = [Processor("AMD EPYC 8000", 0x1A, model) for model in (0x50, 0x90, 0x58)]
    assert list(map(generations.memory_channels, parts)) == [16, 8, 0]


@pytest.mark.parametrize("shape, noun", [({"sockets": 2}, "sockets"), ({"nodes": 2}, "NUMA nodes")])
def test_an_l3_lies_in_one_socket_and_one_node(shape, noun):
    real = machine(ccxs=1, cores=2, threads=1, **shape)
    assert about_topology(real) == ()
    assert warned(about_topology(real._replace(ccxs=(real.online,))), "CPUs 0-3", f"across {noun}", "ccx_map")


def test_a_capture_of_a_milan_guest_with_one_l3(tmp_path):
    facts = {"CPUModel": "AMD EPYC-Milan Processor", "CPUFamilyNumber": 25, "CPUModelNumber": 1}
    info = "".join(f'<info name="{name}" value="{value}"/>' for name, value in facts.items())
    head, package, rest = lstopo("pack:1 l3:1 core:16 pu:2").partition('<object type="Package"')
    capture = tmp_path / "guest.xml"
    capture.write_text(head + package + rest.replace(">", ">" + info, 1))
    assert warned(planned(topology=capture)["warnings"], "16 cores", "Milan has at most 8", "ccx_map")
    assert "ccx_map" in epyc_tune("topology", "--topology", capture).stderr
    assert planned("--set", "ccx_map=0-15;16-31", topology=capture)["warnings"] == []


@pytest.mark.parametrize(
    "word, name", [("milan", "Milan"), ("Siena", "Bergamo or Siena"), ("turin-dense", "Turin dense"), ("zen6", "Zen 6")]
)
def test_a_description_names_its_processor(word, name):
    plain = hwloc.load("pack:1 l3:2 core:2 pu:2")
    for description in (f"processor={word} pack:1 l3:2 core:2 pu:2", f"pack:1 l3:2 core:2 pu:2 processor={word}"):
        named = hwloc.load(description)
        assert generations.generation(named.processor).name == name
        assert named._replace(processor=Processor()) == plain


def test_a_described_processor_is_judged_and_an_unknown_one_refused():
    assert warned(planned(topology="processor=milan pack:1 l3:1 core:16 pu:2")["warnings"], "Milan", "ccx_map")
    assert "milan, trento" in refused(topology="processor=milano pack:1 core:2 pu:2")


def test_what_hwloc_complains_of_is_passed_on(tmp_path):
    """The middle L3 lies across the two sockets, so hwloc drops it."""
    real = machine(sockets=2, ccxs=1, cores=4, threads=1)
    folder = snapshot(tmp_path, real._replace(ccxs=tuple(map(frozenset, ([0, 1], [2, 3, 4, 5], [6, 7])))))
    plan = planned(topology=folder, profile="hpc")
    (warning,) = plan["warnings"]
    assert warned([warning], "hwloc complains", "L3", "without inclusion", "ccx_map")
    assert not any(noise in warning for noise in ("*", "\n", "FAQ"))
    assert stored.from_json(plan["topology"]).complaints == hwloc.load(str(folder)).complaints != ()
    shown = epyc_tune("topology", "--topology", folder, "--format", "json")
    assert (json.loads(shown.stdout), shown.stderr) == (plan["topology"], f"warning: {warning}\n")
    mapped = planned("--set", "ccx_map=0-3;4-7", topology=folder, profile="hpc")["warnings"]
    assert warned(mapped, "hwloc complains")
    assert not warned(mapped, "ccx_map")


def test_a_complaint_about_a_capture_is_passed_on(tmp_path):
    lines = lstopo("pack:1 core:1 pu:2").splitlines()
    first, second = (number for number, line in enumerate(lines) if 'type="PU"' in line)
    lines[first], lines[second] = lines[second], lines[first]
    capture = tmp_path / "machine.xml"
    capture.write_text("\n".join(lines) + "\n")
    assert warned(planned(topology=capture, profile="hpc")["warnings"], "hwloc complains", "out-of-order")


def test_plain_and_framed_complaints_each_take_one_line():
    stderr = "Ignoring a device.\n*****\n* Bad\n*\n* cache.\n*****\nIgnoring a device.\nIgnoring a node."
    assert hwloc.warnings_in(stderr) == ("Ignoring a device.", "Bad cache.", "Ignoring a node.")


def test_a_topology_that_was_stored_without_complaints_still_opens():
    data = stored.to_json(M32)
    del data["complaints"]
    assert stored.from_json(data) == M32
