"""What a user should know about a placement before using it."""

from typing import Iterator, List, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import quoted
from tuned_epyc.machine.model import Topology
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
    """Each caution once, with the guests that it is about."""
    found = [(text, g.name) for request, g in zip(requests, guests) for text in _about_guest(topology, request, g)]
    texts = sorted({text for text, _ in found})
    return [f"{_names([name for said, name in found if said == text])}: {text}" for text in texts]


def _about_guest(topology: Topology, request: Request, guest: Guest) -> Iterator[str]:
    if guest.memory != request.memory:
        yield f"memory is rounded up to {units.exact_size(guest.memory)}, for equal cells of whole pages."
    if request.idles_threads(topology):
        most = topology.threads_per_core
        yield (
            f"vCPUs run on only {request.threads(topology)} of each core's {most} threads, since a guest's cores "
            f"must all be alike. A multiple of {most} vCPUs uses them all."
        )
    if len(topology.ccxs_in(guest.cpus)) < guest.shape.sockets * guest.shape.dies:
        size = units.count(guest.shape.cores * guest.shape.threads, "vCPU")
        yield f"the CCXs hold unequal shares, so the guest is told of an L3 for each {size}, though more share one."
    if len({len(cell.vcpus) for cell in guest.cells}) > 1:
        yield "the cells have equal memory but unequal counts of vCPUs."
    if not guest.emulator:
        yield "no CPU is left for the emulator and I/O threads, which will interrupt vCPUs. Set housekeeping."
    for device in guest.devices:
        if device.cpus.isdisjoint(guest.cpus):
            yield f"the node of the device {device.address} has no room, so the guest is on the nearest that has."
    far = union(node.cpus & guest.cpus for node in topology.nodes if node.memory == 0)
    if far:
        yield f"CPUs {cpulist.to_text(far)} have no local memory, and use that of the nearest node."


def about_host(topology: Topology, others: Sequence[Domain]) -> Iterator[str]:
    if any(node.memory is None for node in topology.nodes):
        yield "The topology does not give the size of memory, so the guests may not fit in it."
    unpinned = sorted({domain.name for domain in others if not supply.is_pinned(topology, domain)})
    if unpinned:
        yield f"{_names(unpinned)}: not pinned, and so free to run on the same CPUs. Retune with --domain."


def about_assumed_pages(plan: Plan, retuned: Domain) -> Iterator[str]:
    """For a host that cannot be asked."""
    if retuned.default_pages and not plan.hugepages:
        yield (
            f"{quoted(retuned.name)}: <hugepages/> names no size, and now gets {plan.settings.hugepage_size} pages. "
            "If the host's are of another size, give it with --set hugepage_size=SIZE."
        )


def about_active(active: Optional[Plan], guests: Sequence[Guest]) -> Iterator[str]:
    busy = union(guest.cpus & active.reserved for guest in guests) if active else None
    if active and busy:
        yield (
            f"The active profile, {active.profile}, keeps CPUs {cpulist.to_text(busy)} for the host. "
            "Apply the profile and settings that these guests were planned under."
        )


def about_balancing(guests: Sequence[Guest], unbalanced: CpuSet, one_list: bool) -> Iterator[str]:
    """`unbalanced` is the CPUs outside the scheduler's domains; `one_list` is for a format without vCPU pins."""
    names = [g.name for g in guests if (one_list or g.floating) and len(g.pins) > 1 and g.cpus & unbalanced]
    if names:
        yield (
            f"{_names(names)}: with one affinity list and no load balancing, the vCPUs pile up on one CPU. "
            "Use epyc-kvm-host, or set load_balance = true."
        )


def about_format(name: str, topology: Topology, guests: Sequence[Guest]) -> Iterator[str]:
    if name == "proxmox" and any(len(guest.cells) > 1 for guest in guests):
        yield "Proxmox cannot hold a vCPU to its cell's node. Guests that fit in one node do better."
    if name == "nova" and guests:
        yield "Nova picks each instance's CPUs itself, by node and not by CCX. L3 as NUMA in the firmware changes that."
    if name == "xen" and any(len(cpulist.ranges(core)) > 1 for core in topology.cores):
        yield "These are Linux's CPU numbers, and Xen may put siblings next to each other. Compare with `xl info -n`."
