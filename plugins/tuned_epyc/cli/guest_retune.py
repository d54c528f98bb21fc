"""Plans the retune or the defragmenting of guests that exist, from the options of `vm`."""

import argparse
import contextlib
from typing import Dict, Iterator, List, NamedTuple, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cli import guest_inventory, guest_output
from tuned_epyc.cli.guest_inventory import Inventory
from tuned_epyc.errors import NO_WARNINGS, UserError, Warnings, quoted
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain, number
from tuned_epyc.owners import guests as defined_owners
from tuned_epyc.vm import changes, defragment, guest, guest_warnings, intent, memory, packing, request, retuning
from tuned_epyc.vm.changes import Change, Source
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Result
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.pool import Pool, pool_for
from tuned_epyc.vm.request import Request


class Planned(NamedTuple):
    result: Result
    changes: List[Change]  # In the order in which to make them. Empty if the output is another hypervisor's.
    warnings: Warnings
    summary: str = ""


class _Subjects(NamedTuple):
    """The guests that may change. `olds` and `running` have the size of their huge pages."""

    sources: Dict[str, Source]
    olds: List[Domain]
    running: Dict[str, Domain]


class GuestError(UserError):
    """One guest cannot be retuned, though the others might."""

    def __init__(self, name: str, error: UserError) -> None:
        super().__init__(
            error.problem if repr(name) in error.problem else f"{quoted(name)}: {error.problem}", error.fix
        )
        self.name = name


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise GuestError(name, error) from None


def plan(args: argparse.Namespace, inventory: Inventory, sources: Sequence[Source]) -> Planned:
    def sized(domain: Domain) -> Domain:
        return memory.with_page_size(inventory.plan, inventory.live, domain)

    olds = [sized(source.domain) for source in sources]
    running = {source.domain.name: sized(source.running) for source in sources if source.running}
    step = _defragmented if args.defragment else _with_shapes_kept if args.keep_shape else _reshaped
    planned = step(args, inventory, _Subjects({source.domain.name: source for source in sources}, olds, running))
    hypervisor = hypervisors.named(olds[0].hypervisor if planned.changes else args.format)
    about_host = guest_warnings.about_host(planned.result, hypervisor, inventory.live, step is _reshaped)
    sharing = inventory.about_sharing((each.name, each.cpus) for each in planned.result.guests)
    return planned._replace(warnings=Warnings(sharing, planned.warnings, about_host))


def _result(inventory: Inventory, guests: List[Guest], olds: Sequence[Domain]) -> Result:
    plan, names = inventory.plan, {each.name for each in guests}
    own = [each for each in [*olds, *inventory.defined] if each.name in names]
    rest = [each for each in inventory.defined if each.name not in names]
    rest += [old for old in olds if old.name not in names and all(old.name != each.name for each in rest)]
    owners = defined_owners.added(plan, defined_owners.without(plan.topology, inventory.others.owners, own), rest)
    return Result(plan, guests, rest, owners)


def _reshaped(args: argparse.Namespace, inventory: Inventory, subjects: _Subjects) -> Planned:
    sources, olds, running = subjects
    plan, own = inventory.plan, olds[0].hypervisor
    is_in_place = args.format == own or (args.format in guest_output.REPORTS and not args.domain)
    asked = [_request(args, inventory, old, is_in_place) for old in olds]
    pool, guests = inventory.fit(olds, lambda pool: retuning.reshaped(pool, olds, running, asked))
    result = _result(inventory, guests, olds)
    guest_output.check_sev(args, result)
    warnings = Warnings(
        guest_warnings.about_retune(plan, olds, guests, bool(inventory.live)),
        guest_warnings.about_guests(pool, asked, guests),
    )
    if not is_in_place:
        return Planned(result, [], warnings)
    result, made = result._replace(originals={name: source.text for name, source in sources.items()}), []
    launches, guessed = guest_output.launches(args, result, hypervisors.named(own))
    for each in guests:
        with about(each.name):
            (text,) = hypervisors.named(own).documents(result._replace(guests=[each], launches=launches))
            made.append(changes.change_to(plan.topology, sources[each.name], text))
    return Planned(result, changes.in_safe_order(made), Warnings(warnings, guessed))


def _request(args: argparse.Namespace, inventory: Inventory, old: Domain, is_in_place: bool) -> Request:
    topology = inventory.plan.topology
    vcpus = len(old.allowed) if args.vcpus is None else number(args.vcpus, "--vcpus")
    size = old.memory if args.memory is None else request.memory(args.memory)
    wishes = guest_inventory.wished(args, intent.defaults(inventory.plan, old, is_in_place))
    with about(old.name):
        request.check_name(old.name)
        return intent.settled(
            topology, Request(old.name, vcpus, size, devices.known(topology, old.devices), wishes), old
        )


def _with_shapes_kept(args: argparse.Namespace, inventory: Inventory, subjects: _Subjects) -> Planned:
    sources, olds, running = subjects
    topology = inventory.plan.topology
    asked = [old._replace(wishes=guest_inventory.wished(args, old.wishes)) for old in olds]
    for each in asked:
        with about(each.name):
            intent.check_kept(topology, each)
    _, moved = inventory.fit(olds, lambda pool: retuning.with_shapes_kept(pool, asked, running))
    made = _moves(inventory, sources, moved)
    # A hypervisor may be unable to bind a guest's memory without changing its shape.
    written = [new._replace(banks=change.domain.banks) for new, change in zip(moved, made)]
    result = _result(inventory, [guest.of_domain(topology, each) for each in written], olds)
    return Planned(result, changes.in_safe_order(made), guest_warnings.about_kept_shape(topology, olds, written))


def _moves(inventory: Inventory, sources: Dict[str, Source], moved: Sequence[Domain]) -> List[Change]:
    topology, made = inventory.plan.topology, []
    for each in moved:
        with about(each.name):
            text = hypervisors.named(each.hypervisor).moved(sources[each.name].text, each, topology)
            made.append(changes.change_to(topology, sources[each.name], text))
    return made


def _defragmented(args: argparse.Namespace, inventory: Inventory, subjects: _Subjects) -> Planned:
    sources, olds, running = subjects
    plan, live, defined, others = inventory
    pool = pool_for(plan, defined, live, olds, others)
    if args.vcpus is None:
        moves = defragment.freeing_ccxs(pool, olds, running)
        counts = f"{_free_ccxs(moves.before)} -> {_free_ccxs(moves.after)}"
        summary = f"Whole CCXs that are free: {counts}." if moves.guests else "No few moves free a whole CCX."
    else:
        wanted = _newcomer(args, inventory)
        moves = defragment.making_room(pool, olds, running, wanted)
        summary = _room(moves.after, wanted) + ("." if moves.guests else ", and no few moves give it a better place.")
    result = _result(inventory, [guest.of_domain(plan.topology, each) for each in moves.guests], olds)
    return Planned(result, _moves(inventory, sources, moves.guests), NO_WARNINGS, summary)


def _free_ccxs(pool: Pool) -> int:
    free = pool.free_cpus
    return sum(ccx <= free for ccx in pool.topology.ccxs)


def _newcomer(args: argparse.Namespace, inventory: Inventory) -> Request:
    topology, wishes = inventory.plan.topology, guest_inventory.wished(args, intent.defaults(inventory.plan))
    if wishes.is_shared:
        raise UserError("--defragment makes room only for a guest with cores of its own", "Leave out --mode shared.")
    size = 1 if args.memory is None else request.memory(args.memory)  # One byte fits in any node.
    passed = tuple(devices.require(topology, device) for device in args.device or ())
    return intent.settled(topology, Request(args.name or "new", number(args.vcpus, "--vcpus"), size, passed, wishes))


def _room(pool: Pool, wanted: Request) -> str:
    (claim,) = packing.pack(pool, [wanted])
    ccxs = units.count(len(pool.topology.ccxs_in(claim.cpus)), "CCX")
    return f"A guest of {units.count(wanted.vcpus, 'vCPU')} fits in {ccxs}, on CPUs {cpulist.to_text(claim.cpus)}"
