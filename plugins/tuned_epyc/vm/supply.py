"""Builds the pool: the host's cores and memory, less what the defined guests use."""

from typing import Mapping, NamedTuple, Optional, Sequence

from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import guests, table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import memory, pool
from tuned_epyc.vm.pool import Pool


class Others(NamedTuple):
    """Whatever holds cores and huge pages beside the defined guests."""

    owners: Sequence[Owner] = ()
    pages: Mapping[int, int] = {}  # The workloads' huge pages on each node.


NOBODY = Others()


def pool_for(
    plan: Plan,
    defined: Sequence[Domain],
    live: Optional[Host],
    retuned: Optional[Domain] = None,
    beside: Others = NOBODY,
) -> Pool:
    """`live` is the running host, or None with --topology. Its free huge pages are used in place of the plan's count.

    The cores and memory of `retuned`, the guest that is being placed again, count as free.
    """
    defined = [memory.with_page_size(plan, live, domain) for domain in defined]
    own = [domain for domain in defined if retuned and domain.name == retuned.name]
    others = [domain for domain in defined if domain not in own]
    everyone = guests.added(plan, beside.owners, others)
    owners = [o for o in everyone if not (retuned and guests.is_guest(plan.topology, o, [retuned, *own]))]
    found = pool.make(plan, memory.free(plan, live, beside.pages, own, others), table.held(owners))
    shared = [d for d in memory.distinct(others) if d.wishes.is_shared and is_pinned(plan.topology, d)]
    names = {domain.name for domain in shared}
    private = table.held(owner for owner in owners if not (owner.is_defined and owner.name in names))
    return found._replace(
        sharers=tuple((domain.cpus, len(domain.allowed)) for domain in shared),
        shareable=table.held(owners) - private - plan.reserved,
    )


def is_pinned(topology: Topology, domain: Domain) -> bool:
    """A vCPU that may use every CPU counts as unpinned, because that is how `virsh vcpupin` undoes a pin.
    A shared guest may have been given every CPU on purpose."""
    return all(cpus and (domain.wishes.is_shared or not cpus >= topology.online) for cpus in domain.allowed)
