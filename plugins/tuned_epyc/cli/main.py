"""Picks the command, and turns a user's mistake into a message and an exit status."""

import argparse
import importlib
import io
import os
import signal
import sys
from typing import Any, Dict, List, Optional, Sequence

from tuned_epyc import VERSION
from tuned_epyc.errors import EXIT_USAGE, UserError, quoted

# Each command is a module in this folder with add_arguments(parser), run(args) and EXAMPLE. Its docstring is its help.
COMMANDS = {
    "topology": "show sockets, NUMA nodes, CCXs, cores and devices",
    "plan": "show which CPUs a profile isolates, why, and its boot arguments",
    "status": "show who owns each CCX, and what is free",
    "cpus": "print the CPUs of a workload, or the housekeeping, isolated or free ones",
    "apply": "make the running machine match the published plan and the workloads file",
    "keep": "keep workloads and containers placed; epyc-keeper.service runs this",
    "lend": "open free CCXs, or a stopped workload's, to batch work",
    "reclaim": "take back the CCXs that are lent",
    "reset": "take out all tuning, boot arguments included",
    "verify": "compare the running machine with what the profile asks for",
    "firmware": "judge a BIOS's saved settings, and print the Redfish change",
    "report": "save the topology, settings, plan and verify's result in one archive",
    "measure": "measure memory bandwidth, latency and clocks, and name a slow CCX or node",
    "compare": "find what sets a machine apart, among reports, captures, measurements and BIOS dumps",
    "jitter": "measure or watch interruptions on isolated CPUs, and name who caused them",
    "record": "keep each interruption of the isolated CPUs; epyc-record.service runs this",
    "vm": "place virtual machines on CCXs",
    "hook": "place an adopted guest that starts or arrives; the hypervisors' hooks run this",
    "pin": "start an MPI or OpenMP job on the right cores and GPUs, or print its bindings",
    "run": "start a job in the least busy CCX, or a program as a workload",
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
        # Options cannot be abbreviated, because a new option could then break a script that used an abbreviation.
        command = commands.add_parser(name, help=summary, formatter_class=parser.formatter_class, allow_abbrev=False)
        if only is None or name in only:
            module = importlib.import_module(f"tuned_epyc.cli.{name}")
            command.description = module.__doc__
            command.epilog = "example:\n" + "\n".join("  " + line for line in module.EXAMPLE.splitlines())
            command.register("action", None, _Store)
            module.add_arguments(command)
            command.set_defaults(handler=module.run, refuse=command.error)
    return parser


class _Store(argparse.Action):
    """Stores an option's value. argparse's own action would replace an earlier value in silence."""

    def __call__(self, parser: object, args: argparse.Namespace, value: Any, option: Optional[str] = None) -> None:
        record_value(vars(args).setdefault("given_values", {}), option or self.dest, value)
        setattr(args, self.dest, value)


def record_value(given: Dict[str, object], option: str, value: object) -> None:
    """Warns if the option had another value. That is no error, because scripts override a default in this way."""
    if given.get(option, value) != value:
        both = f"{quoted(str(value))} replaces {quoted(str(given[option]))}"
        print(f"warning: {option} is given more than once, so {both}. Give it once.", file=sys.stderr)
    given[option] = value


def _with_values_attached(argv: List[str]) -> List[str]:
    """argparse would take the value in `--launcher-arg -x` for an option of ours."""
    words = argv[:1]
    for word in argv[1:]:
        if argv[0] == "pin" and words[-1] == "--launcher-arg" and "--" not in [*words, word]:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _run(argv: List[str]) -> int:
    parser = build_parser(only=argv[:1])
    args, unknown = parser.parse_known_args(_with_values_attached(argv))
    if unknown:  # Show the command's own usage with this error, since that lists the options it does take.
        getattr(args, "refuse", parser.error)(f"unrecognized arguments: {' '.join(unknown)}")
    if "handler" not in args:
        parser.print_help(sys.stderr)
        return EXIT_USAGE
    return int(args.handler(args))


def main(argv: List[str]) -> int:
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except UserError as error:
        print(f"epyc-tune: {error}", file=sys.stderr)
        return EXIT_USAGE
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        fix = "Run it as root." if isinstance(error, PermissionError) else "Mend that, and run it again."
        print(f"epyc-tune: {error}\n{fix}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


class _Output(io.FileIO):
    """Standard output, which reports its first failed write and discards whatever follows."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # Python flushes again when it exits.
            if isinstance(error, BrokenPipeError):
                raise
            fix = "Send the output to a terminal, or to a file on a disk that has room."
            raise UserError(f"cannot write to standard output: {error.strerror}", fix) from None


def start(argv: List[str]) -> int:
    """The scripts' entry point. It makes the output UTF-8, where Python 3.6 under systemd would write only ASCII."""
    # Python sets a closed stream to None. Writing to a read-only descriptor fails just as writing to a closed one does.
    output = _Output(sys.stdout.fileno() if sys.stdout else os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(output), "utf-8", "replace", line_buffering=output.isatty())
    sys.stderr = sys.stderr or io.StringIO()
    return main(argv)
