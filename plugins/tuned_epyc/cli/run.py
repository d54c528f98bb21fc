"""Start a job in the least busy CCX that has room for it, or else on cores as close together as
possible, with its memory nearby and OpenMP's variables set. The job replaces this command, so it
gets signals directly and sets the exit status. It stays inside the cpuset of Slurm, LSF or a
container, and leaves the cores of workloads, guests and pinned tasks alone."""

import argparse
import contextlib
import functools
import os
import sys
from typing import FrozenSet, Optional, Tuple, Union

from tuned_epyc import cpulist, units
from tuned_epyc.cli import options
from tuned_epyc.cpulist import union
from tuned_epyc.errors import EXIT_OK, FAULTS, NO_WARNINGS, UserError, Warnings, one_line, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import as_workload, choice, launchers, memory, slots, start
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.choice import Choice
from tuned_epyc.jobs.launchers import Variables
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal
from tuned_epyc.workloads import report

EXAMPLE = """epyc-tune run --cores 4 -- ./simv +seed=7
epyc-tune run --cores 8 --needs 200G -- ./route.csh
epyc-tune run --cores auto --near ib0 --dry-run
epyc-tune run --workload backtest -- ./backtest"""

_AUTO = "auto"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cores = "cores, each with its SMT siblings, or auto for the batch system's count (default: one CCX)"
    parser.add_argument("--cores", metavar="N", type=_cores, help=cores)
    options.add_near(parser)
    nodes = "only cores of these NUMA nodes, such as 1 or 0,2-3; repeatable"
    parser.add_argument("--node", metavar="N", type=_nodes, action="append", default=[], help=nodes)
    about = "memory that the job needs, such as 200G: it gets a node with that much free, if one has"
    parser.add_argument("--needs", metavar="SIZE", type=_size, help=about)
    parser.add_argument("--memory", choices=["local", "interleave"], help="NUMA policy (default: local)")
    parser.add_argument("--workload", metavar="NAME", help="use this workload's CPUs, memory policy and variables")
    starter = "for a queue's job starter: set no OpenMP variable, and start the job even if it cannot be placed"
    parser.add_argument("--starter", action="store_true", help=starter)
    parser.add_argument("--dry-run", action="store_true", help="say where the job would go, and start nothing")
    parser.add_argument("--verbose", action="store_true", help="say where the job goes")
    options.add_command(parser, "the job")
    parser.set_defaults(**options.THIS_MACHINE)


def _cores(text: str) -> Union[int, str]:
    try:
        return text if text == _AUTO else options.positive(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or {_AUTO}") from None


def _size(text: str) -> int:
    try:
        return max(units.parse_size(text), 1)
    except UserError as error:
        raise argparse.ArgumentTypeError(one_line(error)) from None


def _nodes(text: str) -> FrozenSet[int]:
    with contextlib.suppress(UserError):
        if cpulist.parse(text):
            return cpulist.parse(text)
    raise argparse.ArgumentTypeError(f"{quoted(text)} is not a list of NUMA nodes, such as 1 or 0,2-3")


def run(args: argparse.Namespace) -> int:
    command = options.command(args)
    if command or not args.dry_run:
        options.runnable(command)
    given = [f"--{name}" for name in ("cores", "near", "node", "needs", "memory", "starter") if getattr(args, name)]
    if args.workload is not None and given:
        fix = "The workloads file says where a workload runs. Leave out one or the other."
        raise UserError(f"--workload does not go with {' or '.join(given)}", fix)
    host = Host()
    if args.dry_run:
        print(_place(args, host)[0])
        return EXIT_OK
    start.restore_locale(host)
    try:
        where, variables = _place(args, host)
    except FAULTS as error:
        if not args.starter:
            raise
        options.warn([f"The job starts without being placed: {one_line(error)}"])
        start.exec_job(command, {})
    if args.verbose:
        print(f"epyc-tune: {where}", file=sys.stderr, flush=True)
    return start.exec_job(command, {} if args.starter else variables)


def _place(args: argparse.Namespace, host: Host) -> Tuple[str, Variables]:
    """Moves this process, unless this is a dry run. Returns where to, and the job's variables."""
    plan = options.plan_in_force(args, profiles.HPC)
    if args.workload is None:
        return _on_free_cores(args, host, plan)
    placed, warnings = as_workload.enter(host, plan, args.workload, args.dry_run)
    options.warn(warnings)
    return f"{placed.name} on {terminal.printable(report.describe(placed))}", placed.variables(plan.housekeeping)


def _on_free_cores(args: argparse.Namespace, host: Host, plan: Plan) -> Tuple[str, Variables]:
    check = functools.partial(_request, args, plan)
    pool = pools.enter(host, plan, check, shares_with_jobs=True, dry_run=args.dry_run)
    pool, count, about_count = _request(args, plan, pool)
    size = args.needs or (slots.memory(os.environ) if args.cores == _AUTO else 0)
    wish = start.Wish(count, size, args.memory or "")
    chosen, home, about_claim = start.claim(host, plan.topology, pool, wish, args.dry_run)
    about_pool = pools.warnings(pool, plan, chosen.cpus, several_threads=len(chosen.cores) > 1)
    options.warn(Warnings(about_count, about_claim, about_pool))
    if not args.dry_run:
        try:
            memory.apply(home.policy)
        except OSError as error:
            # A container may forbid set_mempolicy. The default is local memory, so only another policy is lost.
            if home.policy != memory.local(plan.topology, chosen.cpus):
                verb = "interleave" if home.policy.mode == memory.Mode.INTERLEAVE else "move"
                options.warn([f"Cannot {verb} the job's memory: {error.strerror}."])
        host.set_affinity(0, chosen.cpus)
    about_memory = f"; {units.human_size(size)} on node {cpulist.to_text(home.nodes)}" if size else ""
    return _description(plan.topology, chosen) + about_memory, launchers.openmp_on(chosen.cores, len(chosen.cores))


def _request(args: argparse.Namespace, plan: Plan, pool: Pool) -> Tuple[Pool, Optional[int], Warnings]:
    """The part of the pool that the options allow, the count of cores, and any warnings."""
    total = sum(node.memory or 0 for node in plan.topology.nodes)
    if 0 < total < (args.needs or 0):
        problem = f"the job needs {units.human_size(args.needs)}, and this machine has {units.human_size(total)}"
        raise UserError(problem, "Run it on a larger machine, or give a smaller --needs.")
    try:
        pool = pools.near(pool, plan, args.near)
        pool = pool._replace(cpus=choice.on_nodes(plan.topology, pool.cpus, union(args.node)))
        count, warnings = args.cores, NO_WARNINGS
        if count == _AUTO:
            count, warnings = slots.cores(os.environ, plan.topology, pool.cpus)
        choice.check_fits(plan.topology, pool.cpus, count)
    except UserError as error:
        raise UserError(error.problem, " ".join([error.fix, *pools.about_owners(pool)])) from None
    return pool, count, warnings


def _description(topology: Topology, chosen: Choice) -> str:
    ccxs = cpulist.to_text(number for number, ccx in enumerate(topology.ccxs) if ccx & chosen.cpus)
    nodes = ", ".join(node.name for node in topology.nodes_of(chosen.cpus))
    cores = units.count(len(chosen.cores), "core")
    return f"{cores} in CCX {ccxs} on {nodes}: CPUs {cpulist.to_text(chosen.cpus)}"
