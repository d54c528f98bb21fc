"""The forms of `vm` that change guests which exist: they show the changes, and make or undo them."""

import argparse
import contextlib
import sys
from typing import List, Optional, Sequence

from tuned_epyc.cli import guest_inventory, guest_output, guest_retune, guest_sources, options, outcomes
from tuned_epyc.cli.guest_retune import GuestError, Planned
from tuned_epyc.errors import EXIT_FAILED, EXIT_OK, UserError, Warnings, one_line, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.owners import adopted
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.render import terminal
from tuned_epyc.vm import changes, report
from tuned_epyc.vm.changes import Change, Source, When
from tuned_epyc.vm.life import applying, originals
from tuned_epyc.vm.life.manager import Manager
from tuned_epyc.vm.life.originals import Undoing


def run(args: argparse.Namespace, plan: Plan) -> int:
    has_host = args.topology is None or args.connect is not None
    if args.domain or (args.defragment and not has_host and not (args.defined or args.all or args.apply)):
        return _retune(args, plan, guest_sources.from_files(args, plan), None, [])
    if not has_host:
        raise UserError("with --topology, no guest is defined", "Name libvirt with --connect, or files with --domain.")
    host, changing = Host(), args.apply or args.undo
    with contextlib.ExitStack() as stack:
        if changing:
            outcomes.require_root(host, "vm --undo" if args.undo else "vm --apply")
            stack.enter_context(applying.locked(host))
        is_proxmox = args.connect is None and stored.is_proxmox_node(host)
        manager = stack.enter_context(guest_sources.opened(host, plan, args.connect, is_proxmox))
        sources, unread = guest_sources.from_hypervisor(args, manager)
        return _undo(args, manager, sources, unread) if args.undo else _retune(args, plan, sources, manager, unread)


def _retune(
    args: argparse.Namespace, plan: Plan, sources: List[Source], manager: Optional[Manager], refused: List[GuestError]
) -> int:
    if len(sources) > 1 and not args.defragment and (args.vcpus, args.memory) != (None, None):
        raise UserError("--vcpus and --memory resize one guest", "Name only that guest.")
    guest_output.choose_format(args, sources[0].domain.hypervisor)
    inventory, warnings = guest_inventory.take(args, plan, [source.domain for source in sources])
    if manager is None:
        # A file does not tell whether its guest runs. Moves that suit a running guest suit any.
        running = {each.name: each for each in inventory.defined if each.running}
        assumes = args.defragment and args.topology is not None
        sources = [s._replace(running=running.get(s.domain.name, s.domain if assumes else None)) for s in sources]
    planned = _without_refused(args, inventory, sources, refused)
    outcome = Outcome([], [], [])
    if manager and args.apply:
        outcome = applying.apply(manager, planned.changes)
        planned = planned._replace(summary="") if outcome.failures else planned
        _follow(args, manager, outcome)
    warnings = Warnings(warnings, planned.warnings, manager.warnings() if manager else None)
    options.warn(_show(args, planned, warnings, outcome.changes))
    return _status(outcome, refused)


def _without_refused(
    args: argparse.Namespace, inventory: guest_inventory.Inventory, sources: List[Source], refused: List[GuestError]
) -> Planned:
    """Of guests that were not named, one that cannot be changed stays where it is, and joins `refused`."""
    while True:
        try:
            return guest_retune.plan(args, inventory, sources)
        except GuestError as error:
            if args.defined or args.domain or (args.topology and not args.connect) or len(sources) == 1:
                raise
            refused.append(error)
            sources = [source for source in sources if source.domain.name != error.name]


def _follow(args: argparse.Namespace, manager: Manager, outcome: Outcome) -> None:
    """With --topology the guests are another machine's."""
    if args.topology is None:
        life_cycle.follow_guests(manager.host, outcome._replace(changes=[]))


def _show(args: argparse.Namespace, planned: Planned, warnings: Warnings, done: Sequence[str]) -> Warnings:
    result, made = planned.result, planned.changes
    if args.diff:
        for change in made:
            guest_output.show_diff(change, change.source.key if args.domain else change.domain.name)
    elif args.format not in guest_output.REPORTS and (made or args.defragment):
        warnings = Warnings(warnings, guest_output.deliver(args, [c.domain.name for c in made], [c.text for c in made]))
    elif args.format not in guest_output.REPORTS:
        return guest_output.show(args, result, warnings)
    else:
        fields = {"changes": report.changes_json(result.plan.topology, made, done)} if made or args.defragment else {}
        guest_output.show_report(args, result, warnings, fields)
    if args.format == "text" and (made or args.defragment):
        _print_changes(result.plan, made, done if args.apply else None)
        offers = not args.apply and args.topology is None and not args.domain and any(map(changes.is_due, made))
        for line in filter(None, [planned.summary, offers and "Nothing has been changed. To do it, add --apply."]):
            print(line)
    return warnings


def _print_changes(plan: Plan, made: Sequence[Change], done: Optional[Sequence[str]]) -> None:
    print("", *report.changes_text(plan.topology, made, done, terminal.wants_colour(sys.stdout)), sep="\n")


def _undo(args: argparse.Namespace, manager: Manager, sources: List[Source], unread: List[GuestError]) -> int:
    plan, own = manager.plan, [each for each in sources if each.domain.is_adopted or originals.read(manager, each)]
    names = {source.domain.name for source in own}
    untouched = [source.domain.name for source in sources if source.domain.name not in names]
    if args.defined and untouched:
        raise UserError(f"{quoted(untouched[0])} is not adopted", "--undo puts back only what --apply has changed.")
    others = [each for each in guest_inventory.take(args, plan)[0].defined if each.name not in names]
    steps = [_apart(plan, originals.undoing(manager, source), others) for source in own]
    outcome, made = applying.undo(manager, steps), [step.change for step in steps]
    _follow(args, manager, outcome)
    warnings = Warnings(*(step.warnings for step in steps))
    if args.format == "json":
        fields = {"changes": report.changes_json(plan.topology, made, outcome.changes), "warnings": list(warnings)}
        options.print_json({"schema_version": report.SCHEMA_VERSION, **fields})
    else:
        _print_changes(plan, made, outcome.changes)
    options.warn(warnings)
    return _status(outcome, unread)


def _apart(plan: Plan, step: Undoing, others: Sequence[Domain]) -> Undoing:
    """A running guest does not go back to cores that another guest has now."""
    lines = adopted.overlaps(plan, [], [step.change.domain], others)
    is_taken = any(each.is_pinned(plan.topology) and each.cpus & step.change.domain.cpus for each in others)
    change = step.change._replace(live=None, when=When.NEXT_START) if is_taken and lines else step.change
    return step._replace(
        change=change, warnings=Warnings(step.warnings, (f"From its next start, {line}." for line in lines))
    )


def _status(outcome: Outcome, refused: Sequence[GuestError]) -> int:
    failures = [*(f"left as it is: {one_line(error)}" for error in refused), *outcome.failures]
    outcomes.show_problems(outcome._replace(failures=failures))
    return EXIT_FAILED if failures else EXIT_OK
