"""Start a job in the least busy CCX that has room for it, or else on cores as close together as
possible, with its memory nearby and OpenMP's variables set. The job replaces this command, so it
gets signals directly and sets the exit status. It stays inside the cpuset of Slurm, LSF or a
container, and leaves the cores of workloads, guests and pinned tasks alone."""

import argparse
import sys
from typing import List, NoReturn, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cli import options
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import arguments, as_workload, choice, memory, openmp, start, unowned
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.choice import Choice
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.workloads import report

EXAMPLE = """epyc-tune run --cores 4 -- ./simv +seed=7
epyc-tune run --workload backtest -- ./backtest"""

_POLICIES = {"local": memory.local, "interleave": memory.interleaved}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cores", metavar="N", type=arguments.positive, help="cores, each with its SMT siblings (default: one CCX)"
    )
    parser.add_argument("--memory", choices=list(_POLICIES), help="NUMA policy (default: local)")
    parser.add_argument("--workload", metavar="NAME", help="use this workload's CPUs, memory policy and variables")
    parser.add_argument("--verbose", action="store_true", help="say where the job goes")
    arguments.add_command(parser, "the job")
    parser.set_defaults(**arguments.THIS_MACHINE)


def run(args: argparse.Namespace) -> int:
    command = arguments.runnable(arguments.command(args))
    host, plan = Host(), options.plan_in_force(args, profiles.HPC)
    start.restore_locale(host)
    if args.workload is not None:
        _as_workload(args, host, plan, command)
    pool = unowned.enter(host, plan, lambda found: _check_fits(plan, found, args.cores), shares_with_jobs=True)
    _check_fits(plan, pool, args.cores)
    chosen, warnings = start.claim(host, plan.topology, pool.cpus, args.cores)
    warnings += pools.warnings(pool, plan, chosen.cpus, several_threads=len(chosen.cores) > 1)
    options.warn(warnings + _set_memory(args.memory or "local", plan.topology, chosen))
    if args.verbose:
        print(_description(plan.topology, chosen), file=sys.stderr, flush=True)
    host.set_affinity(0, chosen.cpus)
    start.exec_job(command, openmp.on_places(chosen.cores, len(chosen.cores)))


def _check_fits(plan: Plan, pool: Pool, cores: Optional[int]) -> None:
    try:
        choice.check_fits(plan.topology, pool.cpus, cores)
    except UserError as error:
        raise UserError(error.problem, " ".join([error.fix, *unowned.about_owners(pool)])) from None


def _as_workload(args: argparse.Namespace, host: Host, plan: Plan, command: List[str]) -> NoReturn:
    if args.cores or args.memory:
        raise UserError("--workload does not go with --cores or --memory", "The workloads file sets both.")
    placed, warnings = as_workload.enter(host, plan, args.workload)
    options.warn(warnings)
    if args.verbose:
        print(f"epyc-tune: {placed.name} on {terminal.printable(report.describe(placed))}", file=sys.stderr, flush=True)
    start.exec_job(command, placed.variables(plan.housekeeping))


def _set_memory(name: str, topology: Topology, chosen: Choice) -> List[str]:
    try:
        memory.apply(_POLICIES[name](topology, chosen.cpus))
    except OSError as error:
        # A container may forbid set_mempolicy. That matters only for interleaving: the default is local memory.
        return [f"Cannot interleave the job's memory: {error.strerror}."] if name == "interleave" else []
    return []


def _description(topology: Topology, chosen: Choice) -> str:
    ccxs = cpulist.to_text(number for number, ccx in enumerate(topology.ccxs) if ccx & chosen.cpus)
    nodes = ", ".join(node.name for node in topology.nodes_of(chosen.cpus))
    cores = units.count(len(chosen.cores), "core")
    return f"epyc-tune: {cores} in CCX {ccxs} on {nodes}: CPUs {cpulist.to_text(chosen.cpus)}"
