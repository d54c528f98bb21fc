"""Virtualisation, memory encryption and SEV."""

import re
from typing import Iterator

from tuned_epyc.host.system import Host
from tuned_epyc.message import safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware import processor
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen, kernel_arguments

_KVM = "/sys/module/kvm_amd"
# For each value of `sev`: kvm_amd's parameter, the guests' ASID pool, and the firmware settings to enable.
_SEV = {
    "sev": ("sev", "sev", "SMEE and SEV Control"),
    "sev-es": ("sev_es", "sev_es", "SMEE and SEV Control, and an SEV-ES ASID Space Limit above 1"),
    "snp": ("sev_snp", "sev_es", "SMEE, SEV-SNP, SNP Memory Coverage, and an SEV-ES ASID Space Limit above 1"),
}


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.profile in (LOWLATENCY, HPC):
        fix = say(
            "Unless your policy requires encryption, disable TSME in the firmware and boot without mem_encrypt=on."
        )
        yield Rule("firmware.memory_encryption", say("TSME and SME off"), fix, lambda: _encryption(host))
    if plan.profile == KVM_HOST:
        yield Rule("firmware.svm", say("SVM on"), say("Enable SVM Mode in the firmware."), lambda: _svm(host))
    if plan.settings.sev != "off":
        mode = safe(plan.settings.sev)
        fix = say("Boot with the plan's arguments, and in the firmware enable {}.", safe(_SEV[mode][2]))
        yield Rule("firmware.sev", say("KVM can run {} guests", mode), fix, lambda: _sev(host, mode))


def _encryption(host: Host) -> Finding:
    tsme = set(map(host.get, host.glob("/sys/bus/pci/drivers/ccp/*/tsme_status")))
    if "1" in tsme:
        return Finding(False, say("TSME is on"))
    if "mem_encrypt=on" in kernel_arguments(host):
        return Finding(False, say("mem_encrypt=on asks for SME"))
    if "0" not in tsme:
        raise Unseen(say("the ccp driver does not report TSME"))
    return Finding(True, say("TSME is off, and SME is not asked for"))


def _svm(host: Host) -> Finding:
    """Goes by kvm_amd, because older kernels keep the svm CPU flag even when the firmware has locked SVM off."""
    if host.exists(_KVM) and host.exists("/dev/kvm"):
        return Finding(True, say("SVM is on"))
    if processor.has_feature(host, processor.SVM):
        return Finding(False, say("kvm_amd is not loaded, so SVM may be off"))
    return Finding(False, say("SVM is off"))


def _sev(host: Host, mode: str) -> Finding:
    parameter, pool, _ = _SEV[mode]
    state = host.get(f"{_KVM}/parameters/{parameter}")
    if state is None:
        raise Unseen(
            say("this kernel's KVM has no {}", safe(parameter)) if host.exists(_KVM) else say("kvm_amd is not loaded")
        )
    if state not in ("Y", "1"):
        return Finding(False, say("KVM has {} off", mode))
    asids = re.search(rf"^{pool} ([0-9]+)", host.get("/sys/fs/cgroup/misc.capacity") or "", re.MULTILINE)
    limit = say(", for up to {} guests", int(asids.group(1))) if asids else ""
    return Finding(True, say("KVM has {} on{}", mode, limit))
