"""Debian's Grid Engine starts unchanged jobs through the manual's recipe. The tests are steps, and run in order."""

import re
from pathlib import Path

import pytest

import steps
from steps import out

CCXS = ["0-3", "4-7", "8-11", "12-15"]
MANUAL = (Path(__file__).resolve().parents[2] / "docs/eda-farm.md").read_text()
(RECIPE,) = re.findall(r"(?m)^qconf .*starter_method.*", MANUAL)
OWN_CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"

ANSWERS = """gridengine-master shared/gridenginemaster string epyc
gridengine-master shared/gridengineconfig boolean true
"""
# qconf adds an object by way of an editor, and takes a file with the same time stamp for unchanged.
EDITOR = """#!/bin/sh
sleep 1
sed -i -e 's/^pe_list .*/pe_list smp/; s/^hostlist .*/hostlist epyc/; s/^slots .*/slots 16/' \\
    -e 's/^load_thresholds .*/load_thresholds NONE/; s/^control_slaves .*/control_slaves TRUE/' \\
    -e 's/^schedule_interval .*/schedule_interval 0:0:2/' "$1"
"""
# The script tells how it was started: by which shell, whether as a login shell, and with what.
REPORT = """#!/bin/dash
readlink /proc/$$/exe
printenv PROFILE_WAS_READ
printenv | grep ^OMP_
printf '[%s]' "$@"
"""
SCRIPTS = {
    "script": "-S /bin/bash -v OMP_NUM_THREADS=3 report 'a  b' '$HOME' '*'",
    "csh": "-S /bin/csh -v PYTHONHOME=/absent plain",
}
BINARIES = {
    "binary": "-S /bin/bash -b y 'cd /usr; pwd; printenv PROFILE_WAS_READ; echo' 'a  b' '$HOME'",
    "no-shell": "-b y -shell n /bin/echo 'a  b' '$HOME'",
}


@pytest.fixture(scope="module", autouse=True)
def _prepared(guest):
    guest.install_ours()
    # Grid Engine refuses a host whose name stands for the loopback address, and finds its ports in netbase's file.
    guest.write("/etc/hosts", "127.0.0.1 localhost\n10.0.2.15 epyc\n")
    guest.run("debconf-set-selections", input=ANSWERS)
    guest.install_packages(["gridengine-master", "gridengine-exec", "dma", "netbase"])
    guest.write("/root/editor", EDITOR)
    guest.run("chmod +x /root/editor")
    for change in ("-as epyc", "-ap smp", "-aq all.q", "-msconf"):
        guest.run(f"EDITOR=/root/editor qconf {change}")
    for user in ("ann", "bob"):
        guest.run(f"useradd -m -s /bin/bash {user}; echo export PROFILE_WAS_READ=yes >/home/{user}/.profile")
    guest.run("mkdir -m 1777 /jobs")
    guest.write("/jobs/report", REPORT)
    guest.write("/jobs/plain", "readlink /proc/$$/exe\nprintenv PYTHONHOME\n")
    guest.write("/jobs/wait", f"#!/bin/sh\n{OWN_CPUS}\nexec sleep 600\n")


def as_user(guest, user, command, check=True):
    """Opens no session of logind's."""
    return guest.run(f"cd /jobs; runuser -u {user} -- bash", input=command, check=check, timeout=180)


def submit(guest, name, words, user="ann"):
    as_user(guest, user, f"rm -f {name}.out; qsub -cwd -j y -N {name} -o {name}.out {words}")


def wait_until_idle(guest):
    steps.wait_for(guest, "! qstat -u '*' | grep -q . || ! sleep 1", seconds=180)


def outputs(guest, jobs):
    for name, words in jobs.items():
        submit(guest, name, words)
    wait_until_idle(guest)
    return {name: out(guest, f"cat /jobs/{name}.out") for name in jobs}


def claims(guest):
    return out(guest, "find /run/tuned-epyc-claims -type l -printf '%l\\n'").split()


def test_jobs_of_two_users_get_a_ccx_each_and_their_count_of_cores(guest):
    guest.run(RECIPE)
    jobs = {"a": ("ann", "-pe smp 2"), "b": ("bob", "-pe smp 2"), "c": ("ann", ""), "d": ("bob", "")}
    for name, (user, slots) in jobs.items():
        submit(guest, name, f"-h -S /bin/sh {slots} wait", user)
    guest.run("qrls -u ann,bob")
    steps.wait_for(guest, "[ $(pgrep -cxf 'sleep 600') = 4 ] || ! sleep 1")
    a, b, c, d = (out(guest, f"cat /jobs/{name}.out") for name in jobs)
    ccx_of_core = {f"{cpu}-{cpu + 1}": CCXS[cpu // 4] for cpu in range(0, 16, 2)}
    assert sorted([a, b, ccx_of_core[c], ccx_of_core[d]]) == sorted(CCXS)


def test_claims_outlast_a_logout_and_a_reset(guest):
    before = claims(guest)
    assert len(before) == 4
    as_user(guest, "ann", "touch /dev/shm/witness")
    guest.run("systemd-run -q --wait -p User=ann -p PAMName=login true")
    # logind has cleaned up after ann once her other file is gone.
    steps.wait_for(guest, "[ ! -e /dev/shm/witness ]")
    steps.activate(guest, "epyc-eda")
    guest.run("epyc-tune reset")
    assert claims(guest) == before
    assert "shares CPUs" in guest.run("epyc-tune run --dry-run --cores 3").stderr
    guest.run("qdel -u ann,bob")
    wait_until_idle(guest)


def test_a_job_with_more_slots_than_cores_runs_and_keeps_its_exit_status(guest):
    done = as_user(guest, "ann", f"qrsh -now n -nostdin -pe smp 16 '{OWN_CPUS}; exit 7'", check=False)
    assert (done.returncode, done.stdout) == (7, "0-15\n")
    assert "gave the job 16 cores on this host, but the limit here is 8 cores" in done.stderr


def test_a_qrsh_command_is_placed_and_a_task_of_a_parallel_job_is_not(guest):
    assert as_user(guest, "ann", f"qrsh -now n -nostdin -pe smp 2 '{OWN_CPUS}'").stdout.strip() in CCXS
    submit(guest, "task", f"""-pe smp 2 -S /bin/sh -b y 'qrsh -inherit -nostdin epyc "{OWN_CPUS}"'""")
    wait_until_idle(guest)
    assert out(guest, "cat /jobs/task.out") == "0-15"


@pytest.mark.parametrize("mode", ["posix_compliant", "unix_behavior", "script_from_stdin"])
def test_a_job_starts_just_as_it_does_without_the_starter(guest, mode):
    guest.run(f"qconf -mattr queue shell_start_mode {mode} all.q; qconf -mattr queue starter_method NONE all.q")
    # Grid Engine itself cannot start a binary under script_from_stdin.
    jobs = SCRIPTS if mode == "script_from_stdin" else {**SCRIPTS, **BINARIES}
    without = outputs(guest, jobs)
    assert "OMP_NUM_THREADS=3\n[a  b][$HOME][*]" in without["script"]
    guest.run(RECIPE)
    assert outputs(guest, jobs) == without
