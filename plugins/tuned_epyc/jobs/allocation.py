"""Warns when the enclosing Slurm job's options would override the launcher command that we print."""

from typing import Iterable, Mapping

from tuned_epyc.jobs.layout import Layout


def srun_warnings(environment: Mapping[str, str], layout: Layout) -> Iterable[str]:
    """srun inherits the job's --ntasks, which overrides --ntasks-per-node, and its -c, which implies --exact."""
    fix = "Ask Slurm only for whole nodes: --exclusive --nodes N."
    tasks = environment.get("SLURM_NTASKS")
    if tasks and tasks != str(_nodes(environment) * len(layout.ranks)):
        yield f"srun will start the job's count of tasks (SLURM_NTASKS), not the layout's. {fix}"
    if environment.get("SLURM_CPUS_PER_TASK"):
        yield f"With SLURM_CPUS_PER_TASK set, srun may get only part of a node, and refuse the masks. {fix}"


def one_host_warnings(environment: Mapping[str, str]) -> Iterable[str]:
    nodes = _nodes(environment)
    if nodes > 1:
        yield f"The Slurm job has {nodes} nodes, but the ranks fill only one. Add --hosts {nodes}."


def _nodes(environment: Mapping[str, str]) -> int:
    text = environment.get("SLURM_JOB_NUM_NODES", "")
    return int(text) if text.isdecimal() else 1
