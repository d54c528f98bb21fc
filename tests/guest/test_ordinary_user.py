"""What an ordinary user can and cannot do to others. The tests are steps, and run in order; there is one reboot."""

import json

import pytest

import steps
from services import OWN_CPUS, enact, planned, status
from steps import ISOLATED, out

RELEASE_1_5 = "b891e75"
FOLDER = "/run/tuned-epyc-claims"
GUEST = "epyc-tune vm --profile lowlatency --vcpus 4 --memory 256M --format json"
# For `python3 -`: makes files until the folder takes no more, after one file that takes all the bytes.
FILL = f"""
import itertools
try:
    with open("{FOLDER}/large", "wb", buffering=0) as stream:
        while True:
            stream.write(bytes(1 << 20))
except OSError as error:
    print(error.strerror)
try:
    for number in itertools.count():
        open(f"{FOLDER}/{{number}}", "w").close()
except OSError as error:
    print(error.strerror)
"""


def as_user(guest, user, command):
    return guest.run(f"cd /; runuser -u {user} -- sh", input=command)


def start(guest, user, command):
    """Leaves `sleep` running under the command, and returns its pid."""
    pid = as_user(guest, user, f"{command} sleep 3600 >/dev/null 2>&1 </dev/null & echo $!").stdout.strip()
    steps.wait_for(guest, f"grep -qx sleep /proc/{pid}/comm")
    return pid


def stop(guest, *pids):
    for pid in pids:
        guest.run(f"kill {pid}")
        steps.wait_for(guest, f"[ ! -e /proc/{pid} ]")


def claim(guest, user, pid, cpus):
    name = f"epyc-tune-claim.$(stat -Lc %i /proc/self/ns/pid).{pid}.$(cut -d' ' -f22 /proc/{pid}/stat)"
    as_user(guest, user, f"ln -s {cpus} {FOLDER}/{name}")


def owners(guest):
    return sorted((owner["kind"], owner["held"]) for owner in status(guest)["owners"])


@pytest.fixture(scope="module")
def old_job(guest):
    """A job that ann started before the upgrade from the release with a plain folder."""
    guest.run("useradd -m ann; useradd -m bob")
    steps.install_release(guest, RELEASE_1_5)
    pid = start(guest, "ann", "epyc-tune run --")
    assert out(guest, f"stat -c %m {FOLDER}") == "/run"
    steps.upgrade(guest)
    return pid


def test_a_job_from_before_the_upgrade_keeps_its_claim(guest, old_job):
    assert out(guest, f"find {FOLDER} -type l -printf '%u %l'") == f"ann {steps.affinity(guest, old_job)}"
    assert as_user(guest, "bob", f"epyc-tune run -- {OWN_CPUS}").stdout.strip() != steps.affinity(guest, old_job)
    assert out(guest, "find /run -xdev -path '*epyc*' -perm -o+w -type d") == FOLDER


def test_a_claim_outlasts_a_logout_and_holds_under_hidepid(guest, old_job):
    as_user(guest, "ann", "touch /dev/shm/witness")
    guest.run("systemd-run -q --wait -p User=ann -p PAMName=login true")
    steps.wait_for(guest, "[ ! -e /dev/shm/witness ]")
    guest.run("mount -o remount,hidepid=2 /proc")
    said = as_user(guest, "bob", "epyc-tune run --dry-run --cores 8").stderr
    guest.run("mount -o remount,hidepid=0 /proc")
    assert f"shares CPUs {steps.affinity(guest, old_job)} " in said
    stop(guest, old_job)


def test_a_full_folder_leaves_run_its_room_and_a_job_starts_with_a_warning(guest, old_job):
    def used():
        return [int(number) for number in out(guest, "df --output=iused,used /run | tail -1").split()]

    guest.run(f"find {FOLDER} -type l -delete")  # `run` would make room by deleting a claim that has ended.
    before = used()
    assert guest.run("runuser -u ann -- python3 -", input=FILL).stdout == "No space left on device\n" * 2
    assert all(after - earlier < 200 for earlier, after in zip(before, used()))
    guest.run("systemctl daemon-reload")
    assert "No space left on device" in as_user(guest, "bob", "epyc-tune run -- true").stderr
    guest.run(f"find {FOLDER} -type f -delete")
    jobs = [start(guest, user, "epyc-tune run --") for user in ("bob", "bob", "root")]
    assert len({steps.affinity(guest, pid) for pid in jobs}) == 3
    assert [kind for kind, _ in owners(guest)] == ["job"] * 3
    stop(guest, *jobs)


def test_a_claim_for_pid_1_counts_for_nothing(guest, old_job):
    steps.configure_lowlatency(guest, "isolation = dynamic\n")
    steps.activate(guest, "epyc-lowlatency")
    claim(guest, "ann", 1, "0-15")
    assert owners(guest) == []
    assert "ordinary" not in guest.run(GUEST).stderr + guest.run("epyc-tune lend").stderr
    assert owners(guest) == [("loan", ISOLATED)]
    guest.run("epyc-tune reclaim")


def test_her_own_claim_is_shown_and_blocks_no_guest_loan_or_workload(guest, old_job):
    guest.run("install -m 4755 /bin/sleep /usr/local/bin/sleep")  # Its folder in /proc belongs to root.
    pid = start(guest, "ann", "env PATH=/usr/local/bin")
    assert out(guest, f"stat -c %U /proc/{pid}; rm /usr/local/bin/sleep") == "root"
    claim(guest, "ann", pid, "0-15")
    assert owners(guest) == [("job", "0-15")]
    for command in (GUEST, "epyc-tune lend"):
        done = guest.run(command)
        assert f"the job sleep (pid {pid})" in done.stdout + done.stderr
    guest.run("epyc-tune reclaim")
    enact(guest, "[feed]\n")
    assert ("workload", planned(guest)["feed"]["held"]) in owners(guest)
    enact(guest, "")
    stop(guest, pid)


def test_after_a_boot_her_pinned_process_blocks_no_guest_and_no_job(guest, old_job):
    steps.configure_lowlatency(guest, "")
    steps.activate(guest, "epyc-lowlatency")
    guest.reboot()
    assert out(guest, f"stat -c '%m %a' {FOLDER}") == f"{FOLDER} 1777"
    start(guest, "ann", f"taskset -c {ISOLATED}")
    assert owners(guest) == [("task", ISOLATED)]
    done = guest.run(GUEST)
    assert json.loads(done.stdout)["guests"][0]["cpus"] in ISOLATED.split(",")
    assert "an ordinary user's work" in done.stderr
    assert "shares CPUs" in as_user(guest, "bob", "epyc-tune run -- true").stderr


def test_a_purge_unmounts_the_folder_even_while_a_user_is_in_it(guest, old_job):
    start(guest, "ann", f"env -C {FOLDER}")
    guest.run("dpkg --purge tuned-profiles-epyc-jitter tuned-profiles-epyc", timeout=300)
    assert out(guest, "find /run -name '*epyc*claims*'; grep claims /proc/mounts || true") == ""
