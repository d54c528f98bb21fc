"""Keep the threads of workloads and containers on their CPUs, and print each move. It ends only when
there is nothing to keep, and may be killed at any time. epyc-keeper.service runs this, so
`journalctl -u epyc-keeper` shows the moves."""

import argparse

from tuned_epyc.cli import outcomes
from tuned_epyc.errors import EXIT_OK
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import service
from tuned_epyc.render.terminal import printable

EXAMPLE = "epyc-tune keep"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`keep` has no options."""


def run(args: argparse.Namespace) -> int:
    host = Host()
    outcomes.require_root(host, "keep")
    for text, is_failure in service.run(host):
        print(f"error: {printable(text)}" if is_failure else printable(text), flush=True)
    return EXIT_OK
