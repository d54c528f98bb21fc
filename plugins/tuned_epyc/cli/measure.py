"""Measure the memory bandwidth of each CCX, node and socket, the memory latency between nodes, the
latency between cores, and each CCX's clock. It takes about a minute, and saturates the memory.
Ctrl-C gives the results so far.

exit status: 0 nothing is slow; 1 a CCX or node is slower than its peers; 2 refused; 130 stopped"""

import argparse
import json
import signal
import sys
from typing import Union

from tuned_epyc import cpulist, files, stored_json
from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.measure import groups, live, matrix_file, page, peers, result, summary
from tuned_epyc.measure.result import Matrix, Measurement
from tuned_epyc.measure.schedule import Part
from tuned_epyc.render import terminal
from tuned_epyc.verify.report import archive

EXAMPLE = """epyc-tune measure
epyc-tune measure --only bandwidth --cpus 0-15 --format json --output before.json
epyc-tune measure --load before.json --format html --output machine.html
epyc-tune measure --format ccx-map"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "only memory bandwidth, memory latency, or core-to-core latency and clocks; repeatable"
    add("--only", choices=list(Part), action="append", help=about)
    add("--cpus", metavar="LIST", help="only these CPUs (default: all)")
    add_force(parser)
    about = "measure nothing, and show a saved measurement, a report that has one, or core-to-core-latency's CSV"
    add("--load", metavar="FILE", help=about)
    options.add_format(parser, "text", "json", "html", "ccx-map")
    options.add_output(parser)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="measure even beside a running workload, guest or job")


def run(args: argparse.Namespace) -> int:
    options.check_output(args.output)
    if args.load is not None:
        options.refuse(args, ("only", "cpus", "force"), f"the saved file {args.load}")
    if args.format == "ccx-map":
        options.deliver(args.output, "ccx_map = " + "; ".join(map(cpulist.to_text, _ccx_map(args))))
        return EXIT_OK
    found = _measure(args) if args.load is None else _load(args.load)
    options.deliver(args.output, _rendered(args, found))
    if isinstance(found, Matrix):
        return EXIT_OK
    failures = summary.of(found).failures
    options.warn([*summary.warnings(found), *(failures if args.output or args.format != "text" else ())])
    return EXIT_FAILED if failures else 128 + signal.SIGINT if found.results.interrupted else EXIT_OK


def _measure(args: argparse.Namespace) -> Measurement:
    host = Host()
    machine = live.Machine(host, options.cpus_from(host, args.cpus), args.force)
    return machine.measure(list(map(Part, args.only or Part)))


def _load(path: str) -> Union[Measurement, Matrix]:
    data = files.read_limited(path, "saved measurement", hwloc.LIMIT_MB)
    if archive.is_packed(data):
        members = archive.read(data, path).members
        if archive.MEASUREMENT not in members:
            raise UserError(f"the report {path} has no measurement", "Make it with `epyc-tune report --measure`.")
        return result.load(members[archive.MEASUREMENT], f"{archive.MEASUREMENT} in {path}")
    return result.load(data, path) if b"{" in data[:100] else matrix_file.parse(data, path)


def _ccx_map(args: argparse.Namespace) -> CpuSets:
    options.refuse(args, ("cpus",), "--format ccx-map, which must hold every core")
    if set(args.only or ()) - {Part.CORES}:
        raise UserError("--format ccx-map comes from the latency between cores", "Leave out --only.")
    found = live.Machine(Host(), None, args.force).watch_pairs() if args.load is None else _load(args.load)
    if isinstance(found, Matrix):
        ccxs = summary.ccx_map(found, None)
    elif args.load is None and (found.results.interrupted or found.results.faults or found.results.skipped):
        problem = " ".join(
            ["the run did not finish, so there is no ccx_map.", *found.results.faults, *found.results.skipped]
        )
        raise UserError(problem, "Run it again, and let it finish.")
    else:
        ccxs = summary.ccx_map(found.matrix, found.topology)
    saved = "A saved file cannot show that the groups hold still. In a guest, run this without --load."
    options.warn([saved] if args.load is not None else [])
    return ccxs


def _rendered(args: argparse.Namespace, found: Union[Measurement, Matrix]) -> str:
    colour = args.output is None and terminal.wants_colour(sys.stdout)
    if isinstance(found, Measurement):
        if args.format == "json":
            return json.dumps(peers.to_json(found), indent=2)
        return page.render(found) if args.format == "html" else summary.to_terminal(summary.of(found), colour)
    if args.format == "json":
        ccxs = groups.find(found)
        medians = ccxs and groups.medians(found, ccxs)
        data = {"ccxs": ccxs, "core_to_core": medians, "matrix": found}
        shown = {name: stored_json.plain(value) for name, value in data.items()}
        return json.dumps({"schema_version": result.SCHEMA_VERSION, **shown}, indent=2)
    if args.format == "html":
        return page.render_matrix(found, args.load)
    return summary.to_terminal(summary.of_matrix(found, args.load), colour)
