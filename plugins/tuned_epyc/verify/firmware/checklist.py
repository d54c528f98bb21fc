"""Firmware settings that Linux cannot see, as a list for the user to check by hand."""

from typing import Iterator

from tuned_epyc import units
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import EDA, HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware.rule import Finding, Rule

_ITEMS = {
    LOWLATENCY: (
        "Determinism: performance",
        "Memory patrol scrub: off",
        "Memory P-states: off",
        "DRAM power-down: off",
        "SVM and SR-IOV: off, unless you use them",
        "xGMI link width: forced to x16",
    ),
    HPC: (
        "Determinism: power",
        "cTDP: the part's maximum",
        "APBDIS: 1, with SoC P-state P0",
        "DF C-states: off",
        "PCIe 10-bit tags: on",
        "xGMI link speed: the highest (32 Gb/s on EPYC 9004)",
    ),
    EDA: ("Determinism: power", "Fabric P-states: off (APBDIS 1)"),
    KVM_HOST: ("SR-IOV: on, if guests get virtual functions",),
}
_SEV_ITEM = "SEV-ES ASID Space Limit: above the number of SEV-ES and SNP guests; the rest serve plain SEV"
_FIX = "Go through the list in the firmware's set-up, then waive this check."


def rules(_: object, plan: Plan) -> Iterator[Rule]:
    linked = len(plan.topology.sockets) > 1
    items = tuple(item for item in _ITEMS[plan.profile] if linked or not item.startswith("xGMI"))
    items += () if plan.settings.sev == "off" else (_SEV_ITEM,)
    finding = Finding(False, f"{units.count(len(items), 'firmware setting')} that Linux cannot see", items)
    yield Rule("firmware.checklist", "checked by hand", _FIX, lambda: finding)
