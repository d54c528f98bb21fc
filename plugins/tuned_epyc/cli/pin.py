"""Start MPI ranks or OpenMP threads on the right cores and GPUs, or print where they should run, in
the form and the numbering that each launcher expects. A rank lies inside one L3 cache, or has
several to itself. Without --exec, nothing is started."""

import argparse
import math
import os
import sys
from typing import Iterator, List, NoReturn

from tuned_epyc import cpulist, units
from tuned_epyc.cli import options, ownership, pin_slurm
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import EXIT_OK, UserError, Warnings, quoted
from tuned_epyc.host import gpus as drivers
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import finding, given_gpus, launchers, report, start
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.launchers import Launch, Launcher, Variables
from tuned_epyc.jobs.layout import Layout, Request
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.jobs.ranks import Level
from tuned_epyc.jobs.slurm_conf import SocketKind
from tuned_epyc.machine import gpus
from tuned_epyc.machine.gpus import Gpu
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal

EXAMPLE = """epyc-tune pin --threads-per-rank 4 --exec -- ./solver input.dat
epyc-tune pin --ranks-per-gpu 2 --launcher-arg=--mpi=pmix --format srun --exec -- ./solver
epyc-tune pin --cores-per-l3 2 --format openmpi"""

_FORMATS = ("text", "json", "cpulist", "omp", *Launcher, "rankfile", "appfile", *pin_slurm.FORMATS)
_TAKE_A_COMMAND = (*Launcher, "appfile")
_TAKE_HOSTS = (Launcher.OPEN_MPI, Launcher.MPICH, Launcher.INTEL_MPI)
_ABOUT_A_JOB = ("cores_per_l3", "threads_per_rank", "ranks_per", "ranks_per_gpu", "ranks", "smt", "near", "cpus")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.positive
    parser.add_argument("--cores-per-l3", metavar="N", type=count, help="cores to use in each CCX (default: all)")
    parser.add_argument("--threads-per-rank", metavar="T", type=count, help="threads in each MPI rank (default: 1)")
    parser.add_argument("--ranks-per", choices=list(Level), help="one rank for each of these")
    parser.add_argument("--ranks-per-gpu", metavar="N", type=count, help="this many ranks for each GPU")
    parser.add_argument("--ranks", metavar="N", type=count, help="exactly this many ranks in all, spread evenly")
    parser.add_argument("--smt", action="store_true", help="a thread on each SMT sibling, not one on each core")
    options.add_near(parser)
    parser.add_argument("--cpus", metavar="LIST", help="only these CPUs, in kernel numbers")
    parser.add_argument("--hosts", metavar="N", type=count, help="identical hosts, for an MPI's line (default: 1)")
    options.add_format(parser, *_FORMATS)
    about = "start the program, with the launcher of --format, or else srun in a Slurm job, or else the MPI on the PATH"
    parser.add_argument("--exec", action="store_true", help=about)
    about = "an option for the launcher itself; repeatable"
    parser.add_argument("--launcher-arg", metavar="WORD", action="append", default=[], help=about)
    socket = "what Slurm counts as a socket (default: as in slurm.conf, else package)"
    parser.add_argument("--slurm-socket", choices=list(SocketKind), help=socket)
    parser.add_argument("--slurm-per-node", action="store_true", help="set that on the node's line (Slurm 25.11)")
    options.add_plan(parser, "the active one, else hpc")
    options.add_command(parser, "the program, for --exec or for " + ", ".join(_TAKE_A_COMMAND))


def run(args: argparse.Namespace) -> int:
    _check_command(args)
    if args.exec and "--format" not in getattr(args, "given_values", {}):
        args.format = finding.launcher()
    args.ranks_per = args.ranks_per or (Level.GPU if args.ranks_per_gpu else None)
    _check_options(args)
    plan = options.plan_in_force(args, profiles.HPC)
    plan = plan if args.topology is None else plan.once_booted()  # Another machine will have booted with the plan.
    if args.format in pin_slurm.FORMATS:
        text, warnings = pin_slurm.text(args, plan, options.topology_from(args))
        print(options.marked(args, text))
        options.warn(warnings)
        return EXIT_OK
    if args.ranks_per == Level.GPU and args.topology is None:
        # The drivers of GPUs and adapters often load after TuneD has made its plan.
        plan = plan._replace(topology=plan.topology._replace(devices=options.topology_from(args).devices))
    pool = _pool(args, plan)
    layout = layouts.make(plan.topology, pool.cpus, _request(args, plan))
    if args.exec and args.topology is None:
        start.restore_locale(Host())
        scope.enter(Host(), pool.cpus)
    layout = layout._replace(warnings=Warnings(layout.warnings, _warnings(args, plan, pool, layout)))
    if args.exec:
        _start(args, plan, pool, layout)
    if args.format == "json":
        options.print_json(report.layout_json(layout))
    else:
        print(_output(args, plan, pool, layout))
    options.warn(layout.warnings)
    return EXIT_OK


def _start(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> NoReturn:
    command = options.command(args)
    if args.format == "omp":
        words, variables = options.runnable(command), _openmp(args, pool, layout)
        Host().set_affinity(0, layout.cpus)  # OpenMP drops the places that lie outside its mask.
    else:
        launch = _launch(args, plan, pool, layout)
        finding.check(Launcher(args.format), launch.words[0])
        words, variables = [*launch.words, *command], launch.variables
    options.warn(layout.warnings)
    sys.stderr.flush()
    start.exec_job(words, variables)


def _request(args: argparse.Namespace, plan: Plan) -> Request:
    here = math.ceil(args.ranks / _hosts(args)) if args.ranks else None
    level = args.ranks_per and Level(args.ranks_per)
    given = _gpus(args, plan.topology) if level == Level.GPU else None
    adapters = os.environ.get("UCX_NET_DEVICES", "")
    each = args.ranks_per_gpu or 1
    return Request(args.cores_per_l3, args.threads_per_rank, args.smt, level, here, adapters, given, each)


def _gpus(args: argparse.Namespace, topology: Topology) -> List[Gpu]:
    """Outside a job, the caller's variables say nothing about another machine."""
    host, is_here = Host(), args.topology is None
    if not is_here and not scope.in_batch_job():
        return gpus.of(topology)
    listed = drivers.listed(host, topology) if is_here else gpus.of(topology)
    is_hidden = is_here and drivers.hides_some(host)
    usable = drivers.open_to_us(host, listed) if is_here else listed
    are_all = len(usable) == len(listed) and not is_hidden
    given = gpus.computing(given_gpus.among(os.environ, usable, are_all))
    if not given and (is_hidden or gpus.computing(listed)):
        fix = "Ask the batch system for GPUs, as with sbatch --gres=gpu:4. Outside a job, check the device files' mode."
        raise UserError("this process may use none of the machine's GPUs", fix)
    is_part = not are_all or len(given) < len(gpus.computing(listed))
    if is_part and _hosts(args) > 1 and scope.in_batch_job():
        problem = "the job has only some of this node's GPUs, and may have other ones on its other nodes"
        raise UserError(problem, "Ask for whole nodes with all their GPUs, or for one node.")
    if is_part and not is_here and all(gpu.number < len(given) for gpu in given):
        problem = "a job that has some of a node's GPUs may number them from 0, so a capture cannot tell which they are"
        raise UserError(problem, "Run pin on the node, without --topology.")
    if given and are_all and scope.in_batch_job() and not given_gpus.are_named(os.environ):
        fix = "If other jobs share the node, ask for GPUs, as with sbatch --gres=gpu:4."
        options.warn([f"The batch system has named no GPU for this job, so it uses all of the node's. {fix}"])
    return given


def _check_command(args: argparse.Namespace) -> None:
    """argparse takes any stray word for the program, so catch the likely typing mistakes first."""
    stray = args.command[0] if args.command else None
    if args.smt and stray in ("on", "off", "both"):
        raise UserError("pin's --smt takes no value", "Give --smt alone to use SMT siblings, or leave it out.")
    if args.format == "text" and stray in _FORMATS:
        raise UserError(f"{quoted(stray)} is a format, not a program", f"Write --format {stray}.")
    command = options.command(args)
    if command and command[0].startswith("-"):
        fix = "Put pin's options before --, and give the launcher's with --launcher-arg."
        raise UserError(f"{quoted(command[0])} is an option, not a program", fix)
    if stray != "--" and any(word.startswith("--launcher-arg") for word in command):
        raise UserError("--launcher-arg stands after the program", "Put pin's options first, and then --.")
    if args.exec and not command:
        raise UserError("--exec needs a program", "Give it after --, as in `--exec -- ./solver input.dat`.")
    if command and not args.exec and args.format not in _TAKE_A_COMMAND:
        fix = f"Put options before --. A command goes with --exec, or with --format {', '.join(_TAKE_A_COMMAND)}."
        raise UserError(f"--format {args.format} takes no command, but was given {quoted(command[0])}", fix)


def _check_options(args: argparse.Namespace) -> None:
    if args.format in pin_slurm.FORMATS and any(getattr(args, name) for name in _ABOUT_A_JOB):
        problem = f"--format {args.format} describes the whole node, not a job"
        raise UserError(problem, "To bind a job, use --format srun.")
    _check_start(args)
    if args.ranks_per_gpu and args.ranks_per != Level.GPU:
        raise UserError(f"--ranks-per-gpu does not go with --ranks-per {args.ranks_per}", "Leave out one of the two.")
    if args.hosts and args.format == Launcher.SRUN:
        raise UserError("srun starts ranks on every node of the job", "Leave out --hosts, and give sbatch --nodes.")
    if args.hosts and args.format not in _TAKE_HOSTS:
        raise UserError(f"--format {args.format} describes one host", "Use --hosts with openmpi, mpich or intelmpi.")
    if (args.slurm_socket and args.format not in pin_slurm.FORMATS) or (args.slurm_per_node and args.format != "slurm"):
        raise UserError("--slurm-socket and --slurm-per-node apply only to the node line", "Add --format slurm.")
    if args.ranks_per == Level.GPU and args.format in ("cpulist", "omp", "rankfile"):
        fix = f"Use one of: {', '.join(_TAKE_A_COMMAND)}."
        raise UserError(f"--format {args.format} cannot give a rank its GPU", fix)
    if args.format == Launcher.INTEL_MPI and (args.ranks or 0) % _hosts(args):
        problem = "Intel MPI would not pin the ranks of a host that has fewer than the others"
        raise UserError(problem, f"Use a count of --hosts that divides {args.ranks}.")
    if args.ranks_per == Level.GPU and args.format == Launcher.INTEL_MPI and not options.command(args):
        raise UserError("Intel MPI's variables alone cannot give a rank its GPU", "Name your program after --.")


def _check_start(args: argparse.Namespace) -> None:
    if args.launcher_arg and args.format not in list(Launcher):
        fix = f"Use it with --exec, or with --format {', '.join(Launcher)}."
        raise UserError(f"--format {args.format} has no launcher for --launcher-arg", fix)
    if ":" in options.command(args) and args.format in _TAKE_HOSTS:
        problem = "the launcher would take the argument ':' for the start of a second program"
        raise UserError(problem, "Put the command in a script.")
    if not args.exec:
        return
    if args.format not in (*Launcher, "omp"):
        raise UserError(f"--exec cannot start --format {args.format}", f"Use one of: {', '.join(Launcher)}, omp.")
    options.refuse_made_up(args, "--exec")
    if args.topology is not None and args.format == "omp":
        fix = "Leave out --topology. With a launcher, it may be a capture of the hosts that run the ranks."
        raise UserError("--exec cannot start a layout for that --topology", fix)


def _hosts(args: argparse.Namespace) -> int:
    return launchers.slurm_nodes(os.environ) if args.format == Launcher.SRUN else args.hosts or 1


def _pool(args: argparse.Namespace, plan: Plan) -> Pool:
    pool = pools.of_caller(Host(), plan) if args.topology is None else pools.whole(plan)
    if args.cpus is not None:
        pool = pools.only(pool, plan, cpulist.parse(cpulist.spell_out(args.cpus, plan.topology.present)))
    pool = pools.near(pool, plan, args.near)
    given = ownership.existing(args, plan.topology)
    owners, unseen = ownership.everyone(args, plan, ownership.in_force(args, plan, given), given)
    pool = pool._replace(warnings=Warnings(pool.warnings, unseen))
    if args.topology is not None:
        return pools.without(pool, owners)
    return pools.without(pools.for_now(Host(), pool, plan), pools.not_callers(owners))


def _visible(pool: Pool, layout: Layout) -> CpuSet:
    """The CPUs that the launcher will see: the caller's cpuset, or that of the wider scope that the layout needs."""
    return pool.cpuset.cpus if layout.cpus <= pool.cpuset.cpus else pool.cpuset.reachable


def _warnings(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> Iterator[str]:
    yield from pools.warnings(pool, plan, layout.cpus, several_threads=layout.threads_per_rank > 1)
    yield from pools.about_owners(pool)
    if not layout.cpus <= pool.cpuset.cpus:
        fix = "Start the job under `systemd-run --scope --slice=machine.slice`."
        yield f"The cpuset of {pool.cpuset.owner} allows only CPUs {cpulist.to_text(pool.cpuset.cpus)}. {fix}"
    if args.format == "appfile" and not options.command(args):
        yield "The appfile starts ./a.out. Name your program after --."
    if args.format == Launcher.SRUN:
        yield from launchers.srun_warnings(os.environ, layout, _launch(args, plan, pool, layout))
    if args.ranks and args.ranks % _hosts(args):
        full, rest = divmod(args.ranks, len(layout.ranks))
        filling = f"{len(layout.ranks)} each fill {units.count(full, 'host')} and leave {rest}"
        shares = "some get one fewer" if args.format == Launcher.SRUN else filling
        yield f"{args.ranks} ranks do not divide among {_hosts(args)} hosts: {shares}."
    nodes = launchers.slurm_nodes(os.environ)
    if args.format in _TAKE_HOSTS and not args.hosts and nodes > 1:
        yield f"The Slurm job has {nodes} nodes, but the ranks fill only one. Add --hosts {nodes}."


def _launch(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> Launch:
    total = args.ranks or (args.hosts * len(layout.ranks) if args.hosts else None)
    launch = launchers.line(Launcher(args.format), layout, _visible(pool, layout), plan, total)
    ours = launchers.for_slurms_gpus(os.environ) if args.format == Launcher.SRUN and layout.ranks[0].gpu else []
    return launchers.with_options(launchers.with_options(launch, ours), launchers.options_from(args.launcher_arg))


def _openmp(args: argparse.Namespace, pool: Pool, layout: Layout) -> Variables:
    is_shaped = args.cores_per_l3 or args.threads_per_rank or args.ranks_per or args.ranks
    per_rank = is_shaped or layout.cpus & pool.unbalanced
    return launchers.place_per_rank(layout) if per_rank else launchers.place_per_l3(layout)


def _output(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> str:
    command = options.command(args)
    if args.format in list(Launcher):
        launch = _launch(args, plan, pool, layout)
        if args.format == Launcher.INTEL_MPI and not command:
            # Many programs that are built on Intel MPI start their own launcher, and need only the variables.
            return f"# {launch.caption}: {launchers.quote(launch.words)} PROGRAM\n{launchers.exports(launch.variables)}"
        return launchers.command_line(launch, command)
    if args.format == "omp":
        return options.marked(args, launchers.exports(_openmp(args, pool, layout)))
    if args.format == "rankfile":
        return options.marked(args, launchers.rankfile(layout, _visible(pool, layout)))
    if args.format == "appfile":
        return launchers.appfile(layout, command or ["./a.out"])
    if args.format == "cpulist":
        return cpulist.to_text(layout.threads)
    return report.layout_text(layout, terminal.wants_colour(sys.stdout))
