"""Builds the pool: the host's cores and memory, less what the defined guests use."""

import re
from typing import Counter, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning import hugepages
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns.hugepages import path_of
from tuned_epyc.vm import pool
from tuned_epyc.vm.domain import Domain
from tuned_epyc.vm.pool import UNKNOWN_BYTES, Pool

HOST_PERCENT = 5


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
    default = _default_page(plan, live)
    defined = [domain._replace(page_bytes=default) if domain.default_pages else domain for domain in defined]
    present = (default if retuned.default_pages else retuned.page_bytes) if retuned else None
    page = plan.hugepages.page_bytes if plan.hugepages else present
    own = [domain for domain in defined if retuned and domain.name == retuned.name]
    others = [domain for domain in defined if domain not in own]
    if page and live:
        free = _free_pages(plan.topology, live, page, own, others)
    elif plan.hugepages:
        reserved = {node: count * plan.hugepages.page_bytes for node, count in plan.hugepages.pages}
        used = memory_by_node(plan.topology, (d for d in distinct(others) if d.page_bytes == page))
        free = {zone.id: reserved.get(zone.id, 0) - used[zone.id] for zone in zones_of(plan.topology)}
    else:
        free = _ordinary_memory(plan.topology, live, others)
    size = hugepages.SIZES[plan.settings.hugepage_size]
    for node, count in beside.pages.items():
        if live and page == size:  # The kernel counts the pages of a stopped workload as free.
            guests = memory_by_node(plan.topology, (d for d in distinct(others) if d.page_bytes == page))[node]
            free[node] = min(free[node], _pages_bytes(live, node, size, "nr_hugepages") - count * size - guests)
        elif not live and not plan.hugepages:
            free[node] -= count * size
    owners = with_defined(plan, beside.owners, others)
    taken = table.held(o for o in owners if not (retuned and _is_guest(plan.topology, o, [retuned, *own])))
    return pool.make(plan, page, free, taken)


def with_defined(plan: Plan, owners: Sequence[Owner], defined: Sequence[Domain]) -> List[Owner]:
    """Adds the pinned guests to the owners. Each takes the place of its own threads, if /proc has shown them."""
    found = list(owners)
    for name in dict.fromkeys(domain.name for domain in defined):
        versions = [domain for domain in defined if domain.name == name]
        seen = [owner for owner in found if _is_guest(plan.topology, owner, versions)]
        claimed = union(_claimed_cpus(plan.topology, domain) for domain in versions) | table.held(seen)
        vcpus = union(cpus for domain in versions for cpus in domain.allowed if not cpus >= plan.topology.online)
        guest = table.on_cpus(plan, name, table.GUEST, claimed - plan.reserved)
        threads = tuple(thread for owner in seen for thread in owner.threads)
        found = [owner for owner in found if owner not in seen]
        found += [guest._replace(cpus=vcpus or guest.cpus, threads=threads, is_defined=True)] if claimed else []
    return found


def _is_guest(topology: Topology, owner: Owner, versions: Sequence[Domain]) -> bool:
    """Whether /proc has shown this guest's threads as that owner. libvirt alters a name for its scope, and makes no
    scope without machined, so a running guest is also known by its CPUs."""
    if owner.is_defined or owner.kind not in (table.GUEST, table.TASK):
        return False
    running = union(_claimed_cpus(topology, domain) | domain.emulator for domain in versions if domain.running)
    return (owner.kind == table.GUEST and owner.name == versions[0].name) or owner.cpus <= running


def _default_page(plan: Plan, live: Optional[Host]) -> int:
    """libvirt gives a bare <hugepages/> the kernel's default size."""
    found = re.search(r"Hugepagesize: *([0-9]+) kB", live.get("/proc/meminfo") or "") if live else None
    return int(found.group(1)) * units.KIB if found else hugepages.SIZES[plan.settings.hugepage_size]


def is_pinned(topology: Topology, domain: Domain) -> bool:
    """A vCPU that may use every CPU counts as unpinned, because that is how `virsh vcpupin` undoes a pin."""
    return all(cpus and not cpus >= topology.online for cpus in domain.allowed)


def _claimed_cpus(topology: Topology, domain: Domain) -> CpuSet:
    """The CPUs of the pinned vCPUs. The emulator's CPUs count too, but only if they all lie in one CCX."""
    vcpus = union(cpus for cpus in domain.allowed if not cpus >= topology.online)
    return vcpus | domain.emulator if len(topology.ccxs_in(domain.emulator)) == 1 else vcpus


def distinct(domains: Iterable[Domain]) -> List[Domain]:
    """Keeps the first entry of each guest, so that a guest with a live and a saved configuration counts once."""
    return list({domain.name: domain for domain in reversed(list(domains))}.values())


def memory_by_node(topology: Topology, domains: Iterable[Domain]) -> Counter[int]:
    """Unbound memory counts against the nodes of the guest's pinned vCPUs, where the kernel mostly allocates it."""
    zones = zones_of(topology)
    used: Counter[int] = Counter()
    for domain in domains:
        for bank in domain.banks:
            cpus = union(domain.allowed[vcpu] for vcpu in bank.vcpus)
            nodes = bank.nodes or [zone.id for zone in zones if zone.cpus & cpus]
            used.update({node: bank.memory // len(nodes) for node in nodes})
    return used


def _pages_bytes(live: Host, node: int, page: int, name: str) -> int:
    return int(live.get(path_of(node, page, name)) or 0) * page


def _free_pages(topology: Topology, live: Host, page: int, own: List[Domain], others: List[Domain]) -> Dict[int, int]:
    """The kernel's free huge pages, less the pages that shut-off guests will need, plus the retuned guest's own."""
    wanted = memory_by_node(topology, (d for d in distinct(others) if d.page_bytes == page and not d.running))
    released = memory_by_node(topology, (d for d in distinct(own) if d.page_bytes == page and d.running))
    nodes = [zone.id for zone in zones_of(topology)]
    return {node: _pages_bytes(live, node, page, "free_hugepages") - wanted[node] + released[node] for node in nodes}


def _ordinary_memory(topology: Topology, live: Optional[Host], others: List[Domain]) -> Dict[int, int]:
    used = memory_by_node(topology, (domain for domain in distinct(others) if not (live and domain.page_bytes)))
    free = {}
    for zone in zones_of(topology):
        huge = sum(_pages_bytes(live, zone.id, p, "nr_hugepages") for p in hugepages.SIZES.values()) if live else 0
        total = UNKNOWN_BYTES if zone.node.memory is None else zone.node.memory * (100 - HOST_PERCENT) // 100
        free[zone.id] = total - huge - used[zone.id]
    return free
