"""Layouts, and what `epyc-tune pin` prints."""

import json
import os
import random
import subprocess

import pytest

from machines import EPYC_7702_TEXT, M32_TEXT, epyc_tune, machine, plan_for
from tuned_epyc import cpulist
from tuned_epyc.cli.pin import EXAMPLE
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import launchers, layout, pool
from tuned_epyc.jobs.layout import Request
from tuned_epyc.machine.model import Device

EPYC_9654 = "pack:2 l3:12 core:8 pu:1"
ALTERNATING = "pack:2 l3:1 core:4 pu:1(indexes=0,2,4,6,1,3,5,7)"


def pin(topology, *options):
    done = epyc_tune("pin", "--topology", topology, "--profile", "hpc", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def evaluated(text, then):
    return subprocess.check_output(["sh", "-c", f'eval "$1"; {then}', "sh", text], encoding="utf-8").split()


def slots(rankfile):
    return [line.partition("slot=")[2] for line in rankfile.splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(("count", "offsets"), [(1, [0]), (2, [0, 4]), (3, [0, 2, 4]), (8, range(8))])
def test_amd_core_lists_for_the_9654(count, offsets):
    expected = {first + offset for first in range(0, 192, 8) for offset in offsets}
    assert cpulist.parse(pin(EPYC_9654, "--cores-per-l3", count, "--format", "cpulist")) == expected


@pytest.mark.parametrize("options", [[], ["--threads-per-rank", 4], ["--smt", "--threads-per-rank", 8]])
def test_suse_place_per_l3_for_the_7702(options):
    places = evaluated(pin(EPYC_7702_TEXT, *options, "--format", "omp"), 'echo "$OMP_PLACES"')
    assert places == [",".join(f"{{{first}:4,{first + 128}:4}}" for first in range(0, 128, 4))]


def test_a_latency_test_gets_a_core_in_the_adapters_node():
    topology = machine(sockets=2, nodes=4, ccxs=1, cores=8, threads=1)
    adapter = Device("0000:c1:00.0", "network", ("ib0", "mlx5_0"), topology.nodes[5].cpus)
    plan = plan_for(topology._replace(devices=(adapter,)), "hpc")
    for name in ("mlx5_0", "c1:00.0"):
        near = pool.near(pool.whole(plan), plan, [name])
        assert layout.make(plan.topology, near.cpus, Request(cores_per_l3=1)).threads == [40]
    disk = Device("0000:01:00.0", "storage", ("nvme0n1",), topology.nodes[0].cpus)
    both = plan_for(topology._replace(devices=(disk, adapter)), "hpc")
    assert cpulist.to_text(pool.near(pool.whole(both), both, ["nvme0n1", "ib0"]).cpus) == "0-7,40-47"
    with pytest.raises(UserError, match="Did you mean 'mlx5_0'"):
        pool.near(pool.whole(plan), plan, ["mlx50"])
    with pytest.raises(UserError, match="near CPUs 40-47, and jobs may use 0-7"):
        pool.near(pool.only(pool.whole(plan), plan, cpulist.parse("0-7")), plan, ["ib0"])


def test_explicit_forms_do_not_rely_on_the_l3_mapper():
    expected = [str(cpu) for cpu in range(0, 192, 8)]
    assert slots(pin(EPYC_9654, "--cores-per-l3", 1, "--format", "rankfile")) == expected
    appfile = pin(EPYC_9654, "--cores-per-l3", 1, "--format", "appfile", "--", "./solver", "-n", "3").splitlines()
    assert [line.split()[4] for line in appfile] == expected
    assert all(line.startswith("-np 1 taskset -c ") and line.endswith(" ./solver -n 3") for line in appfile)


def test_rankfile_slots_are_logical_numbers():
    assert slots(pin(EPYC_7702_TEXT, "--cpus", "4,132", "--smt", "--format", "rankfile")) == ["8", "9"]
    assert slots(pin(EPYC_7702_TEXT, "--cpus", "4,132", "--format", "rankfile")) == ["4"]
    assert slots(pin(ALTERNATING, "--cpus", "2", "--format", "rankfile")) == ["1"]


def test_srun_and_intel_mpi_masks_are_kernel_numbers():
    options = ("--cores-per-l3", 2, "--threads-per-rank", 2, "--format")
    assert pin(ALTERNATING, *options, "srun").endswith("srun --ntasks-per-node=2 --cpu-bind=mask_cpu:0x11,0x22")
    variables = evaluated(pin(ALTERNATING, *options, "intelmpi"), 'echo "$I_MPI_PIN_DOMAIN" $OMP_NUM_THREADS')
    assert variables == ["[0x11,0x22]", "2"]


def test_hosts_multiply_the_ranks():
    assert "mpirun -np 24 " in pin(ALTERNATING, "--hosts", 3, "--format", "openmpi")
    assert pin(ALTERNATING, "--hosts", 3, "--format", "intelmpi", "--", "./a").endswith("-np 24 -ppn 8 ./a")


@pytest.mark.parametrize(
    ("options", "job", "warning"),
    [
        ("srun", {}, ""),
        ("srun", {"SLURM_NTASKS": "16"}, ""),
        ("srun", {"SLURM_NTASKS": "8"}, "(SLURM_NTASKS)"),
        ("srun --cores-per-l3 2", {"SLURM_CPUS_PER_TASK": "1"}, "SLURM_CPUS_PER_TASK"),
        ("srun", {"SLURM_CPUS_PER_TASK": "1"}, ""),
        ("openmpi", {}, "Add --hosts 2."),
        ("intelmpi --hosts 1", {}, ""),
    ],
)
def test_a_slurm_job_that_would_defeat_the_line_is_warned_of(options, job, warning):
    variables = {"PATH": os.environ["PATH"], "SLURM_JOB_NUM_NODES": "2", **job}
    done = epyc_tune("pin", "--topology", ALTERNATING, "--profile", "hpc", "--format", *options.split(), env=variables)
    assert (done.returncode, bool(done.stderr), warning in done.stderr) == (0, bool(warning), True)


@pytest.mark.parametrize("line", EXAMPLE.splitlines())
def test_an_example_starts_nothing_when_pin_refuses(tmp_path, line):
    for name, body in (("epyc-tune", "exit 2"), ("stream", "echo ran"), ("solver", "echo ran")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": str(tmp_path)}
    done = subprocess.run(["/bin/sh", "-c", line], cwd=tmp_path, env=variables, stdout=subprocess.PIPE, check=False)
    assert (done.returncode, done.stdout) == (2, b"")


def test_a_command_stays_text():
    line = pin(M32_TEXT, "--cores-per-l3", 1, "--format", "srun", "--", "a b", "$(exit 1)", "--", "it's")
    show = 'srun() { shift 2; printf "%s\\n" "$@"; }; eval "$1"'
    assert subprocess.check_output(["sh", "-c", show, "sh", line], encoding="utf-8") == "a b\n$(exit 1)\n--\nit's\n"


def test_json_and_housekeeping_is_left_out():
    data = json.loads(pin(M32_TEXT, "--profile", "lowlatency", "--threads-per-rank", 4, "--format", "json"))
    assert data["schema_version"] == 1
    no_gpu = {"gpu": None, "gpu_address": None, "nic": None}
    assert data["ranks"][0] == {**no_gpu, "rank": 0, "ccx": 1, "ccxs": [1], "cpus": "8-15", "threads": [8, 10, 12, 14]}
    assert len(data["ranks"]) == 3
    assert "pile up" in data["warnings"][0]


def test_text_shows_the_map_and_the_ranks():
    text = pin(M32_TEXT, "--cores-per-l3", 2)
    assert text.count("[R.R.]") == 4
    assert "8 ranks of 1 thread" in text


def test_without_load_balancing_each_thread_has_its_own_place():
    text = pin("pack:1 l3:2 core:2 pu:1", "--profile", "lowlatency", "--format", "omp")
    assert evaluated(text, 'echo "$OMP_PLACES" $OMP_NUM_THREADS') == ["{2},{3}", "2"]


def test_uneven_ccxs_give_what_they_have():
    topology = machine(cores=[4, 2, 3], threads=1)
    made = layout.make(topology, topology.online, Request(cores_per_l3=3))
    assert made.threads == [0, 1, 2, 4, 5, 6, 7, 8]
    assert "--cores-per-l3 2 loads them equally" in made.warnings[0]
    assert launchers.place_per_l3(made)["OMP_PLACES"] == "{0},{1},{2},{4},{5},{6},{7},{8}"
    pairs = layout.make(topology, topology.online, Request(threads_per_rank=2))
    assert [rank.threads for rank in pairs.ranks] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert "1 core idle" in pairs.warnings[1]


def test_ranks_never_overlap_share_part_of_an_l3_or_leave_the_pool():
    rng, made = random.Random(7), 0
    for _ in range(300):
        sizes = [rng.randint(1, 8) for _ in range(rng.randint(1, 4))]
        numbering = rng.choice(["apart", "adjacent", "alternate"])
        topology = machine(sockets=rng.randint(1, 2), cores=sizes, threads=rng.randint(1, 2), numbering=numbering)
        cpus = frozenset(rng.sample(sorted(topology.online), rng.randint(1, len(topology.online))))
        request = Request(rng.choice([None, 1, 2, 4]), rng.choice([1, 1, 2, 3]), rng.random() < 0.5)
        try:
            result = layout.make(topology, cpus, request)
        except UserError:
            continue
        made += 1
        assert result.ranks
        assert result.cpus <= cpus
        assert sum(len(rank.cpus) for rank in result.ranks) == len(result.cpus)
        for rank in result.ranks:
            around = topology.whole_ccxs(rank.cpus)
            assert around in topology.ccxs or around & result.cpus == rank.cpus
        assert all(len(rank.threads) == request.threads_per_rank for rank in result.ranks)
        assert all(len(topology.cores_in(ccx & result.cpus)) <= (request.cores_per_l3 or 8) for ccx in topology.ccxs)
    assert made > 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cores-per-l3", "9"], "the limit here is 8"),
        (["--threads-per-rank", "9"], "the limit here is 8"),
        (["--cores-per-l3", "3", "--threads-per-rank", "2"], "one of: 1, 3"),
        (["--threads-per-rank", "20"], "Use --threads-per-rank 16 or 24"),
        (["--threads-per-rank", "200"], "the limit here is 192"),
        (["--ranks-per", "l3", "--threads-per-rank", "16"], "the limit here is 8"),
        (["--ranks", "193"], "the limit with these options is 192"),
        (["--ranks", "121", "--hosts", "2", "--format", "intelmpi"], "--hosts that divides 121"),
        (["--format", "slurm", "--ranks", "2"], "whole node"),
        (["--slurm-per-node"], "--format slurm"),
        (["--cores-per-l3", "0"], "whole number"),
        (["--cpus", "190-193"], "CPUs 192-193 are not available"),
        (["--cpus", ""], "empty"),
        (["--near", "ib0"], "no device 'ib0'"),
        (["--format", "appfile", "--", "./a", "two words"], "no quoting"),
        (["--format", "appfile", "--", "./a", "x//y"], "no quoting"),
        (["--format", "slurm", "--smt"], "whole node"),
        (["--slurm-socket", "l3cache"], "--format slurm"),
        (["--hosts", "2", "--format", "rankfile"], "one host"),
        (["--hosts", "2", "--format", "srun"], "every node of the job"),
        (["./a"], "takes no command, but was given './a'"),
        (["omp"], "Write --format omp."),
        (["--format", "openmpi", "--smt", "off"], "--smt takes no value"),
    ],
)
def test_refusals(options, message):
    done = epyc_tune("pin", "--topology", EPYC_9654, "--profile", "hpc", *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
