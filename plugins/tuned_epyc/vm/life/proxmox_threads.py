"""Pins each thread of a Proxmox guest, within the one list of CPUs that Proxmox has for it."""

import contextlib
from typing import Dict

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import Mode
from tuned_epyc.machine.model import Topology
from tuned_epyc.machine.zones import zones_of
from tuned_epyc.planning.plan import Plan


def pin(host: Host, plan: Plan, domain: Domain, pid: int) -> None:
    """A guest that is not adopted gets its whole list for every thread, as Proxmox starts it."""
    topology = plan.topology
    cpus = domain.cpus & topology.online or topology.online
    vcpus = tasks.vcpus(host, pid)
    is_ours = domain.is_adopted and domain.is_pinned(topology)
    pins = _pins(topology, domain, cpus) if is_ours and not domain.wishes.is_shared else {}
    # A vCPU that is plugged in later inherits the emulator's CPUs. Before Proxmox VE 7.2 no thread has a vCPU's name.
    emulator = _emulator(plan, cpus, union(pins.values())) if is_ours and vcpus and not domain.unplugged else cpus
    for tid in tasks.thread_ids(host, pid):
        # Some kernels refuse a mask for the workers of io_uring.
        with contextlib.suppress(ProcessLookupError if tid in vcpus else OSError):
            host.set_affinity(tid, pins.get(vcpus[tid], cpus) if tid in vcpus else emulator)


def _pins(topology: Topology, domain: Domain, cpus: CpuSet) -> Dict[int, CpuSet]:
    """The vCPUs of a cell get CPUs on the node of its memory. Those of a cell with too few CPUs there get no pin."""
    found: Dict[int, CpuSet] = {}
    for bank in domain.banks:
        near = cpus & union(zone.cpus for zone in zones_of(topology) if zone.id in bank.nodes or not bank.nodes)
        cores = [
            sorted(core) for ccx in topology.ccxs_in(near - union(found.values())) for core in topology.cores_in(ccx)
        ]
        has_cores = len(topology.cores_in(cpus)) >= len(domain.allowed)
        free = [cpu for core in cores for cpu in (core[:1] if has_cores else core)]
        if len(free) >= len(bank.vcpus):
            found.update((vcpu, frozenset([cpu])) for vcpu, cpu in zip(sorted(bank.vcpus), free))
    if domain.wishes.mode == Mode.FLOATING:
        return {vcpu: topology.whole_ccxs(own) & union(found.values()) for vcpu, own in found.items()}
    return found


def _emulator(plan: Plan, cpus: CpuSet, pinned: CpuSet) -> CpuSet:
    """The guest's CPUs that have no vCPU, or else the nearest housekeeping CPUs."""
    near = union(plan.topology.nearest(zone.id, plan.reserved) for zone in zones_of(plan.topology) if zone.cpus & cpus)
    return (pinned and cpus - pinned) or near or cpus
