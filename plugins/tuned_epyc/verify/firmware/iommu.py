"""The IOMMU. Guests' devices need it, and so does a CPU with a high APIC id."""

import re
from typing import Iterator, Optional

from tuned_epyc.host import apic
from tuned_epyc.host.system import Host
from tuned_epyc.message import Argument, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen, kernel_arguments, on_off

_ID = "firmware.iommu"
_ACPI = "/sys/firmware/acpi/tables"
# Without the IOMMU's interrupt remapping, Linux gives up x2APIC mode. An id then has 8 bits, and 255 means every CPU.
_HIGHEST_ID_WITHOUT_IOMMU = 254
_OFF = re.compile(r"(amd[_-])?iommu=(.*,)?off(,.*)?")
_ENABLE = say("Enable the IOMMU in the firmware, and boot without amd_iommu=off or iommu=off.")
_DISABLE = say("Disable the IOMMU in the firmware, unless you need VFIO or its protection from stray DMA.")
_SMT_FIRST = say(
    "Disable SMT in the firmware first, and verify again: with SMT on, some CPUs cannot start without the IOMMU."
)


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.profile == KVM_HOST:
        yield Rule(_ID, say("IOMMU on"), _ENABLE, lambda: _state(host, True))
    elif plan.profile == LOWLATENCY:
        yield _by_apic_ids(host, apic.highest(host), plan.topology.threads_per_core)


def _by_apic_ids(host: Host, highest: Optional[int], threads: int) -> Rule:
    if highest is None:
        return Rule(_ID, say("IOMMU off, unless a CPU needs it"), "", lambda: _no_ids(host))
    if highest <= _HIGHEST_ID_WITHOUT_IOMMU:
        return Rule(_ID, say("IOMMU off"), _DISABLE, lambda: _state(host, False))
    # This profile advises disabling SMT in the firmware, which drops the thread's bit from each id. Under nosmt the
    # ids keep that bit, and `threads` is 1. If the IOMMU is off already, CPUs are missing now, whatever SMT will be.
    if highest // threads <= _HIGHEST_ID_WITHOUT_IOMMU and _is_on(host):
        return Rule(_ID, say("IOMMU off, once SMT is off"), _SMT_FIRST, lambda: _state(host, False))
    fix = say(
        "{} APIC ids reach {}, and without it no CPU above {} can start.", _ENABLE, highest, _HIGHEST_ID_WITHOUT_IOMMU
    )
    return Rule(_ID, say("IOMMU on"), fix, lambda: _state(host, True))


def _no_ids(host: Host) -> Finding:
    cause = safe("the ACPI table APIC is absent or damaged" if host.is_root() else "only root can read the APIC ids")
    raise Unseen(say("{}, so it is not known whether a CPU needs the IOMMU", cause))


def _switch(host: Host) -> str:
    return next(filter(_OFF.fullmatch, kernel_arguments(host)), "")


def _is_on(host: Host) -> bool:
    """The firmware publishes the IVRS table only for an IOMMU that it has enabled."""
    return host.exists(_ACPI + "/IVRS") and not _switch(host)


def _state(host: Host, wanted: bool) -> Finding:
    switch = _switch(host)
    if switch:
        return Finding(not wanted, say("{} turns the IOMMU off", Argument(switch)))
    if not host.names(_ACPI):
        raise Unseen(say("the ACPI tables are not visible"))
    is_on = _is_on(host)
    return Finding(is_on == wanted, say("the IOMMU is {}", on_off(is_on)))
