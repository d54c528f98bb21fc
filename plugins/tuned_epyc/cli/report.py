"""Save the topology, settings, plan, verify's result and versions in one tar.gz, without host
names, serial numbers or addresses. `--topology FILE` plans from the archive on any machine."""

import argparse
import os

from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_OK, UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import complaints, hwloc
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.collect import collect

EXAMPLE = "epyc-tune report machine.tar.gz\nepyc-tune plan --topology machine.tar.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the archive to create; it must not exist")


def run(args: argparse.Namespace) -> int:
    if os.path.lexists(args.file):
        raise UserError(f"{args.file} already exists", "Choose another name, or remove that file first.")
    exported = hwloc.run()
    found = collect(Host(), exported.out, complaints.parse(exported.err))
    _create(args.file, archive.pack(found.members))
    print(f"Saved {args.file}, with {', '.join(sorted(found.members))}.")
    options.warn(found.problems)
    return EXIT_OK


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
