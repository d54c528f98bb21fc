"""Lines for a guest's /etc/pve/qemu-server/VMID.conf."""

from tuned_epyc import cpulist, units
from tuned_epyc.vm.guest import Guest

_SEV_TYPES = {"sev": "std", "sev-es": "es", "snp": "snp"}


def config(guest: Guest, sev: str) -> str:
    """Proxmox has one affinity list for all of a guest's threads, so the guest is shown no SMT siblings."""
    sockets = len(guest.cells) if len({len(cell.vcpus) for cell in guest.cells}) == 1 else 1
    lines = [
        f"# Guest {guest.name}",
        f"affinity: {cpulist.to_text(guest.cpus)}",
        "cpu: host",
        f"sockets: {sockets}",
        f"cores: {len(guest.pins) // sockets}",
        f"memory: {guest.memory // units.MIB}",
        "balloon: 0",
        # NUMA is on even for one node: Proxmox can bind memory only through a cell, and needs NUMA for huge pages.
        "numa: 1",
    ]
    for number, cell in enumerate(guest.cells):
        place = f"hostnodes={cell.node},memory={cell.memory // units.MIB},policy=bind"
        lines.append(f"numa{number}: cpus={cpulist.to_text(cell.vcpus)},{place}")
    # Without keephugepages, starting a guest frees the huge pages beyond those on the kernel command line.
    lines += [f"hugepages: {guest.page_bytes // units.MIB}", "keephugepages: 1"] if guest.page_bytes else []
    lines += [f"hostpci{number}: {device.address}" for number, device in enumerate(guest.devices)]
    if sev != "off":
        lines += ["machine: q35", "bios: ovmf", f"amd-sev: type={_SEV_TYPES[sev]},no-debug=1,no-key-sharing=1"]
    return "\n".join(lines) + "\n"
