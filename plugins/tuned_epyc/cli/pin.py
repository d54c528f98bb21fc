"""Print where MPI ranks or OpenMP threads should run, in the form and the numbering that each
launcher expects. A rank lies inside one L3 cache, or has several to itself.
Nothing is started or changed."""

import argparse
import math
import os
import sys
from typing import Iterator

from tuned_epyc import cpulist, units
from tuned_epyc.cli import options, ownership
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import EXIT_OK, UserError, Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import launchers, report, slurm_conf
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.launchers import Launch, Launcher
from tuned_epyc.jobs.layout import Layout, Request
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.jobs.ranks import Level
from tuned_epyc.jobs.slurm_conf import SocketKind
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal

EXAMPLE = """places=$(epyc-tune pin --cores-per-l3 2 --format omp) && eval "$places" && ./stream
launch=$(epyc-tune pin --threads-per-rank 4 --format openmpi) && eval "$launch" ./solver
epyc-tune pin --ranks-per gpu --format appfile -- ./solver input.dat > appfile"""

_FORMATS = ("text", "json", "cpulist", "omp", *Launcher, "rankfile", "appfile", "slurm")
_TAKE_A_COMMAND = (*Launcher, "appfile")
_TAKE_HOSTS = (Launcher.OPEN_MPI, Launcher.MPICH, Launcher.INTEL_MPI)
_ABOUT_A_JOB = ("cores_per_l3", "threads_per_rank", "ranks_per", "ranks", "smt", "near", "cpus")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.positive
    parser.add_argument("--cores-per-l3", metavar="N", type=count, help="cores to use in each CCX (default: all)")
    parser.add_argument("--threads-per-rank", metavar="T", type=count, help="threads in each MPI rank (default: 1)")
    parser.add_argument("--ranks-per", choices=list(Level), help="one rank for each of these")
    parser.add_argument("--ranks", metavar="N", type=count, help="exactly this many ranks in all, spread evenly")
    parser.add_argument("--smt", action="store_true", help="a thread on each SMT sibling, not one on each core")
    options.add_near(parser)
    parser.add_argument("--cpus", metavar="LIST", help="only these CPUs, in kernel numbers")
    parser.add_argument("--hosts", metavar="N", type=count, help="identical hosts, for an MPI's line (default: 1)")
    options.add_format(parser, *_FORMATS)
    socket = "what Slurm counts as a socket (default: as in slurm.conf, else package)"
    parser.add_argument("--slurm-socket", choices=list(SocketKind), help=socket)
    parser.add_argument("--slurm-per-node", action="store_true", help="set that on the node's line (Slurm 25.11)")
    options.add_plan(parser, "the active one, else hpc")
    options.add_command(parser, "the program, for " + ", ".join(_TAKE_A_COMMAND))


def run(args: argparse.Namespace) -> int:
    _check_command(args)
    _check_options(args)
    plan = options.plan_in_force(args, profiles.HPC)
    plan = plan if args.topology is None else plan.once_booted()  # Another machine will have booted with the plan.
    if args.format == "slurm":
        print(_node_line(args, plan))
        return EXIT_OK
    if args.ranks_per == Level.GPU and args.topology is None:
        # The drivers of GPUs and adapters often load after TuneD has made its plan.
        plan = plan._replace(topology=plan.topology._replace(devices=options.topology_from(args).devices))
    pool = _pool(args, plan)
    here = math.ceil(args.ranks / _hosts(args)) if args.ranks else None
    level = args.ranks_per and Level(args.ranks_per)
    adapters = os.environ.get("UCX_NET_DEVICES", "")
    request = Request(args.cores_per_l3, args.threads_per_rank, args.smt, level, here, adapters)
    layout = layouts.make(plan.topology, pool.cpus, request)
    layout = layout._replace(warnings=Warnings(layout.warnings, _warnings(args, plan, pool, layout)))
    if args.format == "json":
        options.print_json(report.layout_json(layout))
    else:
        print(_output(args, plan, pool, layout))
    options.warn(layout.warnings)
    return EXIT_OK


def _check_command(args: argparse.Namespace) -> None:
    """argparse takes any stray word for the program, so catch the likely typing mistakes first."""
    stray = args.command[0] if args.command else None
    if args.smt and stray in ("on", "off", "both"):
        raise UserError("pin's --smt takes no value", "Give --smt alone to use SMT siblings, or leave it out.")
    if args.format == "text" and stray in _FORMATS:
        raise UserError(f"{quoted(stray)} is a format, not a program", f"Write --format {stray}.")
    command = options.command(args)
    if command and args.format not in _TAKE_A_COMMAND:
        fix = f"Put options before --. A command goes with --format {', '.join(_TAKE_A_COMMAND)}."
        raise UserError(f"--format {args.format} takes no command, but was given {quoted(command[0])}", fix)


def _check_options(args: argparse.Namespace) -> None:
    if args.format == "slurm" and any(getattr(args, name) for name in _ABOUT_A_JOB):
        raise UserError("--format slurm describes the whole node, not a job", "To bind a job, use --format srun.")
    if args.hosts and args.format == Launcher.SRUN:
        raise UserError("srun starts ranks on every node of the job", "Leave out --hosts, and give sbatch --nodes.")
    if args.hosts and args.format not in _TAKE_HOSTS:
        raise UserError(f"--format {args.format} describes one host", "Use --hosts with openmpi, mpich or intelmpi.")
    if (args.slurm_socket or args.slurm_per_node) and args.format != "slurm":
        raise UserError("--slurm-socket and --slurm-per-node apply only to the node line", "Add --format slurm.")
    if args.ranks_per == Level.GPU and args.format in ("cpulist", "omp", "rankfile"):
        fix = f"Use one of: {', '.join(_TAKE_A_COMMAND)}."
        raise UserError(f"--format {args.format} cannot give a rank its GPU", fix)
    if args.format == Launcher.INTEL_MPI and (args.ranks or 0) % _hosts(args):
        problem = "Intel MPI would not pin the ranks of a host that has fewer than the others"
        raise UserError(problem, f"Use a count of --hosts that divides {args.ranks}.")
    if args.ranks_per == Level.GPU and args.format == Launcher.INTEL_MPI and not options.command(args):
        raise UserError("Intel MPI's variables alone cannot give a rank its GPU", "Name your program after --.")


def _node_line(args: argparse.Namespace, plan: Plan) -> str:
    here = args.topology is None
    name = os.uname().nodename.partition(".")[0] if here else "DEFAULT"
    configured = slurm_conf.parameters(Host(), name) if here else slurm_conf.Parameters()
    kind = SocketKind(args.slurm_socket or configured.socket)
    # Slurm before 25.11 refuses a file with Parameters, so the line has it only if it had it before, or on request.
    per_node = args.slurm_per_node or "_as_socket" in configured.node.lower()
    parameters = slurm_conf.with_socket(configured.node, kind) if per_node else configured.node
    counted = configured._replace(node=parameters).socket
    if counted not in (kind, SocketKind.PACKAGE):
        options.warn([f"With {counted}_as_socket in slurm.conf, slurmd will count other sockets. Take it out."])
    # slurmd sees the caches that the kernel reports, not those of ccx_map.
    topology = options.topology_from(args) if plan.settings.ccx_map else plan.topology
    topology = options.without_made_up_memory(topology, args.topology)
    return slurm_conf.node_line(topology, name, kind, plan.reserved, parameters)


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
    if args.topology is None:
        yield from layouts.gpu_warnings(os.environ, layout)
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
    return launchers.line(Launcher(args.format), layout, _visible(pool, layout), plan, total)


def _output(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> str:
    command = options.command(args)
    if args.format in list(Launcher):
        start = _launch(args, plan, pool, layout)
        if args.format == Launcher.INTEL_MPI and not command:
            # Many programs that are built on Intel MPI start their own launcher, and need only the variables.
            return f"# {start.caption}: {launchers.quote(start.words)} PROGRAM\n{launchers.exports(start.variables)}"
        return launchers.command_line(start, command)
    if args.format == "omp":
        is_shaped = args.cores_per_l3 or args.threads_per_rank or args.ranks_per or args.ranks
        per_rank = is_shaped or layout.cpus & pool.unbalanced
        return launchers.exports(launchers.place_per_rank(layout) if per_rank else launchers.place_per_l3(layout))
    if args.format == "rankfile":
        return launchers.rankfile(layout, _visible(pool, layout))
    if args.format == "appfile":
        return launchers.appfile(layout, command or ["./a.out"])
    if args.format == "cpulist":
        return cpulist.to_text(layout.threads)
    return report.layout_text(layout, terminal.wants_colour(sys.stdout))
