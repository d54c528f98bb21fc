"""Command lines, rankfiles and appfiles for Open MPI 4 and 5.

Open MPI uses hwloc's logical numbers, counted over the CPUs of its cpuset (`visible`). It ignores its affinity mask.
"""

import re
from typing import List, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.jobs import launch, openmp
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.planning.plan import Plan

# Binds each rank to its entry of the /-separated list in $0. Open MPI's own CPU lists give a rank only one core.
_BIND = 'exec taskset -c "$(echo "$0" | cut -d/ -f$((OMPI_COMM_WORLD_LOCAL_RANK + 1)))" "$@"'


def mpirun(layout: Layout, visible: CpuSet, plan: Plan, hosts: int = 1) -> Launch:
    """Binds with Open MPI's l3cache mapper where that gives exactly the layout, and with taskset otherwise."""
    # Without -np, Open MPI 4 asks the l3cache mapper for a rank on every core, and fails.
    words = ["mpirun", "-np", str(hosts * len(layout.ranks))]
    words += ["--use-hwthread-cpus"] if layout.request.smt else []
    words += [word for pair in openmp.inside_rank(layout).items() for word in ("-x", "=".join(pair))]
    mapper_sees_ccxs = plan.topology.l3_bytes and not plan.settings.ccx_map
    if mapper_sees_ccxs and _mapper_matches(layout, visible):
        per_l3 = len(layout.ranks) // len(layout.topology.ccxs_in(visible))
        unit = "hwthread" if layout.request.smt else "core"
        words += ["--map-by", f"ppr:{per_l3}:l3cache:pe={layout.request.threads_per_rank}", "--bind-to", unit]
    else:
        lists = "/".join(cpulist.to_text(rank.cpus) for rank in layout.ranks)
        words += ["--map-by", f"ppr:{len(layout.ranks)}:node", "--bind-to", "none", "sh", "-c", _BIND, lists]
    return Launch(f"Open MPI 4 and 5: {launch.summary(layout)}", {}, words)


def _needs_hwthreads(layout: Layout, visible: CpuSet) -> bool:
    cores = set(layout.topology.cores_in(visible))
    return layout.request.smt or any(seat not in cores for rank in layout.ranks for seat in rank.seats)


def _mapper_matches(layout: Layout, visible: CpuSet) -> bool:
    """The l3cache mapper puts the same number of ranks on every L3, and fills each L3 from its first core."""
    topology = layout.topology
    ccxs = layouts.logical(topology, topology.ccxs, visible)
    per_l3, rest = divmod(len(layout.ranks), len(ccxs))
    units = _units(layout, visible, layout.request.smt)
    seats = [[unit for unit in units if unit <= ccx][: per_l3 * layout.request.threads_per_rank] for ccx in ccxs]
    return not rest and [seat for here in seats for seat in here] == [s for rank in layout.ranks for s in rank.seats]


def _units(layout: Layout, visible: CpuSet, threads: bool) -> List[CpuSet]:
    """The cores or hardware threads that Open MPI sees. An index into the list is a logical number."""
    if threads:
        return [frozenset([cpu]) for cpu in layout.topology.logical_order if cpu in visible]
    return layouts.logical(layout.topology, layout.topology.cores, visible)


def rankfile(layout: Layout, visible: CpuSet) -> str:
    threads = _needs_hwthreads(layout, visible)
    number = {cpu: index for index, unit in enumerate(_units(layout, visible, threads)) for cpu in unit}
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
    command = " ".join(["env", *launch.assignments(openmp.inside_rank(layout)), *program])
    return "\n".join(f"-np 1 taskset -c {cpulist.to_text(rank.cpus)} {command}" for rank in layout.ranks)
