"""What is wrong with the place of a guest that `vm --apply` has adopted."""

from typing import Iterator, List, Sequence

from tuned_epyc.cpulist import union
from tuned_epyc.hypervisors.domain import Domain, HypervisorName
from tuned_epyc.hypervisors.wishes import Mode
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.message import Name, counted, say
from tuned_epyc.owners import guests, table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads.model import Placed


def overlaps(plan: Plan, workloads: Sequence[Placed], judged: Sequence[Domain], defined: Sequence[Domain]) -> List[str]:
    """A line for each owner with which one of the `judged` guests shares a core, as it runs or at its next start."""
    topology = plan.topology
    pinned = [each for each in defined if each.is_pinned(topology)]
    held = [(each, topology.whole_cores(guests.claimed_cpus(topology, each)) - plan.reserved) for each in pinned]
    fixed = [(say("the host"), plan.reserved)]
    fixed += [(say("the workload {}", Name(owner.name)), owner.held) for owner in table.of_workloads(workloads)]
    found = []
    for domain in (each for each in judged if each.is_pinned(topology)):
        name, cpus, is_shared = Name(domain.name), domain.cpus, domain.wishes.is_shared
        rivals = ((other, theirs) for other, theirs in held if other.name != name and not theirs.isdisjoint(cpus))
        users = [(Name(other.name), theirs) for other, theirs in rivals if not (is_shared and other.wishes.is_shared)]
        found += [say("{} shares CPUs {} with {}", name, cpus & own, who) for who, own in fixed + users if cpus & own]
    return list(dict.fromkeys(found))


def misfits(topology: Topology, domain: Domain) -> Iterator[str]:
    """How a pinned guest's place falls short, apart from its neighbours."""
    cpus, zones = domain.cpus, zones_of(topology)
    # Proxmox has one list of CPUs for all vCPUs and cells.
    has_pins = domain.hypervisor == HypervisorName.LIBVIRT
    if cpus - topology.online:
        yield say("it is pinned to CPUs {}, which are offline or missing", cpus - topology.online)
    elif len(cpus) < len(domain.allowed):
        yield say("its {} share {}", counted(len(domain.allowed), "vCPU"), counted(len(cpus), "CPU"))
    elif has_pins and domain.wishes.mode == Mode.PINNED and max(map(len, domain.allowed)) > 1:
        yield say("its vCPUs move over CPUs {}, and have no CPU each", cpus)
    bound = union(bank.nodes for bank in domain.banks)
    cells = [(domain.cpus_of(bank), bank.nodes) for bank in domain.banks] if has_pins else [(cpus, bound)]
    for own, nodes in cells:
        far = frozenset(zone.id for zone in zones if zone.cpus & own) - nodes
        if nodes and far:
            yield say("it has vCPUs on node {}, and their memory on node {}", far, nodes)
