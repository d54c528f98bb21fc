"""Save the topology, settings, plan, workloads, verify's result, status, interrupts, the unit's log
and versions in one tar.gz. Only words and values that are known to be safe are kept.
`--topology FILE` plans from the archive on any machine, and `compare` sets it beside others."""

import argparse
import os
import signal
from typing import Any, Dict

from tuned_epyc.bridge import published
from tuned_epyc.cli import measure, options
from tuned_epyc.errors import EXIT_OK, NO_WARNINGS, UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.measure import live, peers, summary
from tuned_epyc.measure.result import Measurement
from tuned_epyc.measure.schedule import Part
from tuned_epyc.message import say
from tuned_epyc.status import report, survey
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.collect import collect
from tuned_epyc.workloads import record

EXAMPLE = "epyc-tune report machine.tar.gz\nepyc-tune plan --topology machine.tar.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the archive to create; it must not exist")
    parser.add_argument("--measure", action="store_true", help="also run `epyc-tune measure`, for about a minute")
    measure.add_force(parser)


def run(args: argparse.Namespace) -> int:
    if os.path.lexists(args.file):
        raise UserError(f"{args.file} already exists", "Choose another name, or remove that file first.")
    if not args.measure:
        options.refuse(args, ["force"], "a report without --measure")
    measured = _measured(args) if args.measure else None
    exported = hwloc.run()
    found = collect(Host(), exported.out, status, hwloc.warnings_in(exported.err), measured and peers.to_json(measured))
    _create(args.file, archive.pack(found.members))
    print(f"Saved {args.file}, with {', '.join(sorted(found.members))}.")
    options.warn(Warnings(found.warnings, measured and [*summary.warnings(measured), *summary.of(measured).failures]))
    return 128 + signal.SIGINT if measured and measured.results.interrupted else EXIT_OK


def _measured(args: argparse.Namespace) -> Measurement:
    if not os.access(os.path.dirname(args.file) or ".", os.W_OK):
        raise UserError(f"cannot write {args.file}", "Choose a folder that exists, and that you can write to.")
    return live.Machine(Host(), None, args.force).measure(list(Part))


def status(host: Host) -> Dict[str, Any]:
    """Asks no hypervisor, because a libvirtd that hangs must not hold up a report. /proc shows the running guests."""
    plan = published.read_plan(host)
    if plan is None:
        raise UserError(say("no plan is published"), "Run `epyc-verify`, which says why.")
    workloads = record.read(host)
    return report.as_json(survey.take(plan, workloads, [], host, NO_WARNINGS))


def _create(path: str, data: bytes) -> None:
    created = False
    try:
        with open(path, "xb") as stream:
            created = True
            stream.write(data)
    except OSError as error:
        if created:
            os.unlink(path)
        raise UserError(f"cannot write {path}: {error.strerror}", "Choose a folder that you can write to.") from None
