"""What Linux sees of the processor's settings: SMT, boost, C-states, the IOMMU, SVM, encryption and the fabric."""

import re
from typing import Callable, Optional

from tuned_epyc import cmdline
from tuned_epyc.host import boost, hsmp
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import Argument, ErrorText, Name, safe, say, why
from tuned_epyc.verify.firmware import dmi
from tuned_epyc.verify.firmware.rule import Finding, Unseen

# The kernel's X86_FEATURE numbers: 32 * word + bit. Words 4 and 6 mirror CPUID registers, so they never change.
HYPERVISOR = 4 * 32 + 31
SVM = 6 * 32 + 2

_HIDES_C_STATES = r"(idle=poll|idle=halt|cpuidle\.off=|processor\.max_cstate=).*"
_ACPI, _KVM = "/sys/firmware/acpi/tables", "/sys/module/kvm_amd"
_IOMMU_OFF = r"(amd[_-])?iommu=(.*,)?off(,.*)?"
# The share of the configured speed that counts as full speed. Below 1, because DMI rounds speeds.
_FULL_SPEED = 0.97


def has_feature(host: Host, feature: int) -> bool:
    """Reads sysfs, because on older kernels a read of /proc/cpuinfo interrupts the other CPUs."""
    return f"{feature:04X}" in (host.get(f"{CPU_FOLDER}/modalias") or "").split(",")


def _argument(host: Host, pattern: str) -> str:
    """The first of the kernel's arguments that matches, or an empty string."""
    words = cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    return Argument(next((word for word in words if re.fullmatch(pattern, word)), ""))


def on_off(state: bool) -> str:
    return safe("on" if state else "off")


def smt(host: Host, topology: Topology, wanted: Optional[bool]) -> Finding:
    active = topology.threads_per_core > 1
    by_kernel = not active and host.get(f"{CPU_FOLDER}/smt/control") in ("off", "forceoff")
    actual = say("SMT is off in the kernel") if by_kernel else say("SMT is {}", on_off(active))
    return Finding(wanted in (None, active), actual)


def boosting(host: Host, wanted: bool) -> Finding:
    """Ignores the cpb CPU flag: some kernels set the flag on every Zen processor, whatever the firmware says."""
    try:
        states = boost.read(host).in_effect
    except OSError as error:
        raise Unseen(say("cannot read a boost switch: {}", ErrorText(error.strerror))) from None
    if not states:
        raise Unseen(say("no cpufreq driver offers a boost switch"))
    if len(set(states)) > 1:
        return Finding(False, say("boost is on in {} of {} cpufreq policies", sum(states), len(states)))
    return Finding(states[0] == wanted, say("boost is {}", on_off(states[0])))


def c_states(host: Host, topology: Topology, wanted: bool) -> Finding:
    argument = _argument(host, _HIDES_C_STATES)
    if argument:
        raise Unseen(say("{} hides the firmware's C-states", argument))
    if host.get(f"{CPU_FOLDER}/cpuidle/current_driver") is None:
        raise Unseen(say("this kernel has no cpuidle"))
    names = map(host.get, host.glob(f"{CPU_FOLDER}/cpu{topology.boot_cpu}/cpuidle/state*/name"))
    deep = [Name(name) for name in names if name and name not in ("POLL", "C1")]
    offered = say(", ").join(deep) or say("no C-state below C1")
    return Finding(bool(deep) == wanted, say("the firmware offers {}", offered))


def no_apic_ids(host: Host) -> Finding:
    cause = safe("the ACPI table APIC is absent or damaged" if host.is_root() else "only root can read the APIC ids")
    raise Unseen(say("{}, so it is not known whether a CPU needs the IOMMU", cause))


def has_iommu(host: Host) -> bool:
    """The firmware publishes the IVRS table only for an IOMMU that it has enabled."""
    return host.exists(_ACPI + "/IVRS") and not _argument(host, _IOMMU_OFF)


def iommu_setting(host: Host) -> Optional[str]:
    return on_off(host.exists(_ACPI + "/IVRS")) if host.names(_ACPI) else None


def iommu(host: Host, wanted: Optional[bool]) -> Finding:
    switch = _argument(host, _IOMMU_OFF)
    if switch:
        return Finding(not wanted, say("{} turns the IOMMU off", switch))
    if not host.names(_ACPI):
        raise Unseen(say("the ACPI tables are not visible"))
    return Finding(wanted in (None, has_iommu(host)), say("the IOMMU is {}", on_off(has_iommu(host))))


def tsme_setting(host: Host) -> Optional[str]:
    statuses = set(map(host.get, host.glob("/sys/bus/pci/drivers/ccp/*/tsme_status")))
    return on_off("1" in statuses) if statuses & {"0", "1"} else None


def encryption(host: Host) -> Finding:
    tsme = tsme_setting(host)
    if tsme == "on":
        return Finding(False, say("TSME is on"))
    if _argument(host, "mem_encrypt=on"):
        return Finding(False, say("mem_encrypt=on asks for SME"))
    if tsme is None:
        raise Unseen(say("the ccp driver does not report TSME"))
    return Finding(True, say("TSME is off, and SME is not asked for"))


def svm(host: Host) -> Finding:
    """Goes by kvm_amd, because older kernels keep the svm CPU flag even when the firmware has locked SVM off."""
    if host.exists(_KVM) and host.exists("/dev/kvm"):
        return Finding(True, say("SVM is on"))
    if has_feature(host, SVM):
        return Finding(False, say("kvm_amd is not loaded, so SVM may be off"))
    return Finding(False, say("SVM is off"))


def sev(host: Host, mode: str, parameter: str, pool: str) -> Finding:
    if not host.exists(_KVM):
        raise Unseen(say("kvm_amd is not loaded"))
    state = host.get(f"{_KVM}/parameters/{parameter}")
    if state is None:
        raise Unseen(say("this kernel's KVM has no {}", safe(parameter)))
    if state not in ("Y", "1"):
        return Finding(False, say("KVM has {} off", mode))
    asids = re.search(rf"^{pool} ([0-9]+)", host.get("/sys/fs/cgroup/misc.capacity") or "", re.MULTILINE)
    limit = say(", for up to {} guests", int(asids.group(1))) if asids else ""
    return Finding(True, say("KVM has {} on{}", mode, limit))


def on_each_socket(look: Callable[[Host, int], Finding], host: Host, topology: Topology) -> Finding:
    try:
        found = [look(host, socket) for socket in range(len(topology.sockets))]
    except OSError as error:
        raise Unseen(why(error)) from None
    lines = tuple(say("socket {} {}", socket, finding.actual) for socket, finding in enumerate(found))
    return Finding(all(finding.good for finding in found), say("; ").join(lines))


def power(host: Host, socket: int) -> Finding:
    limit, most = (hsmp.send(host, socket, question)[0] for question in (hsmp.POWER_LIMIT, hsmp.POWER_LIMIT_MAX))
    return Finding(limit >= most, say("may draw {:g} W of {:g} W", limit / 1000, most / 1000))


def clocks(host: Host, socket: int) -> Finding:
    """HSMP gives the clocks and not the P-state. Memory that runs below its configured speed is not in P0."""
    fabric, memory = hsmp.send(host, socket, hsmp.FCLK_MCLK)
    speed = dmi.speed(dmi.slots(host))
    if not speed:
        raise Unseen(say("DMI does not give the memory's speed"))
    actual = say("runs its fabric at {} MHz and its memory at {} of {} MT/s", fabric, 2 * memory, speed)
    return Finding(2 * memory >= speed * _FULL_SPEED, actual)
