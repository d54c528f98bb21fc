"""epyc-lowlatency on Debian's realtime kernel, where rtla's osnoise gives a second opinion on `jitter`."""

import json
import re

import services
from steps import out

RELEASE = "13"
EXTRA_PACKAGES = ["linux-image-rt-amd64", "rtla"]

CPU, TIMES, SHORTEST_NS, SECONDS = 13, 100, 20_000_000, 40
# Takes the CPU at real-time priority, for a little longer than the shortest time that the tools must report.
INTRUDER = f"""
import ctypes, os, time
ctypes.CDLL(None).prctl(15, b"intruder")
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(10))
for turn in range({TIMES}):
    os.sched_setaffinity(0, [{CPU}])
    end = time.monotonic_ns() + {SHORTEST_NS} * 1.5
    while time.monotonic_ns() < end:
        pass
    os.sched_setaffinity(0, [0])  # Python's own exit would be one more interruption.
    time.sleep(0.1)
"""


def beside_the_intruder(guest, command, sampler):
    guest.write("/root/intruder.py", INTRUDER)
    intrude = f"until pgrep -x {sampler}; do sleep 0.2; done; sleep 5; exec python3 /root/intruder.py"
    return guest.run(f"({intrude}) >&2 & {command} && wait $!", timeout=300).stdout


def test_from_install_to_a_verified_reboot(guest):
    assert out(guest, "cat /sys/kernel/realtime") == "1"
    services.boot_with_workload(guest)


def test_jitter_sees_the_injected_interruptions(guest):
    command = f"epyc-tune jitter --cpus {CPU} --duration {SECONDS} --format json"
    (cpu,) = json.loads(beside_the_intruder(guest, command, "epyc-sampler"))["cpus"]
    (cause,) = [cause for cause in cpu["causes"] if cause["name"] == "task intruder"]
    print("jitter:", cause)
    assert 95 <= cause["count"] <= TIMES
    assert cause["total_ns"] >= 95 * SHORTEST_NS
    assert sum(row["interruptions"] for row in cpu["histogram"] if row["from_ns"] >= SHORTEST_NS) >= 95


def test_osnoise_sees_them_too(guest):
    count = f"--trace=trace.txt -e osnoise:thread_noise --filter 'duration > {SHORTEST_NS}' --trigger hist:keys=comm"
    command = f"rtla osnoise top -q -c {CPU} -d {SECONDS}s {count} && cat osnoise_thread_noise_hist.txt"
    shown = beside_the_intruder(guest, command, f"osnoise/{CPU}")
    print(shown)
    assert 95 <= int(re.search(r"comm: intruder +} hitcount: +(\d+)", shown)[1]) <= TIMES
