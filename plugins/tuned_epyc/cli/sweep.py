"""Run a program at each count of cores per L3, with and without SMT siblings, several times
each. Name the best layout, or say that the difference is within the noise."""

import argparse
import os
import re
import signal
import sys
from typing import List, Optional, Pattern

from tuned_epyc import cpulist
from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import allocation, arguments, launch, openmp, openmpi, sweep_report, trial, unowned
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.layout import Layout, Request
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.jobs.start import restore_locale
from tuned_epyc.jobs.sweep_report import Sweep
from tuned_epyc.jobs.trial import Setup
from tuned_epyc.jobs.verdict import Series
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal

EXAMPLE = r"""epyc-tune sweep --pattern 'Triad:\s+(\S+)' -- ./stream
epyc-tune sweep --launcher openmpi --cores-per-l3 2,4,8 --smt off -- ./solver input.dat"""

_MPI_LAUNCHERS = ("mpirun", "mpiexec", "srun")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.positive
    add("--cores-per-l3", metavar="LIST", help="the counts to try, such as 1,2,4-8 (default: all)")
    add("--smt", choices=("both", "off", "on"), default="both", help="use SMT siblings (default: both ways)")
    add("--runs", metavar="N", type=count, default=5, help="runs of each layout, at least 2 (default: 5)")
    add("--pattern", metavar="REGEX", help="take the figure from the output, as the first group (default: wall time)")
    add("--better", choices=("higher", "lower"), help="which is better (default: higher with --pattern, else lower)")
    add("--timeout", metavar="SECONDS", type=count, help="stop a run after this long, and count it as failed")
    add("--launcher", choices=("openmpi", "intelmpi", "srun"), help="start the program as MPI ranks")
    add("--threads-per-rank", metavar="T", type=count, default=1, help="rank size, with --launcher (default: 1)")
    options.add_format(parser, "text", "json")
    arguments.add_command(parser, "the program")
    parser.set_defaults(**arguments.THIS_MACHINE)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    command, pattern = arguments.runnable(arguments.command(args)), _pattern(args.pattern)
    host, plan = Host(), options.plan_in_force(args, profiles.HPC)
    restore_locale(host)
    pool = unowned.enter(host, plan, lambda found: _layouts(args, plan, found), shares_with_jobs=False)
    results = [Series(layout, []) for layout in _layouts(args, plan, pool)]
    setups = [_setup(args.launcher, plan, pool, series.layout, command) for series in results]
    options.warn(unowned.about_owners(pool))
    options.warn(pools.warnings(pool, plan, pool.cpus, several_threads=True) + _launch_warnings(args, results))
    interrupted = _measure(args, results, setups, pattern)
    sweep = Sweep(command, args.pattern, args.better == "higher" if args.better else bool(pattern), results)
    if args.format == "json":
        options.print_json(sweep_report.to_json(sweep))
    else:
        print(sweep_report.to_text(sweep, terminal.wants_colour(sys.stdout)))
    return interrupted or (EXIT_FAILED if any(series.failures for series in results) else EXIT_OK)


def _check_options(args: argparse.Namespace) -> None:
    if args.pattern == "":
        raise UserError("--pattern is empty", "Give a regular expression, or leave it out to compare wall times.")
    if args.runs < 2:
        raise UserError("one run of a layout cannot show the noise", "Use --runs 2 or more.")
    if args.threads_per_rank > 1 and not args.launcher:
        raise UserError("--threads-per-rank needs MPI ranks", "Add --launcher, or leave it out for an OpenMP program.")


def _launch_warnings(args: argparse.Namespace, results: List[Series]) -> List[str]:
    found = []
    program = os.path.basename(arguments.command(args)[0])
    if program.partition(".")[0] in _MPI_LAUNCHERS:
        found.append(
            f"{program} places ranks itself and ignores the layout. Use --launcher, and name only the program."
        )
    if args.launcher == "srun":
        found += [text for series in results for text in allocation.srun_warnings(os.environ, series.layout)]
    return list(dict.fromkeys(found))


def _pattern(text: Optional[str]) -> Optional[Pattern[str]]:
    try:
        return re.compile(text) if text else None
    except re.error as error:
        problem = f"{quoted(text or '')} is not a regular expression: {error}"
        raise UserError(problem, r"Put the figure in parentheses, as in 'Triad:\s+(\S+)'.") from None


def _counts(text: str) -> List[int]:
    counts = sorted(cpulist.parse(text)) if re.fullmatch(r"[0-9, -]+", text) else []
    if not counts or not counts[0]:
        raise UserError(f"{quoted(text)} is not a list of counts", "Write numbers from 1 up, such as 1,2,4-8.")
    return counts


def _layouts(args: argparse.Namespace, plan: Plan, pool: Pool) -> List[Layout]:
    """Skips layouts that do not divide into whole ranks. If all are skipped, layouts.make gets the last, to say why."""
    topology, size = plan.topology, args.threads_per_rank
    siblings = layouts.has_siblings(topology, pool.cpus)
    if args.smt == "on" and not siblings:
        raise UserError("these cores have no SMT siblings", "Leave out --smt on, or turn SMT on in the firmware.")
    ways = {"both": [False, True] if siblings else [False], "off": [False], "on": [True]}[args.smt]
    limit = layouts.most_cores(topology, pool.cpus)
    counts = range(1, limit + 1) if args.cores_per_l3 is None else _counts(args.cores_per_l3)
    requests = [Request(count, size, smt) for count in counts for smt in ways]
    layouts.check_cores(requests[-1], limit)
    even = [r for r in requests if (r.cores_per_l3 or 0) * (topology.threads_per_core if r.smt else 1) % size == 0]
    return [layouts.make(topology, pool.cpus, request) for request in even or requests[-1:]]


def _setup(launcher: Optional[str], plan: Plan, pool: Pool, layout: Layout, command: List[str]) -> Setup:
    about_layout = {
        "EPYC_CORES_PER_L3": str(layout.request.cores_per_l3),
        "EPYC_SMT": str(int(layout.request.smt)),
        "EPYC_THREADS": str(len(layout.threads)),
        "EPYC_CPUS": cpulist.to_text(layout.threads),
    }
    if launcher is None:
        places = [frozenset([cpu]) for cpu in layout.threads]
        return Setup(command, {**about_layout, **openmp.on_places(places, len(places))}, frozenset(layout.threads))
    if launcher == "openmpi":
        start = openmpi.mpirun(layout, pool.cpuset.cpus, plan)
    else:
        start = launch.srun(layout) if launcher == "srun" else launch.intel_mpi(layout)
    return Setup([*arguments.runnable(start.words), *command], {**about_layout, **start.variables}, pool.cpus)


def _measure(
    args: argparse.Namespace, results: List[Series], setups: List[Setup], pattern: Optional[Pattern[str]]
) -> int:
    """Runs the layouts in rounds, so that drift affects all alike. Returns 128 + the signal if interrupted, else 0."""
    for number in trial.INTERRUPTIONS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    total = args.runs * len(results)
    try:
        for done in range(total):
            series = results[done % len(results)]
            _progress(f"[{done + 1}/{total}] {sweep_report.label(series.layout.request)}: ")
            outcome = trial.measure(setups[done % len(results)], pattern, args.timeout)
            series.outcomes.append(outcome)
            shown = f"failed: {outcome.failure}" if outcome.figure is None else sweep_report.number(outcome.figure)
            _progress(terminal.printable(shown) + "\n")
    except SystemExit as stop:
        _progress("interrupted\n")
        return int(stop.code or 0)
    return 0


def _progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
