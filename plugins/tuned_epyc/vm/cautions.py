"""What a user should know about a placement before using it."""

from typing import Iterator, List, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import quoted
from tuned_epyc.machine.model import Topology
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import supply
from tuned_epyc.vm.domain import Domain
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.request import Request

_MOST_NAMES = 4


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(quoted, names[:_MOST_NAMES])) + more


def about_guests(topology: Topology, requests: Sequence[Request], guests: Sequence[Guest]) -> List[str]:
    """Lists each warning once, after the names of the guests that it applies to."""
    found = [(text, g.name) for request, g in zip(requests, guests) for text in _about_guest(topology, request, g)]
    texts = sorted({text for text, _ in found})
    return [f"{_names([name for said, name in found if said == text])}: {text}" for text in texts]


def _about_guest(topology: Topology, request: Request, guest: Guest) -> Iterator[str]:
    if guest.memory != request.memory:
        yield f"memory is rounded up to {units.exact_size(guest.memory)}, to give each cell equal, whole pages."
    if request.idles_threads(topology):
        most = topology.threads_per_core
        yield (
            f"vCPUs run on only {request.threads(topology)} of each core's {most} threads, because all of a guest's "
            f"cores must have the same number. Use a multiple of {most} vCPUs."
        )
    if len(topology.ccxs_in(guest.cpus)) < guest.shape.sockets * guest.shape.dies:
        yield _uneven_ccxs(request.vcpus, max(map(len, topology.ccxs)))
    if len({len(cell.vcpus) for cell in guest.cells}) > 1:
        yield "the guest's NUMA cells have equal memory but different numbers of vCPUs."
    if not guest.emulator:
        yield "no CPU is left for the emulator and I/O threads, so they will interrupt vCPUs. Set housekeeping."
    for device in guest.devices:
        if device.cpus.isdisjoint(guest.cpus):
            yield f"the node of the device {device.address} has no room, so the guest is on the nearest node with room."
    far = union(node.cpus & guest.cpus for node in topology.nodes if node.memory == 0)
    if far:
        yield f"CPUs {cpulist.to_text(far)} have no local memory, so they use the memory of the nearest node."


def _uneven_ccxs(vcpus: int, ccx_cpus: int) -> str:
    sizes = " or ".join(str(size) for size in range(ccx_cpus, vcpus + ccx_cpus, ccx_cpus)[-2:])
    fix = f"Use {sizes}" if vcpus % ccx_cpus else "Leave whole CCXs free for the guest"
    return f"{vcpus} vCPUs do not divide evenly over CCXs, so the guest sees more L3 caches than it has. {fix}."


def about_host(topology: Topology, others: Sequence[Domain]) -> Iterator[str]:
    if any(node.memory is None for node in topology.nodes):
        yield "The topology gives no memory sizes, so the guests' memory was not checked against the host's."
    yield from about_unpinned(topology, others)


def about_unpinned(topology: Topology, others: Sequence[Domain]) -> Iterator[str]:
    unpinned = sorted({domain.name for domain in others if not supply.is_pinned(topology, domain)})
    if unpinned:
        yield f"{_names(unpinned)}: not pinned, so their vCPUs may run on other guests' CPUs. Retune with --domain."


def about_assumed_pages(plan: Plan, retuned: Domain) -> Iterator[str]:
    """For --topology, where the kernel's default huge page size cannot be read."""
    if retuned.default_pages and not plan.hugepages:
        yield (
            f"{quoted(retuned.name)}: <hugepages/> names no size, so {plan.settings.hugepage_size} is assumed. "
            "If the host's huge pages have another size, give it with --set hugepage_size=SIZE."
        )


def about_active(active: Optional[Plan], guests: Sequence[Guest]) -> Iterator[str]:
    busy = union(guest.cpus & active.reserved for guest in guests) if active else None
    if active and busy:
        yield (
            f"The active profile, {active.profile}, keeps CPUs {cpulist.to_text(busy)} for the host. "
            "Apply the profile and settings that these guests were planned under."
        )


def about_emulators(guests: Sequence[Guest], owners: Sequence[Owner]) -> Iterator[str]:
    workloads = [owner for owner in owners if owner.kind == table.WORKLOAD]
    met = table.holding(workloads, union(guest.emulator for guest in guests))
    if met:
        yield f"The guests' emulator threads would run beside {met}. Plan them with the active profile's housekeeping."


def about_balancing(guests: Sequence[Guest], unbalanced: CpuSet, one_list: bool) -> Iterator[str]:
    """`unbalanced` holds the CPUs without load balancing. `one_list` is true if the format cannot pin each vCPU."""
    names = [g.name for g in guests if (one_list or g.floating) and len(g.pins) > 1 and g.cpus & unbalanced]
    if names:
        yield (
            f"{_names(names)}: with one affinity list and no load balancing, the vCPUs pile up on one CPU. "
            "Use epyc-kvm-host, or set load_balance = true."
        )


def about_format(name: str, topology: Topology, guests: Sequence[Guest]) -> Iterator[str]:
    if name == "proxmox" and any(len(guest.cells) > 1 for guest in guests):
        yield "Proxmox cannot pin a vCPU to the node that has its memory. Prefer guests that fit in one node."
    if name == "nova" and guests:
        yield "Nova picks CPUs itself, by node and not by CCX. To make each CCX a node, set L3 as NUMA in the firmware."
    if name == "xen" and any(len(cpulist.ranges(core)) > 1 for core in topology.cores):
        yield "The output has Linux's CPU numbers, but Xen may number siblings consecutively. Check with `xl info -n`."
