"""Keep each interruption of the isolated CPUs, with its sender, until stopped. epyc-record.service
runs this, and `epyc-tune jitter --since` reads the record."""

import argparse
import signal
import threading

from tuned_epyc.cli import options
from tuned_epyc.errors import EXIT_OK
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.recorder import service

EXAMPLE = """systemctl enable --now epyc-record
epyc-tune record --days 7   # as ExecStart= of that unit, to keep a week"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    age = "forget what is older than this (default: %(default)s)"
    parser.add_argument("--days", metavar="N", type=options.between(0.001, 3660), default=30, help=age)
    parser.add_argument("--prepare", action="store_true", help="only turn tracing on; epyc-tracing.service runs this")


def run(args: argparse.Namespace) -> int:
    if args.prepare:
        with service.tracing(Host()):
            return EXIT_OK
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    service.run(Host(), args.days, stopped.is_set)
    return EXIT_OK
