"""The launchers that pin prints a line for, and that sweep starts."""

from typing import Optional

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jobs import hydra, openmpi, srun
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.planning.plan import Plan

NAMES = ("openmpi", "mpich", "intelmpi", "srun")


def line(name: str, layout: Layout, visible: CpuSet, plan: Plan, total: Optional[int] = None) -> Launch:
    """`visible` is the launcher's cpuset, and `total` the count of ranks on all hosts together."""
    if name == "srun":
        return srun.line(layout, visible, total)
    total = total or len(layout.ranks)
    if name == "openmpi":
        return openmpi.mpirun(layout, visible, plan, total)
    return (hydra.mpich if name == "mpich" else hydra.intel_mpi)(layout, visible, total)
