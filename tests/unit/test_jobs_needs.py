"""Where the memory of a job goes when it states a need."""

import os
import subprocess
import sys

import pytest

from machines import machine
from test_jobs_run import host  # noqa: F401
from tuned_epyc import cpulist
from tuned_epyc.jobs import needs, slots, start
from tuned_epyc.jobs.memory import Mode
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.owners import claims
from tuned_epyc.units import GIB, MIB

NPS2 = machine(sockets=2, nodes=2, ccxs=2, cores=4, threads=1)


@pytest.fixture
def place(host, tmp_path):  # noqa: F811
    """Takes the GiB that each node has free, half of which is page cache."""

    def run(free, size, cores=1, pool=NPS2.online, memory=""):
        (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {sum(free) << 20} kB\n")
        for node, gib in enumerate(free):
            folder = tmp_path / f"sys/devices/system/node/node{node}"
            folder.mkdir(parents=True, exist_ok=True)
            rows = {"MemFree": gib << 19, "Inactive(file)": gib << 19, "Active(anon)": 99 << 20}
            (folder / "meminfo").write_text("".join(f"Node {node} {key}: {kib} kB\n" for key, kib in rows.items()))
        wish = start.Wish(cores, size * GIB, memory)
        chosen, home, warnings = start.claim(host, NPS2, Pool(pool, None, frozenset()), wish, True)
        return cpulist.to_text(chosen.cpus), home.policy.mode, sorted(home.nodes), " ".join(warnings)

    # This machine's own cpuset has fewer nodes.
    os.unlink(host.path("/proc/self"))
    os.mkdir(host.path("/proc/self"))
    os.symlink("/proc/self/ns", host.path("/proc/self/ns"))
    return run


def test_the_cores_come_from_a_node_that_has_the_room(place):
    assert place([10, 10, 50, 10], 40) == ("16", Mode.PREFERRED, [2], "")


def test_memory_is_spread_only_when_no_node_has_room_and_then_over_the_fewest(place):
    _, mode, nodes, warning = place([30, 30, 30, 30], 40)
    assert (mode, nodes) == (Mode.INTERLEAVE, [0, 1]) and "No node has the 40 GiB" in warning
    assert place([30, 5, 30, 5], 40)[2] == [0, 2]
    assert "may swap or be killed" in place([5, 5, 5, 5], 40)[3]


def test_cores_that_a_batch_system_chose_stay_and_the_memory_goes_to_the_nearest_node_with_room(place):
    cpus, mode, nodes, warning = place([10, 50, 60, 10], 40, pool=cpulist.parse("0-3"))
    assert (cpus, mode, nodes) == ("0", Mode.PREFERRED, [1]) and "goes to node 1" in warning


def test_a_policy_that_was_asked_for_stays_with_a_warning(place):
    _, mode, nodes, warning = place([30, 30, 30, 30], 40, memory="local")
    assert (mode, nodes) == (Mode.PREFERRED, [0]) and "do not have the 40 GiB" in warning


def test_another_jobs_need_counts_until_it_has_taken_the_memory_or_ended(place, host):  # noqa: F811
    child = "import sys; data = b'x' * (64 << 20); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", child], **pipes) as job:
        job.stdout.readline()
        with open(f"/proc/{job.pid}/task/{job.pid}/children") as children, open(f"/proc/{job.pid}/stat") as stat:
            for pid in [job.pid, *children.read().split()]:
                os.symlink(f"/proc/{pid}", host.path(f"/proc/{pid}"))
            name = f"{claims.NEED}.{os.stat('/proc/self/ns/pid').st_ino}.{job.pid}.{stat.read().split()[21]}"
        os.symlink(claims.Need(40 * GIB, frozenset([0])).target, host.path(f"{claims.FOLDER}/{name}"))
        assert place([50, 50, 50, 50], 40)[2] == [1]
        assert 64 * MIB < needs.rooms(host, NPS2)[0] - 10 * GIB < 128 * MIB
    assert place([50, 50, 50, 50], 40)[2] == [0]


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=4096", 4096),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=8", 800),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=4096 SLURM_STEP_TASKS_PER_NODE=4(x2),3", 1024),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=much", 0),
        ("LSB_EFFECTIVE_RSRCREQ=select[mem>9]rusage[swp=1:mem=2000.00]", 2000),
        ("LSB_EFFECTIVE_RSRCREQ=rusage[mem=1.50] LSF_UNIT_FOR_LIMITS=GB", 1536),
        ("JOB_ID=1 NSLOTS=4", 0),
    ],
)
def test_the_batch_system_gives_the_size(variables, mib):
    assert slots.memory(dict(word.split("=", 1) for word in variables.split())) == mib * MIB
