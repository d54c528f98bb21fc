"""Turns the options of `epyc-tune vm` into placed guests: new ones, or the one that is retuned."""

import argparse
import functools
from typing import Callable, Dict, List, Optional, Tuple

from tuned_epyc.cli.vm_output import Result
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices, wishes
from tuned_epyc.hypervisors.domain import Domain, number
from tuned_epyc.owners import table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import cautions, cautions_intent, guest, intent, memory, packing, request, supply
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.pool import Claim, Pool
from tuned_epyc.vm.request import Order, Request
from tuned_epyc.vm.supply import Others

Source = Tuple[str, Domain]  # The text of the file that --domain names, and its guest.


def _wished(args: argparse.Namespace) -> Dict[str, str]:
    given = {key: getattr(args, key.replace("-", "_")) for key in wishes.KEYS}
    return {key: text for key, text in given.items() if text is not None}


def _orders(args: argparse.Namespace, plan: Plan) -> List[Order]:
    usual = wishes.parse(_wished(args), intent.defaults(plan))
    if args.vcpus is None:
        return [request.parse_order(text, usual) for text in args.guest or []]
    vcpus = number(args.vcpus, "--vcpus")
    copies = 1 if args.count is None else number(args.count, "--count")
    return [Order(vcpus, request.memory(args.memory), copies, args.name, tuple(args.device or ()), usual)]


def _fitted(
    pool_beside: Callable[[Others], Pool], pack: Callable[[Pool], List[Claim]], others: Others, warnings: List[str]
) -> Tuple[Pool, List[Guest]]:
    """Keeps off the cores of ordinary users' work, unless the guests then do not fit."""
    pool = pool_beside(others)
    try:
        claims = pack(pool)
    except UserError:
        if not any(owner.gives_way for owner in others.owners):
            raise
        pool = pool_beside(others._replace(owners=table.firm(others.owners)))
        claims = pack(pool)
        for claim in claims:
            warnings += table.about_sharing(others.owners, claim.cpus, claim.request.name)
    return pool, guest.from_claims(pool, claims)


def place(
    args: argparse.Namespace,
    plan: Plan,
    defined: List[Domain],
    others: Others,
    live: Optional[Host],
    warnings: List[str],
) -> Result:
    asked = request.expand(_orders(args, plan), plan.topology, (known.name for known in defined))
    requests = [intent.settled(plan.topology, each) for each in asked]
    pool_beside = functools.partial(supply.pool_for, plan, defined, live, None)
    pool, guests = _fitted(pool_beside, lambda free: packing.pack(free, requests), others, warnings)
    warnings += cautions.about_guests(pool, requests, guests)
    return Result(plan, guests, defined, None, others.owners)


def retune(
    args: argparse.Namespace,
    plan: Plan,
    defined: List[Domain],
    others: Others,
    live: Optional[Host],
    source: Source,
    warnings: List[str],
) -> Result:
    old = memory.with_page_size(plan, live, source[1])
    request.check_name(old.name)
    vcpus = len(old.allowed) if args.vcpus is None else number(args.vcpus, "--vcpus")
    size = old.memory if args.memory is None else request.memory(args.memory)
    passed = devices.known(plan.topology, old.devices)
    asked = Request(old.name, vcpus, size, passed, wishes.parse(_wished(args), intent.defaults(plan, old, args.format)))
    wanted = intent.settled(plan.topology, asked, old)
    pool_beside = functools.partial(supply.pool_for, plan, defined, live, old)
    pool, (placed,) = _fitted(pool_beside, lambda free: [packing.repack(free, wanted, old.cpus)], others, warnings)
    warnings += cautions.grouped(
        (old.name, text) for text in cautions_intent.about_retune(plan, old, placed, bool(live))
    )
    warnings += cautions.about_guests(pool, [wanted], [placed])
    rest = [owner for owner in supply.with_defined(plan, others.owners, defined) if owner.name != old.name]
    original = source[0] if args.format == old.hypervisor else None
    return Result(plan, [placed], [other for other in defined if other.name != old.name], original, rest)
