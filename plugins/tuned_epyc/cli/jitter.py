"""Spin on each isolated CPU, and report how often, for how long and by what the loop was
interrupted. Ctrl-C ends the run early and still gives the report."""

import argparse
import math
import sys
from typing import Callable, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cli import options
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, quoted
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import page, preflight, sampler, session, stored, summary, text
from tuned_epyc.jitter.progress import Progress
from tuned_epyc.jitter.result import Run
from tuned_epyc.render import terminal

EXAMPLE = """epyc-tune jitter --duration 60 --max-us 10
epyc-tune jitter --cpus 8-15 --format json > before.json
epyc-tune jitter --cpus 8-15 --compare before.json --format html > jitter.html"""

_DURATION_S, _THRESHOLD_NS, _EVENTS = 10, 100, 1000
_YEAR_S, _MOST_EVENTS = 365 * 86400, 1000000
_MEASURING = ("cpus", "duration", "threshold", "events", "fifo", "force")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cpus", metavar="LIST", help="the CPUs to measure, all at once (default: every isolated CPU)")
    add("--duration", metavar="S", type=_between(0.001, _YEAR_S), help=f"in seconds (default: {_DURATION_S})")
    add(
        "--threshold",
        metavar="NS",
        type=_between(1, 10**9),
        help=f"the shortest gap that counts (default: {_THRESHOLD_NS}); never below the loop's own floor",
    )
    add("--max-us", metavar="N", type=_between(0, 10**9), help="exit 1 if a gap is longer than N microseconds")
    add("--fifo", action="store_const", const=True, help="spin at real-time priority 1, which starves kernel work")
    add("--force", action="store_const", const=True, help="measure even where that disturbs a workload")
    add(
        "--events",
        metavar="N",
        nargs="?",
        const=_EVENTS,
        type=_between(1, _MOST_EVENTS),
        help=f"also list the first N gaps of each CPU (N defaults to {_EVENTS})",
    )
    add("--compare", metavar="FILE", nargs="+", help="compare a saved run's JSON with this run, or with a second file")
    add("--load", metavar="FILE", help="report on a run's JSON, and measure nothing")
    options.add_format(parser, "text", "json", "html")


def _between(low: float, high: int) -> Callable[[str], float]:
    def number(word: str) -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{quoted(word)} is not a number from {low:g} to {high}, with no unit")
        return value

    return number


def run(args: argparse.Namespace) -> int:
    before, saved = _saved_runs(args)
    found = saved or _measure(args)
    limit_ns = None if args.max_us is None else round(args.max_us * 1000)
    passed = not summary.failures(found, limit_ns)
    if args.format == "json":
        earlier = {"before": stored.to_json(before, limit_ns)} if before else {}
        options.print_json({**stored.to_json(found, limit_ns), **earlier})
    elif args.format == "html":
        print(page.report(found, before, limit_ns))
    else:
        print(text.report(found, before, limit_ns, terminal.wants_colour(sys.stdout)))
    options.warn((saved.warnings if saved else []) + (summary.mismatches(before, found) if before else []))
    return EXIT_OK if passed else EXIT_FAILED


def _saved_runs(args: argparse.Namespace) -> Tuple[Optional[Run], Optional[Run]]:
    """Loads the earlier and the later saved run before any measuring, so that a wrong file name wastes no long run."""
    earlier, *later = args.compare or [None]
    later += [] if args.load is None else [args.load]
    if len(later) > 1:
        raise UserError("only two runs can be compared", "Write --compare BEFORE.json AFTER.json.")
    unused = [name for name in _MEASURING if getattr(args, name) is not None]
    if later and unused:
        raise UserError(f"--{unused[0]} has no effect on the saved run {later[0]}", "Leave that option out.")
    return None if earlier is None else stored.load(earlier), stored.load(later[0]) if later else None


def _measure(args: argparse.Namespace) -> Run:
    host, program = Host(), sampler.locate()
    places = preflight.place(host, _cpus(args.cpus), bool(args.fifo))
    request = _request(args, places.measured)
    scope.enter(host, places.outside | places.controller)
    host.set_affinity(0, places.controller)
    warnings = preflight.check(host, places, bool(args.force))
    options.warn(warnings)
    print(f"Measuring {summary.cpu_names(request.cpus)} for {summary.duration(request.duration_ns)}.", file=sys.stderr)
    with Progress(request.duration_ns / 1e9) as progress:
        found = session.measure(host, program, request, places, progress.show)
    if request.fifo and not found.cpus and not host.is_root():
        raise UserError(f"--fifo: {found.unmeasured[0].reason}", "Run it as root, or raise `ulimit -r` to 1.")
    options.warn(found.warnings)
    return found._replace(warnings=warnings + found.warnings)


def _cpus(word: Optional[str]) -> Optional[CpuSet]:
    try:
        return None if word is None else cpulist.parse(word)
    except UserError as error:
        raise error.at("--cpus") from None


def _request(args: argparse.Namespace, cpus: CpuSet) -> sampler.Request:
    events = int(args.events or 0)
    if events * len(cpus) > _MOST_EVENTS:
        problem = f"--events {events} on {len(cpus)} CPUs is over the limit of {_MOST_EVENTS:,} in all"
        raise UserError(problem, f"Use --events {_MOST_EVENTS // len(cpus)}, or fewer CPUs.")
    duration_ns, threshold_ns = round((args.duration or _DURATION_S) * 1e9), round(args.threshold or _THRESHOLD_NS)
    return sampler.Request(cpus, duration_ns, threshold_ns, events, bool(args.fifo))
