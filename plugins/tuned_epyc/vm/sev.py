"""The launch parameters of a guest that is encrypted with SEV, SEV-ES or SEV-SNP."""

from typing import NamedTuple

from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Processor
from tuned_epyc.planning.settings import Sev

# The SEV policy forbids debugging and key sharing. The SEV-ES policy also requires encrypted registers.
# The SNP policy allows SMT, and sets reserved bit 17, which must be 1.
_POLICIES = {Sev.SEV: "0x0003", Sev.ES: "0x0007", Sev.SNP: "0x00030000"}
_SAVE = "Save the output of `virsh domcapabilities --machine q35` on the host, and give it with --domcapabilities."
_ENABLE = "Turn on SEV in the firmware, apply epyc-kvm-host with the same sev setting, and reboot."


class Launch(NamedTuple):
    mode: Sev
    cbitpos: int
    reduced_phys_bits: int

    @property
    def policy(self) -> str:
        return _POLICIES[self.mode]

    @property
    def kind(self) -> str:
        """The name that libvirt and QEMU use for this mode."""
        return "sev-snp" if self.mode == Sev.SNP else "sev"


def from_capabilities(mode: Sev, text: str, source: str) -> Launch:
    root = libvirt_xml.parse_xml(text, "domainCapabilities", source, _SAVE)
    offered = root.find("features/sev[@supported='yes']")
    if offered is None:
        raise UserError(f"{source}: the host does not support SEV", _ENABLE)
    if mode == Sev.ES and offered.findtext("maxESGuests", "").strip() == "0":
        raise UserError(f"{source}: the host allows no SEV-ES guest", "Raise the SEV-ES ASID limit in the firmware.")
    kinds = [value.text for value in root.findall("features/launchSecurity/enum/value")]
    if mode == Sev.SNP and "sev-snp" not in kinds:
        raise UserError(f"{source}: the host does not support SEV-SNP", _ENABLE + " SNP needs libvirt 10.5 or later.")
    try:
        return Launch(mode, int(offered.findtext("cbitpos", "")), int(offered.findtext("reducedPhysBits", "")))
    except ValueError:
        raise UserError(f"{source}: cbitpos or reducedPhysBits is not a number", _SAVE) from None


def usual(mode: Sev, processor: Processor) -> Launch:
    """The usual parameters of the processor's generation, for when libvirt's capabilities are not available."""
    known = generations.generation(processor)
    if known is None or known.sev_c_bit is None:
        raise UserError(f"sev = {mode} needs libvirt's domain capabilities for this processor", _SAVE)
    return Launch(mode, known.sev_c_bit, 1)
