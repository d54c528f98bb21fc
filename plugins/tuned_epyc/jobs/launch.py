"""The launcher command and variables that start a layout, and their form as shell text."""

import shlex
from typing import Iterable, List, NamedTuple, Sequence

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jobs import openmp
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.jobs.openmp import Variables


class Launch(NamedTuple):
    note: str
    variables: Variables
    words: List[str]  # The launcher and its options. The caller appends the program.


def srun(layout: Layout) -> Launch:
    """mask_cpu takes kernel CPU numbers, unlike CpuSpecList in slurm.conf."""
    words = ["srun", f"--ntasks-per-node={len(layout.ranks)}", "--cpu-bind=mask_cpu:" + _masks(layout)]
    return Launch(f"Slurm, in an allocation of whole nodes: {summary(layout)}", openmp.inside_rank(layout), words)


def intel_mpi(layout: Layout, hosts: int = 1) -> Launch:
    variables = {
        "I_MPI_PIN": "1",
        "I_MPI_PIN_DOMAIN": f"[{_masks(layout)}]",
        # Otherwise ranks stay inside mpirun's own mask, which may be the housekeeping CPUs.
        "I_MPI_PIN_RESPECT_CPUSET": "0",
        # Otherwise the batch scheduler's count of tasks per host overrides -ppn.
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
        **openmp.inside_rank(layout),
    }
    words = ["mpiexec.hydra", "-np", str(hosts * len(layout.ranks)), "-ppn", str(len(layout.ranks))]
    return Launch(f"Intel MPI: {summary(layout)}", variables, words)


def _masks(layout: Layout) -> str:
    return ",".join(_mask(rank.cpus) for rank in layout.ranks)


def _mask(cpus: CpuSet) -> str:
    return hex(sum(1 << cpu for cpu in cpus))


def summary(layout: Layout) -> str:
    threads = units.count(layout.request.threads_per_rank, "thread")
    return f"{units.count(len(layout.ranks), 'rank')} of {threads} on each host"


def quote(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))


def assignments(variables: Variables) -> List[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]


def exports(variables: Variables) -> str:
    return "\n".join("export " + assignment for assignment in assignments(variables))


def command_line(launch: Launch, program: Sequence[str]) -> str:
    """The command comes last, so that any words after `eval "$(...)"` become its arguments."""
    return f"# {launch.note}\n" + " ".join([*assignments(launch.variables), quote([*launch.words, *program])])
