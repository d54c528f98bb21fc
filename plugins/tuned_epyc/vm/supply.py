"""Builds the pool: the host's cores and memory, less what the defined guests use."""

from typing import List, Mapping, NamedTuple, Optional, Sequence

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Kind, Owner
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
    everyone = with_defined(plan, beside.owners, others)
    owners = [o for o in everyone if not (retuned and _is_guest(plan.topology, o, [retuned, *own]))]
    found = pool.make(plan, memory.free(plan, live, beside.pages, own, others), table.held(owners))
    shared = [d for d in memory.distinct(others) if d.wishes.is_shared and is_pinned(plan.topology, d)]
    names = {domain.name for domain in shared}
    private = table.held(owner for owner in owners if not (owner.is_defined and owner.name in names))
    return found._replace(
        sharers=tuple((domain.cpus, len(domain.allowed)) for domain in shared),
        shareable=table.held(owners) - private - plan.reserved,
    )


def with_defined(plan: Plan, owners: Sequence[Owner], defined: Sequence[Domain]) -> List[Owner]:
    """Adds the pinned guests to the owners. Each takes the place of its own threads, if /proc has shown them."""
    found = list(owners)
    for name in dict.fromkeys(domain.name for domain in defined):
        versions = [domain for domain in defined if domain.name == name]
        seen = [owner for owner in found if _is_guest(plan.topology, owner, versions)]
        claimed = union(_claimed_cpus(plan.topology, domain) for domain in versions) | table.held(seen)
        vcpus = union(cpus for domain in versions for cpus in domain.allowed if not cpus >= plan.topology.online)
        guest = table.on_cpus(plan, name, Kind.GUEST, claimed - plan.reserved)
        threads = tuple(thread for owner in seen for thread in owner.threads)
        found = [owner for owner in found if owner not in seen]
        found += [guest._replace(cpus=vcpus or guest.cpus, threads=threads, is_defined=True)] if claimed else []
    return found


def _is_guest(topology: Topology, owner: Owner, versions: Sequence[Domain]) -> bool:
    """Whether /proc has shown this guest's threads as that owner. libvirt alters a name for its scope, and makes no
    scope without machined, so a running guest is also known by its CPUs."""
    if owner.is_defined or owner.kind not in (Kind.GUEST, Kind.TASK):
        return False
    running = union(_claimed_cpus(topology, domain) | domain.emulator for domain in versions if domain.running)
    return (owner.kind == Kind.GUEST and owner.name == versions[0].name) or owner.cpus <= running


def is_pinned(topology: Topology, domain: Domain) -> bool:
    """A vCPU that may use every CPU counts as unpinned, because that is how `virsh vcpupin` undoes a pin.
    A shared guest may have been given every CPU on purpose."""
    return all(cpus and (domain.wishes.is_shared or not cpus >= topology.online) for cpus in domain.allowed)


def _claimed_cpus(topology: Topology, domain: Domain) -> CpuSet:
    """The CPUs of the pinned vCPUs, or their whole CCXs. The emulator's CPUs count if they all lie in one CCX."""
    vcpus = union(cpus for cpus in domain.allowed if domain.wishes.is_shared or not cpus >= topology.online)
    if domain.wishes.exclusive_l3:
        vcpus = topology.whole_ccxs(vcpus)
    return vcpus | domain.emulator if len(topology.ccxs_in(domain.emulator)) == 1 else vcpus
