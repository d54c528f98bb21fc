"""`epyc-tune jitter` names each disturbance that we cause on an isolated CPU of a real kernel."""

import json
import re

import pytest

import steps

CPU = 5
JITTER = f"epyc-tune jitter --cpus {CPU} --duration 3 --format json"
FAIR_SERVER = f"/sys/kernel/debug/sched/fair_server/cpu{CPU}/runtime"
SAMPLER_PID = "until pid=$(pgrep -x epyc-sampler); do sleep 0.2; done"


@pytest.fixture(scope="module", autouse=True)
def isolated(guest):
    steps.boot_isolated(guest)


def causes_during(guest, disturbance, options=""):
    """The causes by name, with a shell command running beside the measurement."""
    script = f"({disturbance}) >&2 & {JITTER} {options}; status=$?; kill $! 2>/dev/null; wait; exit $status"
    (cpu,) = json.loads(guest.run(script).stdout)["cpus"]
    return {cause["name"]: cause for cause in cpu["causes"]}


def matching(causes, pattern):
    found = [cause for name, cause in causes.items() if re.search(pattern, name)]
    assert found, causes
    return found[0]


def test_the_measurement_itself_leaves_the_cpu_quiet(guest):
    causes = causes_during(guest, "true")
    assert sum(cause["count"] for cause in causes.values() if cause["kind"] == "irq") < 15, causes


def test_the_default_is_every_isolated_cpu_with_the_controller_on_housekeeping(guest):
    # Eight spinning CPUs slow the emulator to a crawl, so the run lasts until the watcher has looked.
    look = "parent=$(($(ps -o ppid= $pid))); grep -h Cpus_allowed_list /proc/$pid/status /proc/$parent/status"
    watch = f"{SAMPLER_PID}; {look}; sleep 5; kill -INT $parent"
    done = guest.run(f"({watch}) >&2 & epyc-tune jitter --duration 150 --format json; kill $! 2>&-; :", timeout=200)
    run = json.loads(done.stdout)
    assert [cpu["cpu"] for cpu in run["cpus"]] == [4, 5, 6, 7, 12, 13, 14, 15]
    assert run["profile"] == "epyc-lowlatency"
    assert re.findall(r"Cpus_allowed_list:\s+(\S+)", done.stderr) == ["0-3,8-11"] * 2


def test_an_irq_steered_onto_the_cpu_is_named(guest):
    irq = guest.run("awk -F: '/virtio.-input.0/ { print $1 + 0; exit }' /proc/interrupts").stdout.strip()
    guest.run(f"echo {CPU} >/proc/irq/{irq}/smp_affinity_list")
    try:
        causes = causes_during(guest, "while sleep 0.1; do echo traffic; done")
    finally:
        guest.run(f"echo 0 >/proc/irq/{irq}/smp_affinity_list")
    cause = matching(causes, rf"IRQ {irq} \(.*virtio.-input.0")
    assert cause["count"] >= 5
    assert "epyc-tune apply" in cause["remedy"]


def test_a_managed_irq_that_fires_is_named(guest):
    read = "dd if=/dev/vda of=/dev/null bs=4k count=20 iflag=direct status=none"
    causes = causes_during(guest, f"while sleep 0.3; do taskset -c {CPU} {read}; done", "--force")
    assert "kernel manages" in matching(causes, r"IRQ \d+ \(.*virtio.-req")["remedy"]


def test_a_rival_is_left_alone_unless_forced_and_then_named(guest):
    guest.run(f"cp /bin/sh /root/rival; systemd-run --unit=rival taskset -c {CPU} /root/rival -c 'while :; do :; done'")
    try:
        guest.run("until pgrep -x rival; do sleep 0.2; done")
        refused = guest.run(JITTER, check=False)
        causes = causes_during(guest, "true", "--force")
    finally:
        guest.run("systemctl stop rival")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "rival" in refused.stderr
    assert causes["task rival"]["total_ns"] > 500_000_000


def test_records_that_perf_loses_on_a_busy_cpu_are_counted(guest):
    guest.run(f"systemd-run -q --collect --unit=busy taskset -c {CPU} perf bench sched pipe -l 100000000")
    # While jitter is stopped, nothing empties perf's buffer.
    pause = f"{SAMPLER_PID}; sleep 3; parent=$(($(ps -o ppid= $pid))); kill -STOP $parent; sleep 5; kill -CONT $parent"
    try:
        run = json.loads(guest.run(f"({pause}) >&2 & {JITTER} --force --duration 12 & wait").stdout)
    finally:
        guest.run("systemctl stop busy")
    assert any(re.search(r"lost [0-9,]+ records", warning) for warning in run["warnings"]), run["warnings"]


def test_a_restarted_tick_is_named(guest):
    # The kernel checks a limit on CPU time from the tick.
    causes = causes_during(guest, f"{SAMPLER_PID}; prlimit --pid $pid --cpu=1000")
    assert "CPU-time limit" in matching(causes, "the tick was restarted")["remedy"]


def test_queued_kernel_work_completes_and_is_named(guest):
    causes = causes_during(guest, "while sleep 0.3; do echo 1 >/proc/sys/vm/stat_refresh; done")
    # Each write waits for the work, so a starved worker would run once.
    assert matching(causes, f"task kworker/{CPU}:")["count"] >= 2


def test_the_fair_server_is_suggested_only_where_it_runs(guest):
    exists = guest.run(f"test -e {FAIR_SERVER}", check=False).returncode == 0
    tick = f"{SAMPLER_PID}; prlimit --pid $pid --cpu=1000"
    assert "fair" not in matching(causes_during(guest, tick), "local timer")["remedy"]
    if exists:
        guest.run(f"echo 50000000 >{FAIR_SERVER}")
        try:
            causes = causes_during(guest, "true")
        finally:
            guest.run(f"echo 0 >{FAIR_SERVER}")
        assert "fair_server = off" in matching(causes, "local timer")["remedy"]


def test_a_plain_user_gets_counts_and_is_told_what_is_missing(guest):
    run = json.loads(guest.run(f"cd /; runuser -u nobody -- {JITTER}").stdout)
    assert run["cpus"][0]["samples"] > 0
    assert any("not named" in warning for warning in run["warnings"])


def test_a_real_time_priority_is_taken_only_on_request(guest):
    watch = f"{SAMPLER_PID}; sleep 2; ps -Lo cls=,psr= -p $pid"
    for option, policy in (("", "TS"), ("--fifo", "FF")):
        threads = guest.run(f"({watch}) >&2 & {JITTER} --duration 8 {option}; wait").stderr
        assert re.search(rf"{policy} +{CPU}\n", threads)


def test_a_confined_login_measures_from_a_scope_of_its_own(guest):
    guest.run("systemctl set-property --runtime user.slice AllowedCPUs=0-3")
    assert json.loads(guest.run(JITTER).stdout)["cpus"][0]["cpu"] == CPU
    refused = guest.run(f"cd /; runuser -u nobody -- {JITTER}", check=False)
    assert refused.returncode == 2
    assert "user.slice" in refused.stderr
    assert "systemd-run" in refused.stderr
