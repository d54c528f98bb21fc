"""The variables, command lines and files that start a layout under OpenMP and under each MPI launcher."""

import re
import shlex
from collections import Counter
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.jobs.layout import Layout, logical
from tuned_epyc.planning.plan import Plan
from tuned_epyc.words import Word

Variables = Dict[str, str]

_OPEN_MPI_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"


class Launcher(Word):
    OPEN_MPI = "openmpi"
    MPICH = "mpich"
    INTEL_MPI = "intelmpi"
    SRUN = "srun"


class Launch(NamedTuple):
    caption: str
    variables: Variables
    words: List[str]  # The launcher and its options. The caller appends the program.


def openmp_on(places: Sequence[CpuSet], threads: int) -> Variables:
    """OpenMP's variables for one process, in kernel CPU numbers. Each place gets an equal share of the threads."""
    return {"OMP_NUM_THREADS": str(threads), "OMP_PLACES": ",".join(map(_place, places)), "OMP_PROC_BIND": "spread"}


def _place(cpus: CpuSet) -> str:
    runs = (str(first) if first == last else f"{first}:{last - first + 1}" for first, last in cpulist.ranges(cpus))
    return "{" + ",".join(runs) + "}"


def place_per_rank(layout: Layout) -> Variables:
    """In ranks that are wider than an L3 each thread gets a place, so that it cannot move to another cache."""
    is_wide = any(len(rank.ccxs) > 1 for rank in layout.ranks)
    return openmp_on(layout.places if is_wide else [rank.cpus for rank in layout.ranks], len(layout.threads))


def place_per_l3(layout: Layout) -> Variables:
    """OpenMP puts equally many threads on each place, so uneven CCXs fall back to one place per rank."""
    counts = Counter(rank.ccxs[0] for rank in layout.ranks)
    if len(set(counts.values())) > 1:
        return place_per_rank(layout)
    return openmp_on([layout.topology.ccxs[number] & layout.cpus for number in counts], len(layout.threads))


def _inside_rank(layout: Layout) -> Variables:
    """All ranks share these variables: the OpenMP runtime finds its places in the mask that the launcher set."""
    places = "threads" if layout.request.smt else "cores"
    return {"OMP_NUM_THREADS": str(layout.threads_per_rank), "OMP_PLACES": places, "OMP_PROC_BIND": "close"}


def line(launcher: Launcher, layout: Layout, visible: CpuSet, plan: Plan, total: Optional[int] = None) -> Launch:
    """`visible` is the launcher's cpuset, and `total` the count of ranks on all hosts together.

    Without a total, srun gives all the layout's ranks to every node of the job, and the others use one host.
    """
    each, variables = len(layout.ranks), _inside_rank(layout)
    # MPICH and Intel MPI both call their launcher mpiexec.hydra, but they bind in different ways.
    words, local_rank = ["mpiexec.hydra", "-np", str(total or each), "-ppn", str(each)], "MPI_LOCALRANKID"
    if launcher == Launcher.MPICH:
        title, words = "MPICH", words + _mpich_binding(layout, visible)
    elif launcher == Launcher.INTEL_MPI:
        title, variables = "Intel MPI", {**_intel_mpi_binding(layout, visible), **variables}
    elif launcher == Launcher.OPEN_MPI:
        title, local_rank = "Open MPI 4 and 5", _OPEN_MPI_RANK
        words, variables = _mpirun(layout, visible, plan, total or each), {}
    else:
        title, local_rank = "Slurm, in an allocation of whole nodes", "SLURM_LOCALID"
        tasks = [f"--ntasks={total}"] if total else []
        words = ["srun", *tasks, f"--ntasks-per-node={each}", *_srun_binding(layout, visible)]
    made_up = " of a made-up machine" if layout.topology.is_made_up else ""
    return Launch(f"{title}: {layout.summary}{made_up}", variables, words + _gpu_wrapper(layout, local_rank))


def with_options(launch: Launch, options: Sequence[str]) -> Launch:
    """They go right after the launcher's name, since its later words may be a wrapper that starts each rank."""
    # -n and -c are short for counts that the layout sets. Open MPI's -x can be given once for each variable.
    ours = {*_names(launch.words), *launch.variables, "n", "c"} - {"x"}
    for name in (name for name in _names(options) if name in ours):
        fix = f"For another value, start the program as `env {name}=VALUE PROGRAM`."
        fix = fix if name.isupper() else "Leave it out, and shape the layout with pin's own options."
        raise UserError(f"--launcher-arg sets {quoted(name)}, which the layout sets too", fix)
    return launch._replace(words=[launch.words[0], *options, *launch.words[1:]])


def _names(words: Sequence[str]) -> List[str]:
    """The options and the variables among a launcher's words."""
    return [word.lstrip("-").partition("=")[0] for word in words if re.match(r"-|(OMP|I_MPI)_", word)]


def options_from(values: Sequence[str]) -> List[str]:
    """Each value is one word. But `-x NAME=1` cannot be one word, so an option with a space after it is split."""
    try:
        return [word for text in values for word in (shlex.split(text) if re.match(r"-[\w-]+\s", text) else [text])]
    except ValueError as error:
        raise UserError(f"cannot split a --launcher-arg into words: {error}", "Give each word its own.") from None


def quote(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))


def assignments(variables: Variables) -> List[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]


def exports(variables: Variables) -> str:
    return "\n".join("export " + assignment for assignment in assignments(variables))


def command_line(launch: Launch, program: Sequence[str]) -> str:
    """The command comes last, so that any words after `eval "$(...)"` become its arguments."""
    has_wrapper = "sh" in launch.words and not program
    hint = "# Only the program can follow this line. Give the launcher's options to pin, with --launcher-arg.\n"
    return f"# {launch.caption}\n{hint if has_wrapper else ''}" + " ".join(
        [*assignments(launch.variables), quote([*launch.words, *program])]
    )


def _masks(layout: Layout) -> str:
    return ",".join(hex(sum(1 << cpu for cpu in rank.cpus)) for rank in layout.ranks)


def _own_entry(local_rank: str) -> str:
    """Shell code for a rank's entry in the /-separated list in $0. The launcher numbers ranks in that variable."""
    return f'$(echo "$0" | cut -d/ -f$(({local_rank} + 1)))'


def _gpu_wrapper(layout: Layout, local_rank: str) -> List[str]:
    """The words that give each rank the variables of its GPU, since a launcher gives all ranks the same ones."""
    entries = [" ".join(assignments(rank.gpu.variables)) for rank in layout.ranks if rank.gpu]
    return ["sh", "-c", f'export {_own_entry(local_rank)} && exec "$@"', "/".join(entries)] if entries else []


def _mpich_binding(layout: Layout, visible: CpuSet) -> List[str]:
    """Where ranks follow each other at one stride, MPICH finds them itself. A `user` list takes kernel numbers."""
    units, size = layout.units(visible, layout.request.smt), layout.threads_per_rank
    stride, unit = len(units) // len(layout.ranks), "hwthread" if layout.request.smt else "core"
    if layout.places == [place for rank in range(len(layout.ranks)) for place in units[rank * stride :][:size]]:
        return ["-bind-to", f"{unit}:{size}", *(["-map-by", f"{unit}:{stride}"] if stride != size else [])]
    return ["-bind-to", "user:" + ",".join("+".join(map(str, sorted(rank.cpus))) for rank in layout.ranks)]


def _intel_mpi_binding(layout: Layout, visible: CpuSet) -> Variables:
    domains = {"I_MPI_PIN_DOMAIN": f"[{_masks(layout)}]"}
    if visible == layout.topology.online and not layout.topology.offline and layout.tiles(visible):
        domains = {"I_MPI_PIN_DOMAIN": f"{len(layout.ranks[0].cpus)}:compact", "I_MPI_PIN_ORDER": "compact"}
    return {
        "I_MPI_PIN": "1",
        **domains,
        # Otherwise ranks stay inside mpirun's own mask, which may be the housekeeping CPUs.
        "I_MPI_PIN_RESPECT_CPUSET": "0",
        # Otherwise the batch scheduler's count of tasks per host overrides -ppn.
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
    }


def _srun_binding(layout: Layout, visible: CpuSet) -> List[str]:
    """map_cpu and mask_cpu take kernel CPU numbers, unlike CpuSpecList in slurm.conf."""
    if layout.tiles(visible):
        threads, unit = (layout.topology.threads_per_core, "threads") if layout.request.smt else (1, "cores")
        sizes = [f"--cpus-per-task={layout.threads_per_rank}", f"--threads-per-core={threads}"]
        # Without the distribution, consecutive ranks would go to different sockets.
        return [*sizes, "--distribution=block:block", f"--cpu-bind={unit}"]
    if all(len(rank.cpus) == 1 for rank in layout.ranks):
        return ["--cpu-bind=map_cpu:" + ",".join(map(str, layout.threads))]
    return ["--cpu-bind=mask_cpu:" + _masks(layout)]


def _mpirun(layout: Layout, visible: CpuSet, plan: Plan, total: int) -> List[str]:
    """Binds with one of Open MPI's mappers where that gives exactly the layout, and with taskset otherwise."""
    # Without -np, Open MPI 4 asks the l3cache mapper for a rank on every core, and fails.
    words = ["mpirun", "-np", str(total)]
    words += ["--use-hwthread-cpus"] if layout.request.smt else []
    words += [word for pair in _inside_rank(layout).items() for word in ("-x", "=".join(pair))]
    mappers = {"l3cache": layout.topology.ccxs, "socket": layout.topology.sockets}
    if plan.settings.ccx_map or not layout.topology.l3_bytes:
        del mappers["l3cache"]  # Open MPI does not see the CCXs as we do.
    units, size = layout.units(visible, layout.request.smt), layout.threads_per_rank
    for name, parts in mappers.items():
        # A mapper puts the same number of ranks on every part, and fills each part from its first core.
        seen = logical(layout.topology, parts, visible)
        each, rest = divmod(len(layout.ranks), len(seen))
        mapped = [place for part in seen for place in [unit for unit in units if unit <= part][: each * size]]
        if not rest and mapped == layout.places:
            unit = "hwthread" if layout.request.smt else "core"
            return [*words, "--map-by", f"ppr:{each}:{name}:pe={size}", "--bind-to", unit]
    # Open MPI's own CPU lists give a rank only one core.
    bind = f'exec taskset -c "{_own_entry(_OPEN_MPI_RANK)}" "$@"'
    lists = "/".join(cpulist.to_text(rank.cpus) for rank in layout.ranks)
    return [*words, "--map-by", f"ppr:{len(layout.ranks)}:node", "--bind-to", "none", "sh", "-c", bind, lists]


def rankfile(layout: Layout, visible: CpuSet) -> str:
    """Open MPI uses hwloc's logical numbers, counted over the CPUs of its cpuset. It ignores its affinity mask."""
    threads = layout.request.smt or not set(layout.topology.cores_in(visible)).issuperset(layout.places)
    number = {cpu: index for index, unit in enumerate(layout.units(visible, threads)) for cpu in unit}
    variables = " ".join("-x " + assignment for assignment in assignments(_inside_rank(layout)))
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
        variables = assignments({**_inside_rank(layout), **(rank.gpu.variables if rank.gpu else {})})
        lines.append(" ".join(["-np 1 taskset -c", cpulist.to_text(rank.cpus), "env", *variables, *program]))
    return "\n".join(lines)


def srun_warnings(environment: Mapping[str, str], layout: Layout, start: Launch) -> Iterator[str]:
    """srun inherits the job's --ntasks, which overrides --ntasks-per-node, and its -c, which implies --exact."""
    fix = "Ask Slurm only for whole nodes: --exclusive --nodes N."
    tasks, given = environment.get("SLURM_NTASKS"), [word.partition("=")[0] for word in start.words]
    if tasks and tasks != str(slurm_nodes(environment) * len(layout.ranks)) and "--ntasks" not in given:
        yield f"srun will start the job's count of tasks (SLURM_NTASKS), not the layout's. {fix}"
    if environment.get("SLURM_CPUS_PER_TASK") and "--cpus-per-task" not in given:
        yield f"With SLURM_CPUS_PER_TASK set, srun may get only part of a node, and refuse the masks. {fix}"


def for_slurms_gpus(environment: Mapping[str, str]) -> List[str]:
    """srun would show each task only its own GPUs, and number those from 0. The layout goes by the job's numbers."""
    binds = any(name in environment for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    return ["--gpu-bind=none"] if binds else []


def slurm_nodes(environment: Mapping[str, str]) -> int:
    text = environment.get("SLURM_JOB_NUM_NODES", "")
    return max(int(text), 1) if text.isdecimal() else 1
