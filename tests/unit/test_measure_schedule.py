"""What `measure` plans to do, how much memory it takes, and when it refuses."""

import os

import pytest

from fake_host import FakeHost
from fake_meter import plenty
from machines import EPYC_7702, GENOA, GUEST, M32, machine, plan_for
from planner import warned
from tuned_epyc.bridge import published
from tuned_epyc.machine.model import Node
from tuned_epyc.measure import occupants, room, schedule
from tuned_epyc.measure.room import Room
from tuned_epyc.measure.schedule import Job, Part
from tuned_epyc.owners import claims
from tuned_epyc.units import GIB, MIB


def genoa(nodes):
    return machine(sockets=2, nodes=nodes, ccxs=12 // nodes, cores=8, processor=GENOA)._replace(l3_bytes=32 * MIB)


def made(topology, parts=tuple(Part), cpus=None, spare=None):
    return schedule.make(topology, frozenset(cpus or topology.online), parts, spare or plenty(topology))


def of_job(steps, job):
    return [step for step in steps.steps if step.job == job]


@pytest.mark.parametrize("nodes", [1, 4, 12])
def test_two_sockets_of_96_cores_take_about_a_minute(nodes):
    assert 40 < made(genoa(nodes)).seconds < 75


@pytest.mark.parametrize("topology", [genoa(4), EPYC_7702, GUEST, machine(sockets=2, numbering="alternate")])
def test_every_scope_has_a_thread_on_each_core_and_local_memory_far_over_its_l3(topology):
    steps = of_job(made(topology), Job.BANDWIDTH)
    levels = [topology.ccxs, [node.cpus for node in topology.nodes], topology.sockets, [topology.online]]
    wanted = {(scope, cpus) for scope, level in zip(("ccx", "node", "socket", "machine"), levels) for cpus in level}
    assert {(target.scope, target.cpus) for step in steps for target in step.targets} == wanted
    for step in steps:
        cpus = step.targets[0].cpus
        assert sorted(place.cpu for place in step.places) == sorted(map(min, topology.cores_in(cpus)))
        assert all(topology.nodes_of(frozenset([place.cpu]))[0].id == place.node for place in step.places)
        assert sum(place.bytes for place in step.places) >= 12 * topology.l3_bytes * len(topology.ccxs_in(cpus))
    assert len({step.places for step in steps}) == len(steps)


def test_a_guest_that_reports_one_l3_for_64_cores_still_leaves_the_real_caches():
    (step,) = of_job(made(machine(ccxs=1, cores=64)._replace(l3_bytes=32 * MIB)), Job.BANDWIDTH)
    assert sum(place.bytes for place in step.places) >= 12 * 8 * 32 * MIB


def test_each_node_is_read_from_each_node_and_each_pair_of_cores_meets_once():
    topology = genoa(4)
    steps = made(topology)
    node_of = {cpu: node.id for node in topology.nodes for cpu in node.cpus}
    walks = [(node_of[p.cpu], step.places[0].node) for step in of_job(steps, Job.LATENCY) for p in step.places]
    assert sorted(walks) == [(source, target) for source in range(8) for target in range(8)]
    pairs = [frozenset([step.places[0].cpu, p.cpu]) for step in of_job(steps, Job.PAIRS) for p in step.places[1:]]
    assert len(pairs) == len(set(pairs)) == 192 * 191 // 2


def test_a_node_without_memory_uses_the_nearest_and_one_without_cpus_is_only_read():
    topology = machine(sockets=2, nodes=2, ccxs=1)
    nodes = (*topology.nodes[:3], topology.nodes[3]._replace(memory=0), Node(4, frozenset(), 64 * GIB))
    steps = made(topology._replace(nodes=nodes))
    last = next(step for step in of_job(steps, Job.BANDWIDTH) if step.targets[0].cpus == nodes[3].cpus)
    assert {place.node for place in last.places} == {2}
    assert [step.places[0].node for step in of_job(steps, Job.LATENCY)] == [0, 1, 2, 4]


def test_only_and_cpus_narrow_it():
    steps = made(GUEST, [Part.BANDWIDTH, Part.CORES], [1, 2, 3, 4])
    assert {step.job for step in steps.steps} == {Job.BANDWIDTH, Job.PAIRS, Job.CLOCK}
    assert {place.cpu for step in steps.steps for place in step.places} == {1, 2, 4}


@pytest.mark.parametrize(
    ("spare", "skipped", "reason"),
    [
        (Room({0: GIB, 1: 200 * MIB}), ["node 1, socket 1", "the machine"], "200 MiB is half of what node 1 has"),
        (Room({0: GIB, 1: GIB}, 400 * MIB), ["the machine"], "needs 768 MiB, and 400 MiB is half of what the cgroup"),
        (Room({0: GIB, 1: GIB}, None, 4.5), ["the machine"], "needs 8 busy CPUs, and the cgroup's CPU quota is 4.5"),
        (Room({0: GIB}), ["CCX 2", "CCX 3", "node 1, socket 1", "the machine"], "does not allow the memory of node 1"),
    ],
)
def test_a_scope_that_does_not_fit_is_named_and_the_others_run(spare, skipped, reason):
    steps = made(GUEST, [Part.BANDWIDTH], spare=spare)
    assert [text.partition(":")[0] for text in steps.skipped] == [f"Skipped the bandwidth of {s}" for s in skipped]
    assert warned(steps.skipped, reason)
    assert len(steps.steps) == 7 - len(skipped)


@pytest.mark.parametrize("topology", [machine(ccxs=1, cores=2), genoa(1), machine(sockets=2, ccxs=12, cores=16)])
def test_a_map_is_watched_over_time(topology):
    steps = schedule.for_map(topology)
    assert steps.passes >= 3 and steps.pause > 0
    assert schedule.WATCH_SECONDS - 0.01 <= steps.seconds < 75


@pytest.fixture
def host(tmp_path):
    host = FakeHost(tmp_path, GUEST)
    host.put("/proc/meminfo", f"MemFree: 1 kB\nMemAvailable: {3 << 20} kB")
    for node, free in enumerate((1 << 20, 5 << 20)):
        lines = {"MemFree": free, "Active(file)": 1 << 18, "Inactive(file)": 1 << 18, "Active(anon)": 9 << 20}
        host.put(
            f"/sys/devices/system/node/node{node}/meminfo",
            "\n".join(f"Node {node} {k}: {v} kB" for k, v in lines.items()),
        )
    host.put("/proc/self/ns/pid", "")
    return host


def test_half_of_what_a_node_has_available(host):
    assert room.read(host, GUEST) == Room({0: 768 * MIB, 1: 1536 * MIB})
    host.put("/proc/self/status", "Mems_allowed:\t2\nMems_allowed_list:\t1")
    assert list(room.read(host, GUEST).nodes) == [1]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/a/b", "/sys/fs/cgroup", "max", "anon"),
        ("0::/a/b", "/sys/fs/cgroup", "high", "shmem"),
        ("4:memory:/a/b", "/sys/fs/cgroup/memory", "limit_in_bytes", "total_rss"),
    ],
)
def test_half_of_what_the_tightest_limit_of_a_cgroup_leaves(host, line, folder, limit, used):
    host.put("/proc/self/cgroup", line)
    host.put(f"{folder}/memory.{limit}", "max")
    host.put(f"{folder}/a/b/memory.{limit}", str(GIB))
    host.put(f"{folder}/a/memory.{limit}", str(GIB))
    host.put(f"{folder}/a/memory.stat", f"file {GIB}\ninactive_anon {GIB}\n{used} {200 * MIB}\n{used}_huge {GIB}")
    assert room.read(host, GUEST).cgroup == 412 * MIB


def test_the_tightest_cpu_quota_counts(host):
    host.put("/proc/self/cgroup", "3:cpu,cpuacct:/a\n0::/a/b")
    host.put("/sys/fs/cgroup/a/b/cpu.max", "max 100000")
    host.put("/sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "-1")
    host.put("/sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000")
    assert room.read(host, GUEST).quota is None
    host.put("/sys/fs/cgroup/a/cpu.max", "400000 100000")
    assert room.read(host, GUEST).quota == 4
    host.put("/sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "150000")
    assert room.read(host, GUEST).quota == 1.5


def test_guests_and_jobs_are_seen_without_a_plan_but_not_our_own_job(host, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for pid, name in enumerate(["qemu-system-x86", "kvm", "sge_shepherd", "solver", "sshd", "sge_shepherd"], 100):
        host.add_task(pid, name)
    host.add_task(os.getpid(), "epyc-tune", parent=105)
    host.add_task(99, "kvm", flags=0x00200000)
    for pid, title in enumerate(
        ["slurmstepd: [7.extern]", "slurmstepd: [8.0]", "slurmstepd: [8.1]", "slurmstepd infinity"], 200
    ):
        host.add_task(pid, "slurmstepd")
        host.put(f"/proc/{pid}/cmdline", title)
    monkeypatch.setattr(claims, "jobs", lambda _: {103: claims.Job(0, frozenset([1]))})
    guests = ["the guest qemu-system-x86 (pid 100)", "the guest kvm (pid 101)"]
    jobs = ["the job sge_shepherd (pid 102)", "the job solver (pid 103)", "Slurm's job 8"]
    assert occupants.find(host, None) == guests + jobs
    host.add_task(105, "sudo", parent=201)
    assert occupants.find(host, None) == guests + jobs[:-1]


def test_a_program_that_is_pinned_to_isolated_cpus_counts_unless_it_started_us(tmp_path):
    host, plan = FakeHost(tmp_path), plan_for(M32)
    published.publish(host, plan)
    host.add_task(300, "bash", mask="9")
    host.add_task(os.getpid(), "epyc-tune", mask="9", parent=300)
    assert occupants.find(host, plan) == []
    host.add_task(301, "trader", mask="20")
    assert occupants.find(host, plan) == ["the task trader (pid 301)"]
