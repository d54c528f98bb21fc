"""The output for the kubelet, OpenShift, DPDK and Open vSwitch, and verify's check of a kubelet."""

import json
import os
import time

import pytest
import yaml

from machines import EPYC_7702_TEXT, epyc_tune
from planner import refused
from tuned_epyc.host import cgroups
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.workloads import file
from tuned_host import boot, verdict

DYNAMIC = ("--set", "isolation=dynamic")
RESERVED = "0-3,64-67,128-131,192-195"
L3, STRICT = "prefer-align-cpus-by-uncorecache", "strict-cpu-reservation"


def printed(*arguments, topology=EPYC_7702_TEXT):
    done = epyc_tune(*arguments, "--topology", topology, "--profile", "lowlatency")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def kubelet(*arguments, **options):
    text, said = printed("plan", "--format", "kubelet", *DYNAMIC, *arguments, **options)
    return yaml.safe_load(text), said


@pytest.mark.parametrize(
    ("version", "options", "gates"),
    [
        ("1.30", set(), None),
        ("v1.32.4", {L3, STRICT}, {"CPUManagerPolicyAlphaOptions": True}),
        ("Kubernetes v1.33.4", {L3, STRICT}, {"CPUManagerPolicyAlphaOptions": True}),
        ("v1.34.1+k3s1", {L3, STRICT}, None),
    ],
)
def test_each_version_gets_its_options_and_gates(version, options, gates):
    found, said = kubelet("--kubernetes-version", version)
    assert found["cpuManagerPolicyOptions"] == dict.fromkeys({"full-pcpus-only", *options}, "true")
    assert (found.get("featureGates"), found["reservedSystemCPUs"]) == (gates, RESERVED)
    assert ("may span CCXs" in said) == (not options)


@pytest.mark.parametrize("nodes", [1, 5, 16])
def test_reserved_memory_adds_up_and_many_nodes_are_allowed(nodes):
    found, _ = kubelet("--set", "housekeeping=core-per-node", topology=f"pack:1 group:{nodes} [numa] l3:1 core:4 pu:2")
    parts = [found["kubeReserved"]["memory"], found["systemReserved"]["memory"], *found["evictionHard"].values()]
    shares = {each["numaNode"]: each["limits"]["memory"] for each in found["reservedMemory"]}
    assert (sum(int(part[:-2]) for part in parts), len(shares)) == (sum(int(s[:-2]) for s in shares.values()), nodes)
    assert found.get("topologyManagerPolicyOptions") == ({"max-allowable-numa-nodes": "16"} if nodes > 8 else None)


@pytest.fixture
def workloads(tmp_path):
    def write(text):
        (tmp_path / "w.conf").write_text(text)
        return "--workloads", str(tmp_path / "w.conf")

    return write


def test_refusals_name_the_cause(workloads):
    assert "pile up or inherit" in refused("--format", "kubelet")
    assert "ignores partitions" in refused("--format", "kubelet", *DYNAMIC, *workloads("[feed]"))
    assert "isolates no CPU" in refused("--format", "openshift", profile="hpc")
    assert "too old" in refused("--format", "kubelet", *DYNAMIC, "--kubernetes-version", "1.29")
    assert "not a version" in refused("--format", "kubelet", *DYNAMIC, "--kubernetes-version", "4.18")
    assert "no effect" in refused("--kubernetes-version", "1.34")


def test_a_performance_profile_has_the_plan_and_names_what_it_cannot_express():
    chosen = ["hugepages=node1:1G", "nic=ens1f0", "nic_queues=housekeeping", "boot_args_add=mce=off", "boost=off"]
    text, said = printed("plan", "--format", "openshift", *(f"--set={each}" for each in chosen))
    found = yaml.safe_load(text)
    spec = found["spec"]
    assert (spec["cpu"]["reserved"], spec["cpu"]["isolated"]) == (RESERVED, "4-63,68-127,132-191,196-255")
    assert spec["hugepages"] == {"defaultHugepagesSize": "2M", "pages": [{"size": "2M", "count": 512, "node": 1}]}
    assert spec["net"] == {"userLevelNetworking": True, "devices": [{"interfaceName": "ens1f0"}]}
    assert spec["additionalKernelArgs"] == ["mce=off"]
    assert L3 in json.loads(found["metadata"]["annotations"]["kubeletconfig.experimental"])["cpuManagerPolicyOptions"]
    assert "value of boost" in said and "nic_queues" not in said


@pytest.mark.parametrize("chosen", [("nic=ens1f0", "nic_queues=4"), ("nic=c1:00.0", "nic_queues=housekeeping")])
def test_a_performance_profile_never_changes_the_queues_of_every_nic(chosen):
    text, said = printed("plan", "--format", "openshift", *(f"--set={each}" for each in chosen))
    assert "net" not in yaml.safe_load(text)["spec"] and "value of nic_queues" in said


@pytest.mark.parametrize(
    ("keys", "mode", "lcores", "masks"),
    [
        ("cores = 3", "boot", "0@68,1@69,2@70", (0b11 << 69, 1 << 68)),
        ("cores = 2\nother_threads = housekeeping", "boot", "0@64,1@68,2@69", (0b11 << 68, 1 << 64)),
        ("cores = 2\nother_threads = housekeeping", "dynamic", "0@70,1@68,2@69", (0b11 << 68, 1 << 70)),
        ("cores = 1\nsiblings = use", "boot", "0@68,1@196", (1 << 196, 1 << 68)),
    ],
)
def test_dpdk_and_open_vswitch_get_the_same_cpus_and_memory(workloads, keys, mode, lcores, masks):
    arguments = ("cpus", "fwd", f"--set=isolation={mode}", *workloads(f"[fwd]\nnode = 1\nhugepages = 1G\n{keys}"))
    assert printed(*arguments, "--format=dpdk") == (f"--lcores {lcores} --main-lcore 0 --socket-mem 0,1024", "")
    assert printed(*arguments, "--format=ovs")[0].split() == [
        f"other_config:pmd-cpu-mask={masks[0]:#x}",
        f"other_config:dpdk-lcore-mask={masks[1]:#x}",
        "other_config:dpdk-socket-mem=0,1024",
    ]


@pytest.mark.parametrize("form", ["dpdk", "ovs"])
@pytest.mark.parametrize(("node", "memory"), [(1, "0,64"), (7, "0,0,0,0,0,0,0,64"), (9, "0,0,0,0,0,0,0,0,0,64")])
def test_socket_memory_ends_at_the_workloads_node_since_dpdk_may_take_only_eight(workloads, form, node, memory):
    arguments = workloads(f"[fwd]\nnode = {node}\ncores = 2\nhugepages = 32")
    text, said = printed("cpus", "fwd", "--format", form, *arguments, topology="pack:2 l3:8 [numa] core:4 pu:1")
    assert (text.replace("=", " ").split()[-1], "only nodes 0 to 7" in said) == (memory, node > 7)


@pytest.mark.parametrize(("others", "main"), [("workload", 136), ("housekeeping", 1)])
def test_open_vswitch_gets_a_main_cpu_that_dpdk_can_name_or_a_warning(workloads, others, main):
    text = f"[fwd]\nnode = 1\ncores = 2\nother_threads = {others}"
    masks, said = printed("cpus", "fwd", "--format=ovs", *workloads(text), topology="pack:2 [numa] l3:16 core:8 pu:1")
    assert (f"dpdk-lcore-mask={1 << main:#x}" in masks.split(":"), "lcores below 128" in said) == (True, main > 127)
    assert ("control threads" in said) == (others == "workload")


@pytest.mark.parametrize(
    ("name", "form", "status", "words"),
    [("one", "dpdk", 0, "only the main lcore"), ("one", "ovs", 2, "two cores"), ("free", "dpdk", 2, "for a workload")],
)
def test_what_cannot_poll_is_said(workloads, name, form, status, words):
    done = epyc_tune("cpus", name, "--format", form, "--topology", EPYC_7702_TEXT, *workloads("[one]\ncores = 1"))
    assert (done.returncode, words in done.stderr, "socket-mem" in done.stdout) == (status, True, False)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Housekeeping is 0-7. A kubelet has run for 100 s, and its files are older."""
    host = boot(tmp_path, monkeypatch, settings="isolation = dynamic")
    host.put("/proc/uptime", "100.07 0")

    def check(words, files, uid=0, age=200):
        host.add_task(800, "kubelet", mask="0-7", cgroup="/system.slice/kubelet.service")
        host.set_user(800, uid)
        host.put("/proc/800/cmdline", "\0".join(["kubelet", *words.split(), ""]))
        for path, text in files.items():
            host.put(path, text)
            os.utime(host.path(path), (0, time.time() - age))
        return verdict(host)[1].get("kubelet.reserved")

    host.check = check
    return host


BOTH = "--config=/k/main.yaml --config-dir /k/d"
GOOD, BAD = 'reservedSystemCPUs: "0-7"', "reservedSystemCPUs: 0-1  # old"


@pytest.mark.parametrize(
    ("words", "files", "status", "said"),
    [
        (BOTH, {"/k/main.yaml": BAD, "/k/d/50.conf": GOOD, "/k/d/60.conf.bak": BAD}, "passed", ""),
        (BOTH, {"/k/main.yaml": '{"a": 1, "reservedSystemCPUs": "0-3,4-7"}'}, "passed", ""),
        (BOTH, {"/k/main.yaml": GOOD, "/k/d/9.conf": BAD, "/k/d/50.conf": GOOD}, "failed", "/k/d/9.conf reserves"),
        (BOTH, {"/k/main.yaml": "", "/k/d/50.conf": GOOD, "/k/d/site/1.conf": BAD}, "failed", "/k/d/site/1.conf"),
        (BOTH, {"/k/main.yaml": "# " + GOOD}, "failed", "reserves no CPU"),
        (BOTH + " --reserved-cpus=0", {"/k/main.yaml": GOOD}, "failed", "--reserved-cpus reserves CPUs 0"),
        (BOTH, {}, "unavailable", "/k/main.yaml"),
    ],
)
def test_verify_reads_the_kubelets_settings_in_its_order(node, words, files, status, said):
    check = node.check(words, files)
    assert (check.status, said in check.actual) == (status, True)


def test_a_file_that_the_kubelet_has_not_read_fails(node):
    assert "changed since" in node.check(BOTH, {"/k/main.yaml": GOOD}, age=50).actual


def test_a_kubelet_beside_workloads_fails(node):
    node.put(file.PATH, "[feed]")
    life_cycle.apply(node)
    assert "ignores partitions" in node.check(BOTH, {"/k/main.yaml": GOOD}).actual


def test_a_users_program_is_no_kubelet_and_pods_without_one_are_not_passed(node):
    assert node.check(BOTH, {}, uid=1000) is None
    node.put(f"{cgroups.MOUNT}/kubepods.slice/cgroup.events", "populated 1")
    assert node.check(BOTH, {}, uid=1000).status == "unavailable"
