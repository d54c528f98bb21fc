"""The host's memory, by page size and node: how much there is, and how much the defined guests leave."""

import math
import re
from typing import Container, Counter, Dict, FrozenSet, Iterable, Mapping, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Bank, Domain
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.planning import hugepages
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns.hugepages import path_of

HOST_PERCENT = 5
UNKNOWN_BYTES = 1 << 80  # Stands for a node of unknown size, and is large enough for any guest.

Accounts = Dict[Optional[int], Dict[int, int]]  # Bytes, by the size of huge page (None for ordinary memory) and node.
Need = Counter[Tuple[Optional[int], int]]  # The same, with the size and the node as one key.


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


def nodes_of(topology: Topology, domain: Domain, bank: Bank) -> FrozenSet[int]:
    """Unbound memory counts against the nodes of the guest's pinned vCPUs, where the kernel mostly allocates it."""
    cpus = domain.cpus_of(bank)
    return bank.nodes or frozenset(zone.id for zone in zones_of(topology) if not zone.cpus.isdisjoint(cpus))


def need(topology: Topology, known: Container[Optional[int]], domain: Domain) -> Need:
    found: Need = Counter()
    for bank in domain.banks:
        nodes = nodes_of(topology, domain, bank)
        found.update({(account(known, domain.page_bytes), node): bank.memory // len(nodes) for node in nodes})
    return found


def needs(topology: Topology, known: Container[Optional[int]], domains: Iterable[Domain]) -> Dict[str, Need]:
    """By name. A running guest whose next start takes other memory needs the larger amount of each kind."""
    found: Dict[str, Need] = {}
    for domain in domains:
        found[domain.name] = found.get(domain.name, Counter()) | need(topology, known, domain)
    return found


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
    """What is left for new guests. `own` are the guests that are retuned, whose memory counts as free."""
    topology, found = plan.topology, capacity(plan, live, kept_pages)
    groups = others, [domain for domain in others if domain.running], [domain for domain in own if domain.running]
    used, running, released = (sum(needs(topology, found, group).values(), Counter()) for group in groups)
    for page, left in found.items():
        for zone in zones_of(topology):
            key, for_host = (page, zone.id), 0 if page else math.ceil((zone.node.memory or 0) * HOST_PERCENT / 100)
            left[zone.id] -= used[key] + for_host
            if live and page:
                # Other programs use huge pages too. But the kernel counts the pages of a stopped workload as free.
                now = _pages_bytes(live, zone.id, page, "free_hugepages") - used[key] + running[key] + released[key]
                left[zone.id] = min(now, left[zone.id]) if zone.id in kept_pages else now
    return found


def _pages_bytes(live: Host, node: int, page: int, name: str) -> int:
    return int(live.get(path_of(node, page, name)) or 0) * page
