"""The keeper beside 50 workloads with 2,000 real threads.

The processes, their names and every read of /proc are real. The machine is made up, so a thread's CPUs, its priority
and its cgroup are kept in a table here, after the real call has been made and paid for.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

UNIT_TESTS = Path(__file__).resolve().parents[1] / "unit"
sys.path[:0] = [str(UNIT_TESTS), str(UNIT_TESTS / "../../plugins")]

import pytest  # noqa: E402

from machines import plan_for  # noqa: E402
from tuned_epyc import cpulist  # noqa: E402
from tuned_epyc.bridge import published  # noqa: E402
from tuned_epyc.host.system import CPU_FOLDER, Host  # noqa: E402
from tuned_epyc.keeper import service  # noqa: E402
from tuned_epyc.machine import hwloc  # noqa: E402
from tuned_epyc.workloads import file, placement, record  # noqa: E402

WORKLOADS, THREADS = 50, 40
SECTION = "[w{0}]\nunits = w{0}\ncores = 6\nother_threads = workload\nthreads = hot:fifo50 io-*:x2\n"
# Each line on its input ends the thread that came last, and starts one with that name.
PROGRAM = """
import ctypes, sys, threading
threading.stack_size(1 << 18)
def start(name):
    def work():
        ctypes.CDLL(None).prctl(15, name.encode())
        done.wait()
    done = threading.Event()
    threading.Thread(target=work, daemon=True).start()
    return done
for name in sys.argv[1:]:
    last = start(name)
print(flush=True)
for line in sys.stdin:
    last.set()
    last = start(line.strip())
"""


class Bench(Host):
    def __init__(self, root):
        super().__init__(str(root))
        self.groups, self.starts, self.masks, self.priorities, self.pinned_at = {}, {}, {}, {}, []
        os.symlink("/proc", root / "proc")

    def get(self, path):
        text = super().get(path)
        _, _, pid, _, tid, name = path.split("/") if path.count("/") == 5 and "/task/" in path else [""] * 6
        if text and name == "cgroup":
            return self.groups.get(int(pid), "0::/init.scope")
        if text and name == "stat" and int(pid) in self.groups:
            self.masks.setdefault(int(tid), self.starts[int(pid)])
            if int(tid) in self.priorities:
                fields = text.split(" ")
                fields[39:41] = self.priorities[int(tid)]
                return " ".join(fields)
        return text

    def affinity(self, tid):
        return super().affinity(tid) and self.masks.get(tid, self.housekeeping)

    def set_affinity(self, tid, cpus):
        self.masks[tid] = cpus

    def set_scheduler(self, tid, policy, priority):
        self.priorities[tid] = str(priority), str(policy & ~os.SCHED_RESET_ON_FORK)
        self.pinned_at.append(time.monotonic())


@pytest.fixture
def bench(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    host, plan = Bench(tmp_path), plan_for(hwloc.load("pack:2 [numa] l3:32 core:6 pu:2"))
    workloads = file.parse("".join(map(SECTION.format, range(WORKLOADS))), "bench")
    placed, host.housekeeping = placement.place(plan, workloads).workloads, plan.housekeeping
    published.publish(host, plan)
    host.save(record.PATH, record.to_text(placed))
    host.save(CPU_FOLDER + "/online", cpulist.to_text(plan.topology.online))
    host.save(CPU_FOLDER + "/isolated", cpulist.to_text(plan.isolated))
    names = ["io-0", "io-1", *["plain"] * (THREADS - 4), "hot"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    programs = [subprocess.Popen([sys.executable, "-c", PROGRAM, *names], **pipes) for _ in placed]
    for program, each in zip(programs, placed):
        program.stdout.readline()
        host.groups[program.pid], host.starts[program.pid] = f"0::/system.slice/{each.name}.service", each.spare
    keeper = service.Keeper(host)
    for _ in range(5):
        keeper.step()
    assert len(host.priorities) == WORKLOADS
    yield host, keeper, programs
    keeper.close()
    for program in programs:
        program.kill()
        program.communicate()


def test_keeping_is_cheap_and_quick(bench):
    host, keeper, programs = bench
    began, used, delays = time.monotonic(), time.process_time(), []
    for number in range(60):
        programs[number % WORKLOADS].stdin.write(b"hot\n")  # Just after a pass, which is the worst moment.
        asked = time.monotonic()
        host.sleep(service.SECONDS)
        keeper.step()
        delays.append(host.pinned_at[-1] - asked)
    share = (time.process_time() - used) / (time.monotonic() - began)
    print(f"keeper: {share:.2%} of one CPU; a new thread waits at most {max(delays):.2f} s")
    assert 0 < min(delays) <= max(delays) < 1
    assert share < 0.02


def test_memory_stays_flat_while_threads_come_and_go(bench):
    host, keeper, programs = bench
    figures = []
    for _ in range(4):
        for _ in range(100):
            for program in programs:
                program.stdin.write(b"hot\n")
            time.sleep(0.05)
            keeper.step()
            host.masks = {tid: mask for tid, mask in host.masks.items() if os.path.exists(f"/proc/{tid}")}
            host.priorities, host.pinned_at = {t: p for t, p in host.priorities.items() if t in host.masks}, []
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        figures.append((pages * resource.getpagesize() / 2**20, len(os.listdir("/proc/self/fd"))))
    print("keeper, MB and open files after each 5,000 threads:", figures)
    assert figures[-1][0] < figures[0][0] + 1
    assert figures[-1][1] <= figures[0][1] + WORKLOADS
