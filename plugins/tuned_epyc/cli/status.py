"""Show who owns each CCX: workloads, guests, loans, jobs and pinned tasks. Show what is free on each
node and, on this machine, the threads and IRQs of each isolated CPU and the queues of each nic. It
changes nothing and interrupts no CPU."""

import argparse
import sys
from typing import Iterator

from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cli import options, ownership
from tuned_epyc.errors import EXIT_OK, Warnings
from tuned_epyc.host import cgroups
from tuned_epyc.host.system import Host
from tuned_epyc.owners import isolation
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.decision import decide
from tuned_epyc.reconciler.edits import NOT_APPLIED
from tuned_epyc.render import terminal
from tuned_epyc.status import report, survey
from tuned_epyc.workloads import record

EXAMPLE = """epyc-tune status
epyc-tune status --topology machine.xml --workloads workloads.conf --format svg > map.svg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_format(parser, "text", "json", "svg")
    ownership.add_connect(parser)
    options.add_plan(parser, "the active one; with --topology lowlatency, or kvm-host for guests")


def run(args: argparse.Namespace) -> int:
    live = Host() if args.topology is None else None
    plan = options.plan_in_force(args, _default_profile(args))
    plan = plan._replace(topology=options.without_made_up_memory(plan.topology, args.topology))
    has_libvirt = bool(live and live.exists("/run/libvirt"))
    given = ownership.existing(args, plan.topology)
    defined, unseen = ownership.with_hosts(args, given, plan.topology, live, has_libvirt)
    workloads = ownership.in_force(args, plan, defined)
    warnings = Warnings(_about_host(live, plan) if live and args.workloads is None else None, unseen)
    found = survey.take(plan, workloads, defined, live, warnings)
    if args.format == "json":
        options.print_json(report.as_json(found))
    else:
        print(
            report.as_svg(found) if args.format == "svg" else report.as_text(found, terminal.wants_colour(sys.stdout))
        )
    options.warn(found.warnings)
    return EXIT_OK


def _default_profile(args: argparse.Namespace) -> str:
    """With no profile active, nothing is isolated on this machine, as under epyc-hpc."""
    if args.topology is None and args.workloads is None:
        return profiles.HPC
    return profiles.KVM_HOST if args.existing or args.connect else profiles.LOWLATENCY


def _about_host(host: Host, plan: Plan) -> Iterator[str]:
    if not host.exists(published.PLAN):
        refusal = (host.get(published.REFUSED) or "").partition("\n")[0]
        yield f"The profile did not load: {refusal}." if refusal else "No epyc profile is active."
        return
    decision, unready = decide(host, plan), isolation.not_yet(host, plan)
    yield from decision.about_refusal
    if record.to_text(decision.placement.workloads) != record.to_text(record.read(host)):
        yield NOT_APPLIED
    if unready:
        yield f"CPUs {cpulist.to_text(unready)} are not isolated until the next boot."
    for unit, partition in cgroups.partitions(host).items():
        if partition.fault:
            yield f"The partition of {unit} is {partition.fault}. Run `epyc-tune apply`."
    yield from isolation.first_boot_warning(host, plan)
