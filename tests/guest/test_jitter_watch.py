"""`epyc-tune jitter --watch` and `--blame` beside a running workload, held against the kernel's own counts."""

import contextlib
import json
from datetime import datetime
from pathlib import Path

import pytest

import services
import steps
from steps import out
from tuned_epyc.jitter import counters

SPINNING, SLEEPING, SIBLING = 5, 6, 4
INSTANCES = "/sys/kernel/tracing/instances"
# The kernel takes these by itself, whatever else is going on.
BACKGROUND = ("reloaded the CPU's timer", "polled for machine checks")
JITTER_PID = "$(pgrep -f '^[^ ]*python3 .*epyc-tune jitter')"
CALL = f"dd if=/dev/cpu/{SPINNING}/cpuid of=/dev/null bs=16 count={{}} status=none"


def times(count, command):
    return f"for _ in $(seq {count}); do {command}; done"


def chore(name):
    return f"echo {name} >/run/trader; sleep 2", "the thread logger of trader", "trader.service"


# Each source: its command; the process, unit and words of the reason that must be named; and the CPU that it reaches.
# Each command runs as a service of its own, which is the unit where none is given.
SOURCES = {
    "module load": ("modprobe dummy", "modprobe", None, "loaded the module dummy"),
    "module unload": ("rmmod dummy", "rmmod", None, "unloaded the module dummy"),
    "module on demand": ("ip link add name v0 type veth peer name v1", "ip", None, "loaded the module veth"),
    "perf": ("perf stat true", "perf", None, "used perf"),
    # Only a CPU that has just touched new pages has lists to drain.
    "drop caches": ("sysctl vm.drop_caches=3", "sysctl", None, "dropped the caches", SLEEPING),
    "statistics": (times(5, "sysctl vm.stat_refresh=1"), "sysctl", None, "refreshed the memory statistics"),
    "sysctl": (times(3, "sysctl kernel.sched_schedstats=1 kernel.sched_schedstats=0"), "sysctl", None, "a sysctl"),
    "MSR": (times(10, f"dd if=/dev/cpu/{SPINNING}/msr bs=8 count=1 skip=2"), "dd", None, "used the CPU's MSRs"),
    "munmap": (*chore("munmap"), "unmapped memory"),
    "mprotect": (*chore("mprotect"), "changed the protection of memory"),
    "madvise": (*chore("madvise"), "gave memory back"),
    "membarrier": (*chore("membarrier"), "called membarrier"),
    "rival": (f"timeout 2 taskset -c {SPINNING} sha1sum /dev/zero || true", ("sha1sum", "taskset"), None, "ran on"),
    "wake-up": (times(20, "echo -n w | tee /run/sleeper"), "tee", None, "woke sleeper", SLEEPING),
    "timer": ("echo -n t >/run/sleeper", "the thread sleeper of trader", "trader.service", "set a timer", SLEEPING),
    "unknown": (CALL.format(20), "dd", None, "called the kernel function cpuid_read"),
}


@pytest.fixture(scope="module", autouse=True)
def isolated(guest):
    steps.boot_isolated(guest)
    guest.run("modprobe -a msr cpuid")
    guest.put(Path(__file__).parent / "trader.py", "/root/trader.py")


@pytest.fixture(scope="module")
def sees_senders(guest):
    return guest.run("test -e /sys/kernel/tracing/events/ipi/ipi_send_cpu", check=False).returncode == 0


@contextlib.contextmanager
def trader(guest, fifo=0):
    guest.run(f"systemd-run -q --collect --unit=trader python3 /root/trader.py {SPINNING} {SLEEPING} {fifo}")
    try:
        steps.wait_for(guest, "pgrep -x trader && sleep 3")
        yield services.pid_of(guest, "trader")
    finally:
        guest.run("systemctl stop trader; rm -f /run/trader /run/sleeper")


@contextlib.contextmanager
def jitter(guest, options):
    """Measures while the block runs. The dictionary then fills with the report."""
    command = f"epyc-tune jitter {options} --duration 3000 --format json --output /run/report.json"
    # On a terminal, jitter shows its progress as soon as it is counting.
    guest.run(f"systemd-run -q --collect --unit=jitter script -qefc 'exec {command}' /run/progress")
    report = {}
    try:
        steps.wait_for(guest, "grep -qs ' of 3000 s' /run/progress")
        yield report
    finally:
        guest.run(f"kill -INT {JITTER_PID}", check=False)
        steps.wait_for(guest, "! systemctl is-active -q jitter", 240)
        shown = out(guest, "cat /run/progress; rm /run/progress")
    assert "Traceback" not in shown, shown
    report.update(json.loads(out(guest, "cat /run/report.json && rm /run/report.json")))


def counted(guest, command):
    """What rose in /proc/interrupts on each CPU while the command ran, and the times of day before and after."""
    look = "date -u +%FT%T.%6NZ; cat /proc/interrupts"
    halves = guest.run(f"set -e; {look}; echo ===; {{ {command}; }} >/dev/null; {look}", timeout=300).stdout
    (start, before), (end, after) = (half.split("\n", 1) for half in halves.split("===\n"))
    before, after = counters.parse(before), counters.parse(after)
    return {cpu: counters.risen(before, after, cpu) for cpu in after.columns}, start, end


def moment(text):
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()


def rows(cpu):
    return {cause["source"]: cause["count"] for cause in cpu["causes"] if cause["kind"] == "irq"}


def test_a_watch_beside_a_fifo_task_adds_nothing(guest):
    watch = f"epyc-tune jitter --watch --duration 3 --format {{}} --cpus {steps.ISOLATED}"
    with trader(guest, fifo=50):
        risen, _, _ = counted(guest, "; ".join(map(watch.format, ("text", "prometheus"))))
    # The CPU's timer runs out by itself every 34 s.
    assert set(risen[SPINNING]) <= {"LOC", "MCP"} and risen[SPINNING].get("LOC", 0) <= 1, risen
    assert not any({"CAL", "RES", "IWI"} & set(risen[cpu]) for cpu in (4, 5, 6, 7, 12, 13, 14, 15)), risen


def test_a_watch_beside_a_fifo_task_agrees_exactly_with_the_kernel(guest):
    noise = f"{CALL.format(25)}; echo munmap >/run/trader; sleep 2; echo -n t >/run/sleeper; sleep 2"
    with trader(guest, fifo=50):
        before = counters.parse(out(guest, "cat /proc/interrupts"))
        with jitter(guest, f"--watch --cpus {SPINNING},{SLEEPING} --events") as report:
            inner, start, end = counted(guest, noise)
        after = counters.parse(out(guest, "cat /proc/interrupts"))
    spinning, sleeping = report["cpus"]
    outer = counters.risen(before, after, SPINNING)
    assert (outer["CAL"], outer["TLB"]) == (inner[SPINNING]["CAL"], inner[SPINNING]["TLB"])
    assert outer["TLB"] >= 30
    assert (rows(spinning)["CAL"], rows(spinning)["TLB"]) == (25, outer["TLB"])
    # The watch began and ended between our inner and our outer readings, where only the timer can have fired.
    for cpu in spinning, sleeping:
        least, most = counters.total(inner[cpu["cpu"]]), counters.total(counters.risen(before, after, cpu["cpu"]))
        assert least <= cpu["interrupts"] <= most <= least + 2
        assert sum(slot["interrupts"] for slot in cpu["timeline"]) == cpu["interrupts"]
    # A count has the time at which its second began.
    calls = [moment(event["time"]) for event in spinning["events"] if "call" in event["cause"]]
    assert moment(start) - 1.5 < min(calls) <= max(calls) < moment(end)


def test_preemptions_are_counted_exactly(guest):
    with trader(guest) as pid:
        count = f"awk '/^nonvoluntary/ {{print $2}}' /proc/{pid}/status"
        with jitter(guest, f"--watch --cpus {SPINNING}") as report:
            before = int(out(guest, count))
            guest.run(times(7, "sysctl vm.stat_refresh=1"))
            after = int(out(guest, count))
    assert report["cpus"][0]["preemptions"] == after - before >= 7


def score(name, source, window, report):
    """How many interruptions the kernel counted for the source, and how many were blamed rightly."""
    _, processes, unit, reason, *cpu = source
    cpu, (risen, start, end) = cpu[0] if cpu else SPINNING, window
    (events,) = [each["events"] for each in report["cpus"] if each["cpu"] == cpu]
    seen = [event["cause"] for event in events if start <= event["time"] <= end]
    background = [cause for cause in seen if any(words in cause for words in BACKGROUND)]
    who = tuple(f"{process} (pid " for process in ([processes] if isinstance(processes, str) else processes))
    unit = unit or f"{name.replace(' ', '-')}.service"
    right = [cause for cause in seen if cause.startswith(who) and f", {unit}) " in cause and reason in cause]
    # The events include preemptions, which /proc/interrupts does not count.
    total = max(counters.total(risen[cpu]), len(seen)) - len(background)
    return total, len(right), sorted(set(seen) - set(right) - set(background))


def blame_sources(guest):
    windows = {}
    guest.run("rmmod veth")  # The profile has preloaded it.
    with trader(guest), jitter(guest, f"--watch --blame --cpus {SPINNING},{SLEEPING} --events 100000") as report:
        for name, (command, *_) in SOURCES.items():
            guest.write("/run/source", command)
            guest.run("echo -n p >/run/sleeper; sleep 0.2")
            # The pause catches work that the kernel defers.
            unit = name.replace(" ", "-")
            windows[name] = counted(guest, f"systemd-run -q --wait --collect --unit={unit} sh /run/source; sleep 2")
    guest.run("ip link del v0")
    return {name: score(name, SOURCES[name], windows[name], report) for name in SOURCES}, report


def test_each_source_is_blamed_on_its_process_and_reason_or_the_report_says_that_it_cannot_be(guest, sees_senders):
    scores, report = blame_sources(guest)
    print(*(f"{name}: {right} of {total} {others}" for name, (total, right, others) in scores.items()), sep="\n")
    expected = SOURCES if sees_senders else ("statistics", "rival", "wake-up", "timer")
    assert {name: scores[name] for name in expected if not 0 < 0.95 * scores[name][0] <= scores[name][1]} == {}
    assert any("cannot tell who sent a function call" in warning for warning in report["warnings"]) != sees_senders
    if not sees_senders:
        assert scores["munmap"][2] == ["the kernel got a function call, from a sender that the trace does not show"]
    blamed = sum(culprit["interrupts"] for culprit in report["blame"]["culprits"])
    assert abs(blamed - sum(cpu["interrupts"] for cpu in report["cpus"])) <= 1
    assert out(guest, f"ls {INSTANCES}") == ""


def test_a_spinning_run_gives_each_gap_its_time_and_cause(guest, sees_senders):
    with jitter(guest, f"--blame --cpus {SPINNING} --threshold 20000 --events 200000") as report:
        _, start, end = counted(guest, times(20, "sysctl vm.stat_refresh=1"))
    (cpu,) = report["cpus"]
    gaps = [event for event in cpu["events"] if "refreshed the memory statistics" in event["cause"]]
    assert len(gaps) >= 20
    assert all(start <= gap["time"] <= end and gap["cause"].startswith("sysctl (pid ") for gap in gaps)
    (culprit,) = [each for each in report["blame"]["culprits"] if each["id"] == "stat-refresh"]
    assert (culprit["process"], culprit["preemptions"] >= 20, len(culprit["pids"])) == ("sysctl", True, 5)


def test_blame_works_beside_a_fifo_task_and_names_a_busy_sibling(guest):
    with trader(guest, fifo=50), jitter(guest, f"--watch --blame --cpus {SPINNING}") as report:
        guest.run(f"timeout 4 taskset -c {SIBLING} sha1sum /dev/zero", check=False)
    (seen,) = report["blame"]["siblings"]
    assert (seen["cpu"], seen["sibling"], seen["tasks"][0].split()[0]) == (SPINNING, SIBLING, "sha1sum")
    assert 2e9 < seen["busy_ns"] < 6e9
    assert report["blame"]["cost_interrupts"] > 0


def test_no_kill_leaves_tracing_on_for_good(guest):
    start = f"systemd-run -q --collect --unit=blame epyc-tune jitter --watch --blame --cpus {SPINNING} --duration 300"
    recording = f"grep -qs 1 {INSTANCES}/*/events/module/module_free/enable"
    guest.run(f"{start.replace('--unit', '-p KillMode=process --unit')}")
    steps.wait_for(guest, recording)
    guest.run("epyc-tune jitter --watch --duration 0.1")
    guest.run(f"{recording} && kill -KILL {services.pid_of(guest, 'blame')}")
    steps.wait_for(guest, f"! ls {INSTANCES} | grep . && ! systemctl is-active -q blame")

    guest.run(start)
    steps.wait_for(guest, recording)
    guest.run("echo 1 >/sys/fs/cgroup/system.slice/blame.service/cgroup.kill; sleep 3")
    guest.run(f"{recording} && systemctl start epyc-metrics", timeout=300)
    assert out(guest, f"ls {INSTANCES}") == ""
    assert "had left tracing on" in out(guest, "journalctl -u epyc-metrics")


def test_memory_stays_flat_under_a_storm(guest):
    storm = f"while :; do {CALL.format(3000)}; echo -n wwwwwwww >/run/sleeper; /bin/true; done"
    size = f"awk '/VmRSS/ {{print $2}}' /proc/{JITTER_PID}/status"
    with trader(guest), jitter(guest, f"--watch --blame --cpus {SPINNING},{SLEEPING} --events") as report:
        guest.run(f"systemd-run -q --collect --unit=storm sh -c '{storm}'")
        try:
            sizes = [int(out(guest, f"sleep 20; {size}")) for _ in range(8)]
        finally:
            guest.run("systemctl stop storm")
    print("KiB:", sizes, "interrupts:", [cpu["interrupts"] for cpu in report["cpus"]], report["warnings"])
    assert max(sizes[4:]) < max(sizes[:4]) + 2048, sizes
    assert report["cpus"][0]["interrupts"] > 50000
    assert bool(report["blame"]["lost_records"]) == any("records were lost" in line for line in report["warnings"])


def test_the_timer_writes_the_counters_of_a_workload_and_anyone_may_watch_it(guest):
    services.enact(guest, "[feed]\ncores = 1\n")
    cpu = services.planned(guest)["feed"]["cpus"]
    guest.run("systemctl start epyc-metrics", timeout=300)
    metrics = out(guest, "cat /var/lib/prometheus/node-exporter/epyc-jitter.prom")
    assert f'epyc_jitter_interrupts_total{{cpu="{cpu}",workload="feed",source="CAL"}} ' in metrics
    watch = "cd /; runuser -u nobody -- epyc-tune jitter --watch --workload feed --duration 1"
    (watched,) = json.loads(out(guest, f"{watch} --format json"))["cpus"]
    assert (str(watched["cpu"]), watched["workload"]) == (cpu, "feed")
    refused = guest.run(f"{watch} --blame", check=False)
    assert (refused.returncode, "needs root" in refused.stderr) == (2, True)


def test_compaction_spares_locked_memory(guest):
    # Dropping this cache later leaves holes, into which compaction can move the workload's pages.
    guest.run("find /usr/share -type f | head -2000 | xargs cat >/dev/null")
    allow = "vm.compact_unevictable_allowed"
    with trader(guest):
        guest.run("echo mlockall >/run/trader; sleep 5; sysctl vm.drop_caches=3; sleep 1")
        ours, _, _ = counted(guest, "sysctl vm.compact_memory=1")
        default, _, _ = counted(guest, f"sysctl {allow}=1 vm.compact_memory=1 {allow}=0")
    print("Shootdowns:", ours[SPINNING], "and with the kernel's default:", default[SPINNING])
    assert 5 * ours[SPINNING].get("TLB", 0) < default[SPINNING]["TLB"]
