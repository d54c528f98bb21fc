"""The owners of cores, and the commands that ask for them, on a fake host."""

import json
import os

import pytest

from fake_host import FakeHost
from machines import GUEST, M32, machine, plan_for
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cli import main, options, ownership, pin, run, status, sweep, vm
from tuned_epyc.errors import UserError
from tuned_epyc.host import scope
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.jitter import preflight
from tuned_epyc.jobs import memory, start
from tuned_epyc.machine.model import Device
from tuned_epyc.owners import claims, members, table
from tuned_epyc.vm import hypervisor
from tuned_epyc.workloads import file, record

VCPU = "/machine.slice/machine-qemu\\x2d3\\x2dweb\\x2d1.scope/libvirt/vcpu0"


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
        self.apply(self.plan)
        for module in (options, ownership, pin, run, status, sweep, vm):
            monkeypatch.setattr(module, "Host", lambda: self)
        monkeypatch.setattr(options.hwloc, "load", lambda _=None: topology)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: self.mask)
        monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
        monkeypatch.setattr(memory, "apply", lambda policy: setattr(self, "policy", policy))
        monkeypatch.setattr(start, "exec_job", self._exec)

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

    def claim(self, pid, target, prefix="epyc-tune-claim"):
        self.put(f"/proc/{pid}/stat", self.read(f"/proc/{pid}/task/{pid}/stat"))
        namespace = os.stat(self.path("/proc/self/ns/pid")).st_ino
        os.symlink(target, self.path(f"{claims.FOLDER}/{prefix}.{namespace}.{pid}.7"))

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
        assert (shell(f"run --workload {name} -- true"), shell.policy) == (cpus, (memory.PREFERRED, {node}))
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
    assert (shell("run --node 3 -- true"), shell.policy) == ("48-55", (memory.PREFERRED, {3}))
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


def test_a_program_run_as_a_workload_is_known_with_its_children(shell, monkeypatch):
    shell.add_task(700, "main", mask="0-7")
    shell.add_task(650, "hot", mask="0-7", parent=700, started=8)
    shell.claim(700, "feed", "epyc-tune-workload")
    shell.enact("[feed]\nthreads = hot")
    assert shell.mask_of(650) == "8"
    assert shell("run --workload feed -- true") == "0-7" and "already running, as pid 650" in shell.said
    real = os.lstat
    monkeypatch.setattr(os, "lstat", lambda path: os.stat_result([*real(path)[:4], 4242, *real(path)[5:]]))
    assert members.processes(shell, record.read(shell), []) == {}, "a claim for another user's process is ignored"


def test_beside_the_running_service_a_users_program_gets_none_of_its_cores(shell):
    shell.add_task(500, "hot", mask="0-7", cgroup="/system.slice/feed.service")
    shell.add_task(700, "hot", mask="0-7")
    shell.claim(700, "feed", "epyc-tune-workload")
    shell.enact("[feed]\nunits = feed\nthreads = hot:fifo50")
    assert (shell.mask_of(500), shell.mask_of(700)) == ("8", "0-7")


def test_the_runuser_of_our_sudo_line_owns_nothing(shell):
    shell.add_task(699, "runuser", mask="8-31")
    shell.add_task(700, "simv", mask="8-9", parent=699)
    shell.claim(700, "8-9")
    assert shell("cpus free") == "10-31"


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
    monkeypatch.setattr(hypervisor, "domains", lambda _: [])
    shell.plan = plan_for(topology, housekeeping="0-7")
    shell.put(CPU_FOLDER + "/isolated", "8-63")
    shell.enact("[a]\nnode = 1")
    assert record.read(shell)[0].held == set(range(32, 40))
    assert shell("vm --vcpus 8 --count 6 --memory 1G")
    assert "The guests' emulator threads would run beside the workload a on CPUs 32-39." in shell.said
