"""The caller's cpuset, the scope that leaves a confined slice, and the pool that follows from both."""

import os
import shlex
import sys

import pytest

from machines import M32, plan_for
from tuned_epyc import cpulist, process
from tuned_epyc.errors import UserError
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import pool

LOGIN = "/user.slice/user-1000.slice/session-3.scope"
ISOLATED = cpulist.parse("8-31")


class Tree(Host):
    superuser = True
    systemd_run_help = ""

    def is_root(self):
        return self.superuser

    def run(self, *command):
        return process.Result(0, self.systemd_run_help, "")


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "SGE_JOB_SPOOL_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "argv", ["/usr/bin/epyc-tune", "run", "--", "echo", "$HOME and more"])
    monkeypatch.setattr(os, "execvp", lambda _, words: tree.started.append(words))
    tree = Tree(str(tmp_path))
    tree.started = []
    tree.save("/sys/devices/system/cpu/online", "0-31")
    return tree


def join(host, path, limits):
    host.save("/proc/self/cgroup", f"0::{path}\n")
    host.save("/sys/fs/cgroup/cpuset.cpus.effective", "0-31")
    for group, cpus in limits.items():
        for name in ("cpuset.cpus", "cpuset.cpus.effective"):
            host.save(f"/sys/fs/cgroup{group}/{name}", cpus)


def pool_of(host, profile, mask):
    return cpulist.to_text(pool.usable(plan_for(M32, profile), scope.cpuset(host), cpulist.parse(mask)))


@pytest.mark.parametrize(
    ("profile", "mask", "expected"),
    [
        ("lowlatency", "0-7", "8-31"),
        ("lowlatency", "0-31", "8-31"),
        ("lowlatency", "16-19", "16-19"),
        ("lowlatency", "4-11", "4-11"),
        ("lowlatency", "0-1", "0-1"),
        ("hpc", "0-7", "0-7"),
        ("hpc", "0-31", "0-31"),
    ],
)
def test_only_an_inherited_mask_is_widened(host, profile, mask, expected):
    join(host, LOGIN, {})
    assert pool_of(host, profile, mask) == expected


def test_an_inherited_mask_widens_only_to_the_cpuset(host):
    join(host, "/system.slice/docker-1.scope", {"/system.slice/docker-1.scope": "4-11"})
    assert pool_of(host, "lowlatency", "4-7") == "8-11"


def test_housekeeping_cpus_are_not_used_quietly():
    plan = plan_for(M32)
    assert "CPUs 0-1 are housekeeping" in pool.warnings(pool.whole(plan), plan, frozenset([0, 1]), False)[0]


def test_root_leaves_a_confined_slice_by_a_scope(host):
    join(host, LOGIN, {"/user.slice": "0-7"})
    assert pool_of(host, "kvm-host", "0-7") == "8-31"
    scope.enter(host, ISOLATED)
    launcher = ["systemd-run", "--quiet", "--collect", "--scope", "--slice=machine.slice", "-p", "AllowedCPUs=8-31"]
    assert host.started == [[*launcher, "--", sys.executable, *sys.argv]]


def test_a_new_systemd_is_told_not_to_expand_the_command(host):
    join(host, LOGIN, {"/user.slice": "0-7"})
    host.systemd_run_help = "  --expand-environment=BOOL  Control expansion"
    scope.enter(host, ISOLATED)
    assert "--expand-environment=no" in host.started[0]


def test_a_user_is_given_the_line(host):
    join(host, LOGIN, {"/user.slice": "0-7"})
    host.superuser = False
    with pytest.raises(UserError, match=r"user\.slice allows CPUs 0-7, and not 8-31") as refusal:
        scope.enter(host, ISOLATED)
    words = shlex.split(refusal.value.fix.partition(": ")[2])
    assert words[:2] == ["sudo", "systemd-run"]
    assert words[-len(sys.argv) :] == sys.argv
    assert not host.started


def test_nothing_happens_where_the_cpus_are_allowed(host):
    join(host, "/machine.slice/run-1.scope", {"/machine.slice/run-1.scope": "8-31"})
    scope.enter(host, ISOLATED)
    assert not host.started


@pytest.mark.parametrize(
    ("path", "limited", "variable"),
    [
        ("/system.slice/slurmstepd.scope/job_4/step_0", "/system.slice/slurmstepd.scope/job_4", None),
        ("/system.slice/slurmstepd.scope/job_4/step_0", "/system.slice", None),
        ("/system.slice/docker-1f.scope", "/system.slice", None),
        ("/system.slice/site.service", "/system.slice/site.service", None),
        ("/system.slice/site.service", "/system.slice", "LSB_JOBID"),
        ("/system.slice/site.service", "/system.slice", "SGE_JOB_SPOOL_DIR"),
        ("/", "", None),
    ],
)
def test_a_given_cpuset_is_never_left(host, monkeypatch, path, limited, variable):
    join(host, path, {limited: "0-7"})
    if variable:
        monkeypatch.setenv(variable, "4")
    assert pool_of(host, "kvm-host", "0-7") == "0-7"
    with pytest.raises(UserError, match="allows CPUs 0-7"):
        scope.enter(host, ISOLATED)
    assert not host.started


def test_cgroup_v1(host):
    host.save("/proc/self/cgroup", "4:memory:/a\n3:cpu,cpuset:/slurm/uid_1/job_4\n0::/user.slice\n")
    host.save("/sys/fs/cgroup/cpuset/cpuset.effective_cpus", "0-31")
    host.save("/sys/fs/cgroup/cpuset/slurm/uid_1/job_4/cpuset.effective_cpus", "8-15")
    assert scope.cpuset(host) == (cpulist.parse("8-15"), cpulist.parse("8-15"), "/slurm/uid_1/job_4")


def test_without_cgroups_every_cpu_is_allowed(host):
    assert scope.cpuset(host).cpus == M32.online
