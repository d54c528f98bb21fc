"""Save the topology, settings, plan, workloads, verify's result, status, interrupts, the unit's log
and versions in one tar.gz. Only words and values that are known to be safe are kept.
`--topology FILE` plans from the archive on any machine."""

import argparse
import os
from typing import Any, Dict

from tuned_epyc.bridge import published
from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_OK, NO_WARNINGS, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.message import say
from tuned_epyc.status import report, survey
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.collect import collect
from tuned_epyc.workloads import record

EXAMPLE = "epyc-tune report machine.tar.gz\nepyc-tune plan --topology machine.tar.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the archive to create; it must not exist")


def run(args: argparse.Namespace) -> int:
    if os.path.lexists(args.file):
        raise UserError(f"{args.file} already exists", "Choose another name, or remove that file first.")
    exported = hwloc.run()
    found = collect(Host(), exported.out, status, hwloc.warnings_in(exported.err))
    _create(args.file, archive.pack(found.members))
    print(f"Saved {args.file}, with {', '.join(sorted(found.members))}.")
    options.warn(found.warnings)
    return EXIT_OK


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
