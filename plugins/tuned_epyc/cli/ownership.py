"""The workloads and the owners that a command's options describe."""

import argparse
from typing import List, Optional, Sequence

from tuned_epyc.bridge import published
from tuned_epyc.host.system import Host
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import file, placement, record
from tuned_epyc.workloads.model import Placed, Placement, Workload


def asked_for(args: argparse.Namespace) -> List[Workload]:
    """This host's workloads say nothing about another machine."""
    if args.workloads is not None:
        return file.read(args.workloads)
    return file.installed(Host()) if args.topology is None else []


def next_placement(args: argparse.Namespace, plan: Plan, warnings: Optional[List[str]] = None) -> Placement:
    """What `apply` would enact. If the installed file is refused, that is the last good placement, and the refusal
    is added to `warnings`. Without `warnings`, and for a file that --workloads names, the refusal is raised."""
    if args.topology is not None:
        return placement.place(plan, asked_for(args))
    decision = this_host.decide(Host(), plan, args.workloads)
    if decision.refusal:
        if warnings is None or args.workloads is not None:
            raise decision.refusal
        warnings.append(this_host.about_refusal(decision.refusal))
    return decision.placement


def in_force(args: argparse.Namespace, plan: Plan) -> List[Placed]:
    """The workloads as they are placed now, unless an option asks about another machine or file."""
    if args.topology is None and args.workloads is None:
        return record.read(Host())
    return next_placement(args, plan).workloads


def owners(args: argparse.Namespace, plan: Plan, workloads: Sequence[Placed]) -> List[Owner]:
    return table.live(Host(), plan, workloads) if args.topology is None else table.of_workloads(workloads)


def about_inactive(args: argparse.Namespace, plan: Plan) -> List[str]:
    is_assumed = args.topology is None and args.profile is None and not Host().exists(published.PLAN)
    return [f"No epyc profile is active. These are the CPUs that {plan.profile} would give."] if is_assumed else []
