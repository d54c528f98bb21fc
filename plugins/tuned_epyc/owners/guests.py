"""Adds the guests that a hypervisor defines to the owners, whether they are running or shut off."""

from typing import List, Sequence, Tuple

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
    found = list(owners)
    for name in dict.fromkeys(domain.name for domain in defined):
        versions = [domain for domain in defined if domain.name == name]
        seen = [owner for owner in found if is_guest(plan.topology, owner, versions)]
        claimed = union(claimed_cpus(plan.topology, domain) for domain in versions) | table.held(seen)
        vcpus = union(cpus for domain in versions for cpus in domain.allowed if not cpus >= plan.topology.online)
        guest = table.on_cpus(plan, name, Kind.GUEST, claimed - plan.reserved)
        threads = tuple(thread for owner in seen for thread in owner.threads)
        found = [owner for owner in found if owner not in seen]
        found += [guest._replace(cpus=vcpus or guest.cpus, threads=threads, is_defined=True)] if claimed else []
    return found


def is_guest(topology: Topology, owner: Owner, versions: Sequence[Domain]) -> bool:
    """Whether /proc has shown this guest's threads as that owner. libvirt alters a name for its scope, and makes no
    scope without machined, so a running guest is also known by its CPUs."""
    if owner.is_defined or owner.kind not in (Kind.GUEST, Kind.TASK):
        return False
    running = union(claimed_cpus(topology, domain) | domain.emulator for domain in versions if domain.running)
    return (owner.kind == Kind.GUEST and owner.name == versions[0].name) or owner.cpus <= running


def claimed_cpus(topology: Topology, domain: Domain) -> CpuSet:
    """The CPUs of the pinned vCPUs, or their whole CCXs. The emulator's CPUs count if they all lie in one CCX."""
    vcpus = union(cpus for cpus in domain.allowed if domain.wishes.is_shared or not cpus >= topology.online)
    if domain.wishes.exclusive_l3:
        vcpus = topology.whole_ccxs(vcpus)
    return vcpus | domain.emulator if len(topology.ccxs_in(domain.emulator)) == 1 else vcpus
