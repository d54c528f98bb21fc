"""Compare the running kernel with what the active profile asks for, and say how to mend each
difference. It changes nothing, and without root it checks what it can.

exit status: 0 verified; 1 a check failed; 2 cannot inspect; 3 correct so far, but a reboot is pending"""

import argparse
import json
import os
import stat
import sys

from tuned_epyc import VERSION, files
from tuned_epyc.cli import options
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.render import terminal
from tuned_epyc.verify import output, waivers
from tuned_epyc.verify.run import verify

EXAMPLE = "epyc-verify --waive sysctl.vm.swappiness --format json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_format(parser, "text", "json", "prometheus")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="replace this file with the result in one step, and print nothing; a missing folder is made",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show every check in full")
    parser.add_argument(
        "--waive",
        metavar="ID",
        action="append",
        default=[],
        help=f"show this check, but do not let it fail the run; repeatable, and added to those in {waivers.PATH}",
    )
    parser.add_argument("--version", action="version", version=f"epyc-verify {VERSION}")


def run(args: argparse.Namespace) -> int:
    # The output is renamed into place, which would destroy a link or a device such as /dev/stdout.
    if args.output is not None and os.path.lexists(args.output) and not stat.S_ISREG(os.lstat(args.output).st_mode):
        raise UserError(f"--output {args.output} is not a plain file", "Name a file, or leave out --output.")
    result = verify(Host(), args.waive)
    if args.format == "json":
        text = json.dumps(output.to_json(result), indent=2)
    elif args.format == "prometheus":
        text = output.to_prometheus(result)
    else:
        text = output.to_text(result, args.verbose, args.output is None and terminal.wants_colour(sys.stdout))
    if args.output is None:
        print(text)
    else:
        files.replace(args.output, text + "\n")
    return result.exit_status
