"""MPICH, Intel MPI and the Open MPI on the PATH, version 4 or 5, start real ranks on a made-up machine.

A preloaded sched_setaffinity records each rank's mask, since this machine lacks those CPUs.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from gpu_cases import H200, INFINIBAND, capture
from machines import EPYC_7702_TEXT, ROOT, SCRIPT, epyc_tune
from test_jobs_sweep import CPUS, sweep  # noqa: F401
from tuned_epyc import cpulist
from tuned_epyc.jobs import launchers, layout
from tuned_epyc.machine import hwloc
from tuned_epyc.planning import plan, profiles, settings

APART = "pack:2 l3:2 core:4 pu:2(indexes=2*16:1*2)"
ALTERNATING = "pack:2 l3:1 core:4 pu:1(indexes=0,2,4,6,1,3,5,7)"

RECORDER = r"""
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *mask) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("MASKS"), getpid());
    FILE *record = fopen(path, "w");
    for (size_t cpu = 0; cpu < 8 * size; cpu++)
        if (CPU_ISSET_S(cpu, size, mask))
            fprintf(record, "%zu,", cpu);
    return fclose(record);
}
"""
RANK = """#!/bin/sh
echo "$(cat "$MASKS/$$") $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES $UCX_NET_DEVICES" \
    >"$MASKS/rank$OMPI_COMM_WORLD_RANK$PMI_RANK"
"""
INTEL = f"PATH={ROOT}/build/intel-mpi/bin:$PATH; "


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    library = tmp_path_factory.mktemp("recorder") / "recorder.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=RECORDER.encode(), check=True)
    return library


@pytest.fixture
def start(recorder, tmp_path):
    """Runs a shell line, and gives each rank's CPUs, its count of threads and any variables for a GPU."""
    (tmp_path / "rank").write_text(RANK)
    (tmp_path / "rank").chmod(0o755)
    (tmp_path / "masks").mkdir()

    def run(topology, line, *lstopo_options):
        xml = tmp_path / "machine.xml"
        subprocess.run(["lstopo-no-graphics", "-i", topology, *lstopo_options, xml], check=True)
        variables = {
            "LD_PRELOAD": str(recorder),
            "MASKS": str(tmp_path / "masks"),
            "HWLOC_XMLFILE": str(xml),
            "HWLOC_THISSYSTEM": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_plm_rsh_agent": "false",
        }
        subprocess.run(["sh", "-c", line], cwd=tmp_path, env={**os.environ, **variables}, check=True, timeout=300)
        reports = sorted(tmp_path.glob("masks/rank*"), key=lambda path: int(path.name[4:]))
        return [(cpulist.parse(cpus), int(n), *gpu) for cpus, n, *gpu in (path.read_text().split() for path in reports)]

    return run


def rankfile_line(text, folder):
    """The command that the file's own comment gives for this mpirun."""
    (folder / "FILE").write_text(text + "\n")
    major = re.search(r"\) ([0-9]+)\.", subprocess.check_output(["mpirun", "--version"], encoding="utf-8")).group(1)
    return re.search(f"# Open MPI {major}: (.*) PROGRAM", text).group(1) + " ./rank"


CASES = {
    "one core per L3": (APART, "--cores-per-l3 1"),
    "spread cores": (APART, "--cores-per-l3 2"),
    "spread threads": (APART, "--cores-per-l3 2 --threads-per-rank 2"),
    "hybrid": (APART, "--threads-per-rank 2"),
    "hybrid with SMT": (APART, "--smt --threads-per-rank 4"),
    "more ranks than cores": ("pack:1 l3:2 core:2 pu:2(indexes=2*4:1*2)", "--smt"),
    "more spread ranks than cores": ("pack:1 l3:1 core:4 pu:2", "--smt --cpus 2-7"),
    "housekeeping": (APART, "--set housekeeping=ccx-per-socket"),
    "half cores": (APART, "--cpus 4-7"),
    "siblings on the 7702": (EPYC_7702_TEXT, "--cpus 4,132 --smt"),
    "alternating sockets": (ALTERNATING, ""),
    "one rank per L3 on the 9654": ("pack:2 l3:12 core:8 pu:1", "--cores-per-l3 1"),
    "HPL on the 9654": ("pack:2 l3:12 core:8 pu:1", "--ranks-per socket"),
    "a rank on each socket, with SMT": (APART, "--ranks-per socket --smt"),
    "wide and spread": (APART, "--cores-per-l3 2 --threads-per-rank 4"),
    "wide ranks on nodes": ("pack:2 numa:2 l3:2 core:2 pu:2(indexes=2*16:1*2)", "--ranks-per node"),
    "an exact count": (APART, "--ranks 7"),
    "one rank of two threads": (APART, "--ranks 1 --threads-per-rank 2"),
}


def line_and_plan(topology, options, form, folder):
    def pin(*more):
        return epyc_tune("pin", "--topology", topology, "--profile", "hpc", *options.split(), "--format", *more).stdout

    if form == "rankfile":
        line = rankfile_line(pin(form), folder)
    elif form == "appfile":
        (folder / "FILE").write_text(pin(form, "--", "./rank"))
        line = "mpirun --use-hwthread-cpus --bind-to none --app FILE"
    else:
        line = (INTEL if form == "intelmpi" else "") + pin(form, "--", "./rank")
    return line, [(cpulist.parse(rank["cpus"]), len(rank["threads"])) for rank in json.loads(pin("json"))["ranks"]]


@pytest.mark.parametrize("form", ["openmpi", "mpich", "intelmpi", "rankfile", "appfile"])
@pytest.mark.parametrize("case", CASES)
def test_every_rank_is_bound_as_planned(start, tmp_path, case, form):
    topology, options = CASES[case]
    line, planned = line_and_plan(topology, options, form, tmp_path)
    assert start(topology, line) == planned


@pytest.mark.parametrize("form", ["openmpi", "mpich", "intelmpi", "appfile"])
@pytest.mark.parametrize("nodes", [(0, 1), (1, 0), (1, 1)])
def test_every_rank_gets_its_gpu_and_adapter(start, tmp_path, nodes, form):
    topology = "pack:2 [numa] l3:2 core:4 pu:2(indexes=2*16:1*2)"
    cards = [(node, 8 * n, H200) for n, node in enumerate(nodes)]
    cards += [(node, 8 * n + 1, INFINIBAND, f"mlx5_{n}") for n, node in enumerate(nodes)]
    line, planned = line_and_plan(capture(tmp_path, topology, *cards), "--ranks-per gpu", form, tmp_path)
    assert start(topology, line) == [(*planned[0], "0", "mlx5_0:1"), (*planned[1], "1", "mlx5_1:1")]


@pytest.mark.parametrize(("form", "option"), [("", "-x FOO=1"), ("mpich", "-genv FOO 1"), ("intelmpi", "-genv FOO 1")])
@pytest.mark.parametrize("options", ["--ranks-per socket", "--ranks 3", "--ranks-per-gpu 2"])
def test_exec_passes_an_option_and_an_argument_under_every_layout(start, tmp_path, options, form, option):
    topology = "pack:2 [numa] l3:2 core:4 pu:2(indexes=2*16:1*2)"
    path = capture(tmp_path, topology, (0, 1, H200), (1, 2, H200))
    _, planned = line_and_plan(path, options, "openmpi", tmp_path)
    argument = 'it\'s "$HOME"  *;'
    words = [sys.executable, SCRIPT, "pin", "--topology", str(path), "--profile", "hpc", *options.split(), "--exec"]
    words += ["--launcher-arg", option, *(["--format", form] if form else []), "--"]
    words += ["sh", "-c", 'echo "$FOO $0" >>arguments; exec ./rank', argument]
    bound = start(topology, (INTEL if form == "intelmpi" else "") + launchers.quote(words))
    assert [rank[:2] for rank in bound] == planned
    assert "".join(gpu for rank in bound for gpu in rank[2:]) == ("0011" if "gpu" in options else "")
    assert (tmp_path / "arguments").read_text() == f"1 {argument}\n" * len(planned)


@pytest.mark.parametrize("form", ["openmpi", "mpich", "rankfile"])
def test_logical_numbers_start_again_inside_a_cpuset(start, tmp_path, form):
    topology, cpuset = hwloc.load(APART), cpulist.parse("4-11,20-27")
    made = layout.make(topology, cpuset, layout.Request(threads_per_rank=2))
    if form != "rankfile":
        hpc = plan.make(topology, profiles.HPC, settings.build(profiles.HPC, []))
        line = launchers.command_line(launchers.line(form, made, cpuset, hpc), ["./rank"])
    else:
        line = rankfile_line(launchers.rankfile(made, cpuset), tmp_path)
    bound = start(APART, line, "--disallowed", "--allow", "0x0ff00ff0")
    assert [cpulist.to_text(cpus) for cpus, _ in bound] == ["4-5,20-21", "6-7,22-23", "8-9,24-25", "10-11,26-27"]


@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_sweep_starts_a_rank_for_each_socket(sweep, launcher, monkeypatch):  # noqa: F811
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"pack:1 l3:1 core:2 pu:1(indexes={CPUS[0]},{CPUS[1]})")
    monkeypatch.setenv("HWLOC_THISSYSTEM", "1")
    options = ("--launcher", launcher, "--ranks-per", "socket", "--pattern", "rate (.)")
    done = sweep("echo rate $(env -u OMP_NUM_THREADS nproc)", *options)
    assert "by 100.0%.\n  epyc-tune pin --cores-per-l3 2 --ranks-per socket" in done.stdout, done.stderr
