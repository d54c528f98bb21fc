"""`measure` and `compare` on the emulated two sockets. The tests are steps, and run in order; there is one reboot.

Emulated times mean nothing. So these tests look at where the work ran, and only a rival's tenfold slowing is judged.
"""

import json

import pytest

import services
import steps
from steps import out

CCXS, NODES = ["0-3", "4-7", "8-11", "12-15"], ["0-7", "8-15"]
MIB = 1 << 20
QUICK = "epyc-tune measure --only cores --format json"
# For `python3 - COMMAND`: runs it, and prints what the kernel showed of each step when it had the most memory.
WATCH = r"""
import glob, json, os, re, subprocess, sys, time
def look(pid):
    job = open(f"/proc/{pid}/cmdline").read().split("\0")[1]
    masks = [os.sched_getaffinity(int(tid)) for tid in os.listdir(f"/proc/{pid}/task") if tid != pid]
    memory = {}
    for line in open(f"/proc/{pid}/numa_maps"):
        pages = {node: int(count) for node, count in re.findall(r" N(\d)=(\d+)", line)}
        for node, count in pages.items() if sum(pages.values()) > 4096 else ():
            memory[node] = memory.get(node, 0) + count * 4096
    return job, sorted(cpu for mask in masks for cpu in mask), memory
seen = {}
with open("/tmp/measured.json", "w") as result:
    running = subprocess.Popen(sys.argv[1:], stdout=result)
while running.poll() is None:
    time.sleep(0.05)
    for pid in open(f"/proc/{running.pid}/task/{running.pid}/children").read().split():
        try:
            job, cpus, memory = look(pid)
        except (OSError, IndexError):
            continue
        if cpus and sum(memory.values()) > sum(seen.get(pid, [0, 0, {}])[2].values()):
            seen[pid] = job, cpus, memory
print(json.dumps(list(seen.values())))
"""


def measure(guest, command, statuses=(0, 1)):
    """An emulated CCX can be slow by chance, so status 1 is allowed where speed is not the subject."""
    done = guest.run(command, check=False, timeout=900)
    assert done.returncode in statuses, done.stderr
    return (json.loads(done.stdout) if done.stdout else None), done.stderr


@pytest.fixture(scope="module", autouse=True)
def installed(guest):
    guest.install_ours()
    guest.run("useradd -m ann; modprobe dmi_sysfs")


def test_any_user_measures_every_scope_on_its_own_cpus_and_memory(guest):
    """The command starts under an interleaving policy, which must not reach the arrays."""
    command = "hwloc-bind --membind --mempolicy interleave all -- epyc-tune measure --format json"
    seen = json.loads(guest.run(f"cd /; runuser -u ann -- python3 - {command}", input=WATCH, timeout=900).stdout)
    data = json.loads(out(guest, "cat /tmp/measured.json"))
    assert (data["skipped"], data["faults"], data["vectors"], data["virtual"]) == ([], [], "avx2", True)
    scopes = [*(("ccx", c) for c in CCXS), *((s, c) for s in ("node", "socket") for c in NODES), ("machine", "0-15")]
    assert [(each["scope"], each["cpus"]) for each in data["bandwidth"]] == scopes
    for each in data["bandwidth"]:
        first, last = map(int, each["cpus"].split("-"))
        cores, nodes = list(range(first, last, 2)), sorted({first // 8, last // 8})
        runs = [memory for job, cpus, memory in seen if (job, cpus) == ("bandwidth", cores)]
        assert runs and all(set(memory) <= set(map(str, nodes)) for memory in runs), (each, seen)
        share = pytest.approx(96 * MIB * len(cores) / len(nodes), rel=0.05)
        assert max(runs, key=lambda memory: sum(memory.values())) == {str(node): share for node in nodes}
        assert each["memory_nodes"] == nodes
    assert {tuple(memory) for job, _, memory in seen if job == "latency"} == {("0",), ("1",)}
    assert [(each["from_node"], each["to_node"]) for each in data["latency"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert ([each["cpus"] for each in data["clocks"]], data["matrix"]["cpus"]) == (CCXS, list(range(0, 16, 2)))


def test_a_ccx_that_a_rival_slows_is_named(guest):
    """One core of each CCX is measured, so that the emulator's two real CPUs suffice for that core and the rival."""
    guest.run("systemd-run -q --unit=rival -p CPUAffinity=8 -p Nice=-10 --slice=user.slice sh -c 'while :; do :; done'")
    guest.run("systemctl set-property --runtime rival CPUWeight=1000")
    try:
        data, said = measure(guest, "epyc-tune measure --only bandwidth --cpus 0,4,8,12 --format json", [1])
    finally:
        guest.run("systemctl stop rival")
    print(said)
    assert [each["what"] for each in data["slow"] if "CCX" in each["what"]] == ["triad bandwidth of CCX 2"]
    assert "CCX 2 (CPUs 8) is slower than its peers" in said
    assert "unsteady" in said


def test_it_keeps_to_half_of_a_cgroups_limit_and_to_its_cpuset(guest):
    scope = "systemd-run -q --scope -p MemoryMax=600M -p AllowedCPUs=0-7"
    data, said = measure(guest, f"{scope} epyc-tune measure --only bandwidth --format json")
    assert [each["cpus"] for each in data["bandwidth"]] == CCXS[:2]
    assert "Skipped CPUs 8-15" in said
    assert "Skipped the bandwidth of node 0, socket 0, the machine: it needs 384 MiB" in said


def test_a_real_time_task_that_holds_a_cpu_ends_the_run_and_leaves_no_process(guest):
    guest.run("sysctl kernel.sched_rt_runtime_us=-1")
    guest.run("systemd-run -q --unit=hog -p CPUAffinity=6 -p RuntimeMaxSec=200 chrt -f 50 sh -c 'while :; do :; done'")
    try:
        data, _ = measure(guest, f"taskset -c 0 {QUICK} --cpus 4,6", [1])
        assert out(guest, "pgrep -c epyc-meter || true") == "0"
    finally:
        guest.run("systemctl stop hog; sysctl kernel.sched_rt_runtime_us=950000")
    assert "A real-time task may hold one of its CPUs" in data["faults"][0]


def test_it_refuses_beside_a_job(guest):
    pid = steps.start(guest, "job", "epyc-tune run -- sleep 600")
    assert f"the job sleep (pid {pid})" in measure(guest, QUICK, [2])[1]
    guest.run("systemctl stop job")


def test_verify_advises_on_offline_memory_and_compare_finds_the_node(guest):
    steps.activate(guest, "epyc-eda")
    guest.hotplug_nic()
    checks = steps.verify(guest, 0)
    assert [checks[name]["status"] for name in ("hardware.offline_memory", "hardware.pcie_links")] == ["passed"] * 2
    guest.run("cd /tmp; epyc-tune report a.tar.gz; epyc-tune report b.tar.gz", timeout=300)
    assert json.loads(out(guest, "tar -xOf /tmp/a.tar.gz epyc-report/hardware.json"))["links"]
    # A block that holds the kernel's own pages cannot go.
    blocks = "/sys/devices/system/node/node1/memory[0-9]*"
    take = f"n=0; for b in {blocks}; do [ $n = 5 ] || ! echo 0 >$b/online || n=$((n + 1)); done; [ $n = 5 ]"
    guest.run(take, timeout=600)
    try:
        assert steps.verify(guest, 0)["hardware.offline_memory"]["actual"] == "640 MiB is offline on node 1"
        assert "hardware.offline_memory" in steps.failed(steps.verify(guest, 1, options="--strict"))
        guest.run("epyc-tune report /tmp/c.tar.gz", timeout=300)
    finally:
        guest.run(f"for b in {blocks}; do echo 1 >$b/online; done; true")
    data, _ = measure(guest, "cd /tmp; epyc-tune compare --format json a.tar.gz b.tar.gz c.tar.gz", [1])
    named = [(each["file"], each["what"]) for each in data["outliers"]]
    assert named == [("c.tar.gz", what) for what in ("memory", "memory of node 1", "check hardware.offline_memory")]


def test_root_leaves_a_confined_slice_and_a_report_holds_the_measurement(guest):
    steps.activate(guest, "epyc-kvm-host")
    assert "sudo systemd-run" in measure(guest, f"cd /; runuser -u ann -- {QUICK}", [2])[1]
    guest.run("cd /tmp; epyc-tune report --measure m.tar.gz && epyc-tune report plain.tar.gz", timeout=900)
    data, _ = measure(guest, "epyc-tune measure --load /tmp/m.tar.gz --format json")
    assert (data["cpus"], data["skipped"], data["hostname"], data["profile"]) == (
        "0-15",
        [],
        "removed",
        "epyc-kvm-host",
    )
    assert measure(guest, "cd /tmp; epyc-tune compare --format json plain.tar.gz m.tar.gz", [0])[0]["outliers"] == []


def test_it_refuses_beside_a_workload_and_reaches_isolated_cpus_without_root(guest):
    services.boot_with_workload(guest)
    as_ann = f"cd /; runuser -u ann -- {QUICK}"
    assert "the workload feed" in measure(guest, as_ann, [2])[1]
    assert [each["cpus"] for each in measure(guest, as_ann + " --force")[0]["clocks"]] == CCXS
    guest.run("systemctl stop feed")
    assert measure(guest, as_ann)[0]["profile"] == "epyc-lowlatency"
