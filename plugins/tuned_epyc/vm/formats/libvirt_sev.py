"""What a domain needs for SEV, SEV-ES or SEV-SNP."""

from tuned_epyc.errors import UserError
from tuned_epyc.vm.formats import libvirt_cpu
from tuned_epyc.vm.sev import Launch
from tuned_epyc.vm.xmledit import Element


def choose_uefi(root: Element, launch: Launch) -> None:
    """Turns off Secure Boot: it needs SMM, which SEV-ES and SNP rule out. SNP firmware has no variable store."""
    system = root.child("os").set(firmware="efi")
    system.child("firmware").child("feature", enabled="no", name="secure-boot")
    if launch.mode == "snp":
        system.child("loader").set(stateless="yes")


def encrypt(root: Element, launch: Launch, present: str) -> None:
    """`present` is the domain's mode of SEV so far. A policy for the same mode is kept."""
    libvirt_cpu.require_q35(root, "SEV", " Or give --sev off.")
    if root.child("os").get("firmware") != "efi" and not root.child("os").find("loader"):
        fix = "Reinstall the guest with `--boot uefi`, or give --sev off."
        raise UserError("SEV needs UEFI, but this domain boots with a BIOS", fix)
    root.remove(other for other in root.all("launchSecurity") if other.get("type") != launch.kind)
    security = root.child("launchSecurity", type=launch.kind)
    security.child("cbitpos", ("reducedPhysBits", "policy")).write(launch.cbitpos)
    security.child("reducedPhysBits", ("policy",)).write(launch.reduced_phys_bits)
    if present != launch.mode or not security.child("policy").text:
        security.child("policy").write(launch.policy)
    for device in filter(_is_virtio, root.child("devices").all()):
        device.child("driver").set(iommu="on")
        if device.tag == "interface" and not device.find("rom"):
            device.add("rom").set(enabled="no")  # iPXE cannot run in encrypted memory.


def _is_virtio(device: Element) -> bool:
    if device.tag in ("channel", "console"):
        return False  # These are only ports; the virtio-serial controller gets the IOMMU setting.
    words = [device.get(key) for key in ("model", "bus", "type")]
    words += [part.get(key) for part in device.all("target") + device.all("model") for key in ("bus", "type")]
    return any((word or "").startswith("virtio") for word in words)
