"""Xen's boot arguments for dom0, and lines for a guest's xl.cfg."""

import json

from tuned_epyc import cpulist, units
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm import supply
from tuned_epyc.vm.guest import Guest


def dom0(plan: Plan) -> str:
    """dom0's settings, as comments.

    dom0_vcpus_pin is not used, because it would pin dom0 to the first CPUs rather than to the housekeeping CPUs.
    """
    host = plan.reserved
    memory = sum(node.memory or 0 for node in plan.topology.nodes) * supply.HOST_PERCENT // 100
    size = max(memory // units.GIB, 1) * 1024
    arguments = [f"dom0_mem={size}M,max:{size}M"] if memory else []
    arguments += [f"dom0_max_vcpus={len(host)}"] if host else []
    lines = [f"# Xen's command line: {' '.join(arguments) or 'nothing to add'}"]
    lines += [f"# After each boot: xl vcpu-pin Domain-0 all {cpulist.to_text(host)}"] if host else []
    return "\n".join(lines) + "\n"


def config(guest: Guest) -> str:
    """xl quotes strings and lists as JSON does."""
    lines = [
        f"name = {json.dumps(guest.name, ensure_ascii=False)}",
        f"vcpus = {len(guest.pins)}",
        f"memory = {guest.memory // units.MIB}",
        f"cpus = {json.dumps([cpulist.to_text(cpus) for cpus in guest.allowed])}",
    ]
    cells = [
        [
            f"pnode={cell.node}",
            f"size={cell.memory // units.MIB}",
            f"vcpus={cpulist.to_text(cell.vcpus)}",
            f"vdistances={','.join(map(str, cell.distances))}",
        ]
        for cell in guest.cells
    ]
    lines += [f"vnuma = {json.dumps(cells)}"] if len(cells) > 1 else []
    lines += [f"pci = {json.dumps([device.address for device in guest.devices])}"] if guest.devices else []
    return "\n".join(lines) + "\n"
