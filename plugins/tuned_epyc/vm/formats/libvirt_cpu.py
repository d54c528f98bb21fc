"""Writes a domain's <cpu> element: the SMT siblings, caches and NUMA cells that the guest sees."""

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.xmledit import Element


def describe(root: Element, guest: Guest, amd: bool) -> None:
    cpu = root.child("cpu", ("clock", "devices"))
    # Keep a named EPYC model. The owner chose it, for example for migration, and it can describe the topology too.
    named = cpu.get("mode") in (None, "custom") and any(model.text.startswith("EPYC") for model in cpu.all("model"))
    if not named and cpu.get("mode") != "host-passthrough":
        cpu.set(mode="host-passthrough", check="none", match=None).remove(cpu.all("model") + cpu.all("vendor"))
    topology = cpu.child("topology", ("feature", "numa")).set(**guest.shape._asdict())
    topology.set(clusters=topology.get("clusters") and 1)
    passthrough = guest.whole_ccxs and not named
    cache = cpu.child("cache", ("feature", "numa"))
    cache.set(level=None if passthrough else 3, mode="passthrough" if passthrough else "emulate")
    if not named and not cpu.find("maxphysaddr"):
        cpu.add("maxphysaddr", ("feature", "numa")).set(mode="passthrough")
    if amd:
        (cpu.find("feature", name="topoext") or cpu.add("feature", ("numa",))).set(policy="require", name="topoext")
    _cells(cpu, guest)
    if guest.shape.needs_x2apic:
        _remap_interrupts(root)


def _cells(cpu: Element, guest: Guest) -> None:
    if len(guest.cells) == 1:
        if any(cell.get("memAccess") == "shared" for numa in cpu.all("numa") for cell in numa.all("cell")):
            fix = "Put <access mode='shared'/> in <memoryBacking> instead, and take out memAccess."
            raise UserError("the domain shares its memory through a NUMA cell, but a one-node guest gets no cells", fix)
        cpu.remove(cpu.all("numa"))
        return
    numa, ids = cpu.child("numa"), range(len(guest.cells))
    access = next((cell.get("memAccess") for cell in numa.all("cell")), None)
    for element, cell in zip(numa.keyed("cell", "id", ids), guest.cells):
        element.set(cpus=cpulist.to_text(cell.vcpus), memory=cell.memory // units.KIB, unit="KiB")
        element.set(memAccess=element.get("memAccess") or access)
        for sibling, distance in zip(element.child("distances").keyed("sibling", "id", ids), cell.distances):
            sibling.set(value=distance)


def require_q35(root: Element, reason: str, other_fix: str = "") -> None:
    if "q35" not in (root.child("os").child("type").get("machine") or ""):
        fix = "Install the guest again with `--machine q35`." + other_fix
        raise UserError(f"{reason} needs the q35 machine type", fix)


def _remap_interrupts(root: Element) -> None:
    """APIC ids above 254 need interrupt remapping, for which libvirt requires Intel's virtual IOMMU even on AMD."""
    require_q35(root, "a guest of this size")
    root.child("features", ("cpu",)).child("ioapic").set(driver="qemu")
    devices = root.child("devices")
    iommu = devices.find("iommu") or devices.add("iommu").set(model="intel")
    if iommu.get("model") == "intel":
        driver = iommu.child("driver").set(intremap="on", eim="on")
        if devices.find("hostdev", type="pci") or devices.find("interface", type="hostdev"):
            driver.set(caching_mode="on")  # QEMU refuses VFIO devices without caching mode.
