"""The kernel command line of a plan."""

import re
from typing import List, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.planning import profiles
from tuned_epyc.planning.hugepages import Reservation
from tuned_epyc.planning.kernel_args import name
from tuned_epyc.planning.settings import Guests, Idle, Isolation, Settings, Sev

# In bytes. x86 limits the whole command line to 2 KiB, so past the first limit we leave out what is only implied.
SOFT_LIMIT = 700
HARD_LIMIT = 1700

_FIXED = {
    profiles.LOWLATENCY: (
        "skew_tick=1",
        "tsc=nowatchdog",
        "nmi_watchdog=0",
        "transparent_hugepage=never",
        # The profile also sets the sysctl. Without this argument, each TuneD restart would flip the sysctl on and
        # off, which patches kernel text and so interrupts every CPU.
        "numa_balancing=disable",
        "pcie_aspm.policy=performance",
        # Without this, each TuneD restart would switch every CPU to the default governor and back.
        "cpufreq.default_governor=performance",
    ),
    profiles.HPC: ("iommu=pt", "tsc=nowatchdog"),
    profiles.KVM_HOST: ("iommu=pt",),
    profiles.EDA: (),
}
_SEV = {
    Sev.OFF: (),
    Sev.SEV: ("kvm_amd.sev=1",),
    Sev.ES: ("kvm_amd.sev=1", "kvm_amd.sev_es=1"),
    Sev.SNP: ("kvm_amd.sev=1", "kvm_amd.sev_es=1", "kvm_amd.sev_snp=1"),
}
# Arguments that stop the IOMMU from translating, which SNP needs. iommu= and amd_iommu= take lists of flags, and
# iommu.passthrough= takes any of the kernel's spellings of true.
_NO_TRANSLATION = re.compile(r"(iommu=(.*,)?(pt|off)|amd[_-]iommu=(.*,)?off)(,.*)?|iommu\.passthrough=(?i:[1yt].*|on)")


def build(
    profile: str, settings: Settings, housekeeping: CpuSet, isolated: CpuSet, pages: Optional[Reservation]
) -> Tuple[Tuple[str, ...], Warnings]:
    """Returns the boot arguments, and warnings about them."""
    own = [argument for argument in _FIXED[profile] if not breaks_snp(settings, argument)]
    own += _SEV[settings.sev]
    own += _isolation(profile, settings, cpulist.to_text(housekeeping), cpulist.to_text(isolated)) if isolated else []
    own += ["idle=poll"] if settings.idle == Idle.POLL else []
    own += ["default_hugepagesz=1G", "hugepagesz=1G", f"hugepages={pages.total}"] if pages and pages.at_boot else []
    warnings = Warnings(
        f"boot_args_drop names {word}, which the plan does not have."
        for word in settings.boot_args_drop
        if not any(_drops(word, argument) for argument in own)
    )
    kept = [argument for argument in own if not any(_drops(word, argument) for word in settings.boot_args_drop)]
    _check_additions(settings, kept)
    return tuple(_fitted(kept + list(settings.boot_args_add))), warnings


def breaks_snp(settings: Settings, argument: str) -> bool:
    return settings.sev == Sev.SNP and bool(_NO_TRANSLATION.fullmatch(argument))


def _isolation(profile: str, settings: Settings, housekeeping: str, isolated: str) -> List[str]:
    # The kernel never balances a CPU of isolcpus=domain again, so such a CPU could not be lent.
    is_dynamic = settings.isolation == Isolation.DYNAMIC
    flags = "managed_irq" if settings.load_balance or is_dynamic else "managed_irq,domain"
    tickless = [f"nohz_full={isolated}", f"rcu_nocbs={isolated}", f"isolcpus={flags},{isolated}"]
    irqs = [f"irqaffinity={housekeeping}"]
    if profile == profiles.LOWLATENCY and not is_dynamic:
        return [*tickless, *irqs, f"systemd.cpu_affinity={housekeeping}"]
    # All others leave out systemd.cpu_affinity. Guests, pods and batch jobs would inherit that mask, and from
    # Linux 6.2 they would keep it even inside their own cpusets.
    if is_dynamic or settings.guests == Guests.DEDICATED:
        return tickless + irqs
    return irqs if settings.load_balance else tickless[2:] + irqs


def _drops(word: str, argument: str) -> bool:
    """A bare name drops the argument whatever its value."""
    return name(word) == name(argument) and ("=" not in word or word.partition("=")[2] == argument.partition("=")[2])


def _check_additions(settings: Settings, own: List[str]) -> None:
    owned = {name(argument): argument for argument in own}
    for argument in settings.boot_args_add:
        if breaks_snp(settings, argument):
            raise UserError(f"boot_args_add: {argument} disables SEV-SNP", "Take it out, or change sev = snp.")
        if name(argument) in owned:
            planned = owned[name(argument)]
            fix = f"Take it out, or replace the plan's argument by also setting boot_args_drop = {planned}"
            raise UserError(f"boot_args_add has {argument}, but the plan already sets {planned}", fix)


def _fitted(arguments: List[str]) -> List[str]:
    if _size(arguments) > SOFT_LIMIT and "nohz_full" in map(name, arguments):
        arguments = [argument for argument in arguments if name(argument) != "rcu_nocbs"]  # nohz_full implies it.
    if _size(arguments) > HARD_LIMIT:
        problem = f"the boot arguments take {_size(arguments):,} bytes, over the limit of {HARD_LIMIT:,}"
        raise UserError(problem, "Use CPU lists with fewer, longer ranges, or shorten boot_args_add.")
    return arguments


def _size(arguments: List[str]) -> int:
    return len(" ".join(arguments))
