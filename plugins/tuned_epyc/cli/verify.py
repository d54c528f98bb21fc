"""Compare the running kernel with what the active profile asks for, and say how to mend each
difference. It changes nothing, and without root it checks what it can.

exit status: 0 verified; 1 a check failed; 2 cannot inspect; 3 correct so far, but a reboot is pending"""

import argparse
import json
import sys

from tuned_epyc import VERSION
from tuned_epyc.cli import options
from tuned_epyc.host.system import Host
from tuned_epyc.render import terminal
from tuned_epyc.verify import output, waivers
from tuned_epyc.verify.run import verify

EXAMPLE = "epyc-verify --waive sysctl.vm.swappiness --format json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_format(parser, "text", "json", "prometheus")
    options.add_output(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show every check in full")
    parser.add_argument("--strict", action="store_true", help="fail for advice too, and for a stopped or lent workload")
    parser.add_argument(
        "--waive",
        metavar="ID",
        action="append",
        default=[],
        help=f"show this check, but do not let it fail the run; repeatable, and added to those in {waivers.PATH}",
    )
    parser.add_argument("--version", action="version", version=f"epyc-verify {VERSION}")


def run(args: argparse.Namespace) -> int:
    options.check_output(args.output)
    result = verify(Host(), args.waive, args.strict)
    if args.format == "json":
        text = json.dumps(output.to_json(result), indent=2)
    elif args.format == "prometheus":
        text = output.to_prometheus(result)
    else:
        text = output.to_text(result, args.verbose, args.output is None and terminal.wants_colour(sys.stdout))
    options.deliver(args.output, text)
    return result.exit_status
