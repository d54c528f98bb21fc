"""The host on which `vm` places guests, everything that is on it already, and the wishes that the options state."""

import argparse
from typing import Callable, Iterable, List, NamedTuple, Optional, Sequence, Tuple, TypeVar

from tuned_epyc.bridge import published
from tuned_epyc.cli import ownership
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import stored, wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import Wishes
from tuned_epyc.owners import table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.pool import Others, Pool, pool_for
from tuned_epyc.workloads.model import pages_by_node

Placed = TypeVar("Placed")


class Inventory(NamedTuple):
    plan: Plan
    live: Optional[Host]  # None with --topology.
    defined: List[Domain]
    others: Others

    def fit(self, moving: Sequence[Domain], place: Callable[[Pool], Placed]) -> Tuple[Pool, Placed]:
        """Keeps off the cores of ordinary users' work, unless the guests then do not fit."""
        pool = pool_for(self.plan, self.defined, self.live, moving, self.others)
        try:
            return pool, place(pool)
        except UserError:
            if not any(owner.gives_way for owner in self.others.owners):
                raise
        return self._replace(others=self.others._replace(owners=table.firm(self.others.owners))).fit(moving, place)

    def about_sharing(self, guests: Iterable[Tuple[str, CpuSet]]) -> Warnings:
        return Warnings(*(table.about_sharing(self.others.owners, cpus, name) for name, cpus in guests))


def take(args: argparse.Namespace, plan: Plan, moving: Sequence[Domain] = ()) -> Tuple[Inventory, Warnings]:
    """The workloads are where the next boot will have them. Until then, their live threads hold cores too."""
    live = Host() if args.topology is None else None
    known = ownership.existing(args, plan.topology) + (list(moving) if args.audit else [])
    if args.audit and not known and not live and args.connect is None:
        raise UserError("with --topology there are no guests to audit", "Name them with --existing or --connect.")
    involved = map(
        hypervisors.named, {args.format, *(each.hypervisor for each in [*known, *moving] if not each.is_container)}
    )
    asks_libvirt = live and not stored.is_proxmox_node(live) and all(h.shares_host_with_libvirt for h in involved)
    defined, unseen = ownership.with_hosts(args, known, plan.topology, live, bool(asks_libvirt))
    # The active plan decides where the workloads are, whatever profile and settings the guests are planned under.
    active = published.read_plan(live) if live else None
    # With --topology, the workloads do not make way for a guest that is being audited or moved.
    names = {each.name for each in moving}
    staying = [each for each in defined if not args.audit and each.name not in names]
    decision = ownership.decision(args, active if active and active.isolated else plan, staying)
    workloads = decision.placement.workloads
    others = Others(ownership.running(args, plan, workloads), pages_by_node(None, workloads))
    return Inventory(plan, live, defined, others), Warnings(plan.warnings, unseen, decision.about_refusal)


def wished(args: argparse.Namespace, usual: Wishes) -> Wishes:
    given = {key: getattr(args, key.replace("-", "_")) for key in wishes.KEYS}
    return wishes.parse({key: text for key, text in given.items() if text is not None}, usual)
