"""Where the memory of a job goes when it states a need."""

import os
import subprocess
import sys

import pytest

from machines import SCRIPT, epyc_tune, machine
from test_jobs_run import host  # noqa: F401
from tuned_epyc import cpulist
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import needs, slots, start
from tuned_epyc.jobs.memory import Mode
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.owners import claims
from tuned_epyc.units import GIB, MIB

NPS2 = machine(sockets=2, nodes=2, ccxs=2, cores=4, threads=1)


@pytest.fixture
def place(host, tmp_path):  # noqa: F811
    """Takes the GiB that each node has free, half of which is page cache, except on the nodes in `unused`."""

    def run(free, size, cores=1, pool=NPS2.online, memory="", unused=(), taken=()):
        (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {sum(free) << 20} kB\n")
        for node, gib in enumerate(free):
            folder = tmp_path / f"sys/devices/system/node/node{node}"
            folder.mkdir(parents=True, exist_ok=True)
            cache = 0 if node in unused else gib << 19
            rows = {"MemFree": (gib << 20) - cache, "Inactive(file)": cache, "Active(anon)": 99 << 20}
            (folder / "meminfo").write_text("".join(f"Node {node} {key}: {kib} kB\n" for key, kib in rows.items()))
        wish = start.Wish(cores, size * GIB, memory)
        chosen, home, warnings = start.claim(host, NPS2, Pool(pool, None, frozenset(), unclaimed=taken), wish, True)
        return cpulist.to_text(chosen.cpus), home.policy.mode, sorted(home.nodes), " ".join(warnings)

    # This machine's own cpuset has fewer nodes.
    os.unlink(host.path("/proc/self"))
    os.mkdir(host.path("/proc/self"))
    os.symlink("/proc/self/ns", host.path("/proc/self/ns"))
    return run


def test_the_cores_come_from_a_node_that_has_the_room(place):
    assert place([10, 10, 50, 10], 40) == ("16", Mode.PREFERRED, [2], "")


def test_unused_memory_counts_before_page_cache(place):
    assert place([70, 10, 50, 10], 40, unused=[2]) == ("16", Mode.PREFERRED, [2], "")


def test_a_job_takes_free_cores_elsewhere_rather_than_share_those_beside_its_memory(place):
    cpus, _, nodes, warning = place([10, 10, 50, 10], 40, taken=[NPS2.nodes[2].cpus])
    assert not cpulist.parse(cpus) & NPS2.nodes[2].cpus
    assert nodes == [2] and "goes to node 2" in warning and "shares" not in warning


def test_spread_memory_leaves_out_full_nodes_and_has_the_cores_beside_it(place):
    assert place([0, 0, 35, 8], 40)[:3] == ("16", Mode.INTERLEAVE, [2, 3])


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


def state_need(host, pid, gib, nodes):  # noqa: F811
    with open(f"/proc/{pid}/task/{pid}/children") as children, open(f"/proc/{pid}/stat") as stat:
        for each in [pid, *children.read().split()]:
            os.symlink(f"/proc/{each}", host.path(f"/proc/{each}"))
        started = stat.read().rpartition(")")[2].split()[19]
    name = f"{claims.NEED}.{os.stat('/proc/self/ns/pid').st_ino}.{pid}.{started}"
    os.symlink(claims.Need(gib * GIB, frozenset(nodes)).target, host.path(f"{claims.FOLDER}/{name}"))


def test_what_a_full_node_cannot_bear_of_a_spread_need_counts_on_the_others(place, host):  # noqa: F811
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        state_need(host, job.pid, 40, [0, 1])
        assert place([35, 8, 0, 12], 10)[2] == [3]


def test_another_jobs_need_counts_until_it_has_taken_the_memory_or_ended(place, host):  # noqa: F811
    child = "import sys; data = b'x' * (64 << 20); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", child], **pipes) as job:
        job.stdout.readline()
        state_need(host, job.pid, 40, [0])
        assert place([50, 50, 50, 50], 40)[2] == [1]
        assert 64 * MIB < needs.rooms(host, NPS2).with_cache[0] - 10 * GIB < 128 * MIB
    assert place([50, 50, 50, 50], 40)[2] == [0]


def test_a_job_inside_a_job_does_not_count_the_outer_need_against_itself(place, host):  # noqa: F811
    state_need(host, os.getppid(), 40, [0])
    assert place([50, 10, 10, 10], 40) == ("0", Mode.PREFERRED, [0], "")


@pytest.mark.xdist_group("real-cpus")
@pytest.mark.parametrize(("size", "links"), [("2M", [claims.JOB]), ("3M", [claims.JOB, claims.NEED])])
def test_a_job_inside_a_job_records_only_a_greater_need(size, links):
    run = ["run", "--cores", "1", "--needs"]
    show = f"cd {claims.folder(Host())}; ls -d epyc-tune-*.$$.*"
    inner = [sys.executable, SCRIPT, *run, size, "--", "sh", "-c", show]
    done = epyc_tune(*run, "2M", "--", "sh", "-c", '"$@"; exit', "sh", *inner)
    assert [name.partition(".")[0] for name in done.stdout.split()] == links, done.stderr


def test_lsfs_unit_is_in_its_configuration(tmp_path):
    (tmp_path / "lsf.conf").write_text('#LSF_UNIT_FOR_LIMITS=TB\nLSF_UNIT_FOR_LIMITS = "GB"\n')
    assert slots.memory({"LSB_EFFECTIVE_RSRCREQ": "rusage[mem=2]", "LSF_ENVDIR": str(tmp_path)}) == 2 * GIB


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=4096", 4096),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=8", 800),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=4096 SLURM_STEP_TASKS_PER_NODE=4(x2),3", 1024),
        ("SLURM_JOB_ID=1 SLURM_MEM_PER_NODE=much", 0),
        ("LSB_EFFECTIVE_RSRCREQ=select[mem>9]rusage[swp=1:mem=2000.00]", 2000),
        ("LSB_EFFECTIVE_RSRCREQ=rusage[mem=1.50] LSF_UNIT_FOR_LIMITS=GB", 1536),
        ("LSB_EFFECTIVE_RSRCREQ=rusage[mem=8GB]", 8192),
        ("LSB_EFFECTIVE_RSRCREQ=rusage[mem=100.00/task] LSB_DJOB_NUMPROC=4 LSF_UNIT_FOR_LIMITS=", 400),
        ("JOB_ID=1 NSLOTS=4", 0),
    ],
)
def test_the_batch_system_gives_the_size(variables, mib):
    assert slots.memory(dict(word.split("=", 1) for word in variables.split())) == mib * MIB
