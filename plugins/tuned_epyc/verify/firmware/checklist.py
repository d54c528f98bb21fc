"""Firmware settings that Linux cannot see, as a list for the user to check by hand."""

from typing import Iterator

from tuned_epyc.machine import generations
from tuned_epyc.message import counted, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import EDA, HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.verify.firmware.rule import Finding, Rule

_ITEMS = {
    LOWLATENCY: (
        "Preset: the server maker's for low latency, before any other change",
        "Determinism: performance",
        "L1 and L2 stream prefetchers: on",
        "Preferred I/O: off",
        "Periodic directory rinse: on",
        "Memory interleaving: off",
        "Memory refresh rate: 1x",
        "Memory patrol scrub: off",
        "Memory P-states: off",
        "DRAM power-down: off",
        "Cooling: increased",
        "SVM and SR-IOV: off, unless you use them",
        "xGMI link width: forced to x16",
    ),
    HPC: (
        "Preset: if you use the server maker's for HPC, check that it leaves C-states and boost on",
        "Determinism: power",
        "cTDP: the part's maximum",
        "APBDIS: 1, with SoC P-state P0",
        "DF C-states: off",
        "x2APIC: auto",
        "Speculative stores: more speculative",
        "PCIe 10-bit tags: on",
        "xGMI link speed: the highest (32 Gb/s on EPYC 9004)",
    ),
    EDA: ("Determinism: power", "Fabric P-states: off (APBDIS 1)"),
    KVM_HOST: ("SR-IOV: on, if guests get virtual functions",),
}
_BOOST_ITEMS = {
    LOWLATENCY: "Boost limit (Fmax), if boost is on: below the peak (AMD used 3,700 MHz on the 3.9 GHz EPYC 7F32)",
    HPC: "Boost limit (Fmax): set by hand (AMD used 3,700 MHz on the EPYC 9654)",
}
_ROME_ITEM = "Memory speed: 2933 MT/s, in step with the fabric, unless bandwidth limits the application"
_SEV_ITEM = "SEV-ES ASID Space Limit: above the number of SEV-ES and SNP guests; the rest serve plain SEV"
_FIX = say("Go through the list in the firmware's set-up, then waive this check.")


def rules(_: object, plan: Plan) -> Iterator[Rule]:
    items = tuple(map(safe, _items(plan)))
    finding = Finding(False, say("{} that Linux cannot see", counted(len(items), "firmware setting")), items)
    yield Rule("firmware.checklist", say("checked by hand"), _FIX, lambda: finding)


def _items(plan: Plan) -> Iterator[str]:
    linked = len(plan.topology.sockets) > 1
    yield from (item for item in _ITEMS[plan.profile] if linked or not item.startswith("xGMI"))
    if plan.profile in _BOOST_ITEMS and plan.settings.boost != "off":
        yield _BOOST_ITEMS[plan.profile]
    known = generations.generation(plan.topology.processor)
    if plan.profile == LOWLATENCY and known and known.name == "Rome":
        yield _ROME_ITEM
    if plan.settings.sev != "off":
        yield _SEV_ITEM
