"""Take back the CCXs that `lend` opened. Nothing is killed: batch work goes on on the CCXs that are
still lent, or else on housekeeping CPUs."""

import argparse

from tuned_epyc.cli import outcomes
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler import lending

EXAMPLE = "epyc-tune reclaim"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="a workload (default: all CCXs that are lent)")


def run(args: argparse.Namespace) -> int:
    host = Host()
    outcomes.require_root(host, " ".join(["reclaim", *args.names]))
    return outcomes.show(lending.reclaim(host, args.names))
