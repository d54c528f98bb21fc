"""Turn our profile off, put back every run-time value, and take our arguments out of the boot
entry. It works when TuneD is down or the profile no longer loads, and leaves other profiles alone."""

import argparse

from tuned_epyc.cli import outcomes
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler import life_cycle

EXAMPLE = "epyc-tune reset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`reset` has no options."""


def run(args: argparse.Namespace) -> int:
    host = Host()
    outcomes.require_root(host, "reset")
    return outcomes.show(life_cycle.reset(host))
