"""Command lines, rankfiles and appfiles for Open MPI 4 and 5.

Open MPI uses hwloc's logical numbers, counted over the CPUs of its cpuset (`visible`). It ignores its affinity mask.
"""

import re
from typing import Dict, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.jobs import launch, openmp
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.planning.plan import Plan

_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"
# Open MPI's own CPU lists give a rank only one core.
_BIND = f'exec taskset -c "{launch.own_entry(_LOCAL_RANK)}" "$@"'


def mpirun(layout: Layout, visible: CpuSet, plan: Plan, total: int) -> Launch:
    """Binds with one of Open MPI's mappers where that gives exactly the layout, and with taskset otherwise."""
    # Without -np, Open MPI 4 asks the l3cache mapper for a rank on every core, and fails.
    words = ["mpirun", "-np", str(total)]
    words += ["--use-hwthread-cpus"] if layout.request.smt else []
    words += [word for pair in openmp.inside_rank(layout).items() for word in ("-x", "=".join(pair))]
    mappings = (_mapping(layout, visible, name, parts) for name, parts in _mappers(plan).items())
    mapping = next(filter(None, mappings), None)
    if mapping:
        words += ["--map-by", mapping, "--bind-to", "hwthread" if layout.request.smt else "core"]
    else:
        lists = "/".join(cpulist.to_text(rank.cpus) for rank in layout.ranks)
        words += ["--map-by", f"ppr:{len(layout.ranks)}:node", "--bind-to", "none", "sh", "-c", _BIND, lists]
    return Launch(f"Open MPI 4 and 5: {launch.summary(layout)}", {}, words + launch.gpu_wrapper(layout, _LOCAL_RANK))


def _needs_hwthreads(layout: Layout, visible: CpuSet) -> bool:
    cores = set(layout.topology.cores_in(visible))
    return layout.request.smt or not cores.issuperset(layout.seats)


def _mappers(plan: Plan) -> Dict[str, CpuSets]:
    """The parts of the machine that Open MPI sees as we do."""
    topology = plan.topology
    found = {"l3cache": topology.ccxs} if topology.l3_bytes and not plan.settings.ccx_map else {}
    return {**found, "socket": topology.sockets}


def _mapping(layout: Layout, visible: CpuSet, name: str, parts: CpuSets) -> Optional[str]:
    """A mapper puts the same number of ranks on every part, and fills each part from its first core."""
    seen = layouts.logical(layout.topology, parts, visible)
    each, rest = divmod(len(layout.ranks), len(seen))
    units, size = layout.units(visible, layout.request.smt), layout.threads_per_rank
    seats = [seat for part in seen for seat in [unit for unit in units if unit <= part][: each * size]]
    return f"ppr:{each}:{name}:pe={size}" if not rest and seats == layout.seats else None


def rankfile(layout: Layout, visible: CpuSet) -> str:
    threads = _needs_hwthreads(layout, visible)
    number = {cpu: index for index, unit in enumerate(layout.units(visible, threads)) for cpu in unit}
    variables = " ".join("-x " + assignment for assignment in launch.assignments(openmp.inside_rank(layout)))
    lines = [
        f"# Slots are logical {'hardware threads' if threads else 'cores'}, not kernel CPU numbers.",
        f"# Open MPI 4: mpirun {'--use-hwthread-cpus ' if threads else ''}--rankfile FILE {variables} PROGRAM",
        f"# Open MPI 5: mpirun --map-by rankfile:file=FILE{':hwtcpus' if threads else ''} {variables} PROGRAM",
    ]
    for index, rank in enumerate(layout.ranks):
        lines.append(f"rank {index}=localhost slot={cpulist.to_text(number[cpu] for cpu in rank.cpus)}")
    return "\n".join(lines)


def appfile(layout: Layout, program: Sequence[str]) -> str:
    """The file has no comments, because Open MPI 5 exits silently when an appfile contains one."""
    for word in program:
        if re.search(r"[\s#]|//|^:?$", word):
            problem = f"an appfile has no quoting, so it cannot hold the argument {quoted(word)}"
            raise UserError(problem, "Put the command in a script, or use --format openmpi.")
    if "=" in program[0]:
        raise UserError(f"{quoted(program[0])} looks like a variable, not a program", "Put `env` before it.")
    lines = []
    for rank in layout.ranks:
        variables = launch.assignments({**openmp.inside_rank(layout), **(rank.gpu.variables if rank.gpu else {})})
        lines.append(" ".join(["-np 1 taskset -c", cpulist.to_text(rank.cpus), "env", *variables, *program]))
    return "\n".join(lines)
