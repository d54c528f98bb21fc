"""Start a job in the least busy CCX that has room for it, or else on cores as close together as
possible, with its memory nearby and OpenMP's variables set. The job replaces this command, so it
gets signals directly and sets the exit status. It stays inside the cpuset of Slurm, LSF or a
container."""

import argparse
import sys
from typing import List

from tuned_epyc import cpulist, units
from tuned_epyc.cli import options
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import arguments, choice, memory, openmp, start
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.choice import Choice
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles

EXAMPLE = "epyc-tune run --cores 4 -- ./simv +seed=7"

_POLICIES = {"local": memory.local, "interleave": memory.interleaved}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cores", metavar="N", type=arguments.positive, help="cores, each with its SMT siblings (default: one CCX)"
    )
    parser.add_argument("--memory", choices=list(_POLICIES), default="local", help="NUMA policy (default: local)")
    parser.add_argument("--verbose", action="store_true", help="say where the job goes")
    arguments.add_command(parser, "the job")
    parser.set_defaults(**arguments.THIS_MACHINE)


def run(args: argparse.Namespace) -> int:
    command = arguments.runnable(arguments.command(args))
    host, plan = Host(), options.plan_in_force(args, profiles.HPC)
    pool = pools.of_caller(host, plan)
    choice.check_fits(plan.topology, pool.cpus, args.cores)
    start.restore_locale(host)
    scope.enter(host, pool.cpus)
    chosen, warnings = start.claim(host, plan.topology, pool.cpus, args.cores)
    warnings += pools.warnings(pool, plan, chosen.cpus, several_threads=len(chosen.cores) > 1)
    options.warn(warnings + _set_memory(args.memory, plan.topology, chosen))
    if args.verbose:
        print(_description(plan.topology, chosen), file=sys.stderr, flush=True)
    host.set_affinity(0, chosen.cpus)
    start.exec_job(command, openmp.on_places(chosen.cores, len(chosen.cores)))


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
