"""Every hwloc capture in the folder $EPYC_TOPOLOGIES, judged by hwloc-calc and not by our own parser."""

import glob
import os
import re
import subprocess
from pathlib import Path

import pytest

from gpu_cases import check_gpu_layout
from guest_life import Hypervisor, check_random_life
from machines import plan_for
from planner import PROFILES, refusal, refused
from test_allocation import check_equal_spans
from test_vm_properties import check_every_size
from tuned_epyc.machine import hwloc, what_if
from tuned_epyc.planning import stored
from tuned_epyc.render import layout, svg, text
from workload_cases import check_random_edits

CAPTURES = sorted(glob.glob(os.path.join(os.environ["EPYC_TOPOLOGIES"], "*.xml")))


def calc(capture, options, *questions):
    """Asks hwloc-calc, and returns an answer for each question. The answers to --intersect are sets of numbers."""
    command = ["hwloc-calc", "--disallowed", "--input", capture, *options.split()]
    lines = subprocess.check_output(command, input="\n".join(questions) + "\n", encoding="utf-8").splitlines()
    lines = [line for line in lines if not line.startswith("Waiting for locations")]
    assert len(lines) == len(questions)
    return [frozenset(int(word) for word in line.split(",") if word) for line in lines]


def cpus_of_each(capture, kind):
    (indexes,) = calc(capture, f"--intersect {kind}", "all")
    found = calc(capture, "--physical-output --intersect pu", *(f"{kind}:{index}" for index in indexes))
    return sorted(filter(None, found), key=min)


def hwloc_reads(capture):
    command = ["lstopo-no-graphics", "--if", "xml", "--input", capture, "--of", "console"]
    return subprocess.call(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) == 0


def expected_housekeeping(sockets, ccxs, cores, divisor):
    """The rule of docs/planning.md for auto, on a machine with every core online."""
    kept = set()
    for socket in sockets:
        own = [core for core in cores if core <= socket]
        first = [core for core in own if core <= next(ccx for ccx in ccxs if min(socket) in ccx)]
        whole = len(first) <= min(len(own) / divisor, 16)
        kept.update(*(first if whole else first[: (len(own) + 15) // 16]))
    if len(sockets) > 1 and any(socket <= kept for socket in sockets):
        return expected_housekeeping([frozenset().union(*sockets)], ccxs, cores, divisor)
    return kept


def test_the_folder_has_captures():
    assert CAPTURES


@pytest.mark.parametrize("capture", CAPTURES, ids=os.path.basename)
def test_a_valid_plan_or_the_right_refusal(capture):
    if not hwloc_reads(capture):
        assert all("XML format 3" in refused(topology=capture, profile=profile) for profile in PROFILES)
        return
    sockets, ccxs, cores = (cpus_of_each(capture, kind) for kind in ("package", "l3", "core"))
    online = frozenset().union(*cores)
    topology = hwloc.load(capture)
    assert (list(topology.sockets), list(topology.ccxs), list(topology.cores)) == (sockets, ccxs, cores)
    assert sorted(cpu for node in topology.nodes for cpu in node.cpus) == sorted(online)
    for profile, divisor in (("lowlatency", 2), ("kvm-host", 4), ("hpc", None), ("eda", None)):
        if divisor and len(cores) == 1:
            assert "only one core" in refusal(topology, profile)
            continue
        plan = plan_for(topology, profile)
        assert plan.isolated == online - plan.housekeeping
        assert bool(plan.isolated) == bool(divisor)
        assert min(online) in plan.housekeeping
        assert all(core <= plan.housekeeping or core <= plan.isolated for core in cores)
        if not topology.offline:
            assert plan.housekeeping == (expected_housekeeping(sockets, ccxs, cores, divisor) if divisor else online)
        assert stored.from_json(stored.to_json(plan)) == plan
        assert plan.profile in text.plan_report(plan, colour=False)
        assert svg.cpu_map(topology, layout.plan_groups(plan)).count('text-anchor="middle"') == len(online)


@pytest.mark.parametrize("capture", list(filter(hwloc_reads, CAPTURES)), ids=os.path.basename)
def test_random_edits_of_workloads_give_no_overlap_whole_cores_and_no_move(capture):
    topology = hwloc.load(capture)
    plan = plan_for(topology, "lowlatency" if len(topology.cores) > 1 else "hpc")
    taken = sum(check_random_edits(plan, seed, 40) for seed in range(3))
    assert bool(taken) == bool(plan.isolated)


@pytest.mark.parametrize(
    "capture", [c for c in CAPTURES if "EPYC" in Path(c).read_text().upper()], ids=os.path.basename
)
def test_a_guest_of_every_size(capture):
    if hwloc_reads(capture):
        host = hwloc.load(capture)
        assert len(host.cores) == 1 or check_every_size(host)


@pytest.mark.parametrize(
    "capture",
    [c for c in CAPTURES if re.search(r"/(naples|rome|milan|genoa|turin|trento)-", c) and hwloc_reads(c)],
    ids=os.path.basename,
)
def test_a_random_life_of_guests(capture, tmp_path, monkeypatch, capsys):
    with Hypervisor(tmp_path, monkeypatch, capsys, hwloc.load(capture)) as host:
        assert check_random_life(host, os.path.basename(capture), rounds=3)["created"]


@pytest.mark.parametrize("capture", list(filter(hwloc_reads, CAPTURES)), ids=os.path.basename)
def test_a_workload_a_guest_and_a_job_get_equally_few_dies_and_ccxs(capture):
    topology = hwloc.load(capture)
    if len(topology.cores) > 1:
        check_equal_spans(topology)
    else:
        assert "only one core" in refusal(topology)


def gpus_in(capture):
    """The addresses of NVIDIA's and AMD's GPUs, without the display chip inside an EPYC 4005."""
    pattern = r'pci_busid="(\S+)" pci_type="(?:03|12).. \[(?:10de|1002):(?!13c0)'
    return re.findall(pattern, Path(capture).read_text(errors="replace"))


@pytest.mark.parametrize("smt", [False, True])
@pytest.mark.parametrize("capture", [c for c in CAPTURES if gpus_in(c) and hwloc_reads(c)], ids=os.path.basename)
def test_gpu_layouts_hold_with_and_without_housekeeping(capture, smt):
    topology = hwloc.load(capture)
    for pool in (topology.online, plan_for(topology).isolated):
        check_gpu_layout(topology, pool, gpus_in(capture), smt)


def named(pattern):
    return [capture for capture in CAPTURES if re.search(pattern, os.path.basename(capture)) and hwloc_reads(capture)]


def numbering(topology):
    nodes = [(node.id, node.cpus) for node in topology.nodes]
    return topology.sockets, topology.ccxs, topology.cores, nodes, topology.logical_order


@pytest.mark.parametrize("capture", named("^(naples|rome|milan|genoa|turin|trento)-"), ids=os.path.basename)
def test_a_server_that_is_described_in_words_is_the_real_one(capture):
    real, name = hwloc.load(capture), os.path.basename(capture)
    sockets, nps = len(real.sockets), len(real.nodes) // len(real.sockets)
    words = f"processor={name.partition('-')[0]} sockets={sockets} ccxs={len(real.ccxs) // sockets}"
    words += f" cores={len(real.cores) // len(real.ccxs)} smt={'on' if real.threads_per_core > 1 else 'off'}"
    made = hwloc.load(words if name.startswith("naples") else f"{words} nps={nps}")
    assert numbering(made) == numbering(real)


@pytest.mark.parametrize("capture", named("-nps[14]-"), ids=os.path.basename)
def test_a_server_under_another_nps_and_back_is_the_real_one(capture):
    real = hwloc.load(capture)
    own = f"nps={len(real.nodes) // len(real.sockets)},smt=on"
    back = what_if.under(what_if.under(real, "nps=2,smt=off"), own)
    assert numbering(back) == numbering(real)
    assert len(real.nodes) == 1 or not real.distances or back.distances == real.distances
