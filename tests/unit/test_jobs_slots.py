"""The count of cores that `run --cores auto` takes from each batch system's variables."""

import shlex
import socket

import pytest

from machines import M32
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.jobs import slots

FILES = {
    "hostfile": "eda1.example.org 5 all.q@eda1 UNDEFINED\nEDA2 2 all.q@eda2 UNDEFINED\neda2 1 big.q@eda2 UNDEFINED\n",
    "nodefile": "eda20\neda2\neda2\neda2\n\n",
    "empty": "",
}


@pytest.fixture
def cores(tmp_path, monkeypatch):
    """Asks on the host eda2, which has 16 cores of two threads."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "eda2.example.org")

    def ask(variables, pool="0-31"):
        return slots.cores(dict(word.split("=") for word in shlex.split(variables)), M32, cpulist.parse(pool))

    return ask


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("NSLOTS=1", 1),
        ("NSLOTS=6 NHOSTS=1", 6),
        ("NSLOTS=8 NHOSTS=2 PE_HOSTFILE=hostfile", 3),
        ("LSB_JOBID=7 LSB_DJOB_NUMPROC=4", 4),
        ("LSB_JOBID=7 LSB_DJOB_NUMPROC=9 LSB_MCPU_HOSTS='eda20 6 eda2 3 '", 3),
        ("LSB_JOBID=7 LSB_MCPU_HOSTS='eda2-ib 5'", 5),
        ("PBS_JOBID=7 NCPUS=4", 4),
        ("PBS_JOBID=7 PBS_NUM_PPN=2", 2),
        ("PBS_JOBID=7 NCPUS=8 PBS_NODEFILE=nodefile", 8),
        ("PBS_JOBID=7 NCPUS=1 PBS_NODEFILE=nodefile", 3),
        ("PBS_JOBID=7 PBS_NUM_PPN=1 PBS_NODEFILE=nodefile", 3),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=8 PBS_JOBID=7", 4),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=3", 2),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=32", 16),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=16", 8),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=12 SLURM_CPUS_PER_TASK=4", 6),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=12 SLURM_CPUS_PER_TASK=4 SLURM_STEP_NUM_TASKS=3", 2),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=12 SLURM_STEP_NUM_TASKS=12", 1),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=12 SLURM_STEP_NUM_TASKS=1", 6),
    ],
)
def test_only_this_hosts_share_counts(cores, variables, expected):
    assert cores(variables) == (expected, ())


@pytest.mark.parametrize(("cpus", "pool"), [(8, "8-15"), (4, "8-15"), (4, "8,10,12,14"), (8, "8-31")])
def test_a_job_that_slurm_confines_gets_its_cores_whatever_slurm_calls_a_cpu(cores, cpus, pool):
    assert cores(f"SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE={cpus}", pool) == (4, ())


def test_more_slots_than_cores_only_warn(cores):
    warning = "Grid Engine gave the job 32 cores on this host, but the limit here is 12 cores (CPUs 8-31)."
    assert cores("NSLOTS=32", "8-31") == (12, (warning,))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("NCPUS=4", "only inside a job"),
        ("NSLOTS=", "'' in NSLOTS"),
        ("NSLOTS=0", "'0' in NSLOTS"),
        ("NSLOTS=\u00b2", "in NSLOTS"),
        ("NSLOTS=4 NHOSTS=2 PE_HOSTFILE=absent", "cannot read PE_HOSTFILE, 'absent'"),
        ("NSLOTS=4 NHOSTS=2 PE_HOSTFILE=nodefile", "'' in PE_HOSTFILE"),
        ("LSB_JOBID=7 LSB_MCPU_HOSTS='eda1 2 eda2'", "'' in LSB_MCPU_HOSTS"),
        ("LSB_JOBID=7 LSB_MCPU_HOSTS='eda1 2 eda3 2'", "this host, eda2, in LSB_MCPU_HOSTS"),
        ("PBS_JOBID=7 PBS_NODEFILE=empty", "this host, eda2, in PBS_NODEFILE"),
        ("SLURM_JOB_ID=7", "needs SLURM_CPUS_ON_NODE"),
        ("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=-2", "'-2' in SLURM_CPUS_ON_NODE"),
    ],
)
def test_refusals(cores, variables, message):
    with pytest.raises(UserError) as refusal:
        cores(variables)
    assert message in refusal.value.problem
