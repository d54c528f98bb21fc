"""Command lines for MPICH and Intel MPI. Both call their launcher mpiexec.hydra, but they bind in different ways."""

from typing import List

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jobs import launch, openmp
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout

_LOCAL_RANK = "MPI_LOCALRANKID"


def mpich(layout: Layout, visible: CpuSet, total: int) -> Launch:
    words = _start(layout, total) + _mpich_binding(layout, visible) + launch.gpu_wrapper(layout, _LOCAL_RANK)
    return Launch(f"MPICH: {launch.summary(layout)}", openmp.inside_rank(layout), words)


def intel_mpi(layout: Layout, visible: CpuSet, total: int) -> Launch:
    domains = {"I_MPI_PIN_DOMAIN": f"[{launch.masks(layout)}]"}
    if visible == layout.topology.online and not layout.topology.offline and layout.tiles(visible):
        domains = {"I_MPI_PIN_DOMAIN": f"{len(layout.ranks[0].cpus)}:compact", "I_MPI_PIN_ORDER": "compact"}
    variables = {
        "I_MPI_PIN": "1",
        **domains,
        # Otherwise ranks stay inside mpirun's own mask, which may be the housekeeping CPUs.
        "I_MPI_PIN_RESPECT_CPUSET": "0",
        # Otherwise the batch scheduler's count of tasks per host overrides -ppn.
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
        **openmp.inside_rank(layout),
    }
    words = _start(layout, total) + launch.gpu_wrapper(layout, _LOCAL_RANK)
    return Launch(f"Intel MPI: {launch.summary(layout)}", variables, words)


def _start(layout: Layout, total: int) -> List[str]:
    return ["mpiexec.hydra", "-np", str(total), "-ppn", str(len(layout.ranks))]


def _mpich_binding(layout: Layout, visible: CpuSet) -> List[str]:
    """Where ranks follow each other at one stride, MPICH finds them itself. A `user` list takes kernel numbers."""
    units, size = layout.units(visible, layout.request.smt), layout.threads_per_rank
    stride, unit = len(units) // len(layout.ranks), "hwthread" if layout.request.smt else "core"
    if layout.seats == [seat for rank in range(len(layout.ranks)) for seat in units[rank * stride :][:size]]:
        return ["-bind-to", f"{unit}:{size}", *(["-map-by", f"{unit}:{stride}"] if stride != size else [])]
    return ["-bind-to", "user:" + ",".join("+".join(map(str, sorted(rank.cpus))) for rank in layout.ranks)]
