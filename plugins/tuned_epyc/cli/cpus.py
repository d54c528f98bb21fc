"""Print the CPUs of a workload, or the housekeeping, isolated or free CPUs, for use in a script.
With a reboot pending, they are the CPUs after that reboot."""

import argparse

from tuned_epyc import cpulist
from tuned_epyc.cli import options, ownership
from tuned_epyc.errors import EXIT_OK, UserError, Warnings, quoted, suggest
from tuned_epyc.owners import table
from tuned_epyc.planning import profiles
from tuned_epyc.telecom import dpdk
from tuned_epyc.workloads import file

EXAMPLE = """epyc-tune cpus feed
epyc-tune cpus housekeeping --format mask
dpdk-testpmd $(epyc-tune cpus forwarder --format dpdk)"""

_FOR_PROGRAMS = {"dpdk": dpdk.eal, "ovs": dpdk.ovs}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload, or housekeeping, isolated or free")
    options.add_format(parser, "cpulist", "mask", *_FOR_PROGRAMS)
    options.add_plan(parser, "the active one, else lowlatency")


def run(args: argparse.Namespace) -> int:
    plan = options.plan_in_force(args, profiles.LOWLATENCY)
    given = ownership.existing(args, plan.topology)
    decision = ownership.decision(args, plan, given)
    workloads = decision.placement.workloads
    warnings = Warnings(ownership.about_inactive(args, plan), decision.about_refusal)
    known = {"housekeeping": plan.housekeeping, "isolated": plan.isolated, **{w.name: w.cpus for w in workloads}}
    if args.name == "free":
        owners, unseen = ownership.everyone(args, plan, workloads, given)
        cpus, warnings = table.free(plan, owners), Warnings(warnings, unseen)
    elif args.name in known:
        cpus = known[args.name]
    else:
        options.warn(warnings)
        raise UserError(f"there is no workload {quoted(args.name)}", suggest(args.name, [*known, "free"]))
    if args.format in _FOR_PROGRAMS:
        placed = next((each for each in workloads if each.name == args.name), None)
        if placed is None:
            raise UserError(f"--format {args.format} is for a workload", f"Give the program a section in {file.PATH}.")
        text, about_text = _FOR_PROGRAMS[args.format](plan, placed)
        warnings = Warnings(warnings, about_text)
    else:
        text = cpulist.to_mask(cpus) if args.format == "mask" else cpulist.to_text(cpus)
    print(text)
    options.warn(warnings)
    return EXIT_OK
