"""Adds the guests that a hypervisor defines to the owners, whether they are running or shut off."""

from typing import Dict, List, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import NO_WARNINGS, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import stored
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Kind, Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed


def and_others(
    host: Host, plan: Plan, workloads: Sequence[Placed], given: Sequence[Domain] = ()
) -> Tuple[List[Owner], Warnings]:
    """Every owner of this host. `given` holds further guests, from files that the user has named."""
    defined, warnings = stored.guests(host, plan.topology) if plan.isolated else ([], NO_WARNINGS)
    return added(plan, table.live(host, plan, workloads), [*given, *defined]), warnings


def added(plan: Plan, owners: Sequence[Owner], defined: Sequence[Domain]) -> List[Owner]:
    """Adds the pinned guests to the owners. Each takes the place of its own threads, if /proc has shown them."""
    rest, found = list(owners), []
    for name, versions in by_name(defined).items():
        seen = [owner for owner in rest if is_guest(plan.topology, owner, versions)]
        claimed = union(claimed_cpus(plan.topology, domain) for domain in versions) | table.held(seen)
        vcpus = union(_pinned_cpus(plan.topology, domain) for domain in versions)
        guest = table.on_cpus(plan, name, Kind.GUEST, claimed - plan.reserved)
        threads = tuple(thread for owner in seen for thread in owner.threads)
        rest = [owner for owner in rest if owner not in seen]
        found += [guest._replace(cpus=vcpus or guest.cpus, threads=threads, is_defined=True)] if claimed else []
    return rest + found


def without(topology: Topology, owners: Sequence[Owner], defined: Sequence[Domain]) -> List[Owner]:
    """The owners, less those that are only the threads of these guests."""
    guests = by_name(defined).values()
    return [owner for owner in owners if not any(is_guest(topology, owner, versions) for versions in guests)]


def by_name(defined: Sequence[Domain]) -> Dict[str, List[Domain]]:
    """A running guest has a second version if its next start will differ."""
    found: Dict[str, List[Domain]] = {}
    for domain in defined:
        found.setdefault(domain.name, []).append(domain)
    return found


def is_guest(topology: Topology, owner: Owner, versions: Sequence[Domain]) -> bool:
    """Whether /proc has shown this guest's threads as that owner. libvirt alters a name for its scope, and makes no
    scope without machined, so a running guest is also known by its CPUs."""
    if owner.is_defined or owner.kind not in (Kind.GUEST, Kind.TASK):
        return False
    if owner.kind == Kind.GUEST and owner.name == versions[0].name:
        return True
    return any(_may_run_on(topology, domain, owner.cpus) for domain in versions if domain.running)


def _may_run_on(topology: Topology, domain: Domain, cpus: CpuSet) -> bool:
    is_near = any(not cpus.isdisjoint(own) for own in (*domain.allowed, domain.emulator))
    return is_near and cpus <= claimed_cpus(topology, domain) | domain.emulator


def _pinned_cpus(topology: Topology, domain: Domain) -> CpuSet:
    online = topology.online
    return union(cpus for cpus in domain.allowed if domain.wishes.is_shared or not cpus >= online)


def claimed_cpus(topology: Topology, domain: Domain) -> CpuSet:
    """The CPUs of the pinned vCPUs, or their whole CCXs. The emulator's CPUs count if they all lie in one CCX."""
    vcpus = _pinned_cpus(topology, domain)
    if domain.wishes.exclusive_l3:
        vcpus = topology.whole_ccxs(vcpus)
    return vcpus | domain.emulator if len(topology.ccxs_in(domain.emulator)) == 1 else vcpus
