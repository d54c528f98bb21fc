"""Gathers the owners, what is free on each node, and what is on each isolated CPU."""

import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host import cgroups, interrupts
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.keeper import differences
from tuned_epyc.keeper.assignment import Assignment
from tuned_epyc.machine.model import Node
from tuned_epyc.owners import guests, isolation, snapshot, table
from tuned_epyc.owners.snapshot import Snapshot
from tuned_epyc.owners.table import Owner
from tuned_epyc.owners.threads import Thread
from tuned_epyc.planning.hugepages import SIZES
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns.hugepages import path_of
from tuned_epyc.reconciler.concerns.irqs import knob as irq_knob
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.vm import guest_warnings
from tuned_epyc.vm import memory as guest_memory
from tuned_epyc.workloads.model import Placed, pages_by_node


class Vacancy(NamedTuple):
    node: Node
    ccxs: int
    cores: int
    memory: Optional[int]  # Bytes outside huge pages, or None if the topology does not give the node's size.
    hugepages: Dict[int, int]  # From the size of a page to the count of free pages.


class Running(NamedTuple):
    assignment: Assignment
    differences: List[str]


class Interrupt(NamedTuple):
    """An IRQ on one CPU."""

    irq: Irq
    is_managed: bool  # The kernel places it, and nobody can move it.
    times: int  # How often it has fired on that CPU since the boot.


class Occupants(NamedTuple):
    threads: List[Thread]
    irqs: List[Interrupt]


class Survey(NamedTuple):
    plan: Plan
    owners: List[Owner]
    workloads: Dict[str, Placed]
    guests: Dict[str, Domain]
    free: CpuSet
    vacancies: List[Vacancy]
    running: Dict[str, Running]  # By the name of each workload that has a thread.
    cpus: Optional[Dict[int, Occupants]]  # For each isolated CPU. None for another machine.
    nics: Optional[Dict[str, List[Tuple[Irq, CpuSet]]]]  # The IRQs of each nic, with their CPUs. None as above.
    warnings: Warnings


def take(
    plan: Plan, workloads: Sequence[Placed], defined: Sequence[Domain], live: Optional[Host], warnings: Warnings
) -> Survey:
    seen = snapshot.take(live, workloads, plan.isolated, but_not=plan.housekeeping) if live else None
    owners = table.live(live, plan, workloads, seen) if live else table.of_workloads(workloads)
    owners = guests.added(plan, owners, defined)
    nodes = [node for node in plan.topology.nodes if node.cpus]
    free = table.free(plan, owners)
    irqs = interrupts.active(live) if live and (plan.isolated or plan.settings.nic) else []
    return Survey(
        plan=plan,
        owners=owners,
        workloads={placed.name: placed for placed in workloads},
        guests={domain.name: domain for domain in reversed(defined)},
        free=free,
        vacancies=[_vacancy(plan, node, free, *_memory(plan, node, workloads, defined, live)) for node in nodes],
        running=_running(live, plan, workloads, seen) if live and seen else {},
        cpus=_cpus(live, plan, owners, irqs) if live else None,
        nics={name: _queues(live, plan, name, irqs) for name in plan.settings.nic} if live else None,
        warnings=Warnings(
            warnings, guest_warnings.about_unpinned(plan.topology, defined), _overlaps(workloads, owners)
        ),
    )


def _overlaps(workloads: Sequence[Placed], owners: List[Owner]) -> Iterator[str]:
    others = table.unplanned(owners)
    taken = table.held(others)
    for placed in workloads:
        if placed.occupied & taken:
            yield f"{placed.name} shares its cores with {table.holding(others, placed.occupied)}."


def _vacancy(plan: Plan, node: Node, free: CpuSet, memory: Optional[int], pages: Dict[int, int]) -> Vacancy:
    here = free & node.cpus
    ccxs, cores = (sum(part <= here for part in parts) for parts in (plan.topology.ccxs, plan.topology.cores))
    return Vacancy(node, ccxs, cores, memory, pages)


def _memory(
    plan: Plan, node: Node, workloads: Sequence[Placed], defined: Sequence[Domain], live: Optional[Host]
) -> Tuple[Optional[int], Dict[int, int]]:
    """On this machine, what the kernel has free. On another, what the plan, the workloads and the guests leave."""
    if node.id is None:
        return 0, {}
    if live:
        free = re.search(r"MemFree: *([0-9]+)", live.get(f"/sys/devices/system/node/node{node.id}/meminfo") or "")
        sizes = [size for size in SIZES.values() if int(live.get(path_of(node.id, size)) or 0)]
        pages = {size: int(live.get(path_of(node.id, size, "free_hugepages")) or 0) for size in sizes}
        return int(free.group(1)) * units.KIB if free else None, pages
    size, reserved = SIZES[plan.settings.hugepage_size], pages_by_node(plan, []).get(node.id, 0)
    needs = guest_memory.needs(plan.topology, SIZES.values(), defined).values()
    in_pages = sum(need[page, node.id] for need in needs for page in SIZES.values())
    ordinary = sum(need[None, node.id] for need in needs)
    taken = ordinary + max(in_pages, reserved * size) + pages_by_node(None, workloads).get(node.id, 0) * size
    pages = {size: max(reserved - in_pages // size, 0)} if reserved else {}
    return None if node.memory is None else max(node.memory - taken, 0), pages


def _running(host: Host, plan: Plan, workloads: Sequence[Placed], seen: Snapshot) -> Dict[str, Running]:
    ready = [placed for placed in isolation.ready(host, plan, workloads) if seen.of(placed)]
    if not ready:
        return {}
    housekeeping, online, unbalanced = isolation.housekeeping(host, plan), host.cpus("online"), cgroups.unbalanced(host)
    found = (differences.assignment(placed, seen, housekeeping, online) for placed in ready)
    return {each.placed.name: Running(each, [d.text for d in differences.of(each, unbalanced)]) for each in found}


def _cpus(host: Host, plan: Plan, owners: List[Owner], irqs: List[Irq]) -> Dict[int, Occupants]:
    found = {cpu: Occupants([], []) for cpu in sorted(plan.isolated)}
    for thread in (thread for owner in owners for thread in owner.threads if thread.cpu in found):
        found[thread.cpu].threads.append(thread)
    refused = Journal(host).kernel_managed if irqs else set()
    for irq in irqs:
        for cpu in (interrupts.effective(host, irq.number) or NO_CPUS) & plan.isolated:
            is_managed = irq_knob(irq).key in refused or interrupts.is_read_only(host, irq.number)
            found[cpu].irqs.append(Interrupt(irq, is_managed, interrupts.counts(host, irq.number).get(cpu, 0)))
    return found


def _queues(host: Host, plan: Plan, name: str, irqs: List[Irq]) -> List[Tuple[Irq, CpuSet]]:
    """A moved IRQ keeps its old effective CPU until it next fires, so the mask counts where the two disagree."""
    device = plan.topology.device(name)
    numbers = set(interrupts.of_device(host, device.address)) if device else set()
    found = []
    for irq in (irq for irq in irqs if irq.number in numbers):
        mask = cpulist.parse(host.get(interrupts.affinity_path(irq.number)) or "")
        found.append((irq, mask & (interrupts.effective(host, irq.number) or NO_CPUS) or mask))
    return found
