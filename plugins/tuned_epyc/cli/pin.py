"""Print where MPI ranks or OpenMP threads should run, in the form and the numbering that each
launcher expects. A rank lies inside one L3 cache, or has several to itself.
Nothing is started or changed."""

import argparse
import math
import os
import sys
from typing import List

from tuned_epyc import cpulist, units
from tuned_epyc.cli import node_line, options, ownership
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import EXIT_OK, UserError, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import allocation, arguments, launch, launchers, layout_report, openmp, openmpi, slurm, unowned
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.launch import Launch
from tuned_epyc.jobs.layout import Layout, Request
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal

EXAMPLE = """places=$(epyc-tune pin --cores-per-l3 2 --format omp) && eval "$places" && ./stream
launch=$(epyc-tune pin --threads-per-rank 4 --format openmpi) && eval "$launch" ./solver
epyc-tune pin --ranks-per gpu --format appfile -- ./solver input.dat > appfile"""

_FORMATS = ("text", "json", "cpulist", "omp", *launchers.NAMES, "rankfile", "appfile", "slurm")
_TAKE_A_COMMAND = (*launchers.NAMES, "appfile")
_TAKE_HOSTS = ("openmpi", "mpich", "intelmpi")
_ABOUT_A_JOB = ("cores_per_l3", "threads_per_rank", "ranks_per", "ranks", "smt", "near", "cpus")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = arguments.positive
    parser.add_argument("--cores-per-l3", metavar="N", type=count, help="cores to use in each CCX (default: all)")
    parser.add_argument("--threads-per-rank", metavar="T", type=count, help="threads in each MPI rank (default: 1)")
    parser.add_argument("--ranks-per", choices=(*layouts.LEVELS, "gpu"), help="one rank for each of these")
    parser.add_argument("--ranks", metavar="N", type=count, help="exactly this many ranks in all, spread evenly")
    parser.add_argument("--smt", action="store_true", help="a thread on each SMT sibling, not one on each core")
    arguments.add_near(parser)
    parser.add_argument("--cpus", metavar="LIST", help="only these CPUs, in kernel numbers")
    parser.add_argument("--hosts", metavar="N", type=count, help="identical hosts, for an MPI's line (default: 1)")
    options.add_format(parser, *_FORMATS)
    parser.add_argument(
        "--slurm-socket",
        choices=slurm.SOCKET_KINDS,
        help="what Slurm counts as a socket (default: as in slurm.conf, else package)",
    )
    parser.add_argument("--slurm-per-node", action="store_true", help="set that on the node's line (Slurm 25.11)")
    options.add_plan(parser, "the active one, else hpc")
    arguments.add_command(parser, "the program, for " + ", ".join(_TAKE_A_COMMAND))


def run(args: argparse.Namespace) -> int:
    _check_command(args)
    _check_options(args)
    plan = options.plan_in_force(args, profiles.HPC)
    if args.format == "slurm":
        print(node_line.text(args, plan))
        return EXIT_OK
    if args.ranks_per == "gpu" and args.topology is None:
        # The drivers of GPUs and adapters often load after TuneD has made its plan.
        plan = plan._replace(topology=plan.topology._replace(devices=options.topology_from(args).devices))
    pool = _pool(args, plan)
    layout = layouts.make(plan.topology, pool.cpus, _request(args))
    layout = layout._replace(warnings=layout.warnings + tuple(_warnings(args, plan, pool, layout)))
    if args.format == "json":
        options.print_json(layout_report.to_json(layout))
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
    command = arguments.command(args)
    if command and args.format not in _TAKE_A_COMMAND:
        fix = f"Put options before --. A command goes with --format {', '.join(_TAKE_A_COMMAND)}."
        raise UserError(f"--format {args.format} takes no command, but was given {quoted(command[0])}", fix)


def _check_options(args: argparse.Namespace) -> None:
    if args.format == "slurm" and any(getattr(args, name) for name in _ABOUT_A_JOB):
        raise UserError("--format slurm describes the whole node, not a job", "To bind a job, use --format srun.")
    if args.hosts and args.format == "srun":
        raise UserError("srun starts ranks on every node of the job", "Leave out --hosts, and give sbatch --nodes.")
    if args.hosts and args.format not in _TAKE_HOSTS:
        raise UserError(f"--format {args.format} describes one host", "Use --hosts with openmpi, mpich or intelmpi.")
    if (args.slurm_socket or args.slurm_per_node) and args.format != "slurm":
        raise UserError("--slurm-socket and --slurm-per-node apply only to the node line", "Add --format slurm.")
    if args.ranks_per == "gpu" and args.format in ("cpulist", "omp", "rankfile"):
        raise UserError(
            f"--format {args.format} cannot give a rank its GPU", f"Use one of: {', '.join(_TAKE_A_COMMAND)}."
        )
    if args.format == "intelmpi" and (args.ranks or 0) % _hosts(args):
        problem = "Intel MPI would not pin the ranks of a host that has fewer than the others"
        raise UserError(problem, f"Use a count of --hosts that divides {args.ranks}.")
    if args.ranks_per == "gpu" and args.format == "intelmpi" and not arguments.command(args):
        raise UserError("Intel MPI's variables alone cannot give a rank its GPU", "Name your program after --.")


def _hosts(args: argparse.Namespace) -> int:
    return allocation.nodes(os.environ) if args.format == "srun" else args.hosts or 1


def _request(args: argparse.Namespace) -> Request:
    here = math.ceil(args.ranks / _hosts(args)) if args.ranks else None
    adapters = os.environ.get("UCX_NET_DEVICES", "")
    return Request(args.cores_per_l3, args.threads_per_rank, args.smt, args.ranks_per, here, adapters)


def _pool(args: argparse.Namespace, plan: Plan) -> Pool:
    pool = pools.of_caller(Host(), plan) if args.topology is None else pools.whole(plan)
    if args.cpus is not None:
        pool = pools.only(pool, plan, cpulist.parse(cpulist.spell_out(args.cpus, plan.topology.present)))
    pool = pools.near(pool, plan, args.near)
    owners = ownership.owners(args, plan, ownership.in_force(args, plan))
    if args.topology is not None:
        return unowned.without(pool, owners)
    return unowned.without(unowned.for_now(Host(), pool, plan), unowned.not_callers(owners))


def _visible(pool: Pool, layout: Layout) -> CpuSet:
    """The CPUs that the launcher will see: the caller's cpuset, or that of the wider scope that the layout needs."""
    return pool.cpuset.cpus if layout.cpus <= pool.cpuset.cpus else pool.cpuset.reachable


def _warnings(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> List[str]:
    found = pools.warnings(pool, plan, layout.cpus, several_threads=layout.threads_per_rank > 1)
    found += unowned.about_owners(pool)
    if not layout.cpus <= pool.cpuset.cpus:
        found.append(
            f"The cpuset of {pool.cpuset.owner} allows only CPUs {cpulist.to_text(pool.cpuset.cpus)}. "
            "Start the job under `systemd-run --scope --slice=machine.slice`."
        )
    if args.format == "appfile" and not arguments.command(args):
        found.append("The appfile starts ./a.out. Name your program after --.")
    if args.format == "srun":
        found += allocation.srun_warnings(os.environ, layout, _launch(args, plan, pool, layout))
    if args.topology is None:
        found += allocation.gpu_warnings(os.environ, layout)
    if args.ranks and args.ranks % _hosts(args):
        full, rest = divmod(args.ranks, len(layout.ranks))
        shares = (
            "some get one fewer"
            if args.format == "srun"
            else f"{len(layout.ranks)} each fill {units.count(full, 'host')} and leave {rest}"
        )
        found.append(f"{args.ranks} ranks do not divide among {_hosts(args)} hosts: {shares}.")
    if args.format in _TAKE_HOSTS and not args.hosts:
        found += allocation.one_host_warnings(os.environ)
    return found


def _launch(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> Launch:
    total = args.ranks or (args.hosts * len(layout.ranks) if args.hosts else None)
    return launchers.line(args.format, layout, _visible(pool, layout), plan, total)


def _output(args: argparse.Namespace, plan: Plan, pool: Pool, layout: Layout) -> str:
    command = arguments.command(args)
    if args.format in launchers.NAMES:
        start = _launch(args, plan, pool, layout)
        if args.format == "intelmpi" and not command:
            # Many programs that are built on Intel MPI start their own launcher, and need only the variables.
            return f"# {start.note}: {launch.quote(start.words)} PROGRAM\n{launch.exports(start.variables)}"
        return launch.command_line(start, command)
    writers = {
        "text": lambda: layout_report.to_text(layout, terminal.wants_colour(sys.stdout)),
        "cpulist": lambda: cpulist.to_text(layout.threads),
        "omp": lambda: launch.exports(_openmp(args, pool, layout)),
        "rankfile": lambda: openmpi.rankfile(layout, _visible(pool, layout)),
        "appfile": lambda: openmpi.appfile(layout, command or ["./a.out"]),
    }
    return writers[args.format]()


def _openmp(args: argparse.Namespace, pool: Pool, layout: Layout) -> openmp.Variables:
    if args.cores_per_l3 or args.threads_per_rank or args.ranks_per or args.ranks or layout.cpus & pool.unbalanced:
        return openmp.place_per_rank(layout)
    return openmp.place_per_l3(layout)
