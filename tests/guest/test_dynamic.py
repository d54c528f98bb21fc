"""isolation = dynamic on a booted kernel. The tests are steps, and run in order; there is one reboot, at the start."""

import json

import pytest

import steps
from keeping import eventually
from services import FILE, OWN_CPUS, SERVICE, UNIT, enact, pid_of, planned, status, threads
from steps import HOUSEKEEPING, ISOLATED, activate, failed, out, verify
from tuned_epyc import cpulist

PROFILE, DYNAMIC = "epyc-lowlatency", "isolation = dynamic\n"
FEED = "[feed-a]\nunits = feed\nthreads = hot:fifo50\n"
PARTITION = "'/sys/fs/cgroup/epyc_workload_feed\\x2da.slice/cpuset.cpus.partition'"
UNPARTITIONED = "cat /sys/fs/cgroup/cpuset.cpus.effective"
ELSEWHERE = "systemd-run -q --collect --scope --slice=machine.slice"
BATCH = "systemd-run -q --collect --slice=epyc_batch.slice"
# Four workers that are busy most of the time, and that nobody pins.
PARALLEL = "sh -c 'for n in 1 2 3 4; do while :; do :; done & done; wait'"
WORKERS = "$(pgrep -P $(systemctl show --value -p MainPID night))"


@pytest.fixture(scope="module")
def feed(guest):
    guest.install_ours()
    steps.configure_lowlatency(guest, DYNAMIC)
    guest.write("/usr/local/bin/vendor", SERVICE)
    guest.write("/etc/systemd/system/feed.service", UNIT.format("/usr/local/bin/vendor hot log", "User=trader"))
    guest.write(FILE, FEED)
    guest.run("chmod 755 /usr/local/bin/vendor; useradd -m trader; systemctl daemon-reload; systemctl enable feed")
    found = planned(guest)["feed-a"]
    return {**found, "free": cpulist.to_text(cpulist.parse(ISOLATED) - cpulist.parse(found["held"]))}


def assert_in_its_partition(guest, feed):
    steps.wait_for_jobs(guest)
    hot = feed["threads"]["hot"]
    rest = (cpulist.to_text(cpulist.parse(feed["cpus"]) - {hot}), 0)
    eventually(lambda: threads(guest, "feed"), {"vendor": rest, "log": rest, "hot": (str(hot), 50)})
    assert out(guest, f"cat {PARTITION}") == "isolated"


def can_enter(guest, cpu):
    return guest.run(f"{ELSEWHERE} taskset -c {cpu} true", check=False).returncode == 0


def workers(guest, field):
    return out(guest, f"for pid in {WORKERS}; do awk '{field}' /proc/$pid/status /proc/$pid/stat; done").split()


def batch_masks(guest):
    return workers(guest, "/Cpus_allowed_list/ {print $2}")


def test_before_the_reboot_partitions_work_and_leaving_puts_everything_back(guest, feed):
    guest.run("tuned-adm off; systemctl stop irqbalance")
    before = steps.snapshot(guest)
    activate(guest, PROFILE)
    assert not can_enter(guest, feed["threads"]["hot"])
    guest.run("epyc-tune lend")
    verify(guest, 3)
    guest.run("epyc-tune reset")
    assert steps.differences(before, steps.snapshot(guest)) == {}
    assert out(guest, UNPARTITIONED) == "0-15"


def test_a_workload_starts_in_a_partition_that_nothing_else_can_enter(guest, feed):
    activate(guest, PROFILE)
    guest.reboot()
    assert_in_its_partition(guest, feed)
    assert [cpu for cpu in sorted(cpulist.parse(ISOLATED)) if can_enter(guest, cpu)] == sorted(
        cpulist.parse(feed["free"])
    )
    assert verify(guest, 0)["partitions.state"]["status"] == "passed"
    assert failed(verify(guest, 0, "runuser -u trader --")) == set()
    assert {line.split()[1] for line in steps.offenders(guest)} == {"vendor", "hot", "log"}
    assert out(guest, steps.read_only("epyc-tune apply")) == "Nothing to change."


def test_a_stopped_workloads_ccx_is_lent_and_a_parallel_job_spreads_over_it(guest, feed):
    done = guest.run("epyc-tune lend feed-a", check=False)
    assert (done.returncode, "Stop feed.service first" in done.stderr) == (2, True)
    guest.run("systemctl stop feed")
    verify(guest, 0)
    guest.run("epyc-tune lend feed-a")
    guest.run(f"{BATCH} --unit=night {PARALLEL}; sleep 3")
    assert batch_masks(guest) == [feed["held"]] * 4
    assert sorted(map(int, workers(guest, "NF > 40 {print $39}"))) == sorted(cpulist.parse(feed["held"]))
    guest.run("systemctl kill -s STOP night")  # Four spinning CPUs slow the emulator too much.
    verify(guest, 0)
    assert {(o["kind"], o["held"]) for o in status(guest)["owners"]} == {("workload", ""), ("loan", feed["held"])}


def test_the_workload_starts_again_and_the_batch_job_goes_on_elsewhere(guest, feed):
    pids = out(guest, f"echo {WORKERS}")
    guest.run("systemctl kill -s CONT night; systemctl start feed", timeout=300)
    ticks = [workers(guest, "NF > 40 {print $14}") for _ in range(2) if guest.run("sleep 1")]
    guest.run("systemctl kill -s STOP night")
    assert all(int(later) > int(earlier) for earlier, later in zip(*ticks))
    assert (out(guest, f"echo {WORKERS}"), batch_masks(guest)) == (pids, [HOUSEKEEPING] * 4)
    assert_in_its_partition(guest, feed)
    assert not can_enter(guest, feed["threads"]["hot"])
    verify(guest, 0)


@pytest.mark.parametrize(("verb", "other"), [("lend", "reclaim"), ("reclaim", "lend")])
def test_a_kill_after_any_change_is_undone_by_the_other_command(guest, feed, verb, other):
    """Linux 6.12 needs 6 or 7 changes. On 6.1 the kernel's threads are also put back, and the first few are tried."""
    expected = {"lend": ("member", [feed["held"]] * 4), "reclaim": ("isolated", [HOUSEKEEPING] * 4)}[other]
    guest.run(f"systemctl stop feed; epyc-tune {other} feed-a")
    for point in range(1, 8):
        ended = guest.run(f"python3 - {point} {verb} feed-a; echo $?", input=steps.KILLED).stdout.split()[-1]
        assert ended == "137" or (ended, point) == ("0", 7)
        guest.run(f"epyc-tune {other} feed-a")
        assert (out(guest, f"cat {PARTITION}"), batch_masks(guest)) == expected, point
        verify(guest, 0)


def test_free_ccxs_are_lent_and_jobs_keep_to_their_side(guest, feed):
    guest.run("systemctl start feed")
    assert out(guest, f"epyc-tune run -- {OWN_CPUS}") == feed["free"]
    guest.run("epyc-tune lend")
    assert batch_masks(guest) == [feed["free"]] * 4
    done = guest.run("epyc-tune run -- true", check=False)
    assert (done.returncode, "the loan to epyc_batch.slice" in done.stderr) == (2, True)
    inside = cpulist.parse(out(guest, f"{BATCH} --scope epyc-tune run --cores 1 -- {OWN_CPUS}"))
    assert len(inside) == 2 and inside < cpulist.parse(feed["free"])


def test_a_reload_and_a_restart_of_tuned_change_nothing(guest, feed):
    guest.run("systemctl daemon-reload; systemctl restart tuned")
    assert_in_its_partition(guest, feed)
    assert batch_masks(guest) == [feed["free"]] * 4
    verify(guest, 0)
    guest.run("epyc-tune reclaim; systemctl kill -s KILL night")


def test_a_slice_that_overlaps_the_partition_is_named(guest, feed):
    steps.start(guest, "rival", "sleep infinity", "--slice=rival.slice")
    guest.run(f"systemctl set-property --runtime rival.slice AllowedCPUs={feed['held']}")
    steps.wait_for(guest, f"grep -q invalid {PARTITION}")
    assert "since rival.slice has" in verify(guest, 1)["partitions.state"]["actual"]
    assert "Run `epyc-tune apply`" in " ".join(status(guest)["warnings"])
    guest.run("systemctl stop rival.slice; epyc-tune apply; systemctl restart feed")
    assert_in_its_partition(guest, feed)
    verify(guest, 0)


def test_run_enters_the_partition_as_root_and_gives_a_user_the_sudo_line(guest, feed):
    guest.run("systemctl stop feed; epyc-tune lend feed-a")
    command = f"epyc-tune run --workload feed-a -- cat /proc/self/cpuset {PARTITION}"
    done = guest.run(f"runuser -u trader -- {command}", check=False)
    assert done.returncode == 2
    for line in (done.stderr.partition(": sudo ")[2], command):
        cpuset, kind = out(guest, line).split()
        assert (cpuset.startswith("/" + feed["slice"]), kind) == (True, "isolated")


@pytest.mark.parametrize("options", ["", "--fifo"])
def test_jitter_measures_inside_and_beside_a_partition(guest, feed, options):
    hot, free = feed["threads"]["hot"], min(cpulist.parse(feed["free"]))
    run = json.loads(out(guest, f"epyc-tune jitter --cpus {hot},{free} --duration 1 {options} --format json"))
    assert ([cpu["cpu"] for cpu in run["cpus"]], run["unmeasured"]) == (sorted([hot, free]), [])
    assert [cpu["preemptions"] for cpu in run["cpus"] if cpu["cpu"] == hot] == [0]


def test_jitter_can_measure_a_whole_partition_at_real_time_priority(guest, feed):
    done = guest.run(f"epyc-tune jitter --cpus {feed['held']} --duration 1 --fifo --format json")
    assert len(json.loads(done.stdout)["cpus"]) == 4 and "at the start and the end" in done.stderr


def test_loans_work_beside_a_real_time_thread_that_never_sleeps_and_keep_other_pins(guest, feed):
    free = min(cpulist.parse(feed["free"]))
    enact(guest, FEED + "[spin]\nunits = spin\nthreads = yes:fifo50\n")
    guest.write("/etc/systemd/system/spin.service", UNIT.format("/usr/bin/yes", "StandardOutput=null"))
    guest.run("systemctl daemon-reload; systemctl start spin")
    pinned = steps.start(guest, "pinned", "taskset -c 1 sleep infinity", "--slice=machine.slice")
    eventually(lambda: threads(guest, "spin"), {"yes": (str(free), 50)})
    guest.run("epyc-tune lend feed-a && epyc-tune reclaim")
    found = threads(guest, "spin"), steps.affinity(guest, pinned)
    guest.run("systemctl stop spin pinned")
    enact(guest, FEED)
    assert found == ({"yes": (str(free), 50)}, "1")


def test_a_change_of_housekeeping_takes_effect_at_once(guest, feed):
    guest.run("systemctl start feed")
    larger = cpulist.to_text(cpulist.parse(HOUSEKEEPING) | cpulist.parse(feed["held"]))
    steps.configure_lowlatency(guest, f"{DYNAMIC}housekeeping = {larger}\n")
    activate(guest, PROFILE)
    moved = planned(guest)["feed-a"]
    assert (out(guest, OWN_CPUS), steps.affinity(guest, 1), moved["held"]) == (larger, larger, feed["free"])
    assert threads(guest, "feed")["hot"] == (str(moved["threads"]["hot"]), 50)
    guest.run("systemctl restart feed")
    assert_in_its_partition(guest, moved)
    waiting = {name for name, check in verify(guest, 3).items() if check["status"] == "pending"}
    assert waiting == {"boot.cmdline", "kernel.nohz_full", "kernel.rcu_nocbs"}


def test_leaving_under_a_running_workload_dissolves_its_partition(guest, feed):
    pid = pid_of(guest, "feed")
    activate(guest, "balanced")
    assert out(guest, f"{UNPARTITIONED}; {OWN_CPUS}").split() == ["0-15", "0-15"]
    assert (pid_of(guest, "feed"), threads(guest, "feed")["hot"][1]) == (pid, 0)
    assert out(guest, "systemctl is-active epyc-tune; ls /run/tuned-epyc").split() == ["active", "lock"]
