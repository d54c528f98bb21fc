"""Run a program at each count of cores per L3, with and without SMT siblings, several times
each. Name the best layout, or say that the difference is within the noise."""

import argparse
import os
import re
import signal
import sys
from typing import Iterator, List, Optional, Pattern

from tuned_epyc import cpulist
from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import launchers, report, trial
from tuned_epyc.jobs import layout as layouts
from tuned_epyc.jobs import pool as pools
from tuned_epyc.jobs.launchers import Launcher
from tuned_epyc.jobs.layout import Layout, Request
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.jobs.ranks import Level
from tuned_epyc.jobs.report import Sweep
from tuned_epyc.jobs.start import restore_locale
from tuned_epyc.jobs.trial import Reading, Setup
from tuned_epyc.jobs.verdict import Series
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import terminal

EXAMPLE = r"""epyc-tune sweep --pattern 'Triad:\s+(\S+)' -- ./stream
epyc-tune sweep --launcher openmpi --cores-per-l3 2,4,8 --smt off -- ./solver input.dat"""

_LEVELS = [level for level in Level if level != Level.GPU]
_PATTERN_HINT = r"Put the figure in parentheses, as in 'Triad:\s+(\S+)'."
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "srun")
# How HPL, STREAM, the NAS benchmarks and HPCG say that a result is wrong, while they still exit with 0.
# A count of zero failures is no such report.
_REJECT = r"(?<!\b0 )\b(FAILED|Failed Validation|UNSUCCESSFUL|INVALID)\b(?!\s*[:=]\s*0\s*(,|$))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.positive
    add("--cores-per-l3", metavar="LIST", help="the counts to try, such as 1,2,4-8 (default: all)")
    add("--smt", choices=("both", "off", "on"), default="both", help="use SMT siblings (default: both ways)")
    add("--runs", metavar="N", type=count, default=5, help="runs of each layout, at least 2 (default: 5)")
    add("--pattern", metavar="REGEX", help="take the figure from the output, as the first group (default: wall time)")
    add("--reject", metavar="REGEX", action="append", help="a line that matches fails the run (default: FAILED, ...)")
    add("--better", choices=("higher", "lower"), help="which is better (default: higher with --pattern, else lower)")
    add("--timeout", metavar="SECONDS", type=count, help="stop a run after this long, and count it as failed")
    add("--launcher", choices=list(Launcher), help="start the program as MPI ranks")
    add("--threads-per-rank", metavar="T", type=count, help="rank size, with --launcher (default: 1)")
    add("--ranks-per", choices=_LEVELS, help="one rank for each of these, with --launcher")
    options.add_format(parser, "text", "json")
    options.add_command(parser, "the program")
    parser.set_defaults(**options.THIS_MACHINE)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    command = options.runnable(options.command(args))
    rejects = [_compile(text, "Put a backslash before ( or [.") for text in args.reject or [_REJECT] if text]
    reading = Reading(_compile(args.pattern, _PATTERN_HINT) if args.pattern else None, rejects)
    host, plan = Host(), options.plan_in_force(args, profiles.HPC)
    restore_locale(host)
    pool = pools.enter(host, plan, lambda found: _layouts(args, plan, found), shares_with_jobs=False)
    results = [Series(layout, []) for layout in _layouts(args, plan, pool)]
    setups = [_setup(args.launcher, plan, pool, series.layout, command) for series in results]
    options.warn(Warnings(_warnings(args, plan, pool, results)))
    interrupted = _measure(args, results, setups, reading)
    sweep = Sweep(command, args.pattern, args.better == "higher" if args.better else bool(args.pattern), results)
    if args.format == "json":
        options.print_json(report.sweep_json(sweep))
    else:
        print(report.sweep_text(sweep, terminal.wants_colour(sys.stdout)))
    if not args.reject and any(outcome.is_wrong for series in results for outcome in series.outcomes):
        options.warn(["Runs were rejected for words such as FAILED. If their results are sound, give --reject ''."])
    return interrupted or (EXIT_FAILED if any(series.failures for series in results) else EXIT_OK)


def _check_options(args: argparse.Namespace) -> None:
    if args.pattern == "":
        raise UserError("--pattern is empty", "Give a regular expression, or leave it out to compare wall times.")
    if args.runs < 2:
        raise UserError("one run of a layout cannot show the noise", "Use --runs 2 or more.")
    if ((args.threads_per_rank or 1) > 1 or args.ranks_per) and not args.launcher:
        problem = f"{'--ranks-per' if args.ranks_per else '--threads-per-rank'} needs MPI ranks"
        raise UserError(problem, "Add --launcher, or leave it out for an OpenMP program.")
    if args.threads_per_rank and args.ranks_per:
        problem = "the sweep varies the threads of each rank that --ranks-per makes"
        raise UserError(problem, "Leave out --threads-per-rank.")


def _warnings(args: argparse.Namespace, plan: Plan, pool: Pool, results: List[Series]) -> Iterator[str]:
    yield from pools.about_owners(pool)
    yield from pools.warnings(pool, plan, pool.cpus, several_threads=True)
    yield from (f"{report.label(layout.request)}: {text}" for layout, _ in results for text in layout.warnings)
    program = os.path.basename(options.command(args)[0])
    if program.partition(".")[0] in _MPI_LAUNCHERS:
        yield f"{program} places ranks itself and ignores the layout. Use --launcher, and name only the program."
    if args.launcher == Launcher.SRUN:
        for layout, _ in results:
            start = launchers.line(Launcher.SRUN, layout, pool.cpuset.cpus, plan)
            yield from launchers.srun_warnings(os.environ, layout, start)


def _compile(text: str, hint: str) -> Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise UserError(f"{quoted(text)} is not a regular expression: {error}", hint) from None


def _counts(text: str) -> List[int]:
    counts = sorted(cpulist.parse(text)) if re.fullmatch(r"[0-9, -]+", text) else []
    if not counts or not counts[0]:
        raise UserError(f"{quoted(text)} is not a list of counts", "Write numbers from 1 up, such as 1,2,4-8.")
    return counts


def _layouts(args: argparse.Namespace, plan: Plan, pool: Pool) -> List[Layout]:
    """Skips layouts that do not divide into whole ranks. If all are skipped, layouts.make gets the last, to say why."""
    topology = plan.topology
    siblings = len(topology.cores_in(pool.cpus)) < len(pool.cpus)
    if args.smt == "on" and not siblings:
        raise UserError("these cores have no SMT siblings", "Leave out --smt on, or turn SMT on in the firmware.")
    ways = {"both": [False, True] if siblings else [False], "off": [False], "on": [True]}[args.smt]
    limit = layouts.most_cores(topology, pool.cpus)
    counts = range(1, limit + 1) if args.cores_per_l3 is None else _counts(args.cores_per_l3)
    level = args.ranks_per and Level(args.ranks_per)
    requests = [Request(count, args.threads_per_rank, smt, level) for count in counts for smt in ways]
    layouts.check_cores(requests[-1], limit)
    size, ccxs = args.threads_per_rank or 1, len(topology.ccxs_in(pool.cpus))

    def divides(request: Request) -> bool:
        """Ranks that fit in one L3 are never spread over several."""
        threads = topology.threads_per_core if request.smt else 1
        places = (request.cores_per_l3 or 0) * threads
        return size % places == 0 and size <= places * ccxs if size > limit * threads else places % size == 0

    return [layouts.make(topology, pool.cpus, request) for request in list(filter(divides, requests)) or requests[-1:]]


def _setup(launcher: Optional[str], plan: Plan, pool: Pool, layout: Layout, command: List[str]) -> Setup:
    about_layout = {
        "EPYC_CORES_PER_L3": str(layout.request.cores_per_l3),
        "EPYC_SMT": str(int(layout.request.smt)),
        "EPYC_THREADS": str(len(layout.threads)),
        "EPYC_CPUS": cpulist.to_text(layout.threads),
    }
    if launcher is None:
        places = [frozenset([cpu]) for cpu in layout.threads]
        return Setup(command, {**about_layout, **launchers.openmp_on(places, len(places))}, frozenset(layout.threads))
    start = launchers.line(Launcher(launcher), layout, pool.cpuset.cpus, plan)
    return Setup([*options.runnable(start.words), *command], {**about_layout, **start.variables}, pool.cpus)


def _measure(args: argparse.Namespace, results: List[Series], setups: List[Setup], reading: Reading) -> int:
    """Runs the layouts in rounds, so that drift affects all alike. Returns 128 + the signal if interrupted, else 0."""
    for number in trial.INTERRUPTIONS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    total = args.runs * len(results)
    try:
        for done in range(total):
            series = results[done % len(results)]
            _progress(f"[{done + 1}/{total}] {report.label(series.layout.request)}: ")
            outcome = trial.measure(setups[done % len(results)], reading, args.timeout)
            series.outcomes.append(outcome)
            shown = f"failed: {outcome.failure}" if outcome.figure is None else report.number(outcome.figure)
            _progress(terminal.printable(shown) + "\n")
    except SystemExit as stop:
        _progress("interrupted\n")
        return int(stop.code or 0)
    return 0


def _progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
