"""Picks the command, and turns a user's mistake into a message and an exit status."""

import argparse
import importlib
import io
import os
import signal
import sys
from typing import List, Optional, Sequence

from tuned_epyc import VERSION
from tuned_epyc.errors import EXIT_USAGE, UserError

# Each is a module here with add_arguments(parser), run(args) and EXAMPLE; its docstring is its description.
COMMANDS = {
    "topology": "show sockets, NUMA nodes, CCXs, cores and devices",
    "plan": "show which CPUs a profile isolates, why, and its boot arguments",
    "apply": "make the running machine match the published plan",
    "reset": "take out all tuning, boot arguments included",
    "verify": "compare the running machine with what the profile asks for",
    "report": "save the topology, settings, plan and verify's result in one archive",
    "jitter": "measure interruptions on isolated CPUs, and name their causes",
    "vm": "place virtual machines on CCXs",
    "pin": "print CPU bindings for MPI, OpenMP and Slurm",
    "run": "start a job in the least busy CCX",
    "sweep": "find the best count of cores per L3 for a program",
}

_EPILOG = """example:
  epyc-tune plan --profile lowlatency

exit status: 0 success; 1 a check failed; 2 bad usage or input; 3 a reboot is pending"""


def build_parser(only: Optional[Sequence[str]] = None) -> argparse.ArgumentParser:
    """With `only`, the other commands are listed but not imported, which keeps the start quick."""
    parser = argparse.ArgumentParser(
        prog="epyc-tune",
        description="Plan, apply and prove Linux tuning along the L3 caches of AMD EPYC.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"epyc-tune {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        # No abbreviations: a later option would break the scripts that used one.
        command = commands.add_parser(name, help=summary, formatter_class=parser.formatter_class, allow_abbrev=False)
        if only is None or name in only:
            module = importlib.import_module(f"tuned_epyc.cli.{name}")
            command.description = module.__doc__
            command.epilog = "example:\n" + "\n".join("  " + line for line in module.EXAMPLE.splitlines())
            module.add_arguments(command)
            command.set_defaults(handler=module.run, refuse=command.error)
    return parser


def main(argv: List[str]) -> int:
    parser = build_parser(only=argv[:1])
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # Under the command's own usage, which lists what it does take.
        getattr(args, "refuse", parser.error)(f"unrecognized arguments: {' '.join(unknown)}")
    if "handler" not in args:
        parser.print_help(sys.stderr)
        return EXIT_USAGE
    try:
        status: int = args.handler(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"epyc-tune: {error.problem}\n{error.fix}", file=sys.stderr)
        return EXIT_USAGE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        fix = "Run it as root." if isinstance(error, PermissionError) else "Mend that, and run it again."
        print(f"epyc-tune: {error}\n{fix}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def start(argv: List[str]) -> int:
    """For the scripts. Python 3.6 under systemd would write ASCII only."""
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8", "replace", line_buffering=sys.stdout.isatty())
    return main(argv)
