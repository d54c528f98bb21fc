"""What the caller's environment, often a Slurm job's, means for the launcher command that we print."""

from typing import Iterable, Mapping

from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.machine import gpus


def srun_warnings(environment: Mapping[str, str], layout: Layout, start: Launch) -> Iterable[str]:
    """srun inherits the job's --ntasks, which overrides --ntasks-per-node, and its -c, which implies --exact."""
    fix = "Ask Slurm only for whole nodes: --exclusive --nodes N."
    tasks, given = environment.get("SLURM_NTASKS"), [word.partition("=")[0] for word in start.words]
    if tasks and tasks != str(nodes(environment) * len(layout.ranks)) and "--ntasks" not in given:
        yield f"srun will start the job's count of tasks (SLURM_NTASKS), not the layout's. {fix}"
    if environment.get("SLURM_CPUS_PER_TASK") and "--cpus-per-task" not in given:
        yield f"With SLURM_CPUS_PER_TASK set, srun may get only part of a node, and refuse the masks. {fix}"


def one_host_warnings(environment: Mapping[str, str]) -> Iterable[str]:
    count = nodes(environment)
    if count > 1:
        yield f"The Slurm job has {count} nodes, but the ranks fill only one. Add --hosts {count}."


def gpu_warnings(environment: Mapping[str, str], layout: Layout) -> Iterable[str]:
    for name in sorted({rank.gpu.variable for rank in layout.ranks if rank.gpu} & set(environment)):
        if len(list(filter(None, environment[name].split(",")))) < len(gpus.of(layout.topology)):
            yield f"{name} names only some of the GPUs, and the layout replaces it. Give the job all of a node's GPUs."


def nodes(environment: Mapping[str, str]) -> int:
    text = environment.get("SLURM_JOB_NUM_NODES", "")
    return max(int(text), 1) if text.isdecimal() else 1
