"""Open the free CCXs, or those of stopped workloads, to the batch work in epyc_batch.slice. It needs
isolation = dynamic. `reclaim`, a start of the workload, or a reboot ends the loan."""

import argparse

from tuned_epyc.cli import outcomes
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler import lending

EXAMPLE = """epyc-tune lend
epyc-tune lend strategy"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="a stopped workload (default: the free CCXs)")


def run(args: argparse.Namespace) -> int:
    host = Host()
    outcomes.require_root(host, " ".join(["lend", *args.names]))
    return outcomes.show(lending.lend(host, args.names))
