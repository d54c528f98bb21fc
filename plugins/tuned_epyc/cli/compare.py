"""Group reports, hwloc captures, saved measurements and BIOS dumps by model, and list what sets
a machine apart from its group. Two files are a before and an after.

exit status: 0 nothing differs; 1 something differs; 2 a file could not be read, or nothing could be compared"""

import argparse
import json
import sys

from tuned_epyc.cli import options
from tuned_epyc.compare import comparison
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, EXIT_USAGE, UserError
from tuned_epyc.render import terminal

EXAMPLE = "epyc-tune compare reports/*.tar.gz\nepyc-tune compare before.json after.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a report, hwloc XML, the JSON of `measure`, or a BIOS dump"
    )
    options.add_format(parser, "text", "json")
    options.add_output(parser)


def run(args: argparse.Namespace) -> int:
    options.check_output(args.output)
    if len(args.files) < 2:
        raise UserError("there is only one file to compare", "Name two files or more, as in reports/*.tar.gz.")
    found = comparison.run(args.files)
    if args.format == "json":
        text = json.dumps(comparison.to_json(found), indent=2)
    else:
        text = comparison.to_text(found, args.output is None and terminal.wants_colour(sys.stdout))
    options.deliver(args.output, text)
    options.warn(found.warnings)
    return EXIT_FAILED if found.outliers else EXIT_USAGE if found.unread or not found.has_compared else EXIT_OK
