"""Command lines for Slurm's srun."""

from typing import List, Optional

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.jobs import launch, openmp
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout


def line(layout: Layout, visible: CpuSet, total: Optional[int] = None) -> Launch:
    """Without a total, every node of the job gets all the layout's ranks."""
    words = ["srun", *([f"--ntasks={total}"] if total else []), f"--ntasks-per-node={len(layout.ranks)}"]
    words += _binding(layout, visible) + launch.gpu_wrapper(layout, "SLURM_LOCALID")
    note = f"Slurm, in an allocation of whole nodes: {launch.summary(layout)}"
    return Launch(note, openmp.inside_rank(layout), words)


def _binding(layout: Layout, visible: CpuSet) -> List[str]:
    """map_cpu and mask_cpu take kernel CPU numbers, unlike CpuSpecList in slurm.conf."""
    if layout.tiles(visible):
        threads, unit = (layout.topology.threads_per_core, "threads") if layout.request.smt else (1, "cores")
        return [
            f"--cpus-per-task={layout.threads_per_rank}",
            f"--threads-per-core={threads}",
            "--distribution=block:block",  # By default consecutive ranks go to different sockets.
            f"--cpu-bind={unit}",
        ]
    if all(len(rank.cpus) == 1 for rank in layout.ranks):
        return ["--cpu-bind=map_cpu:" + ",".join(map(str, layout.threads))]
    return ["--cpu-bind=mask_cpu:" + launch.masks(layout)]
