"""Show which CPUs a profile keeps for the system and which it isolates, why, the boot
arguments that follow, and where each workload goes. Nothing is changed."""

import argparse
import sys

from tuned_epyc.cli import options, ownership
from tuned_epyc.errors import EXIT_OK, UserError, Warnings
from tuned_epyc.planning import profiles, stored
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render import layout, svg, terminal, text
from tuned_epyc.telecom import kubernetes
from tuned_epyc.workloads import record, report
from tuned_epyc.workloads.model import Placement

EXAMPLE = """epyc-tune plan --topology 'pack:2 l3:4 core:8 pu:2' --profile lowlatency --set idle=poll
epyc-tune plan --format kubelet --kubernetes-version 1.34"""

_FOR_CLUSTERS = {"kubelet": kubernetes.drop_in, "openshift": kubernetes.performance_profile}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_plan(parser, "the active one, else lowlatency")
    options.add_format(parser, "text", "json", "svg", "cmdline", *_FOR_CLUSTERS)
    about = f"for kubelet and openshift: picks the options and feature gates (default: {kubernetes.DEFAULT_VERSION})"
    parser.add_argument("--kubernetes-version", metavar="V", help=about)


def run(args: argparse.Namespace) -> int:
    plan = options.plan_from(args, profiles.LOWLATENCY)
    if args.format in _FOR_CLUSTERS:
        return _for_cluster(args, plan)
    if args.kubernetes_version is not None:
        raise UserError(f"--kubernetes-version has no effect on --format {args.format}", "Add --format kubelet.")
    if args.format == "cmdline" and args.workloads is None:  # No workload has a part in the boot arguments.
        placement = Placement([])
    else:
        placement, refusal, _ = ownership.decision(args, plan, ownership.existing(args, plan.topology))
        if refusal:
            raise refusal
    plan = plan._replace(warnings=Warnings(plan.warnings, placement.warnings))
    owned = report.groups(placement)
    if args.format == "json":
        options.print_json({**stored.to_json(plan), "workloads": [record.to_json(w) for w in placement.workloads]})
    elif args.format == "svg":
        print(svg.cpu_map(plan.topology, layout.plan_groups(plan, owned), plan.profile, plan.reasons + plan.warnings))
    elif args.format == "cmdline":
        print(" ".join(plan.boot_args))
    else:
        print(text.plan_report(plan, terminal.wants_colour(sys.stdout), owned))
    options.warn(plan.warnings)
    return EXIT_OK


def _for_cluster(args: argparse.Namespace, plan: Plan) -> int:
    version = kubernetes.DEFAULT_VERSION if args.kubernetes_version is None else args.kubernetes_version
    minor = kubernetes.minor_version(version)
    kubernetes.check_fits(plan, [workload.name for workload in ownership.asked_for(args)])
    document, warnings = _FOR_CLUSTERS[args.format](plan, minor)
    print(options.marked(args, document))
    options.warn([*plan.warnings, *warnings])
    return EXIT_OK
