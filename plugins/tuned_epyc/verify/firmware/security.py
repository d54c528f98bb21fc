"""The IOMMU, virtualisation, memory encryption and SEV."""

import re
from typing import Iterator

from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware import features
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen, kernel_arguments, on_off

_ACPI, _KVM = "/sys/firmware/acpi/tables", "/sys/module/kvm_amd"
# Without the IOMMU's interrupt remapping, an APIC id has 8 bits. Offline CPUs, as with nosmt, use up ids too.
_MOST_CPUS_WITHOUT_IOMMU = 255
_IOMMU_OFF = re.compile(r"(amd[_-])?iommu=(.*,)?off(,.*)?")
# For each value of `sev`: kvm_amd's parameter, the guests' ASID pool, and the firmware settings to enable.
_SEV = {
    "sev": ("sev", "sev", "SMEE and SEV Control"),
    "sev-es": ("sev_es", "sev_es", "SMEE and SEV Control, and an SEV-ES ASID Space Limit above 1"),
    "snp": ("sev_snp", "sev_es", "SMEE, SEV-SNP, SNP Memory Coverage, and an SEV-ES ASID Space Limit above 1"),
}


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.profile in (LOWLATENCY, KVM_HOST):
        iommu = plan.profile == KVM_HOST or len(plan.topology.online | plan.topology.offline) > _MOST_CPUS_WITHOUT_IOMMU
        fix = "Disable the IOMMU in the firmware, unless you need VFIO or its protection from stray DMA."
        fix = "Enable the IOMMU in the firmware, and boot without amd_iommu=off or iommu=off." if iommu else fix
        yield Rule("firmware.iommu", f"IOMMU {on_off(iommu)}", fix, lambda: _iommu(host, iommu))
    if plan.profile in (LOWLATENCY, HPC):
        fix = "Unless your policy requires encryption, disable TSME in the firmware and boot without mem_encrypt=on."
        yield Rule("firmware.memory_encryption", "TSME and SME off", fix, lambda: _encryption(host))
    if plan.profile == KVM_HOST:
        yield Rule("firmware.svm", "SVM on", "Enable SVM Mode in the firmware.", lambda: _svm(host))
    if plan.settings.sev != "off":
        mode = plan.settings.sev
        fix = f"Boot with the plan's arguments, and in the firmware enable {_SEV[mode][2]}."
        yield Rule("firmware.sev", f"KVM can run {mode} guests", fix, lambda: _sev(host, mode))


def _iommu(host: Host, wanted: bool) -> Finding:
    """The firmware publishes the IVRS table only for an IOMMU that it has enabled."""
    switches = [argument for argument in kernel_arguments(host) if _IOMMU_OFF.fullmatch(argument)]
    if switches:
        return Finding(not wanted, f"{switches[0]} turns the IOMMU off")
    if not host.names(_ACPI):
        raise Unseen("the ACPI tables are not visible")
    present = host.exists(_ACPI + "/IVRS")
    return Finding(present == wanted, f"the IOMMU is {on_off(present)}")


def _encryption(host: Host) -> Finding:
    tsme = set(map(host.get, host.glob("/sys/bus/pci/drivers/ccp/*/tsme_status")))
    if "1" in tsme:
        return Finding(False, "TSME is on")
    if "mem_encrypt=on" in kernel_arguments(host):
        return Finding(False, "mem_encrypt=on asks for SME")
    if "0" not in tsme:
        raise Unseen("the ccp driver does not report TSME")
    return Finding(True, "TSME is off, and SME is not asked for")


def _svm(host: Host) -> Finding:
    """Goes by kvm_amd, because older kernels keep the svm CPU flag even when the firmware has locked SVM off."""
    if host.exists(_KVM) and host.exists("/dev/kvm"):
        return Finding(True, "SVM is on")
    if features.has(host, features.SVM):
        return Finding(False, "kvm_amd is not loaded, so SVM may be off")
    return Finding(False, "SVM is off")


def _sev(host: Host, mode: str) -> Finding:
    parameter, pool, _ = _SEV[mode]
    state = host.get(f"{_KVM}/parameters/{parameter}")
    if state is None:
        raise Unseen(f"this kernel's KVM has no {parameter}" if host.exists(_KVM) else "kvm_amd is not loaded")
    if state not in ("Y", "1"):
        return Finding(False, f"KVM has {mode} off")
    asids = re.search(rf"^{pool} ([0-9]+)", host.get("/sys/fs/cgroup/misc.capacity") or "", re.MULTILINE)
    return Finding(True, f"KVM has {mode} on" + (f", for up to {asids.group(1)} guests" if asids else ""))
