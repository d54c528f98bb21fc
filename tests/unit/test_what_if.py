"""Machines that are made up: by --as, and by a description in words."""

import json
import random
import re
import shutil

import pytest

from gpu_cases import H200, capture
from machines import EPYC_7702, GENOA, epyc_tune, machine, without
from tuned_epyc.errors import UserError
from tuned_epyc.machine import hwloc, stored, what_if
from tuned_epyc.machine.model import Processor
from tuned_epyc.units import GIB

SMALL = "processor=genoa sockets=2 ccxs=4 cores=4 memory=256G"


def shape(topology):
    nodes = [(node.id, node.cpus, node.memory) for node in topology.nodes]
    return topology.sockets, topology.ccxs, topology.cores, topology.logical_order, topology.offline, nodes


def genoa(**counts):
    return machine(sockets=2, cores=8, processor=GENOA, **counts)


@pytest.mark.parametrize(
    "text",
    [
        "processor=genoa sockets=2 ccxs=12 cores=8 memory=1.5T",
        " Processor = Genoa, sockets=2, CCXs=12, cores=8, memory=1536 GiB\n",
    ],
)
def test_a_description_is_numbered_as_linux_numbers_a_server(text):
    assert shape(hwloc.load(text)) == shape(genoa(ccxs=12, memory=768 * GIB))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("nps=4", {"nodes": 4, "ccxs": 2, "memory": 16 * GIB}),
        ("smt=off", {"ccxs": 8, "threads": 1}),
        ("nps=4,smt=off,l3-as-numa=on", {"nodes": 8, "ccxs": 1, "threads": 1, "memory": 8 * GIB}),
        ("NPS=2 l3_as_numa=Disabled", {"nodes": 2, "ccxs": 4, "memory": 32 * GIB}),
    ],
)
def test_settings_give_the_machine_that_has_them(settings, expected):
    assert shape(what_if.under(genoa(ccxs=8), settings)) == shape(genoa(**expected))


def test_smt_comes_back_for_a_machine_that_booted_with_nosmt():
    assert shape(what_if.under(without(EPYC_7702, range(128, 256)), "smt=on")) == shape(EPYC_7702)


def test_any_settings_can_be_taken_back_and_the_result_can_be_stored():
    rng, start = random.Random(4), hwloc.load("processor=rome sockets=2 ccxs=16 cores=3 memory=512G")
    for _ in range(30):
        switches = f"smt={rng.choice(['on', 'off'])},l3-as-numa={rng.choice(['on', 'off'])}"
        other = what_if.under(start, f"nps={rng.choice('0124')},{switches}")
        assert stored.from_json(stored.to_json(other)) == other
        assert what_if.under(other, "nps=1,smt=on,l3-as-numa=off") == start


@pytest.mark.parametrize(
    ("topology", "settings", "message"),
    [
        (genoa(ccxs=6), "nps=4", "6 dies cannot have NPS4"),
        (machine(ccxs=4), "nps=4", "2 dies cannot have NPS4"),
        (machine(), "nps=0", "joins two sockets"),
        (machine(), "nps=3", "nps cannot be"),
        (machine(), "smt", "Write smt=VALUE"),
        (machine(), "", "not a setting"),
        (machine(), "smt=on,smt=off", "given twice"),
        (genoa(nodes=8, ccxs=1), "l3-as-numa=off", "Give nps too"),
        (machine(processor=Processor("AMD EPYC 7601", 0x17, 1)), "nps=1", "Naples has no setting"),
        (machine(processor=Processor("Intel(R) Xeon(R) Gold", 6, 85)), "smt=off", "EPYC's settings"),
    ],
)
def test_a_setting_that_the_part_cannot_have_is_refused(topology, settings, message):
    with pytest.raises(UserError, match=message):
        what_if.under(topology, settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("9654", "does not describe a machine"),
        ("2x EPYC 9654", "does not describe a machine"),
        ("2 7702", "does not describe a machine"),
        ("processor=siena sockets=2 ccxs=8 cores=8", "Siena cannot have"),
        ("processor=naples ccxs=4 cores=4", "a multiple of 8"),
        ("processor=genoa cores=8", "ccxs is missing"),
        ("processor=genoa ccxs=12 cores=96", "cores in a CCX"),
        ("processor=milan ccxs=12 cores=8", "from 1 to 8"),
        ("sockets=4 ccxs=2 cores=8", "from 1 to 2"),
        ("ccxs=2 cores=8 socket=2", "sockets"),
    ],
)
def test_a_description_of_no_epyc_is_refused(text, message):
    done = epyc_tune("topology", "--topology", text)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.parametrize("command", ["topology", "plan", "status", "pin", "vm --vcpus 4 --memory 8G"])
@pytest.mark.parametrize("source", [[SMALL], ["pack:2 [numa(memory=64GiB)] l3:4 core:4 pu:2", "--as", "nps=2"]])
def test_every_result_says_that_it_is_made_up(command, source):
    done = epyc_tune(*command.split(), "--topology", *source, "--format", "json")
    data = json.loads(done.stdout)
    assert data.get("topology", data)["made_up"] is True
    assert done.stderr.count("This machine is made up") == 1


@pytest.mark.parametrize(
    "command",
    [
        *(f"vm --vcpus 4 --memory 8G --format {form}" for form in ("libvirt", "qemu", "proxmox", "xen", "nova")),
        *(f"plan --profile lowlatency --set isolation=dynamic --format {form}" for form in ("kubelet", "openshift")),
        *(f"pin --format {form}" for form in ("slurm", "omp", "rankfile")),
    ],
)
def test_a_file_says_so_too_in_a_comment(command):
    text = epyc_tune(*command.split(), "--topology", SMALL).stdout
    assert re.match(r"(#!/bin/sh\n)?(#|<!--) This machine is made up", text) and "\n#!" not in text


@pytest.mark.parametrize("source", [SMALL, "pack:2 l3:4 core:4 pu:2"])
@pytest.mark.parametrize("command", ["pin --exec -- true", "vm --all --apply", "vm --all --undo"])
def test_nothing_is_started_or_applied(command, source):
    name, *rest = command.split()
    done = epyc_tune(name, "--topology", source, *rest)
    assert (done.returncode, done.stdout) == (2, "") and "cannot act on a machine that is made up" in done.stderr


def test_this_machine_is_planned_offline_under_other_settings(tmp_path):
    lstopo = tmp_path / "lstopo-no-graphics"
    lstopo.write_text(f'#!/bin/sh\nexec {shutil.which(lstopo.name)} -i "pack:1 l3:4 core:2 pu:2" "$@"\n')
    lstopo.chmod(0o755)
    done = epyc_tune("topology", "--as", "smt=off", "--as", "nps=2", "--format", "json", env={"PATH": tmp_path})
    assert [node["cpus"] for node in json.loads(done.stdout)["nodes"]] == ["0-3", "4-7"], done.stderr


def test_a_device_whose_new_node_is_not_known_is_near_all_that_it_may_be_on(tmp_path):
    path = capture(tmp_path, "pack:2 [numa] l3:4 core:2 pu:2", (1, 1, H200))
    done = epyc_tune("topology", "--topology", path, "--as", "nps=4,smt=off", "--format", "json")
    assert [device["cpus"] for device in json.loads(done.stdout)["devices"]] == ["8-15"]
    assert "which new node each device is on" in done.stderr
