"""The CPU sets for nova.conf, and a flavor for each guest."""

import shlex
from typing import Dict

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.guest import Guest


def host_config(plan: Plan, workloads: CpuSet = NO_CPUS) -> str:
    lines = ["[compute]", f"cpu_dedicated_set = {cpulist.to_text(plan.topology.online - plan.reserved - workloads)}"]
    lines += [f"cpu_shared_set = {cpulist.to_text(plan.reserved)}"] if plan.reserved else []
    return "\n".join(lines) + "\n"


def flavor(guest: Guest, plan: Plan) -> str:
    """The `openstack flavor create` command, commented out so that the whole output is valid in nova.conf."""
    words = ["openstack flavor create", f"--vcpus {len(guest.pins)}", f"--ram {guest.memory // units.MIB}"]
    words += [f"--property {key}={value}" for key, value in _extra_specs(guest, plan).items()]
    return f"# {' '.join(words)} -- {shlex.quote(guest.name)}\n"


def _extra_specs(guest: Guest, plan: Plan) -> Dict[str, object]:
    specs: Dict[str, object] = {
        "hw:cpu_policy": "dedicated",
        "hw:cpu_thread_policy": "require" if guest.shape.threads > 1 else "prefer",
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
    if plan.reserved:
        specs["hw:emulator_threads_policy"] = "share"
    if guest.devices:
        specs["hw:pci_numa_affinity_policy"] = "required"
    if plan.settings.sev != "off":
        specs["hw:mem_encryption"] = "true"
    return specs
