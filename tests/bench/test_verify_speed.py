"""Verify and status on a generated host of 768 CPUs and 3,000 IRQs. Each run is a new process, so imports count."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time

UNIT_TESTS = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "unit")
sys.path[:0] = [UNIT_TESTS, os.path.join(UNIT_TESTS, "../../plugins")]

from fake_host import KERNEL, PER_CPU, FakeHost  # noqa: E402
from tuned_epyc import cpulist  # noqa: E402
from tuned_epyc.bridge import hooks  # noqa: E402
from tuned_epyc.cli import main, options, ownership, status  # noqa: E402
from tuned_epyc.machine import hwloc  # noqa: E402
from tuned_epyc.reconciler import life_cycle  # noqa: E402
from tuned_epyc.verify import output, run  # noqa: E402
from tuned_epyc.workloads import file, record  # noqa: E402
from tuned_host import activate, install, reboot  # noqa: E402

MACHINE = "pack:2 [numa] l3:12 core:16 pu:2(indexes=2*384:1*2)"
THREADS_PER_PROCESS = 20
FILLER = "Filler:\t0\n" * 130


class GeneratedHost(FakeHost):
    """Over a tree that is already there."""

    def _populate(self):
        self.systemd.add("tuned.service")
        self.systemd.add("epyc-tune.service")
        self.systemd.add("epyc-keeper.service")

    def topology(self):
        return hwloc.load(MACHINE)


def generate(root, monkeypatch):
    host = install(FakeHost(root, hwloc.load(MACHINE)))
    monkeypatch.setattr(hooks, "Host", lambda: host)
    for number in range(3000):
        host.add_irq(100 + number, f"mlx5_comp{number}", node=number % 2, device=f"0000:{number // 64:02x}:00.0")
    for cpu in range(768):
        for kind, name in enumerate(["ksoftirqd/{}", "migration/{}", "cpuhp/{}", "kworker/{}:0", "kworker/{}:0H"]):
            host.add_task(2000 + cpu * 5 + kind, name.format(cpu), PER_CPU, str(cpu))
    host.add_task(99, "khugepaged", KERNEL)
    activate(host, "epyc-lowlatency")
    reboot(host)
    return host


def grow(host, threads):
    """A real status file is some 1,400 bytes. The threads share theirs, which saves only the making of the tree."""
    mask = cpulist.to_text(cpulist.parse(host.mask_of(1)))
    host.put("/status", FILLER + f"Cpus_allowed_list:\t{mask}")
    have = len(host.glob("/proc/*/task/*"))
    for pid in range(10000 + have, 10000 + threads, THREADS_PER_PROCESS):
        host.add_task(pid, "worker", mask=mask)
        for tid in range(pid + 1, pid + THREADS_PER_PROCESS):
            os.mkdir(host.path(f"/proc/{pid}/task/{tid}"))
            os.link(host.path("/status"), host.path(f"/proc/{pid}/task/{tid}/status"))


def add_workloads(host):
    """Twenty services of 1,000 pinned threads each, so that status must read and list every thread."""
    host.put(file.PATH, "".join(f"[w{number}]\nunits = w{number}\n" for number in range(20)))
    life_cycle.apply(host)
    for number, placed in enumerate(record.read(host)):
        pid, cpus = 10000 + number * 1000, sorted(placed.cpus)
        for tid in range(pid, pid + 1000):
            host.add_task(pid, "worker", mask=str(cpus[tid % len(cpus)]), cgroup=f"/{placed.name}.service", tid=tid)
            path = f"/proc/{pid}/task/{tid}/status"
            host.put(path, FILLER + host.read(path))


def measure(root, command="verify"):
    """The best of five in seconds, and the most memory in MB."""
    times, sizes = [], []
    for _ in range(5):
        start = time.perf_counter()
        sizes.append(int(subprocess.check_output([sys.executable, __file__, root, command]).split()[-1]) / 1024)
        times.append(time.perf_counter() - start)
    return min(times), max(sizes)


def test_verify_is_quick_small_and_linear(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:  # Like /proc, it is memory.
        host = generate(root, monkeypatch)
        figures = {}
        for threads in (20000, 200000):
            grow(host, threads)
            figures[threads] = measure(root)
            print(f"verify, {threads:,} threads: {figures[threads][0]:.2f} s, {figures[threads][1]:.0f} MB")
    assert figures[20000][0] < 2
    assert figures[20000][1] < 100
    assert figures[200000][0] <= 10 * figures[20000][0]


def test_status_is_quick(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        add_workloads(generate(root, monkeypatch))
        seconds, size = measure(root, "status")
    print(f"status, 20,000 threads in workloads: {seconds:.2f} s, {size:.0f} MB")
    assert seconds < 2


if __name__ == "__main__":
    generated = GeneratedHost(sys.argv[1], hwloc.load(MACHINE))
    hooks.Host = lambda: generated
    if sys.argv[2] == "status":
        options.Host = ownership.Host = status.Host = lambda: generated
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main.main(["status", "--format", "json"]) == 0
        assert printed.getvalue().count('"worker"') == 20000
    else:
        result = run.verify(generated)
        assert result.exit_status == 0, output.to_text(result, False, False)
    with open("/proc/self/status", encoding="utf-8") as own:
        print(next(line.split()[1] for line in own if line.startswith("VmHWM")))
