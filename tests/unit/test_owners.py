"""The owners of cores, and the commands that ask for them, on a fake host."""

import json
import os
import shutil

import pytest

from fake_host import FakeHost
from machines import GUEST, M32, epyc_tune, machine, plan_for
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cli import guest_inventory, main, options, ownership, pin, run, status, sweep
from tuned_epyc.errors import UserError
from tuned_epyc.host import scope
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.hypervisors import libvirt_daemon
from tuned_epyc.jitter import preflight
from tuned_epyc.jobs import memory, start
from tuned_epyc.machine.model import Device
from tuned_epyc.owners import claims, isolation, loans, snapshot, table
from tuned_epyc.reconciler import concerns, lending
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.workloads import file, record

VCPU = "/machine.slice/machine-qemu\\x2d3\\x2dweb\\x2d1.scope/libvirt/vcpu0"
ANN, BOB = 1000, 1001
LOGIN = "/user.slice/user-1000.slice/session-3.scope"
GUEST_OF_8 = "vm --vcpus 8 --memory 1G --format json"


class Started(BaseException):
    """Stands for the exec that replaces `run` with the job."""


class Shell(FakeHost):
    """A host that was booted into epyc-lowlatency, as seen from a login shell."""

    def __init__(self, root, monkeypatch, capsys, topology=M32):
        super().__init__(root, topology)
        self.capsys, self.plan, self.policy = capsys, plan_for(topology), None
        self.mask = self.plan.housekeeping
        self.put(CPU_FOLDER + "/isolated", cpulist.to_text(self.plan.isolated))
        self.put("/proc/cmdline", " ".join(self.plan.boot_args))
        self.put("/proc/self/ns/pid", "")
        self.put("/proc/self/stat", self.read("/proc/1/task/1/stat"))
        os.makedirs(self.path(claims.FOLDER))
        os.chmod(self.path(claims.FOLDER), 0o1777)
        self.apply(self.plan)
        for module in (options, ownership, pin, run, status, sweep, guest_inventory):
            monkeypatch.setattr(module, "Host", lambda: self)
        monkeypatch.setattr(options.hwloc, "load", lambda _=None: topology)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: self.mask)
        monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
        monkeypatch.setattr(memory, "apply", lambda policy: setattr(self, "policy", policy))
        monkeypatch.setattr(start, "exec_job", self._exec)
        self.makers, self._real_lstat = {}, os.lstat
        monkeypatch.setattr(os, "lstat", self._lstat)

    def _lstat(self, path, **options):
        """Gives a claim the uid of its maker, whoever runs the tests."""
        real = self._real_lstat(path, **options)
        return os.stat_result([*real[:4], self.makers[path], *real[5:]]) if path in self.makers else real

    def _exec(self, _, variables):
        self.variables = variables
        raise Started

    def set_affinity(self, tid, cpus):
        if tid:
            super().set_affinity(tid, cpus)
        self.job = cpulist.to_text(cpus)

    def enact(self, text):
        self.put(file.PATH, text)
        assert self.apply(self.plan).failures == []

    def claim(self, pid, target, prefix="epyc-tune-claim", maker=0):
        self.put(f"/proc/{pid}/stat", self.read(f"/proc/{pid}/task/{pid}/stat"))
        namespace = os.stat(self.path("/proc/self/ns/pid")).st_ino
        path = self.path(f"{claims.FOLDER}/{prefix}.{namespace}.{pid}.7")
        os.symlink(target, path)
        self.makers[path] = maker

    def add_users_task(self, pid, name, mask, user=ANN, cgroup=LOGIN):
        self.add_task(pid, name, mask=mask, cgroup=cgroup)
        self.set_user(pid, user)

    def owners(self):
        return [(owner["kind"], owner["held"]) for owner in json.loads(self("status --format json"))["owners"]]

    def __call__(self, line):
        """The command's output, or for `run` the job's CPUs. A refusal gives None."""
        try:
            exit_status = main.main(line.split())
        except Started:
            exit_status = None
        printed, self.said = self.capsys.readouterr()
        assert exit_status in (0, 2, None)
        return {0: printed.strip(), 2: None}[exit_status] if exit_status is not None else self.job


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    return Shell(tmp_path, monkeypatch, capsys)


def test_each_kind_of_owner(shell):
    shell.enact("[feed]\nunits = feed\ncores = 1")
    shell.add_task(500, "feed", mask="8", cgroup="/system.slice/feed.service")
    shell.add_task(600, "qemu", mask="0-7", cgroup=VCPU)
    shell.add_task(600, "CPU 0/KVM", mask="16", cgroup=VCPU, tid=601)
    shell.add_task(610, "kvm", mask="18-19", cgroup="/qemu.slice/200.scope")
    shell.add_task(615, "qemu", mask="20-21")
    shell.add_task(615, "CPU 0/KVM", mask="20", tid=616)
    shell.add_task(620, "unpinned", cgroup=VCPU.replace("web", "other"))
    shell.add_task(700, "simv", mask="24-27")
    shell.add_task(701, "child", mask="26", parent=700)
    shell.claim(700, "24-27")
    shell.add_task(800, "hot", mask="30", policy=os.SCHED_FIFO, priority=9, cgroup="/system.slice/old.service")
    shell.add_irq(50, "nvme0q3", "30")
    found = json.loads(shell("status --format json"))
    assert [tuple(owner[key] for key in ("kind", "name", "cpus", "held")) for owner in found["owners"]] == [
        ("workload", "feed", "8", "8-15"),
        ("job", "simv (pid 700)", "24-27", "24-27"),
        ("guest", "web-1", "16", "16-17"),
        ("guest", "200", "18-19", "18-19"),
        ("guest", "qemu (pid 615)", "20-21", "20-21"),
        ("task", "hot (pid 800)", "30", "30-31"),
    ]
    assert found["free"] == shell("cpus free") == "22-23,28-29"
    text = " ".join(shell("status").split())
    assert "30 hot (pid 800, old.service) at real-time priority 9 IRQ 50 (nvme0q3)" in text
    assert "node 0: 0 whole CCXs, 2 cores" in text


def test_two_workloads_keep_their_ccxs_and_nodes_in_either_order(tmp_path, monkeypatch, capsys):
    shell = Shell(tmp_path, monkeypatch, capsys, GUEST)
    shell.enact("[a]\n[b]\nhugepages = 8M")
    for name in "abba":
        cpus, node = {"a": ("4,6", 0), "b": ("12,14", 1)}[name]
        assert (shell(f"run --workload {name} -- true"), shell.policy) == (cpus, (memory.Mode.PREFERRED, {node}))
        assert shell.variables == {"EPYC_WORKLOAD": name, "EPYC_CPUS": cpus, "EPYC_HOUSEKEEPING": "0-3,8-11"}
    assert shell.read("/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages") == "4"


@pytest.mark.parametrize(
    "options",
    [{}, {"policy": os.SCHED_FIFO, "priority": 50}, {"cgroup": VCPU}],
    ids=["asleep", "real-time", "an idle guest"],
)
def test_nothing_is_put_on_the_cores_of_a_pinned_task(shell, options):
    for pid, cpu in enumerate((8, 10, 12, 15), 500):
        shell.add_task(pid, "pinned", mask=str(cpu), **options)
    assert shell("run -- true") == "16-23"
    assert shell("pin --smt --format cpulist") == "16-31" and "Left alone: the " in shell.said
    assert json.loads(shell("vm --vcpus 8 --memory 1G --format json"))["guests"][0]["cpus"] == "16-23"
    assert shell("sweep --cores-per-l3 9 -- true") is None
    assert shell("run --cores 9 -- true") is None and "on CPUs 8-" in shell.said


def test_run_shares_with_jobs_and_never_with_a_workload(shell):
    shell.enact("[a]\ncores = 1\n[b]\ncores = 1\nshare_l3 = true")
    shell.add_task(700, "simv", mask="24-31")
    shell.claim(700, "24-31")
    assert shell("run -- true") == "24-31" and "shares CPUs 24-31" in shell.said
    assert shell("pin") is None and "the job simv (pid 700) on CPUs 24-31" in shell.said
    shell.enact("[a]\ncores = 1\n[b]\ncores = 1\nshare_l3 = true\n[c]")
    assert shell("run --cores 1 -- true") is None and "no core is free, beside the workload a" in shell.said


def test_run_keeps_to_the_nodes_and_devices_that_it_is_given(tmp_path, monkeypatch, capsys):
    devices = tuple(
        Device(f"0000:0{n}:00.0", "network", (f"ib{n}",), cpulist.parse(f"{16 * n}-{16 * n + 15}")) for n in (1, 2)
    )
    shell = Shell(
        tmp_path, monkeypatch, capsys, machine(nodes=4, ccxs=2, numbering="adjacent")._replace(devices=devices)
    )
    assert (shell("run --node 3 -- true"), shell.policy) == ("48-55", (memory.Mode.PREFERRED, {3}))
    assert shell("run --near ib2 -- true") == "32-39"
    for words in ("--node 1,2", "--node 1 --node 2", "--near ib1 --near ib2"):
        assert shell(f"run --cores 16 {words} -- true") == "16-47"
    assert shell("run --near ib1 --near ib2 --node 2 -- true") == "32-39"
    assert shell("run --cores 9 --node 1 -- true") is None and "limit here is 8 cores" in shell.said
    assert shell("run --node 3-4 -- true") is None and "none is on NUMA node 4\nUse --node 0-3." in shell.said
    assert shell("run --near ib1 --node 2 -- true") is None and "Use --node 1." in shell.said
    os.environ["NSLOTS"] = "9"
    assert shell("run --cores auto --node 1 -- true") == "16-31" and "gave the job 9 cores" in shell.said


def test_a_dry_run_says_where_and_changes_nothing(shell, monkeypatch):
    shell.enact("[feed]")
    shell.add_task(700, "simv", mask="16-23")
    shell.claim(700, "16-23")
    shell.job, before = None, shell.names(claims.FOLDER)
    with monkeypatch.context() as patch:
        patch.setattr(scope, "enter", lambda *_: pytest.fail("a dry run asked for a scope"))
        assert shell("run --dry-run --cores 2") == "2 cores in CCX 3 on node 0: CPUs 24-27"
        assert shell("run --dry-run --cores 5 -- true") and "shares CPUs" in shell.said
        assert shell("run --dry-run --workload feed").startswith("feed on ")
    assert (shell.job, shell.policy, shell.names(claims.FOLDER)) == (None, None, before)
    assert shell("run --cores 2 -- true") == "24-27"


def test_a_starter_sets_no_variable_and_never_refuses_a_job(shell):
    os.environ["NSLOTS"] = "2"
    assert (shell("run --cores auto --starter -- true"), shell.variables) == ("8-11", {})
    shell.enact("[a]\n[b]\n[c]")
    shell.job = "where it was"
    assert shell("run --cores auto --starter -- true") == "where it was"
    assert "starts without being placed: no core is free" in shell.said
    assert shell("run --cores auto --starter --dry-run") is None


def test_a_caller_may_use_the_cpus_that_it_was_given(shell):
    shell.enact("[a]")
    shell.add_task(900, "bash", mask="16-23")
    shell.mask = cpulist.parse("16-23")
    assert shell("run -- true") == "16-23"
    for tid, mask in ((910, "16-23"), (911, "16")):
        shell.add_task(910, "other", mask=mask, tid=tid)
    assert shell("run -- true") is None
    shell.mask = cpulist.parse("8,10")
    assert shell("pin --format cpulist") is None
    os.environ["EPYC_WORKLOAD"] = "a"
    assert shell("pin --format cpulist") == "8,10"


def test_with_a_reboot_pending_only_cpus_that_are_isolated_now_are_used(shell):
    shell.plan = plan_for(M32, housekeeping="0-1")
    shell.enact("[a]\n[b]\n[c]\n[d]")
    assert shell("cpus d") == "2,4,6"
    assert shell("run --workload d -- true") is None and "not isolated yet" in shell.said
    shell.enact("")
    assert shell("run --cores 12 -- true") == "8-31" and "CPUs 2-7 are not isolated until" in shell.said
    assert shell("pin --smt --format cpulist") == "8-31"
    shell.apply(plan_for(M32, housekeeping="0-15"))
    assert shell("run -- true") == "16-23"
    shell.apply(plan_for(M32, isolated_cores="2-7"))
    assert shell("run -- true") is None and "Reboot" in shell.said


def test_before_the_first_boot_the_plan_is_used_with_a_warning(shell):
    shell.put(CPU_FOLDER + "/isolated", "")
    shell.put("/proc/cmdline", "ro")
    shell.mask = M32.online
    assert shell("run -- true") == "8-15" and "No CPU is isolated until the next boot" in shell.said
    shell.put("/proc/cmdline", "ro isolcpus=managed_irq,16-31")
    assert shell("run -- true") == "16-23"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--workload fed", "Did you mean 'feed'?"),
        ("--workload feed --cores 1", "does not go with --cores"),
        ("--workload feed --near ib0 --node 0", "does not go with --near or --node"),
        ("--workload feed --starter", "does not go with --starter"),
    ],
)
def test_run_as_a_workload_refuses(shell, words, message):
    shell.enact("[feed]")
    assert shell(f"run {words} -- true") is None and message in shell.said


def test_a_program_run_as_a_workload_is_known_with_its_children(shell):
    shell.add_task(700, "main", mask="0-7")
    shell.add_task(650, "hot", mask="0-7", parent=700, started=8)
    shell.claim(700, "feed", "epyc-tune-workload")
    shell.enact("[feed]\nthreads = hot")
    assert shell.mask_of(650) == "8"
    assert shell("run --workload feed -- true") == "0-7" and "already running, as pid 650" in shell.said
    shell.makers = dict.fromkeys(shell.makers, ANN)
    assert snapshot.take(shell, record.read(shell)).threads == [], "a claim for another user's process is ignored"


def test_beside_the_running_service_a_users_program_gets_none_of_its_cores(shell):
    shell.add_task(500, "hot", mask="0-7", cgroup="/system.slice/feed.service")
    shell.add_task(700, "hot", mask="0-7")
    shell.claim(700, "feed", "epyc-tune-workload")
    shell.enact("[feed]\nunits = feed\nthreads = hot:fifo50")
    assert (shell.mask_of(500), shell.mask_of(700)) == ("8", "0-7")


@pytest.mark.parametrize(
    ("maker", "real", "effective", "counts"),
    [(ANN, 0, 0, False), (ANN, BOB, BOB, False), (ANN, ANN, ANN, True), (ANN, ANN, 0, True), (0, ANN, ANN, True)],
    ids=["root's process", "another user's", "her own", "her setuid program", "root's job as her"],
)
def test_a_claim_counts_only_for_its_makers_own_process(shell, maker, real, effective, counts):
    shell.add_task(700, "simv", mask="0-7", cgroup=LOGIN)
    shell.set_user(700, real, effective)
    shell.claim(700, "8-31", maker=maker)
    shell.claim(700, "feed", "epyc-tune-workload", maker)
    assert shell.owners() == ([("job", "8-31")] if counts else [])
    assert claims.workloads(shell) == ({700: ("feed", maker)} if counts else {})


@pytest.mark.parametrize(
    ("maker", "is_ours", "counts"), [(ANN, True, True), (ANN, False, False), (BOB, True, False), (BOB, False, True)]
)
def test_with_hidepid_a_claim_is_judged_by_whether_the_process_is_ours(shell, monkeypatch, maker, is_ours, counts):
    def kill(*_):
        if not is_ours:
            raise PermissionError

    shell.add_task(700, "simv")
    shell.claim(700, "8-9", maker=maker)
    shutil.rmtree(shell.path("/proc/700"))
    monkeypatch.setattr(os, "getuid", lambda: ANN)
    monkeypatch.setattr(os, "kill", kill)
    assert claims.held(shell) == ([{8, 9}] if counts else [])


def occupy(shell, road, cpus):
    """Each way in which an ordinary user can come to hold CPUs. Returns the kind of owner that she is."""
    cgroup = {
        "cron": "/system.slice/cron.service",
        "a guest's scope": "/user.slice/user-1000.slice/user@1000.service/machine-qemu\\x2d1\\x2dweb.scope",
    }.get(road, LOGIN)
    shell.add_task(690, "cron", mask="0-7", cgroup="/system.slice/cron.service")
    shell.add_users_task(700, "CPU 0/KVM" if road == "a vCPU's name" else "simv", cpus, cgroup=cgroup)
    if road == "claim":
        shell.claim(700, cpus, maker=ANN)
    return {"claim": "job", "a guest's scope": "guest", "a vCPU's name": "guest"}.get(road, "task")


ROADS = pytest.mark.parametrize("road", ["claim", "taskset", "cron", "a guest's scope", "a vCPU's name"])


@ROADS
def test_an_ordinary_user_on_every_cpu_blocks_nobody(shell, road):
    kind = occupy(shell, road, "8-31")
    assert shell.owners() == [(kind, "8-31")]
    assert shell(GUEST_OF_8) and "shares its cores with an ordinary user's work" in shell.said
    assert "(pid 700) on CPUs" in shell.said
    assert shell("run -- true") == "8-15" and "shares CPUs 8-15" in shell.said
    shell.enact("[feed]")
    assert shell("cpus feed") == "8,10,12,14"


@ROADS
def test_an_ordinary_user_is_left_alone_while_there_is_room(shell, road):
    occupy(shell, road, "8-23")
    assert json.loads(shell(GUEST_OF_8))["guests"][0]["cpus"] == "24-31" and "ordinary" not in shell.said
    assert (shell("run --dry-run").split()[-1], "shares" in shell.said) == ("24-31", False)
    assert shell("run -- true") == "24-31"
    shell.enact("[feed]")
    assert shell("cpus feed") == "24,26,28,30"


@ROADS
def test_an_ordinary_user_blocks_no_loan(shell, road):
    shell.put("/proc/cmdline", "ro")
    shell.put(CPU_FOLDER + "/isolated", "")
    shell.put("/sys/fs/cgroup/cgroup.controllers", "cpuset")
    assert shell.apply(plan_for(M32, isolation="dynamic")).failures == []
    occupy(shell, road, "8-31")
    outcome = lending.lend(shell, [])
    assert (outcome.failures, loans.read(shell)) == ([], set(range(8, 32)))
    assert "(pid 700) on CPUs 8-31" in outcome.notes[-1]


def test_an_ordinary_user_cannot_widen_a_workload_or_a_guest(shell):
    shell.enact("[feed]")
    shell.add_task(600, "qemu", mask="16-17", cgroup=VCPU)
    shell.add_users_task(700, "main", "8-31")
    shell.add_users_task(710, "qemu", "8-31", cgroup="/user.slice" + VCPU)
    shell.claim(700, "feed", "epyc-tune-workload", ANN)
    assert shell.owners() == [("workload", "8-15"), ("guest", "16-17"), ("task", "8-31"), ("guest", "8-31")]
    assert json.loads(shell(GUEST_OF_8))["guests"][0]["cpus"] == "24-31"


@pytest.mark.parametrize(
    ("user", "cgroup"),
    [(0, LOGIN), (BOB, "/system.slice/old.service"), (64055, VCPU), (BOB, "/kubepods.slice/pod.scope")],
    ids=["root's task", "a service with User=", "libvirt's guest", "a pod"],
)
def test_what_root_has_pinned_never_gives_way_even_inside_a_users_claim(shell, user, cgroup):
    shell.add_users_task(500, "hot", "8-31", user, cgroup)
    occupy(shell, "claim", "8-31")
    assert (shell(GUEST_OF_8), shell("run -- true")) == (None, None)


def test_the_runuser_of_our_sudo_line_owns_nothing(shell):
    shell.add_task(699, "runuser", mask="8-31")
    shell.add_task(700, "simv", mask="8-9", parent=699)
    shell.claim(700, "8-9")
    assert shell("cpus free") == "10-31"


@pytest.mark.parametrize("user", [0, ANN])
def test_a_task_that_only_calls_itself_runuser_owns_its_cores(shell, user):
    shell.add_users_task(699, "runuser", "8-15", user)
    if user:
        shell.add_users_task(700, "simv", "0-7")
        shell.change_task(700, parent=699)
        shell.claim(700, "0-1")
    assert shell("cpus free") == "16-31"


def shut_off(name, cpus):
    pins = "".join(f"<vcpupin vcpu='{n}' cpuset='{cpu}'/>" for n, cpu in enumerate(cpus))
    size = f"<memory unit='GiB'>1</memory><vcpu>{len(cpus)}</vcpu>"
    return f"<domain type='kvm'><name>{name}</name>{size}<cputune>{pins}</cputune></domain>"


def test_every_placer_keeps_off_a_guest_that_is_shut_off_and_none_asks_libvirt(shell, monkeypatch):
    monkeypatch.setattr(libvirt_daemon, "domains", lambda _: pytest.fail("libvirt was asked"))
    shell.put("/etc/libvirt/qemu/db.xml", shut_off("db", [8, 9]))
    shell.put("/etc/libvirt/qemu/damaged.xml", "<domain")
    assert shell.owners() == [("guest", "8-9")] and shell("cpus free") == "10-31"
    assert shell("pin --smt --format cpulist") == "10-31"
    assert shell("run --dry-run").endswith("16-23")
    shell.enact("[feed]\ncores = 1")
    assert record.read(shell)[0].held == set(range(16, 24))


@pytest.mark.parametrize("command", ["cpus free", "pin --format cpulist", "run --dry-run", "apply"])
def test_a_guest_whose_file_is_damaged_is_not_overlooked_in_silence(shell, command):
    shell.put("/etc/libvirt/qemu/damaged.xml", "<domain")
    if command == "apply":
        shell.put(file.PATH, "[feed]")
        shell.said = " ".join(shell.apply(shell.plan).notes)
    else:
        assert shell(command)
    assert "the guest in damaged.xml are not counted" in shell.said


def test_a_workload_takes_the_cores_of_a_shut_off_guest_only_if_nothing_else_fits(shell):
    shell.put("/etc/libvirt/qemu/db.xml", shut_off("db", [8, 16, 24]))
    shell.put(file.PATH, "[feed]")
    outcome = shell.apply(shell.plan)
    assert outcome.failures == [] and "The cores of feed are in use by the guest db on CPUs 8-9." in outcome.notes


@pytest.mark.parametrize("command", ["status", "plan", "cpus feed"])
def test_on_another_machine_a_workload_avoids_the_existing_guests(tmp_path, command):
    (tmp_path / "w.conf").write_text("[feed]\ncores = 1")
    given = [
        "--topology",
        "pack:1 [numa] l3:4 core:4 pu:2",
        "--profile",
        "lowlatency",
        "--workloads",
        tmp_path / "w.conf",
    ]
    if command != "cpus feed":
        given += ["--format", "json"]
    (tmp_path / "db.xml").write_text(shut_off("db", [8, 9]))
    printed = epyc_tune(*command.split(), *map(str, given), "--existing", str(tmp_path / "db.xml")).stdout
    found = printed.strip() if command == "cpus feed" else json.loads(printed)
    if command != "cpus feed":
        found = found["owners" if command == "status" else "workloads"][0]["cpus"]
    assert found == "16"


def test_every_reader_has_the_same_idea_of_what_is_isolated_now(shell):
    shell.put(CPU_FOLDER + "/isolated", "")
    shell.put("/proc/cmdline", "ro isolcpus=managed_irq,4-31,99")
    context = concerns.context(shell, shell.plan, Journal(shell))
    assert isolation.now(shell) == preflight.isolated(shell) == M32.online - context.targets == set(range(4, 32))


def test_status_and_cpus_warn_of_an_edit_and_of_a_refused_file(shell):
    shell.enact("[a]")
    shell.put(file.PATH, "[b]\n[a]")
    assert "not applied" in (shell("status") and shell.said) and shell("cpus b") == "16,18,20,22"
    shell.put(file.PATH, "[a]\nnode = 7")
    assert shell("cpus a") == "8,10,12,14" and "line 2: there is no node 7" in shell.said
    assert shell("plan") is None and shell("plan --format cmdline")


def test_jitter_names_a_running_workload_and_warns_of_a_stopped_one(shell):
    shell.enact("[feed]\nunits = feed\ncores = 1")
    places = preflight.place(shell, frozenset([12]), False)
    assert any("Do not start the workload feed" in text for text in preflight.check(shell, places, False))
    shell.add_task(500, "feed", mask="8", cgroup="/system.slice/feed.service")
    with pytest.raises(UserError, match=r"would disturb the workload feed \(pid 500\)"):
        preflight.check(shell, places, False)
    assert table.free(published.read_plan(shell), table.live(shell, shell.plan, record.read(shell))) == set(
        range(16, 32)
    )


def test_vm_takes_the_workloads_from_the_active_plan_and_not_from_its_own(tmp_path, monkeypatch, capsys):
    topology = machine(sockets=2, numbering="adjacent")
    shell = Shell(tmp_path, monkeypatch, capsys, topology)
    monkeypatch.setattr(libvirt_daemon, "domains", lambda _: [])
    shell.plan = plan_for(topology, housekeeping="0-7")
    shell.put(CPU_FOLDER + "/isolated", "8-63")
    shell.enact("[a]\nnode = 1")
    assert record.read(shell)[0].held == set(range(32, 40))
    assert shell("vm --vcpus 8 --count 6 --memory 1G")
    assert "The guests' emulator threads would run beside the workload a on CPUs 32-39." in shell.said
