"""The CPU sets and PCI devices for nova.conf, and a flavor for each guest."""

import json
import math
import re
import shlex
from typing import Dict, Iterator, List, Optional, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import Warnings
from tuned_epyc.hypervisors.wishes import Mode
from tuned_epyc.machine.model import Device, Topology
from tuned_epyc.owners import table
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest

# Nova's default for initial_cpu_allocation_ratio, since 2023.1. It was 16 before.
_USUAL_RATIO = 4
_SEV_RELEASES = {Sev.ES: "2025.2", Sev.SNP: "2026.2"}
_SEV_MODELS = {Sev.ES: "amd-sev-es", Sev.SNP: "amd-sev-snp"}


class Nova(Hypervisor):
    configures_host = True
    shares_host_with_libvirt = False

    def documents(self, result: Result) -> List[str]:
        workload_cpus = table.held(owner for owner in result.owners if owner.kind == table.Kind.WORKLOAD)
        return [document(result.plan, result.guests, workload_cpus)]

    def warnings(self, topology: Topology, guest: Guest, original: Optional[str] = None) -> Warnings:
        return Warnings(_limits(topology, guest), _about_sev(guest))


def document(plan: Plan, guests: Sequence[Guest], workload_cpus: CpuSet) -> str:
    """The flavors are commented out, so that the whole output is valid in nova.conf."""
    sharing = [guest for guest in guests if guest.wishes.is_shared]
    # Shared guests run on all of cpu_shared_set, so the set cannot then include the host's CPUs.
    shared = union(guest.cpus for guest in sharing) or plan.reserved
    dedicated = plan.topology.online - plan.reserved - workload_cpus - shared
    lines = [*_overcommit(plan.topology, sharing, shared), "[compute]"]
    lines += [f"cpu_dedicated_set = {cpulist.to_text(dedicated)}"] if dedicated else []
    lines += [f"cpu_shared_set = {cpulist.to_text(shared)}"] if shared else []
    lines += _pci([device for guest in guests for device in guest.devices])
    return "\n".join(lines + [_flavor(guest, bool(shared)) for guest in guests]) + "\n"


def _overcommit(topology: Topology, sharing: Sequence[Guest], shared: CpuSet) -> List[str]:
    """Nova applies the ratio to each NUMA node by itself."""
    pins = [cpu for guest in sharing for cpu in guest.pins]
    nodes = [node.cpus & shared for node in topology.nodes_of(shared)]
    ratio = max((math.ceil(sum(cpu in cpus for cpu in pins) / len(cpus)) for cpus in nodes), default=0)
    return ["[DEFAULT]", f"cpu_allocation_ratio = {ratio}"] if ratio > _USUAL_RATIO else []


def _alias(device: Device) -> str:
    return "pci_" + re.sub("[:.]", "_", device.address)


def _pci(devices: Sequence[Device]) -> List[str]:
    """An alias cannot name an address, so each device gets a resource class of its own for the alias to name."""
    lines = ["[pci]", "report_in_placement = true"]
    for device in devices:
        resource = {"resource_class": f"CUSTOM_{_alias(device).upper()}"}
        lines.append(f"device_spec = {json.dumps({'address': device.address, **resource})}")
        lines.append(f"alias = {json.dumps({'name': _alias(device), **resource})}")
    return [*lines, "[filter_scheduler]", "pci_in_placement = true"] if devices else []


def _flavor(guest: Guest, has_shared_set: bool) -> str:
    specs = {**_policy(guest, has_shared_set), **_layout(guest), **_hardware(guest)}
    words = ["openstack flavor create", f"--vcpus {len(guest.pins)}", f"--ram {guest.memory // units.MIB}"]
    words += [f"--property {key}={value}" for key, value in specs.items()]
    name = re.sub(r"\s", " ", guest.name)  # A line break would end the comment.
    return f"# {' '.join(words)} -- {shlex.quote(name)}"


def _policy(guest: Guest, has_shared_set: bool) -> Dict[str, object]:
    if guest.wishes.is_shared:
        return {"hw:cpu_policy": "shared"}
    # The policy `isolate` would not leave siblings idle. With cpu_dedicated_set, it asks for a host without SMT.
    threads = "require" if guest.shape.threads > 1 else "prefer"
    specs: Dict[str, object] = {"hw:cpu_policy": "dedicated", "hw:cpu_thread_policy": threads}
    # Nova makes every vCPU real-time only if the emulator threads have another place to run.
    if has_shared_set or guest.wishes.realtime:
        specs["hw:emulator_threads_policy"] = "share" if has_shared_set else "isolate"
    if guest.wishes.realtime:
        specs["hw:cpu_realtime"] = "true"
    return specs


def _layout(guest: Guest) -> Dict[str, object]:
    specs: Dict[str, object] = {
        "hw:cpu_sockets": guest.shape.sockets,
        "hw:cpu_cores": guest.shape.dies * guest.shape.cores,
        "hw:cpu_threads": guest.shape.threads,
        "hw:numa_nodes": len(guest.cells),
        "hw:mem_page_size": guest.page_bytes // units.KIB if guest.page_bytes else "small",
    }
    if len({len(cell.vcpus) for cell in guest.cells}) > 1:
        for number, cell in enumerate(guest.cells):
            specs[f"hw:numa_cpus.{number}"] = cpulist.to_text(cell.vcpus)
            specs[f"hw:numa_mem.{number}"] = cell.memory // units.MIB
    return specs


def _hardware(guest: Guest) -> Dict[str, object]:
    specs: Dict[str, object] = {}
    if guest.devices:
        near = all(device.cpus & guest.cpus for device in guest.devices)
        specs["pci_passthrough:alias"] = ",".join(f"{_alias(device)}:1" for device in guest.devices)
        specs["hw:pci_numa_affinity_policy"] = "required" if near else "preferred"
    if guest.wishes.sev != Sev.OFF:
        specs["hw:mem_encryption"] = "true"
    if guest.wishes.sev in _SEV_MODELS:
        specs["hw:mem_encryption_model"] = _SEV_MODELS[guest.wishes.sev]
    return specs


def _limits(topology: Topology, guest: Guest) -> Iterator[str]:
    yield "Nova picks CPUs itself, by node and not by CCX. To make each CCX a node, set L3 as NUMA in the firmware."
    if guest.wishes.is_shared:
        yield (
            "Nova runs all shared guests, and the emulator threads of pinned guests, on one cpu_shared_set. "
            "The set fits only the shared guests of this command, so ask for all of them in one command."
        )
    if guest.devices:
        yield (
            "The [pci] lines need Nova 2023.1, and nova-api needs the aliases too. "
            'For a card that supports SR-IOV, add "device_type": "type-PF" to its alias, or Nova will not find it.'
        )
    wishes = guest.wishes
    if not wishes.is_shared and topology.threads_per_core > 1 and (wishes.threads == 1 or wishes.realtime):
        yield "Nova cannot give each vCPU a core of its own on a host with SMT. For that, turn SMT off in the firmware."
    if wishes.mode == Mode.FLOATING:
        yield "Nova has no floating mode, so it pins each vCPU to one CPU."
    if wishes.node:
        yield "A flavor cannot name host nodes, so Nova ignores --node."
    if wishes.exclusive_l3:
        yield "A flavor cannot keep other guests off an L3 cache, so Nova ignores --exclusive-l3."
    if wishes.is_dense:
        yield "A flavor cannot choose its neighbours, so Nova ignores --packing dense."


def _about_sev(guest: Guest) -> Iterator[str]:
    mode = guest.wishes.sev
    if mode == Sev.OFF:
        return
    stateless = ", hw_firmware_stateless=true" if mode == Sev.SNP else ""
    yield f"For SEV, the image needs the properties hw_firmware_type=uefi{stateless} and hw_machine_type=q35."
    if mode in _SEV_RELEASES:
        yield f"{mode} needs Nova {_SEV_RELEASES[mode]}. An older Nova refuses the flavor, or gives plain SEV."
    if guest.devices:
        yield "Nova does not support passing a PCI device through to an encrypted guest."
