"""Print the CPUs of a workload, or the housekeeping, isolated or free CPUs, for use in a script.
With a reboot pending, they are the CPUs after that reboot."""

import argparse
from typing import List

from tuned_epyc import cpulist
from tuned_epyc.cli import options, ownership
from tuned_epyc.errors import EXIT_OK, UserError, quoted, suggest
from tuned_epyc.owners import table
from tuned_epyc.planning import profiles

EXAMPLE = """epyc-tune cpus feed
epyc-tune cpus housekeeping --format mask"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload, or housekeeping, isolated or free")
    options.add_format(parser, "cpulist", "mask")
    options.add_plan(parser, "the active one, else lowlatency")


def run(args: argparse.Namespace) -> int:
    plan = options.plan_in_force(args, profiles.LOWLATENCY)
    warnings: List[str] = ownership.about_inactive(args, plan)
    workloads = ownership.next_placement(args, plan, warnings).workloads
    known = {"housekeeping": plan.housekeeping, "isolated": plan.isolated, **{w.name: w.cpus for w in workloads}}
    if args.name == "free":
        cpus = table.free(plan, ownership.owners(args, plan, workloads))
    elif args.name in known:
        cpus = known[args.name]
    else:
        options.warn(warnings)
        raise UserError(f"there is no workload {quoted(args.name)}", suggest(args.name, [*known, "free"]))
    print(cpulist.to_mask(cpus) if args.format == "mask" else cpulist.to_text(cpus))
    options.warn(warnings)
    return EXIT_OK
