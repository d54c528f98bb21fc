"""Spin on each isolated CPU, and report how often, for how long and by what the loop was
interrupted. With --watch, count what reaches the CPUs while their workload runs on. With
--blame, name the process behind each interruption. Ctrl-C ends the run early and still gives
the report. With --since, read what epyc-record.service has recorded."""

import argparse
import json
import re
import sys
from typing import Iterable, Optional, Tuple

from tuned_epyc.cli import options
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, Warnings, located
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import metrics, page, preflight, result, sampler, session, summary, text, watch
from tuned_epyc.jitter.blame import instance
from tuned_epyc.jitter.recorder import query
from tuned_epyc.jitter.result import Result, Run, Watch
from tuned_epyc.render import terminal
from tuned_epyc.workloads import record

EXAMPLE = """epyc-tune jitter --duration 60 --max-us 10
epyc-tune jitter --watch --workload feed --duration 3600 --blame
epyc-tune jitter --since 09:31:00 --until 09:31:10 --workload feed
epyc-tune jitter --cpus 8-15 --format json > before.json
epyc-tune jitter --cpus 8-15 --compare before.json --format html > jitter.html"""

_DURATION_S, _THRESHOLD_NS, _EVENTS = 10, 100, 1000
_YEAR_S, _MOST_EVENTS = 365 * 86400, 1000000
_SPINNING = ("threshold", "fifo", "force")
_MEASURING = ("cpus", "workload", "watch", "blame", "duration", "events", "since", "until", *_SPINNING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, choose = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    choose("--cpus", metavar="LIST", help="the CPUs to measure, all at once (default: every isolated CPU)")
    choose("--workload", metavar="NAME", help="measure this workload's CPUs")
    add("--watch", action="store_true", help="do not spin: count interruptions beside the workload")
    blame = "trace who interrupts, and why; needs root, and itself interrupts every CPU before and after the run"
    add("--blame", action="store_true", help=blame)
    add("--since", metavar="TIME", help="measure nothing, and read the record from this time, as for journalctl")
    add("--until", metavar="TIME", help="read the record up to this time (default: now)")
    parser._negative_number_matcher = re.compile(r"-\.?[0-9]")  # Otherwise argparse takes -5min for an option.
    add("--duration", metavar="S", type=options.between(0.001, _YEAR_S), help=f"in seconds (default: {_DURATION_S})")
    threshold = f"the shortest gap that counts (default: {_THRESHOLD_NS}); never below the loop's own floor"
    add("--threshold", metavar="NS", type=options.between(1, 10**9), help=threshold)
    add("--max-us", metavar="N", type=options.between(0, 10**9), help="exit 1 for an interruption over N microseconds")
    add("--fifo", action="store_true", help="spin at real-time priority 1, which starves kernel work")
    add("--force", action="store_true", help="measure even where that disturbs a workload")
    events = f"also list the first N interruptions of each CPU, with their times (N defaults to {_EVENTS})"
    add("--events", metavar="N", nargs="?", const=_EVENTS, type=options.between(1, _MOST_EVENTS), help=events)
    add("--compare", metavar="FILE", nargs="+", help="compare a saved run's JSON with this run, or with a second file")
    add("--load", metavar="FILE", help="report on a run's JSON, and measure nothing")
    options.add_format(parser, "text", "json", "html", "prometheus")
    options.add_output(parser)


def run(args: argparse.Namespace) -> int:
    options.check_output(args.output)
    before, saved = _saved_runs(args)
    _check_mode(args, before, saved)
    found = saved or (_recorded if args.since is not None else _watch if args.watch else _spin)(Host(), args)
    limit_ns = None if args.max_us is None else round(args.max_us * 1000)
    options.deliver(args.output, _rendered(args, found, before, limit_ns))
    options.warn(Warnings(saved.warnings if saved else None, summary.comparison_warnings(before, found)))
    return EXIT_FAILED if summary.failures(found, limit_ns) else EXIT_OK


def _rendered(args: argparse.Namespace, found: Result, before: Optional[Result], limit_ns: Optional[int]) -> str:
    if args.format == "prometheus" and isinstance(found, Watch):
        return metrics.report(Host(), found)
    if args.format == "json":
        data, *earlier = (result.to_json(r, limit_ns, not summary.failures(r, limit_ns)) for r in (found, before) if r)
        return json.dumps({**data, "before": earlier[0]} if earlier else data, indent=2)
    if args.format == "html":
        return page.render(found, before, limit_ns)
    return text.render(found, before, limit_ns, args.output is None and terminal.wants_colour(sys.stdout))


def _saved_runs(args: argparse.Namespace) -> Tuple[Optional[Result], Optional[Result]]:
    """Loads the earlier and the later saved run before any measuring, so that a wrong file name wastes no long run."""
    earlier, *later = args.compare or [None]
    later += [] if args.load is None else [args.load]
    if len(later) > 1:
        raise UserError("only two runs can be compared", "Write --compare BEFORE.json AFTER.json.")
    if later:
        options.refuse(args, _MEASURING, f"the saved run {later[0]}")
    return None if earlier is None else result.load(earlier), result.load(later[0]) if later else None


def _check_mode(args: argparse.Namespace, before: Optional[Result], saved: Optional[Result]) -> None:
    if args.since is not None:
        options.refuse(args, ("watch", "blame", "duration", *_SPINNING), "the record, which --since reads")
    elif args.until is not None:
        raise UserError("--until needs --since", "Add it, as in --since 09:31:00 --until 09:31:10.")
    if args.format == "prometheus" and (before or not args.watch):
        raise UserError("--format prometheus shows one live watch", "Add --watch, and use no --load or --compare.")
    is_watch = isinstance(saved, Watch) if saved else args.watch or args.since is not None
    if is_watch:
        options.refuse(args, _SPINNING, "a watch, which does not spin")
    has_lengths = saved.has_lengths if isinstance(saved, Watch) else args.blame or args.since is not None
    if is_watch and args.max_us is not None and not has_lengths:
        raise UserError("--max-us has no effect on a watch without --blame, which sees no lengths", "Add --blame.")
    if before and isinstance(before, Watch) != is_watch:
        problem = "a watch counts interrupts and a spinning run counts gaps, so the two do not compare"
        raise UserError(problem, "Use --watch for both runs, or for neither.")


def _spin(host: Host, args: argparse.Namespace) -> Run:
    program = sampler.locate()
    places = preflight.place(host, _cpus(host, args), args.fifo)
    events, threshold_ns = _events(args, places.measured), round(args.threshold or _THRESHOLD_NS)
    request = sampler.Request(places.measured, _duration_ns(args), threshold_ns, events, args.fifo)
    scope.enter(host, places.outside | places.controller)
    host.set_affinity(0, places.controller)
    warnings = _announce(host, args, "Measuring", places.measured, preflight.check(host, places, args.force))
    found = session.measure(host, program, request, places, args.blame)
    if request.fifo and not found.cpus and not host.is_root():
        raise UserError(f"--fifo: {found.unmeasured[0].reason}", "Run it as root, or raise `ulimit -r` to 1.")
    options.warn(found.warnings)
    return found._replace(warnings=Warnings(warnings, found.warnings))


def _watch(host: Host, args: argparse.Namespace) -> Watch:
    # The metrics timer runs under every profile, and some profiles isolate nothing.
    places = preflight.place_watch(host, _cpus(host, args), may_be_empty=args.format == "prometheus")
    events = _events(args, places.measured)
    host.set_affinity(0, places.controller)
    warnings = _announce(host, args, "Watching", places.measured, preflight.check_watch(places))
    found = watch.watch(host, places, _duration_ns(args), events, args.blame)
    options.warn(found.warnings)
    return found._replace(warnings=Warnings(warnings, found.warnings))


def _recorded(host: Host, args: argparse.Namespace) -> Watch:
    host.set_affinity(0, host.affinity(0) - preflight.isolated(host) or host.affinity(0))
    with located("--since"):
        since = query.parse_time(host, args.since)
    with located("--until"):
        until = sys.maxsize if args.until is None else query.parse_time(host, args.until)
    cpus = None if args.cpus is None else _cpus(host, args)
    events = _events(args, cpus or preflight.isolated(host)) or _EVENTS
    found = query.ask(host, query.Question(since, until, cpus, args.workload, events))
    options.warn(found.warnings)
    return found


def _announce(host: Host, args: argparse.Namespace, verb: str, cpus: CpuSet, earlier: Iterable[str]) -> Warnings:
    """Prints the warnings that are known before the run, and returns them for its result."""
    if args.blame:
        instance.check(host, "--blame")
    warnings = Warnings(earlier, instance.remove_abandoned(host))
    options.warn(warnings)
    if cpus and (args.output is None or sys.stderr.isatty()):
        cost = " Turning tracing on and off interrupts every CPU of the machine." if args.blame else ""
        print(f"{verb} {summary.cpu_names(cpus)} for {summary.duration(_duration_ns(args))}.{cost}", file=sys.stderr)
    return warnings


def _cpus(host: Host, args: argparse.Namespace) -> Optional[CpuSet]:
    if args.workload is not None:
        return record.named(record.read(host), args.workload).cpus
    return options.cpus_from(host, args.cpus)


def _duration_ns(args: argparse.Namespace) -> int:
    return round(float(args.duration or _DURATION_S) * 1e9)


def _events(args: argparse.Namespace, cpus: CpuSet) -> int:
    events = int(args.events or 0)
    if events * len(cpus) > _MOST_EVENTS:
        problem = f"--events {events} on {len(cpus)} CPUs is over the limit of {_MOST_EVENTS:,} in all"
        raise UserError(problem, f"Use --events {_MOST_EVENTS // len(cpus)}, or fewer CPUs.")
    return events
