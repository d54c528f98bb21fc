"""The Ansible role, with packages from a clone, from a bare host to a verified one and back. The tests are steps."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import steps
from faults import FAULTS, SETTINGS
from harness import host, ssh
from steps import ISOLATED, out

FIRST, SECOND, THIRD = "node-a", "node-b", "node-c"
# ServerAliveInterval ends a connection that a reboot has dropped silently.
SSH_OPTIONS = (*ssh.OPTIONS, "ControlMaster=auto", "ControlPersist=120", "ServerAliveInterval=20")
WORKLOADS = "/etc/tuned/epyc-workloads.conf"
STATE = "find /etc/tuned /boot/grub/grub.cfg /var/lib/dpkg/status -printf '%p %s %T@\\n' | sort; ls /var/cache"


@pytest.fixture(scope="module", autouse=True)
def release():
    """Builds the packages and the role in a clone, then deletes it. Autouse, to finish before the guest is locked."""
    # Not tmp_path: ssh's socket needs a short name.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        host.run("git", "clone", "-q", host.REPOSITORY.as_uri(), folder / "clone")
        host.run("make", "-C", folder / "clone", "deb", "JITTER=yes", f"DIST={folder}")
        shutil.copytree(folder / "clone/packaging/ansible", folder / "ansible")
        shutil.rmtree(folder / "clone")
        yield folder


@pytest.fixture(scope="module")
def debs(release):
    return sorted(str(deb) for deb in release.glob("*.deb") if "-dbgsym_" not in deb.name)


@pytest.fixture(scope="module")
def play(release, guest):
    """Runs site.yml, asserts its exit status, and returns its output."""
    (release / "ansible.cfg").write_text(
        f"[defaults]\nhome = {release}/home\ntimeout = 30\ninterpreter_python = /usr/bin/python3\nnocolor = true\n"
        f"[ssh_connection]\npipelining = true\ntransfer_method = piped\ncontrol_path_dir = {release}\n"
        f"ssh_args = -F none {' '.join(f'-o{option}' for option in SSH_OPTIONS)}\n"
    )
    environment = {**os.environ, "ANSIBLE_CONFIG": str(release / "ansible.cfg"), "LC_ALL": "C.UTF-8"}
    login = f"ansible_host=127.0.0.1 ansible_port={guest.ssh_port} ansible_user=root"

    def run(*options, status=0, hosts=(FIRST,), playbook="site.yml", **variables):
        (release / "hosts").write_text("[epyc]\n" + "".join(f"{name} {login}\n" for name in hosts))
        variables = {"epyc_settings": {"hugepages": 8, "load_balance": False}, "epyc_reboot_timeout": 600, **variables}
        command = ["ansible-playbook", "-i", "hosts", f"--private-key={guest.ssh_key}", "-e", json.dumps(variables)]
        command += [*options, f"ansible/{playbook}"]
        done = subprocess.run(
            command, cwd=release, env=environment, input="", capture_output=True, text=True, timeout=1500, check=False
        )
        print(done.stdout, done.stderr)
        assert done.returncode == status
        return done.stdout

    return run


def changes(output):
    return int(re.search(rf"^{FIRST} +: ok=\d+ +changed=(\d+)", output, re.MULTILINE).group(1))


def reboots(output):
    return len(re.findall(r"^TASK \[epyc : Reboot\] \*+\n(?:(?!TASK).*\n)*?changed:", output, re.MULTILINE))


@pytest.fixture
def without_a_reboot(guest):
    before = guest.boot_id()
    yield
    assert guest.boot_id() == before


def test_check_mode_changes_nothing_on_a_bare_host(guest, play, debs, without_a_reboot):
    before = out(guest, STATE)
    assert "Would install" in play("--check", epyc_package_files=debs)
    assert out(guest, STATE) == before


def test_a_bare_host_is_verified_after_one_reboot(guest, play, debs):
    before = guest.boot_id()
    try:
        output = play(epyc_package_files=debs)
    finally:
        guest.reconnect()
    assert reboots(output) == 1
    assert guest.boot_id() != before
    assert steps.verify(guest, 0)["profile.active"]["actual"] == "epyc-lowlatency"
    assert out(guest, "cat /sys/devices/system/cpu/isolated") == ISOLATED
    assert out(guest, "cat /proc/sys/vm/nr_hugepages") == "8"


def test_the_packages_need_no_checkout(guest, release):
    assert not (release / "clone").exists()
    guest.run("ls /usr/share/doc/tuned-profiles-epyc/README.md* /usr/share/man/man8/epyc-tune.8.gz")
    assert len(json.loads(out(guest, "epyc-tune jitter --cpus 5 --duration 1 --format json"))["cpus"]) == 1


def test_a_second_run_changes_nothing(play, debs, without_a_reboot):
    assert changes(play(epyc_package_files=debs)) == 0


def test_reports_are_gathered_for_compare_and_an_earlier_one_is_kept(guest, play, release, without_a_reboot):
    before, first = out(guest, STATE), release / f"reports/{FIRST}.tar.gz"
    play(playbook="gather.yml", epyc_report_folder="reports", epyc_measure=True)
    saved = first.read_bytes()
    assert b"measurement.json" in gzip.decompress(saved)
    assert "exists, and is kept" in play(playbook="gather.yml", hosts=(FIRST, SECOND), epyc_report_folder="reports")
    assert (first.read_bytes(), out(guest, STATE), out(guest, "find /tmp -name report.tar.gz")) == (saved, before, "")
    compared = host.run(host.REPOSITORY / "scripts/epyc-tune", "compare", first, release / f"reports/{SECOND}.tar.gz")
    assert "No fact that both files have differs" in compared


def test_the_rollout_stops_at_a_host_that_fails_verify(guest, play, without_a_reboot):
    (fault,) = (fault for fault in FAULTS if fault.check == "sysctl.vm.stat_interval")
    guest.run(fault.inject)
    try:
        output = play(status=2, hosts=(FIRST, SECOND), epyc_batches=1)
    finally:
        guest.run(fault.repair)
    assert re.search(rf"fatal: \[{FIRST}\].*{fault.check} \(failed\)", output)
    assert SECOND not in output
    assert changes(output) == 0


def test_a_misspelt_setting_on_one_host_stops_all_and_the_old_file_stays(guest, play):
    before = out(guest, f"cat {SETTINGS}")
    only_on_first = f"{{{{ {{'housekeping': 'auto'}} if inventory_hostname == '{FIRST}' else {{}} }}}}"
    output = play(status=2, hosts=(FIRST, SECOND, THIRD), epyc_batches=2, epyc_settings=only_on_first)
    assert re.findall(r"fatal: \[(.*?)\].*Did you mean 'housekeeping'", output) == [FIRST]
    assert (SECOND in output, THIRD in output) == (True, False)
    assert out(guest, f"cat {SETTINGS}") == before


@pytest.fixture
def sleeper(guest):
    """A running service. Afterwards the guest has neither the service nor a workload."""
    unit = "sleeper.service"
    guest.write(f"/etc/systemd/system/{unit}", "[Service]\nType=exec\nExecStart=/bin/sleep infinity\n")
    guest.run(f"systemctl daemon-reload && systemctl start {unit}")
    yield unit
    guest.run(f"systemctl stop {unit} && rm -f /etc/systemd/system/{unit} {WORKLOADS} && systemctl daemon-reload")
    guest.run("epyc-tune apply")


def test_a_workload_is_placed_and_one_that_does_not_fit_is_refused(guest, play, sleeper, without_a_reboot):
    def give(ccxs, status=0):
        workloads = {"nap": {"units": [sleeper], "ccxs": ccxs, "share_l3": False}}
        return play(status=status, epyc_workloads=workloads, epyc_restart_workloads=True)

    def state():
        return out(guest, f"systemctl show --value -p MainPID {sleeper}"), out(guest, f"cat {WORKLOADS}")

    give(ccxs=1)
    pid, text = state()
    assert steps.affinity(guest, pid) == out(guest, "epyc-tune cpus nap")
    steps.verify(guest, 0)
    assert changes(give(ccxs=1)) == 0
    refusal = give(ccxs=3, status=2)
    assert re.search(rf"fatal: \[{FIRST}\].*epyc_workloads", refusal)
    assert changes(refusal) == 0
    assert state() == (pid, text)


def test_new_settings_and_a_child_profile_need_no_reboot(guest, play, without_a_reboot):
    play(epyc_settings={"hugepages": 12}, epyc_child_profile="[sysctl]\nvm.swappiness=1\n")
    assert out(guest, "cat /proc/sys/vm/nr_hugepages /proc/sys/vm/swappiness").split() == ["12", "1"]


def test_removal_leaves_no_package_profile_or_boot_argument(guest, play, without_a_reboot):
    ours = set(json.loads(out(guest, "cat /run/tuned-epyc/plan.json"))["boot_args"])

    def in_grub():
        return ours & set(re.split(r'[\s"]', out(guest, "cat /boot/grub/grub.cfg")))

    assert in_grub() == ours
    play(epyc_state="absent", epyc_reboot=False)
    assert in_grub() == set()
    assert not re.search(r"^.i +tuned-profiles-epyc", out(guest, "dpkg -l"), re.MULTILINE)
    assert "epyc" not in out(guest, "cat /etc/tuned/active_profile")
    assert out(guest, "find /etc/tuned /var/cache -name 'epyc-ansible-*' -o -name tuned-profiles-epyc") == ""
