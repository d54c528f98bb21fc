"""What a user should know about a placement before using it."""

from typing import Dict, Iterable, Iterator, List, Mapping, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import Warnings, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import DeviceKind, Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.message import listed
from tuned_epyc.owners import table
from tuned_epyc.owners.table import Owner
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm import sizes
from tuned_epyc.vm.formats import hypervisors
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.pool import Pool
from tuned_epyc.vm.request import Request

_MOST_NAMES = 4


def _names(names: Sequence[str]) -> str:
    return listed([quoted(name) for name in names], _MOST_NAMES)


def grouped(by_guest: Mapping[str, Iterable[str]]) -> Warnings:
    """Lists each warning once, after the names that it applies to."""
    names: Dict[str, List[str]] = {}
    for name, texts in by_guest.items():
        for text in Warnings(*texts):
            names.setdefault(text, []).append(name)
    return Warnings(f"{_names(names[text])}: {text}" for text in sorted(names))


def about_guests(pool: Pool, requests: Sequence[Request], guests: Sequence[Guest]) -> Warnings:
    """`pool` is as it was before these guests were placed."""
    topology, offers = pool.topology, {}
    sharers = [(g.cpus, len(g.pins)) for g in guests if g.wishes.is_shared]
    after = pool.only(topology.online - union(g.cpus for g in guests))._replace(sharers=(*pool.sharers, *sharers))
    found = {}
    for request, guest in zip(requests, guests):
        misfit, kind = _misfit(topology, guest), request._replace(name="")
        if misfit:
            if kind not in offers:
                offers[kind] = " or ".join(map(str, sizes.nearest_exact(pool, request, len(guest.cells))))
            misfit += f" Use {offers[kind]}." if offers[kind] else " Leave whole CCXs free for it."
        own = _about_guest(topology, request, guest)
        found[guest.name] = Warnings(own, _about_devices(topology, guest), _about_sharing(after, guest), misfit)
    return grouped(found)


def _misfit(topology: Topology, guest: Guest) -> str:
    shares, shape = [len(topology.cores_in(part)) for part in topology.ccxs_in(guest.cpus)], guest.shape
    start = f"{len(guest.pins)} vCPUs do not divide evenly over"
    if guest.wishes.is_shared:
        return ""
    if not guest.wishes.dies:
        return f"{start} CCXs." if len(set(shares)) > 1 else ""
    if len(set(shares)) > 1:
        seen = units.count(shape.sockets * shape.dies, "L3 cache")
        return f"{start} CCXs, so the guest sees {seen}, though it has {len(shares)}."
    sockets = sum(bool(socket & guest.cpus) for socket in topology.sockets)
    if shape.sockets < sockets:
        return f"{start} sockets, so the guest sees one, though it has {sockets}."
    largest = max(len(topology.cores_in(ccx)) for ccx in topology.ccxs if ccx & guest.cpus)
    if len(shares) > len(guest.cells) * -(-sum(shares) // (len(guest.cells) * largest)):
        return f"{start} fewer CCXs, so the guest takes {len(shares)}, with {shares[0]} cores in each."
    return ""


def _about_devices(topology: Topology, guest: Guest) -> Iterator[str]:
    for device in guest.devices:
        nodes = cpulist.to_text(node.id or 0 for node in topology.nodes_of(device.cpus))
        if device.kind == DeviceKind.VIRTUAL_FUNCTION:
            yield f"the topology lacks {device.address}, so it is taken for a virtual function on node {nodes}."
        if device.cpus.isdisjoint(guest.cpus):
            yield f"the node of the device {device.address} {_why_far(topology, guest)}."


def _why_far(topology: Topology, guest: Guest) -> str:
    if guest.wishes.node:
        return "is not among the guest's nodes"
    has_other = any(device.cpus & guest.cpus for device in guest.devices)
    if has_other and guest.wishes.is_shared:
        return "is not the guest's, since a shared guest stays in one node"
    if has_other and len(topology.cores_in(guest.cpus)) == len(guest.cells):
        return "is not among the guest's nodes, since the guest has too few cores for one in each"
    return "has no room, so the guest is far from it"


def _about_sharing(pool: Pool, guest: Guest) -> Iterator[str]:
    if not guest.wishes.is_shared:
        return
    load, ccxs = pool.load(guest.cpus), len(pool.topology.ccxs_in(guest.cpus))
    if round(load, 1) > 1:
        yield f"overcommitted, with {load:.1f} vCPUs for each CPU."
    if not any(pool.free):
        yield "no core is left for a pinned guest. To keep some, give shared guests --packing dense or --node."
    if ccxs > 1:
        yield f"no one CCX will do, so the vCPUs move over {ccxs} CCXs and see one L3. No pinned guest can go there."


def _about_guest(topology: Topology, request: Request, guest: Guest) -> Iterator[str]:
    if guest.memory != request.memory:
        yield f"memory is rounded up to {units.exact_size(guest.memory)}, to give each cell equal, whole pages."
    if request.idles_threads(topology):
        most = topology.threads_per_core
        yield (
            f"vCPUs run on only {request.threads(topology)} of each core's {most} threads, because all of a guest's "
            f"cores must have the same number. Use a multiple of {most} vCPUs."
        )
    if len({len(cell.vcpus) for cell in guest.cells}) > 1:
        yield "the guest's NUMA cells have equal memory but different numbers of vCPUs."
    if not guest.emulator:
        yield "no CPU is left for the emulator and I/O threads, so they will interrupt vCPUs. Set housekeeping."
    far = union(node.cpus & guest.cpus for node in topology.nodes if node.memory == 0)
    if far:
        yield f"CPUs {cpulist.to_text(far)} have no local memory, so they use the memory of the nearest node."


def about_host(result: Result, hypervisor: Hypervisor, live: Optional[Host], is_reshaped: bool = True) -> Warnings:
    """What the host, its other guests and its hypervisor mean for the new guests. `live` is None with --topology."""
    plan, guests, topology = result.plan, result.guests, result.plan.topology
    shaped = guests if is_reshaped else []
    active = published.read_plan(live) if live else None
    unbalanced = plan.boot_cpus("isolcpus", "domain")
    if live:
        unbalanced |= live.cpus("isolated") | (active or plan).boot_cpus("isolcpus", "domain")
    unsized = "The topology gives no memory sizes, so the guests' memory was not checked against the host's."
    return Warnings(
        unsized if any(node.memory is None for node in topology.nodes) else None,
        about_unpinned(topology, result.others),
        _about_active(active, guests) if active else None,
        grouped({guest.name: _about_wishes(plan, guest, bool(live)) for guest in shaped}),
        _about_balancing(guests, unbalanced, hypervisor),
        grouped({g.name: hypervisor.warnings(topology, g, result.originals.get(g.name)) for g in shaped}),
        _about_emulators(guests, result.owners),
    )


def about_unpinned(topology: Topology, others: Sequence[Domain]) -> Warnings:
    loose = [domain for domain in others if not domain.is_pinned(topology)]
    guest = "not pinned, so their vCPUs may run on other guests' CPUs. Retune with --defined or --domain."
    container = "the container names no CPUs of its own in lxc.cgroup2.cpuset.cpus, so none are kept for it."
    return grouped(
        {each.name: [container if each.is_container else guest] for each in sorted(loose, key=lambda each: each.name)}
    )


def _about_active(active: Plan, guests: Sequence[Guest]) -> Iterator[str]:
    busy = union(guest.cpus & active.reserved for guest in guests)
    if busy:
        yield (
            f"The active profile, {active.profile}, keeps CPUs {cpulist.to_text(busy)} for the host. "
            "Apply the profile and settings that these guests were planned under."
        )


def _about_emulators(guests: Sequence[Guest], owners: Sequence[Owner]) -> Iterator[str]:
    workloads = [owner for owner in owners if owner.kind == table.Kind.WORKLOAD]
    met = table.holding(workloads, union(guest.emulator for guest in guests))
    if met:
        yield f"The guests' emulator threads would run beside {met}. Plan them with the active profile's housekeeping."


def _about_balancing(guests: Sequence[Guest], unbalanced: CpuSet, hypervisor: Hypervisor) -> Iterator[str]:
    """`unbalanced` holds the CPUs without load balancing."""
    one_list = not hypervisor.pins_each_vcpu
    names = [g.name for g in guests if (one_list or g.floating) and len(g.pins) > 1 and g.cpus & unbalanced]
    if names:
        yield (
            f"{_names(names)}: with one affinity list and no load balancing, the vCPUs pile up on one CPU. "
            "Use epyc-kvm-host, or set load_balance = true."
        )


def about_retune(plan: Plan, olds: Sequence[Domain], guests: Sequence[Guest], is_live: bool) -> Warnings:
    """What changes for guests of any hypervisor. The `olds` have the size of their huge pages."""
    return grouped({old.name: _changes(plan, old, guest, is_live) for old, guest in zip(olds, guests)})


def about_unplugged(old: Domain) -> str:
    """Says why a guest takes more cores than it uses, or nothing for a guest that starts with all its vCPUs."""
    most, now = len(old.allowed), len(old.allowed) - old.unplugged
    counts = f"starts with {now} of its {most} vCPUs, but the maximum counts, since it can plug them in at any time."
    return f"{counts} For its current size, give --vcpus {now}." if old.unplugged else ""


def about_kept_shape(topology: Topology, olds: Sequence[Domain], moved: Sequence[Domain]) -> Warnings:
    """What it costs the guests that they see the same as before."""
    return grouped({old.name: _costs_of_shape(topology, old, new) for old, new in zip(olds, moved)})


def _costs_of_shape(topology: Topology, old: Domain, new: Domain) -> Iterator[str]:
    if old.unplugged:
        yield about_unplugged(old) + " That changes its shape, so leave out --keep-shape."
    cores, shows = topology.cores_in(new.cpus), hypervisors.named(new.hypervisor).shows_topology
    if new.wishes.is_shared and not old.wishes.is_shared and shows:
        yield "the guest is not told that it shares its CPUs now. Take out <hint-dedicated> if it has that."
    if shows and 1 < len(cores) == len(new.cpus) and topology.threads_per_core > 1 and not new.wishes.threads:
        yield "the guest sees no SMT siblings, so each vCPU takes a core. For two on a core, give --threads 2."
    if not new.wishes.is_shared and shows and len(topology.ccxs_in(new.cpus)) != new.shape.sockets * new.shape.dies:
        yield "the guest keeps L3 caches that are not its true ones, which the audit counts as a fault."
    if any(len(bank.nodes) > 1 for bank in new.banks):
        yield "a cell of the guest spans several nodes, and the guest cannot see that."
    if not all(bank.nodes for bank in new.banks) and len(zones_of(topology)) > 1:
        yield "the guest's memory is not bound to a node, because that would change what it sees."


def _changes(plan: Plan, old: Domain, guest: Guest, is_live: bool) -> Iterator[str]:
    topology, wishes = plan.topology, guest.wishes
    if old.default_pages and not plan.hugepages and not is_live:
        yield (
            f"<hugepages/> names no size, so {plan.settings.hugepage_size} is assumed. "
            "If the host's huge pages have another size, give it with --set hugepage_size=SIZE."
        )
    if old.page_bytes != guest.page_bytes:
        before, after = (units.exact_size(size or 4 * units.KIB) for size in (old.page_bytes, guest.page_bytes))
        fix = "" if wishes.sev == Sev.SNP else f" To keep them, give --page-size {before}."
        yield f"the pages change from {before} to {after}.{fix}"
    if wishes.sev not in (Sev.OFF, old.wishes.sev):
        change = f"converted to {wishes.sev}" + ("" if old.wishes.sev == Sev.OFF else f" from {old.wishes.sev}")
        yield f"the guest is {change}, which its system must support. To leave it, give --sev {old.wishes.sev}."
    had_cores = all(len(cpus) == 1 for cpus in old.allowed) and len(topology.cores_in(old.cpus)) == len(old.allowed)
    # Pins that were siblings on another host can be separate cores on this one. The guest's own topology tells.
    if had_cores and old.shape.threads == 1 < len(old.allowed) and len(topology.cores_in(guest.cpus)) < len(guest.pins):
        yield "by its old pins each vCPU had a core, and now two share one. To keep a core for each, give --threads 1."
    if old.unplugged and len(old.allowed) == len(guest.pins):
        yield about_unplugged(old)
    for address in (address for address in old.devices if not devices.find(topology, address)):
        yield f"the topology lacks the device {address}, so the guest was not placed near it."


def _about_wishes(plan: Plan, guest: Guest, is_live: bool) -> Iterator[str]:
    """What a wish needs from the host."""
    wishes = guest.wishes
    if wishes.sev.protects_more_than(plan.settings.sev):
        yield f"the host needs sev = {wishes.sev} in the settings of epyc-kvm-host, and a reboot."
    if wishes.sev == Sev.SNP:
        yield "SEV-SNP memory cannot come from huge pages, so it is counted against ordinary memory."
    if wishes.sev == Sev.SNP and len(plan.topology.nodes) > 1:
        yield (
            "SEV-SNP memory can be bound only from Linux 6.19, by a QEMU that supports it. "
            "Until then each page comes from the node of the thread that first touches it."
        )
    if wishes.realtime and not union(guest.allowed) <= plan.boot_cpus("nohz_full"):
        yield "the host's tick still interrupts these real-time vCPUs. Set guests = dedicated, and reboot."
    if wishes.page_size and not plan.hugepages and not is_live:
        yield f"the settings reserve no {units.exact_size(wishes.page_size)} huge pages. Set hugepages."
