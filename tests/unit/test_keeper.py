"""The keeper, pass by pass, on a fake host. Housekeeping is 0-7, and the isolated CCXs are 8-15, 16-23 and 24-31."""

import errno
import json
import os
import random

import pytest

from fake_host import Killed
from test_workloads_host import MAIN, enact, faults, host, place_of, start  # noqa: F401
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.errors import NO_WARNINGS
from tuned_epyc.host import tasks
from tuned_epyc.keeper import service, tracking
from tuned_epyc.owners import claims, kept, members
from tuned_epyc.reconciler import journal, life_cycle
from tuned_epyc.status import report, survey
from tuned_epyc.workloads import file, record
from tuned_host import verdict

# ruff: noqa: F811
UNIT, HOME = "/system.slice/feed.service", ("0-7", 0)
FEED = "[feed]\nunits = feed\n"
ID = "c0ffee" * 10 + "1234"
PODMAN, DOCKER = f"/machine.slice/libpod-{ID}.scope/container", f"/system.slice/docker-{ID}.scope"
IN_POD = f"/machine.slice/machine-libpod_pod_{ID[::-1]}.slice/libpod-{ID}.scope/container"


class Keeping:
    def __init__(self, host):
        self.host, self.keeper, self.log, self.clock = host, service.Keeper(host), [], 100

    def __call__(self, passes=1):
        for _ in range(passes):
            self.log += [line.text for line in self.keeper.step()]

    def restart(self):
        self.keeper.close()
        self.keeper = service.Keeper(self.host)

    def begin(self, text, *names, mask="0-7"):
        assert enact(self.host, FEED + text).failures == []
        start(self.host, names=names, mask=mask)
        self(tracking.TURNS)

    def spawn(self, tid, name, mask="0-7", **options):
        self.clock += 1
        self.host.add_task(MAIN, name, mask=mask, cgroup=UNIT, tid=tid, started=self.clock, **options)

    def end(self, tid):
        self.host.end_thread(MAIN, tid)

    def places(self, *tids):
        return [place_of(self.host, tid) for tid in tids]


@pytest.fixture
def keep(host):
    found = Keeping(host)
    yield found
    found.keeper.close()


def shown(host):
    found = survey.take(published.read_plan(host), record.read(host), [], host, NO_WARNINGS)
    return " ".join(report.as_text(found, False).split()), report.as_json(found)


def test_a_late_thread_and_one_that_is_made_again_get_the_core_in_one_pass(host, keep):
    keep.begin("threads = rx:fifo50")
    for tid in (600, 601):
        keep.spawn(tid, "rx")
        assert "should be on CPU 8 at FIFO 50, but is on CPUs 0-7" in faults(host)["workloads.threads"].actual
        keep()
        assert keep.places(tid) == [("8", 50)] and keep.log[-1] == f"feed: rx (pid {tid}): CPUs 0-7 -> CPU 8 at FIFO 50"
        faults(host, 0)
        keep.end(tid)


def test_an_old_thread_gains_and_loses_its_core_with_its_name(host, keep):
    keep.begin("threads = rx:fifo50", "idle")
    for name, place in (("rx", ("8", 50)), ("idle", HOME)):
        host.change_task(501, name=name)
        keep()
        assert keep.places(501) == [place]


def test_a_thread_gets_its_own_priority_back(host, keep):
    keep.begin("threads = rx:fifo50")
    keep.spawn(600, "rx", policy=os.SCHED_RR, priority=7)
    keep(2)
    keep.restart()
    host.change_task(600, name="other")
    keep()
    assert (tasks.read(host, 600, 600).policy, keep.places(600)) == (os.SCHED_RR, [("0-7", 7)])


@pytest.mark.parametrize("name", ["rx", "helper"])
@pytest.mark.parametrize("cores", [1, 3])
def test_a_child_loses_what_it_inherited_and_the_holder_keeps_its_core(host, keep, name, cores):
    keep.begin(f"threads = rx:fifo50\ncores = {cores}", "rx")
    keep.spawn(600, name, "8", policy=os.SCHED_FIFO, priority=50)
    assert set(faults(host)) >= {"workloads.placement"}
    for _ in range(2):
        keep(2)
        assert keep.places(501, 600) == [("8", 50), HOME]
        faults(host, 0)
        keep.restart()
    keep.end(501)
    keep()
    assert keep.places(600) == [("8", 50) if name == "rx" else HOME]


@pytest.mark.parametrize("text", ["threads = worker-*:x2:fifo50\ncores = 3", "threads = worker-*:fifo50\ncores = 2"])
@pytest.mark.parametrize("names", [("worker-0", "worker-1", "worker-2"), ("worker-a",) * 3], ids=["distinct", "alike"])
def test_a_pool_has_a_core_each_and_one_too_many_fails(host, keep, text, names):
    keep.begin(text, *names)
    assert keep.places(501, 502, 503) == [("8", 50), ("10", 50), HOME]
    assert "(pid 503)" in faults(host)["workloads.threads"].actual
    assert "! feed: " in shown(host)[0] and len(shown(host)[1]["owners"][0]["differences"]) == 1
    keep.end(501)
    keep()
    assert keep.places(502, 503) == [("10", 50), ("8", 50)]
    faults(host, 0)


def test_without_a_priority_matches_spread_and_then_share(host, keep):
    keep.begin("cores = 3\nthreads = feed io_*", "io_1", "io_2", "io_3")
    assert keep.places(MAIN, 501, 502, 503) == [("8", 0), ("10", 0), ("12", 0), ("10", 0)]
    assert "too few cores" in faults(host, 0, "advice")["workloads.advice"].actual


def test_matches_leave_the_other_threads_a_core_and_a_self_pinned_thread_its_own(host, keep):
    keep.begin("cores = 4\nother_threads = workload\nthreads = w*:fifo50", "mine", mask="10,12,14")
    host.change_task(501, mask="10")
    keep(tracking.TURNS)
    for tid in (600, 601, 602):
        keep.spawn(tid, f"w{tid}", "10,12,14")
    keep()
    assert keep.places(MAIN, 501, 600, 601) == [("10,14", 0), ("10", 0), ("8", 50), ("12", 50)]
    assert keep.places(602) == [("10,14", 0)]


def test_the_other_threads_get_a_spare_core_back(keep):
    keep.begin("cores = 3\nother_threads = workload\nthreads = w*:fifo50", "w0", "w1", mask="10,12")
    assert keep.places(MAIN) == [("12", 0)]
    keep.end(502)
    keep()
    assert keep.places(MAIN) == [("10,12", 0)]


def test_the_child_of_a_holder_that_has_just_ended_frees_the_core(keep):
    keep.begin("cores = 2\nthreads = w*:fifo50", "w0", "w1")
    keep.spawn(600, "helper", "10")
    keep.end(502)
    keep.spawn(601, "w2")
    keep()
    assert keep.places(600, 601) == [HOME, ("10", 50)]


@pytest.mark.parametrize(
    ("pattern", "name", "place"), [("Fork*", "ForkJoinPool-1-", ("10", 50)), ("w", "w", ("10", 50)), ("w*", "w0", HOME)]
)
def test_a_worker_may_start_the_next_where_their_names_cannot_differ(keep, pattern, name, place):
    keep.begin(f"threads = {pattern}:x2:fifo50", name)
    keep.spawn(600, name, "8")
    keep()
    assert keep.places(501, 600) == [("8", 50), place]


def test_a_pass_that_fails_loses_no_change(host, keep, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    keep.begin("threads = rx:fifo50", "idle")
    host.change_task(501, name="rx")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(host, "save", refuse)
        keep()
    keep()
    assert keep.places(501) == [("8", 50)]


def test_a_stranger_with_the_pid_of_a_member_gains_nothing(host, keep):
    keep.begin("threads = rx:fifo50")
    host.add_task(703, "job", mask="0-7", cgroup=UNIT, started=50)
    keep(4)
    host.end_process(703)
    host.add_task(703, "rx", mask="0-7", cgroup="/user.slice/session-1.scope", started=900)
    keep(2)
    assert keep.log == []


def test_busy_threads_are_spread_and_keep_their_masks(host, keep):
    keep.begin("ccxs = 1", mask="8,10,12,14")
    for tid, mask, cpu in ((600, "8,10,12,14", 8), (601, "8,10,12,14", 8), (602, "8,10,12,14", 10), (603, "8", 8)):
        keep.spawn(tid, "busy", mask, cpu=cpu)
        host.change_task(tid, state="R")
    assert "3 busy threads on CPU 8" in faults(host)["workloads.placement"].actual
    keep(2)
    assert [tasks.read(host, tid, tid).cpu for tid in (600, 601, 602, 603)] == [14, 12, 10, 8]
    assert [host.mask_of(tid) for tid in (600, 601)] == ["8,10,12,14"] * 2
    faults(host, 0)
    moves = len(keep.log)
    keep(tracking.TURNS)
    assert len(keep.log) == moves == 2


def test_spreading_puts_no_two_threads_with_priorities_of_their_own_on_one_cpu(host, keep):
    keep.begin("cores = 2", *"abcde", mask="8,10")
    for tid in range(501, 506):
        own = {"policy": os.SCHED_FIFO, "priority": 5} if tid > 503 else {}
        host.change_task(tid, state="R", cpu=8, **own)
    keep(2)
    assert tasks.read(host, 504, 504).cpu != tasks.read(host, 505, 505).cpu


def test_where_the_kernel_balances_nothing_is_spread(host, keep):
    host.put("/sys/devices/system/cpu/isolated", "")
    keep.begin("ccxs = 1", "a", "b", mask="8,10,12,14")
    for tid in (501, 502):
        host.change_task(tid, state="R", cpu=8)
    keep(tracking.TURNS * 2)
    assert keep.log == []


def test_it_works_on_without_tuned_and_enacts_no_edit(host, keep):
    keep.begin("threads = rx:fifo50 tx", "rx")
    host.put(file.PATH, FEED + "threads = tx:fifo9")
    host.apply(None)
    keep.restart()
    keep.spawn(600, "tx")
    keep()
    assert keep.places(501, 600) == [("8", 50), ("10", 0)]


def test_a_kill_after_any_change_leaves_nothing_that_cannot_be_undone(host, keep):
    keep.begin("threads = rx:fifo50")
    for point in (1, 2, 3):
        keep.spawn(600 + point, "rx", policy=os.SCHED_RR, priority=7)
        host.changes, host.die_after = [], point
        with pytest.raises(Killed):
            keep()
        keep.restart()
        keep()
        assert keep.places(600 + point) == [("8", 50)]
        host.change_task(600 + point, name="done")
        keep()
        assert keep.places(600 + point) == [("0-7", 7)]


@pytest.mark.parametrize("text", ["", "{", '{"schema_version": 1, "pins": [1], "containers": {}}'])
def test_with_a_damaged_record_of_its_own_it_adopts_the_threads(host, keep, text):
    keep.begin("threads = w*:x2:fifo50", "w0", "w1", "w2")
    keep.end(501)
    keep()
    host.put(kept.PATH, text)
    keep.restart()
    keep.log = []
    keep()
    assert (keep.places(502, 503), keep.log) == ([("10", 50), ("8", 50)], [])


@pytest.mark.parametrize("has_plan", [True, False])
def test_the_pins_in_a_journal_of_1_5_are_adopted_or_else_restored(host, has_plan):
    enact(host, FEED + "threads = rx:fifo50")
    start(host, names=["rx"])
    host.change_task(501, mask="8", policy=os.SCHED_FIFO, priority=50)
    data = json.loads(host.read(journal.PATH))
    for kind, original, written in (("named-affinity", "0-7", "8"), ("named-priority", "0 0", "1 50")):
        data["entries"].append({"knob": [kind, "501", "7"], "original": original, "written": written})
    host.put(journal.PATH, json.dumps(data))
    host.remove("/run/tuned-epyc/keeper-plan.json")
    outcome = life_cycle.apply(host) if has_plan else host.apply(None)
    assert place_of(host, 501) == (("8", 50) if has_plan else HOME)
    assert "named-" not in (host.get(journal.PATH) or "") and (outcome.changes == []) == has_plan


def test_a_move_that_fails_is_told_once_and_tried_again(host, keep, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    with monkeypatch.context() as patch:
        patch.setattr(host, "set_affinity", refuse)
        keep.begin("threads = rx:fifo50", "rx")
        keep(tracking.TURNS)
    assert (len(keep.log), keep.places(501)) == (1, [HOME])
    keep(tracking.TURNS)
    assert keep.places(501) == [("8", 50)]


def claim(host, monkeypatch, pid, user):
    found = {**claims.workloads(host), pid: claims.Joined("feed", user)}
    monkeypatch.setattr(claims, "workloads", lambda _: found)
    host.add_task(pid, "rx", mask="0-7", cgroup="/user.slice/session-1.scope", started=pid)


@pytest.mark.parametrize(
    ("user", "users", "priority"), [(0, "", 50), (7, "", 0), (7, "7", 50), (1, "daemon nosuch", 50)]
)
def test_only_root_and_the_listed_users_get_a_priority_by_hand(host, keep, monkeypatch, user, users, priority):
    enact(host, FEED + f"threads = rx:fifo50\nusers = {users}")
    claim(host, monkeypatch, 700, user)
    keep()
    assert keep.places(700) == [("8", priority)]
    assert all("`users`" in check.actual for check in faults(host, 0 if priority else 1).values())
    start(host, names=["rx"])
    keep()
    assert keep.places(700, 501) == [HOME, ("8", 50)]


def test_a_stranger_cannot_keep_the_core_from_a_trusted_user(host, keep, monkeypatch):
    enact(host, FEED + "threads = rx:fifo50")
    for pid, user in ((700, 7), (701, 0)):
        claim(host, monkeypatch, pid, user)
        keep()
    assert keep.places(700, 701) == [HOME, ("8", 50)]


def test_an_orphan_gains_nothing_when_roots_program_gets_its_parents_pid(host, keep, monkeypatch):
    enact(host, FEED + "threads = rx:fifo50")
    host.add_task(650, "rx", mask="0-7", cgroup="/user.slice/session-1.scope", started=5, parent=720)
    claim(host, monkeypatch, 720, 0)
    keep()
    assert keep.places(650, 720) == [HOME, ("8", 50)]


def test_verify_fails_for_a_double_forked_child_that_keeps_a_core(host, keep, monkeypatch):
    enact(host, FEED + "threads = rx:fifo50")
    claim(host, monkeypatch, 700, 0)
    host.add_task(710, "helper", mask="8", cgroup="/user.slice/session-1.scope", started=800, parent=1)
    keep()
    assert set(faults(host)) == {"workloads.intruders"}


def test_a_stranger_loses_the_priority_that_1_5_gave(host, keep, monkeypatch):
    enact(host, FEED + "threads = rx:fifo50")
    claim(host, monkeypatch, 700, 7)
    host.change_task(700, mask="8", policy=os.SCHED_FIFO, priority=50)
    keep()
    assert keep.places(700) == [("8", 0)]


def add_container(host, cgroup, name="box", user=0, mask=None):
    host.add_task(799, "conmon", mask="0-7", cgroup=f"/machine.slice/libpod-conmon-{ID}.scope")
    host.set_user(799, user)
    if "libpod" in cgroup:
        host.put("/proc/799/cmdline", "\0".join(["conmon", "--api-version", "1", "-c", ID, "-u", ID, "-n", name, "-s"]))
    else:
        host.put(f"/var/lib/docker/containers/{ID}/config.v2.json", json.dumps({"Name": "/" + name}))
    for tid, thread in enumerate(["app", "rx"], 800):
        host.add_task(800, thread, mask=mask, cgroup=cgroup, tid=tid, parent=799)


@pytest.mark.parametrize("cgroup", [PODMAN, IN_POD, DOCKER, f"/docker/{ID}"])
@pytest.mark.parametrize(("name", "place"), [("box", ("8", 50)), ("other", HOME)])
def test_a_container_is_a_workloads_by_its_name_and_any_other_is_confined(host, keep, cgroup, name, place):
    enact(host, "[feed]\ncontainers = box\nthreads = rx:fifo50")
    keep(2)
    add_container(host, cgroup, name)
    keep()
    assert keep.places(800, 801) == [HOME, place]
    assert ("workloads.running" in faults(host, 0, "advice")) == (name == "other")


@pytest.mark.parametrize(("parent", "owners"), [("epyc_workload_feed.slice", ["feed"]), ("machine.slice", [])])
def test_the_monitor_of_a_container_is_the_workloads_only_in_its_partition(host, parent, owners):
    enact(host, "[feed]\ncontainers = box")
    conmon, cgroup = tasks.read(host, 1, 1), f"/{parent}/libpod-conmon-{ID}.scope"
    found = members.find(host, record.read(host), {ID: "feed"}, [conmon], lambda _: cgroup)
    assert [member.workload for member in found.values()] == owners


@pytest.mark.parametrize("cgroup", [PODMAN, f"/user.slice/user-7.slice/libpod-{ID}.scope"])
def test_a_users_container_gains_nothing_by_its_name(host, keep, cgroup):
    enact(host, "[feed]\ncontainers = box\nthreads = rx:fifo50")
    add_container(host, cgroup, user=7 if cgroup == PODMAN else 0)
    keep()
    assert keep.places(801) == [HOME]


@pytest.mark.parametrize(
    ("cgroup", "cpus"),
    [
        (DOCKER, "0-31"),
        (f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope", ""),
        (f"/system.slice/slurmstepd.scope/job_1/libpod-{ID}.scope", ""),
        ("/machine.slice/machine-qemu\\x2d1\\x2dweb.scope", ""),
        ("/system.slice/other.service", ""),
        ("/lxc/101/ns", ""),
        ("/lxc.payload.web", "0-31"),
    ],
)
def test_what_names_its_cpus_or_is_no_container_stays(host, keep, cgroup, cpus):
    add_container(host, cgroup)
    host.put(f"/sys/fs/cgroup{cgroup}/cpuset.cpus", cpus)
    keep(2)
    assert keep.log == []


@pytest.mark.parametrize(
    "cgroup",
    [
        "/lxc.payload.web/init.scope",
        "/machine.slice/machine-lxc\\x2d7\\x2dweb.scope/libvirt",
        "/machine.slice/systemd-nspawn@web.service/payload",
        "/machine.slice/machine-web.scope/payload/init.scope",
    ],
)
def test_a_system_container_is_confined_like_any_other(host, keep, cgroup):
    host.add_task(800, "init", cgroup=cgroup)
    keep(2)
    assert host.mask_of(800) == "0-7"


@pytest.mark.parametrize("release", ["6.1.0", "6.2.0"])
def test_after_the_kernel_has_reset_every_mask_each_task_gets_its_own_back(host, keep, release):
    host.put("/proc/sys/kernel/osrelease", release)
    keep.restart()
    masks = {os.getpid(): "0-7", 700: "0-7", 701: "24-27"}
    for pid, mask in masks.items():
        host.add_task(pid, "task", mask=mask, cgroup="/system.slice/other.service")
    keep.begin("cores = 2\nthreads = rx:fifo50", "rx", "mine")
    host.change_task(502, mask="10")
    keep(tracking.TURNS)
    masks.update({MAIN: "0-7", 501: "8", 502: "10"})
    for tid in masks:
        host.change_task(tid, mask="0-31")
    keep()
    expected = masks if release == "6.1.0" else {**dict.fromkeys(masks, "0-31"), MAIN: "0-7", 501: "8", 502: "0-7"}
    assert {tid: host.mask_of(tid) for tid in masks} == expected


@pytest.mark.parametrize(("controllers", "mask"), [("cpuset cpu memory", "0-7"), ("memory", "0-31")])
def test_a_service_that_linux_6_1_has_widened_at_its_start_is_confined(host, keep, controllers, mask):
    host.put("/proc/sys/kernel/osrelease", "6.1.0")
    host.put("/sys/fs/cgroup/cgroup.subtree_control", controllers)
    keep.restart()
    host.add_task(700, "dockerd", mask="0-31", cgroup="/system.slice/docker.service")
    keep()
    assert host.mask_of(700) == mask


def test_a_reset_in_the_middle_of_a_pass_is_noticed(host, monkeypatch):
    def step(keeper):
        lines = real_step(keeper)
        passes.append(keeper)
        if len(passes) == 2:
            for pid in masks:
                host.change_task(pid, mask="0-31")
        keeper.is_needed = len(passes) < 5
        return lines

    host.put("/proc/sys/kernel/osrelease", "6.1.0")
    masks, passes, real_step = {os.getpid(): "0-7", 700: "0-7", 701: "24-27"}, [], service.Keeper.step
    for pid, mask in masks.items():
        host.add_task(pid, "task", mask=mask, cgroup="/system.slice/other.service")
    monkeypatch.setattr(service.Keeper, "step", step)
    list(service.run(host))
    assert {pid: host.mask_of(pid) for pid in masks} == masks


@pytest.mark.parametrize(
    ("properties", "check", "words"),
    [
        ({"ActiveState": "failed", "Result": "signal"}, "running", "feed.service is down, with the result signal"),
        ({"ActiveState": "activating", "SubState": "auto-restart"}, "running", "is down"),
        ({"NRestarts": "4", "ExecMainStartTimestampMonotonic": "98000000"}, "running", "restart 4 was only 2 s ago"),
        ({"NUMAMask": "1"}, "memory", "should use node 0, but feed.service is set to node 1"),
        ({"NUMAPolicy": "default"}, "memory", "feed.service prefers no node"),
    ],
)
def test_verify_fails_for_a_unit(host, keep, properties, check, words):
    keep.begin("threads = rx", "rx")
    host.put("/proc/uptime", "100.0 1")
    host.systemd.units["feed.service"].update(properties)
    assert {name: words in each.actual for name, each in faults(host).items()} == {"workloads." + check: True}


@pytest.mark.parametrize(("policy", "status"), [("bind:1", 1), ("interleave:0-1", 1), ("prefer:0", 0), ("default", 0)])
def test_verify_reads_the_memory_policy_of_a_process(host, keep, policy, status):
    keep.begin("threads = rx", "rx")
    host.put(f"/proc/{MAIN}/maps", "55d0c0a00000-55d0c0a02000 r--p 00000000 fe:01 17   /usr/bin/feed")
    host.put(f"/proc/{MAIN}/numa_maps", f"55d0c0a00000 {policy} file=/usr/bin/feed mapped=2 N0=2")
    assert "workloads.memory" in faults(host, status, "failed" if status else "passed")


def test_verify_does_not_pass_a_memory_policy_that_it_could_not_read(host, keep):
    keep.begin("threads = rx", "rx")
    assert "cannot be read" in faults(host, 0, "unavailable")["workloads.memory"].actual


@pytest.mark.parametrize(("appears", "status"), [(20, 0), (99, 1)])
def test_verify_waits_for_the_threads_of_a_new_program_for_half_a_minute(host, keep, appears, status):
    def pause():
        if host.slept == appears:
            keep.spawn(600, "rx", "8")

    keep.begin("threads = rx")
    host.put("/proc/uptime", "2.0 1")
    host.slept, host.on_sleep = 0, pause
    assert set(faults(host, status)) <= {"workloads.missing"}
    assert min(appears, 30) <= host.slept < 35


def test_each_unit_of_a_workload_is_judged(host, keep):
    enact(host, "[feed]\nunits = feed batch")
    start(host, names=[], mask="8,10,12,14")
    assert faults(host, 0, "advice")["workloads.running"].actual == "batch.service is not running"
    host.systemd.add("batch.service")
    assert "batch.service is active, but no process" in faults(host)["workloads.reach"].actual


@pytest.mark.parametrize(("verb", "status"), [("run", 1), ("ps", 0)])
def test_verify_fails_for_a_docker_container_that_a_unit_starts_without_naming_it(host, keep, verb, status):
    keep.begin("other_threads = housekeeping")
    host.add_task(700, "docker", mask="0-7", cgroup=UNIT)
    host.put("/proc/700/cmdline", f"docker\0{verb}\0")
    assert set(faults(host, status)) <= {"workloads.reach"}


def test_verify_fails_for_a_thread_that_waits_behind_one_with_a_priority_of_its_own(host, keep):
    keep.begin("cores = 2", "hot", "child", mask="8,10")
    for tid in (501, 502):
        host.change_task(tid, mask="8", state="R", policy=os.SCHED_FIFO, priority=50)
    assert "waits for CPU 8, which the real-time thread" in faults(host)["workloads.placement"].actual


def test_threads_that_are_spread_and_run_by_turns_pass(host, keep):
    def run(*tids):
        for tid in range(501, 505):
            host.change_task(tid, state="R" if tid in tids else "S", cpu=8 if tid < 503 else 10)

    keep.begin("cores = 2", *"abcd", mask="8,10")
    run(501, 502)
    host.on_sleep = lambda: run(503, 504)
    assert faults(host, 0) == {}


def test_verify_fails_for_a_program_that_has_left_its_unit(host, keep):
    enact(host, FEED)
    host.systemd.add("feed.service", MainPID="700")
    host.add_task(700, "su", mask="0-7", cgroup="/user.slice/user-7.slice/session-c1.scope")
    check = faults(host)["workloads.reach"]
    assert "su (pid 700) runs in /user.slice/user-7.slice" in check.actual and "User=" in check.fix


def test_verify_names_the_line_for_a_container_beyond_reach(host, keep):
    keep.begin("other_threads = housekeeping")
    add_container(host, PODMAN, mask="0-7")
    host.change_task(799, cgroup=UNIT)
    assert "Add `containers = box` to [feed]" in faults(host)["workloads.reach"].fix
    host.put(f"/sys/fs/cgroup{PODMAN}/cpuset.cpus.effective", "0-7")
    enact(host, FEED + "other_threads = housekeeping\ncontainers = box")
    assert "without --cpuset-cpus" in faults(host)["workloads.reach"].fix


def test_verify_fails_without_the_keeper_and_apply_starts_it(host):
    host.systemd("stop", "epyc-keeper.service")
    assert set(faults(host)) == {"tasks.keeper"}
    assert life_cycle.apply(host).changes == ["epyc-keeper.service: stopped -> running"]
    assert verdict(host)[0] == 0


def test_status_shows_what_is_and_which_irqs_are_managed(host, keep):
    keep.begin("threads = rx:fifo50", "rx")
    host.add_irq(50, "nvme0q3", "9")
    host.managed[50] = errno.EIO
    host.put("/sys/kernel/irq/50/per_cpu_count", ",".join("5" if cpu == 9 else "0" for cpu in range(32)))
    life_cycle.apply(host)
    text, data = shown(host)
    assert "rx on CPU 8 at FIFO 50" in text and "!" not in text
    assert "IRQ 50 (nvme0q3): managed by the kernel, and has fired here 5 times" in text
    assert [(irq["managed"], irq["count"]) for irq in data["isolated_cpus"][1]["irqs"]] == [(True, 5)]
    host.change_task(501, mask="0-7", policy=0, priority=0)
    assert "rx on CPUs 0-7;" in shown(host)[0] and "! feed: rx (pid 501)" in shown(host)[0]
    host.end_process(MAIN)
    assert "no thread is there now" in shown(host)[0] and "FIFO" not in shown(host)[0]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_threads_do_no_cpu_has_two_real_time_threads_and_no_holder_moves(host, keep, seed):
    rng, live = random.Random(seed), {}
    others = rng.choice(["workload", "housekeeping"])
    enact(host, FEED + f"cores = 6\nthreads = a*:x2:fifo50 b*:fifo40 c*\nother_threads = {others}")
    home = record.read(host)[0].start_cpus(cpulist.parse("0-7"))
    start(host, names=[], mask=cpulist.to_text(home))
    for tid in range(600, 640):
        name, parent = rng.choice(["a1", "a2", "b1", "b2", "c1", "c2", "x"]), rng.choice([MAIN, *live])
        action, touched = rng.choice(["spawn", "spawn", "inherit", "rename", "end", "restart"]), parent
        if action in ("spawn", "inherit"):
            task, touched = tasks.read(host, parent, parent), tid
            name = task.name if action == "inherit" else name
            keep.spawn(tid, name, host.mask_of(parent), policy=task.policy, priority=task.priority)
            live[tid] = None
        elif action == "restart":
            keep.restart()
        elif parent != MAIN and action == "rename":
            host.change_task(parent, name=name)
        elif parent != MAIN:
            keep.end(parent)
            del live[parent]
        keep()
        now = {each: place_of(host, each) for each in live}
        real_time = [mask for mask, priority in now.values() if priority]
        assert all(mask.isdigit() and [m for m, _ in now.values()].count(mask) == 1 for mask in real_time), now
        assert all(now[each] == was for each, was in live.items() if was and was[1] and each != touched)
        live, moves = now, len(keep.log)
        keep()
        assert keep.log[moves:] == []
