"""Ranks that are wider than an L3, exact counts of ranks, and the short lines for regular layouts."""

import json
import os
import random
from collections import Counter

import pytest

from machines import EPYC_7702, EPYC_7702_TEXT, epyc_tune, machine
from test_jobs_pin import EPYC_9654, evaluated, pin
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import layout
from tuned_epyc.jobs.layout import Request
from tuned_epyc.jobs.ranks import levels

NPS4 = "pack:2 numa:4 l3:3 core:8 pu:1"


def planned(topology, *options):
    data = json.loads(pin(topology, *options, "--format", "json"))
    return [rank["cpus"] for rank in data["ranks"]], " ".join(data["warnings"])


@pytest.mark.parametrize("topology", [EPYC_9654, NPS4])
@pytest.mark.parametrize("options", [("--ranks-per", "socket"), ("--threads-per-rank", 96)])
def test_amds_hpl_layout_for_the_9654(topology, options):
    assert planned(topology, *options) == (["0-95", "96-191"], "")
    line = pin(topology, *options, "--format", "openmpi")
    assert "mpirun -np 2 -x OMP_NUM_THREADS=96 " in line
    assert line.endswith("--map-by ppr:1:socket:pe=96 --bind-to core")


def test_amds_hpcg_layout_for_the_9654():
    assert planned(NPS4, "--threads-per-rank", 2) == ([f"{cpu}-{cpu + 1}" for cpu in range(0, 192, 2)], "")
    note, line = pin(NPS4, "--threads-per-rank", 2, "--format", "openmpi").splitlines()
    assert "--map-by ppr:4:l3cache:pe=2 --bind-to core" in line
    assert "-x OMP_NUM_THREADS=2" in line
    assert note.startswith("# Open MPI 4 and 5")


@pytest.mark.parametrize(("level", "count"), [("l3", 32), ("die", 16), ("node", 2), ("socket", 2)])
def test_a_rank_for_each_part_of_a_rome(level, count):
    made = layout.make(EPYC_7702, EPYC_7702.online, Request(ranks_per=level))
    assert (len(made.ranks), made.threads_per_rank, made.cpus) == (count, 128 // count, EPYC_7702.online)
    assert ["taken for one" in text for text in made.warnings] == [True] * (level == "die")


def test_ranks_stay_equal_beside_housekeeping():
    cpus, warning = planned("pack:2 l3:2 core:4 pu:1", "--ranks-per", "socket", "--cpus", "4-15")
    assert cpus == ["4-7", "8,10,12,14"]
    assert "Every rank gets 4 threads, like the smallest, which leaves 4 cores idle" in warning


def test_wide_ranks_cross_a_node_only_on_request():
    cpus, warning = planned(NPS4, "--threads-per-rank", 16)
    assert cpus == [f"{first}-{first + 15}" for first in range(0, 192, 24)]
    assert "leave 64 cores idle, since no rank crosses a NUMA node. With 12 on a host" in warning
    cpus, warning = planned(NPS4, "--threads-per-rank", 16, "--ranks", 12)
    assert (len(cpus), [each for each in cpus if "," in each][:2]) == (12, ["16-23,40-47", "64-71,88-95"])
    assert "cross a NUMA node" in warning


def test_a_rank_never_crosses_a_socket_in_silence():
    cpus, warning = planned(EPYC_9654, "--threads-per-rank", 96, "--cpus", "8-95,104-191")
    assert (cpus, "cross a socket" in warning) == (["8-95,104-111"], True)


def test_each_thread_of_a_wide_openmp_process_has_a_place():
    text = pin("pack:1 l3:2 core:2 pu:2", "--ranks-per", "socket", "--format", "omp")
    assert evaluated(text, 'echo "$OMP_PLACES" $OMP_NUM_THREADS') == ["{0:2},{2:2},{4:2},{6:2}", "4"]


@pytest.mark.parametrize("smt", [False, True])
@pytest.mark.parametrize("count", [1, 32, 121, 128])
def test_an_exact_count_is_spread_evenly(count, smt):
    made = layout.make(EPYC_7702, EPYC_7702.online, Request(smt=smt, ranks=count))
    assert len(made.ranks) == count
    for parts in (EPYC_7702.cores, *levels(EPYC_7702).values()):
        loads = [sum(rank.cpus <= part for rank in made.ranks) for part in parts]
        assert max(loads) - min(loads) <= 1


def test_an_exact_count_is_that_of_all_hosts_together():
    done = epyc_tune("pin", "--topology", EPYC_7702_TEXT, "--ranks", 121, "--hosts", 2, "--format", "mpich")
    assert " -np 121 -ppn 61 " in done.stdout
    assert "61 each fill 1 host and leave 60" in done.stderr
    job = {"PATH": os.environ["PATH"], "SLURM_JOB_NUM_NODES": "4", "SLURM_NTASKS": "4"}
    done = epyc_tune("pin", "--topology", EPYC_9654, "--ranks", 8, "--format", "srun", env=job)
    assert (done.stdout.partition(" srun ")[2], done.stderr) == (
        "--ntasks=8 --ntasks-per-node=2 --cpu-bind=map_cpu:0,96\n",
        "",
    )


@pytest.mark.parametrize("form", ["openmpi", "mpich", "intelmpi", "srun"])
@pytest.mark.parametrize("options", ["", "--smt", "--threads-per-rank 2", "--ranks-per l3", "--ranks-per socket"])
def test_a_regular_layout_gets_a_short_line(form, options):
    line = pin("pack:2 l3:12 core:8 pu:2(indexes=2*192:1*2)", *options.split(), "--format", form, "--", "./a")
    assert len(line.splitlines()[1]) < 250


def test_wide_ranks_are_equal_and_share_no_ccx():
    rng, made = random.Random(20), 0
    for _ in range(400):
        sizes = [rng.choice([2, 4, 4, 4]) for _ in range(rng.randint(1, 4))]
        numbering = rng.choice(["apart", "adjacent", "alternate"])
        topology = machine(rng.randint(1, 2), rng.randint(1, 2), cores=sizes, numbering=numbering)
        pool = topology.online - rng.choice([frozenset(), topology.cores[0], topology.cores[-1]])
        size, level = rng.choice([(8, None), (16, None), (None, rng.choice(list(levels(EPYC_7702))))])
        request = Request(rng.choice([None, 2]), size, rng.random() < 0.5, level, rng.choice([None, None, 1, 2]))
        try:
            result = layout.make(topology, pool, request)
        except UserError:
            continue
        made += 1
        assert result.cpus <= pool
        assert len(result.ranks) == (request.ranks or len(result.ranks))
        assert {len(rank.places) for rank in result.ranks} == {size or result.threads_per_rank}
        assert set(Counter(ccx for rank in result.ranks for ccx in rank.ccxs).values()) == {1}
        if not request.ranks and not request.cores_per_l3 and result.cpus != pool:
            assert "idle" in " ".join(result.warnings)
    assert made > 200
