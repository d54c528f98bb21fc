"""Make the running machine match the plan that TuneD published: IRQs, kernel threads, workqueues,
huge pages and services. Enact the workloads file, and name the units that must restart. With no
plan, put back what was changed. epyc-tune.service runs this with --unattended."""

import argparse

from tuned_epyc.bridge import waiting
from tuned_epyc.cli import outcomes
from tuned_epyc.host import systemd
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler import life_cycle

EXAMPLE = "epyc-tune apply --dry-run"

_TUNED_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="print the changes, and make none")
    mode.add_argument("--after-tuned", action="store_true", help="if TuneD is starting or stopping, wait for it first")
    mode.add_argument(
        "--unattended",
        action="store_true",
        help="enact no edit of the workloads file, except at a boot or an activation",
    )
    mode.add_argument("--bls-entries", action="store_true", help="for grub2-mkconfig: only mend GRUB's BLS entries")
    mode.add_argument("--hand-over", action="store_true", help="for TuneD: put values back before another profile")
    mode.add_argument("--threads-of", metavar="UNIT", help="only place the threads, without waiting for the keeper")


def run(args: argparse.Namespace) -> int:
    host = Host()
    if args.dry_run:
        return outcomes.show(life_cycle.dry_run(host))
    outcomes.require_root(host, "apply")
    if args.threads_of is not None:
        return outcomes.show(life_cycle.pin_threads(host, args.threads_of))
    if args.bls_entries:
        return outcomes.show(life_cycle.mend_bls_entries(host))
    if args.hand_over:
        return outcomes.show(life_cycle.hand_over(host))
    if args.after_tuned:
        waiting.for_jobs(host, [systemd.TUNED], _TUNED_SECONDS)
    return outcomes.show(life_cycle.apply(host, args.unattended))
