"""The flight recorder and preload_modules, beside a spinning workload. The tests are steps, and run in order."""

import json

import pytest

import keeping
import steps
from keeping import home, serve, settles
from services import enact, pid_of, planned
from steps import out, verify
from test_jitter_watch import INSTANCES, counted, moment
from tuned_epyc.jitter import counters
from tuned_epyc.planning import modules

RELEASE = "13"
CPU = 4
CALL = f"if=/dev/cpu/{CPU}/cpuid of=/dev/null bs=16 count={{}} status=none"
SENDERS = ["alpha", "beta", "gamma", "delta", "epsilon"]


@pytest.fixture(scope="module", autouse=True)
def booted(guest):
    guest.install_ours()
    keeping.install_program(guest)
    guest.write("/etc/modprobe.d/site.conf", "blacklist tun\ninstall overlay /bin/false\nblacklist libcrc32c\n")
    guest.run(
        "useradd trader; useradd -G systemd-journal analyst; ln -sf /usr/share/zoneinfo/Asia/Tokyo /etc/localtime"
    )
    guest.run("; ".join(f"cp /usr/bin/dd /usr/local/bin/{name}" for name in SENDERS))
    settings = "boot_args_add = mce=ignore_ce\npreload_modules = default cpuid no-such-module\n"
    steps.configure_lowlatency(guest, settings)
    steps.activate(guest, "epyc-lowlatency")
    assert serve(guest, "threads = hot:fifo50", "+hot", more="[Install]\nWantedBy=multi-user.target")["cpus"] == "4"
    guest.run("systemctl stop feed; systemctl enable feed epyc-record")
    guest.reboot()
    settles(guest, [("program", home(planned(guest)["feed"]), 0), ("hot", str(CPU), 50)])
    guest.run("sleep 25")  # A thread counts as the workload's own once the recorder has found it twice.


def ask(guest, since, until, status=0, options=f"--cpus {CPU}", prefix=""):
    times = f"--since @{moment(since):.6f} --until @{moment(until):.6f}"
    done = guest.run(f"cd /; {prefix} epyc-tune jitter {times} {options} --format json", check=False)
    assert done.returncode == status, done.stderr + done.stdout[-1000:]
    return json.loads(done.stdout) if done.stdout else done.stderr


def events(answer):
    return [event for cpu in answer["cpus"] for event in cpu["events"]]


def senders(answer):
    return [event["process"] for event in events(answer) if event["process"]]


def calls(risen):
    return {cpu: risen[cpu]["CAL"] for cpu in (4, 5, 6, 7, 12, 13, 14, 15) if "CAL" in risen[cpu]}


def test_tracing_and_the_modules_come_before_the_workload(guest):
    show = "systemctl show --value -p ActiveEnterTimestampMonotonic "
    times = [int(out(guest, show + unit)) for unit in ("epyc-tracing", "epyc-record", "epyc-tune", "feed")]
    assert times == sorted(times)
    absent = {name for name in modules.names(["default"]) if guest.run(f"test -d /sys/module/{name}", False).returncode}
    assert absent == {"tun", "overlay", "nf_tables"}  # The last one needs libcrc32c.
    assert out(guest, "ls /sys/class/net | wc -l") == "2"
    assert verify(guest, 0)["kernel.modules"]["status"] == "passed"


def test_five_interruptions_are_found_by_their_times(guest):
    windows = {name: counted(guest, f"{name} {CALL.format(1)}; sleep 1") for name in SENDERS}
    for name, (risen, since, until) in windows.items():
        answer = ask(guest, since, until, options="--workload feed")
        (event,) = [each for each in events(answer) if each["process"]]
        assert (event["process"], event["workload"], "cpuid_read" in event["cause"]) == (name, "feed", True)
        assert moment(since) < moment(event["time"]) < moment(until) and event["time"].endswith("+09:00")
        assert 0 < event["length_ns"] < 10**9
        assert answer["cpus"][0]["interrupts"] == counters.total(risen[CPU])
    assert senders(ask(guest, since, until, prefix="runuser -u analyst --")) == ["epsilon"]
    assert "may not read" in ask(guest, since, until, 2, prefix="runuser -u trader --")
    guest.run("systemctl start epyc-metrics", timeout=300)
    metrics = out(guest, "cat /var/lib/prometheus/node-exporter/epyc-jitter.prom")
    assert 'recorded_interrupts_total{workload="feed",process="alpha",' in metrics


def test_an_ordinary_user_and_a_service_with_a_cpuset_reach_nobody(guest):
    connect = "import socket; socket.create_connection(('::1', 22))"
    commands = f'runuser -u trader -- ss -a; python3 -c "{connect}"; systemd-run --wait -p AllowedCPUs=0 true; sleep 5'
    assert calls(counted(guest, commands)[0]) == {}


def test_ten_minutes_of_recording_and_asking_add_no_interrupt(guest):
    asking = "epyc-tune jitter --since -30s --format html"
    for _ in range(3):
        risen, _, _ = counted(guest, f"sleep 200; {asking}")
        assert risen[CPU] == {}


def test_a_kill_loses_at_most_two_seconds_and_no_restart_turns_tracing_off(guest):
    kill = f"alpha {CALL.format(1)}; sleep 2; kill -9 {pid_of(guest, 'epyc-record')}"
    risen, since, _ = counted(guest, f"{kill}; sleep 20; systemctl restart epyc-record tuned; sleep 30")
    _, _, until = counted(guest, f"beta {CALL.format(1)}")
    answer = ask(guest, since, until, 1)
    assert (calls(risen), senders(answer), len(answer["gaps"])) == ({CPU: 1}, ["alpha", "beta"], 2)


def test_it_follows_a_change_of_placement(guest):
    enact(guest, out(guest, "cat /etc/tuned/epyc-workloads.conf") + "\n[other]\nnode = 1\n")
    guest.run("sleep 5")
    _, since, until = counted(guest, "gamma " + CALL.format(1).replace(f"/{CPU}/", "/12/"))
    assert senders(ask(guest, since, until, options="--workload other")) == ["gamma"]


def test_a_storm_is_summed_or_its_losses_are_shown(guest):
    risen, since, until = counted(guest, f"delta {CALL.format(5000)}; sleep 5")
    done = guest.run(f"epyc-tune jitter --since @{moment(since):.6f} --events 5000 --cpus {CPU} --format json", False)
    answer = json.loads(done.stdout)
    is_whole = answer["cpus"][0]["interrupts"] >= counters.total(risen[CPU])
    assert (is_whole, done.returncode) in ((True, 0), (False, 1)), until
    assert len(events(answer)) < 1500


def test_a_module_waits_beside_a_workload_and_verify_gives_the_line_for_one_that_came_late(guest):
    steps.configure_lowlatency(guest, "boot_args_add = mce=ignore_ce\npreload_modules = default msr\n")
    steps.activate(guest, "epyc-lowlatency")
    assert (
        "not loaded while a workload runs: msr" in guest.run("epyc-tune apply 2>&1; ! test -d /sys/module/msr").stdout
    )
    guest.run("modprobe dummy; udevadm trigger -w -c add -t subsystems -s module; test -d /sys/module/cpuid")
    check = verify(guest, 0)["kernel.modules"]
    assert (check["status"], "`preload_modules = default msr dummy`" in check["fix"]) == ("advice", True)


def test_the_record_is_read_after_a_stop_and_a_reboot(guest):
    _, since, until = counted(guest, f"gamma {CALL.format(1)}; sleep 1")
    guest.run("systemctl disable --now epyc-record feed")
    steps.wait_for(guest, f"! ls {INSTANCES} | grep .")
    guest.reboot()
    assert senders(ask(guest, since, until, prefix="runuser -u analyst --")) == ["gamma"]
