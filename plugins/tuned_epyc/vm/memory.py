"""The host's memory, by page size and node: how much there is, and how much the defined guests leave."""

import math
import re
from typing import Container, Counter, Dict, Iterable, List, Mapping, Optional, Sequence

from tuned_epyc import units
from tuned_epyc.cpulist import union
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.planning import hugepages
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns.hugepages import path_of

HOST_PERCENT = 5
UNKNOWN_BYTES = 1 << 80  # Stands for a node of unknown size, and is large enough for any guest.

Accounts = Dict[Optional[int], Dict[int, int]]  # Bytes, by the size of huge page (None for ordinary memory) and node.


def account(known: Container[Optional[int]], page: Optional[int]) -> Optional[int]:
    """Huge pages of a size that is not counted apart come out of ordinary memory."""
    return page if page in known else None


def with_page_size(plan: Plan, live: Optional[Host], domain: Domain) -> Domain:
    """libvirt gives a bare <hugepages/> the kernel's default size."""
    if not domain.default_pages:
        return domain
    found = re.search(r"Hugepagesize: *([0-9]+) kB", live.get("/proc/meminfo") or "") if live else None
    size = int(found.group(1)) * units.KIB if found else hugepages.SIZES[plan.settings.hugepage_size]
    return domain._replace(page_bytes=size)


def distinct(domains: Iterable[Domain]) -> List[Domain]:
    """Keeps the first entry of each guest, so that a guest with a live and a saved configuration counts once."""
    return list({domain.name: domain for domain in reversed(list(domains))}.values())


def by_node(topology: Topology, domains: Iterable[Domain]) -> Counter[int]:
    """Unbound memory counts against the nodes of the guest's pinned vCPUs, where the kernel mostly allocates it."""
    zones = zones_of(topology)
    used: Counter[int] = Counter()
    for domain in domains:
        for bank in domain.banks:
            cpus = union(domain.allowed[vcpu] for vcpu in bank.vcpus)
            nodes = bank.nodes or [zone.id for zone in zones if zone.cpus & cpus]
            used.update({node: bank.memory // len(nodes) for node in nodes})
    return used


def users(accounts: Accounts, page: Optional[int], domains: Iterable[Domain]) -> List[Domain]:
    return [domain for domain in distinct(domains) if account(accounts, domain.page_bytes) == page]


def capacity(plan: Plan, live: Optional[Host], kept_pages: Mapping[int, int]) -> Accounts:
    """`live` is the running host, or None with --topology. `kept_pages` are the workloads' huge pages on each node.

    Where neither the kernel nor the settings tell of huge pages, they get no account, and count as ordinary memory.
    """
    size, planned = hugepages.SIZES[plan.settings.hugepage_size], dict(plan.hugepages.pages if plan.hugepages else ())
    sizes = list(hugepages.SIZES.values()) if live or plan.hugepages else []
    found: Accounts = {page: {} for page in (None, *sizes)}
    for zone in zones_of(plan.topology):
        kept = kept_pages.get(zone.id, 0) * size
        for page in sizes:
            found[page][zone.id] = _pages_bytes(live, zone.id, page, "nr_hugepages") if live else 0
        if sizes:
            found[size][zone.id] += -kept if live else planned.get(zone.id, 0) * size
        total = UNKNOWN_BYTES if zone.node.memory is None else zone.node.memory
        found[None][zone.id] = total - kept - sum(found[page][zone.id] for page in sizes)
    return found


def free(
    plan: Plan, live: Optional[Host], kept_pages: Mapping[int, int], own: Sequence[Domain], others: Sequence[Domain]
) -> Accounts:
    """What is left for new guests. `own` are the entries of a guest that is retuned, whose memory counts as free."""
    topology, found = plan.topology, capacity(plan, live, kept_pages)
    for page, left in found.items():
        guests = users(found, page, others)
        used, stopped = by_node(topology, guests), by_node(topology, (d for d in guests if not d.running))
        released = by_node(topology, (d for d in users(found, page, own) if d.running))
        for zone in zones_of(topology):
            for_host = 0 if page else math.ceil((zone.node.memory or 0) * HOST_PERCENT / 100)
            left[zone.id] -= used[zone.id] + for_host
            if live and page:
                # Other programs use huge pages too. But the kernel counts the pages of a stopped workload as free.
                now = _pages_bytes(live, zone.id, page, "free_hugepages") - stopped[zone.id] + released[zone.id]
                left[zone.id] = min(now, left[zone.id]) if zone.id in kept_pages else now
    return found


def _pages_bytes(live: Host, node: int, page: int, name: str) -> int:
    return int(live.get(path_of(node, page, name)) or 0) * page
