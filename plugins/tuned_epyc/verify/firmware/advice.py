"""Turns what a profile wants of the firmware into rules for what Linux sees, and a checklist for the rest."""

from typing import Dict, Iterator, List, Optional

from tuned_epyc.bios import wants
from tuned_epyc.bios.wants import ON, Known, Want
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.message import counted, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import HPC, KVM_HOST
from tuned_epyc.verify.firmware import dmi, layout, processor, seen
from tuned_epyc.verify.firmware.processor import on_off
from tuned_epyc.verify.firmware.rule import Finding, Rule

_Wants = Dict[str, Want]

# A rule covers these concepts, and SVM where it is wanted on. The fabric's rule sees one moment, so that is not here.
_COVERED = (
    "smt",
    "nps",
    "l3_as_numa",
    "boost",
    "c_states",
    "power_limit",
    "iommu",
    "tsme",
    "sme",
    "sev",
    "snp",
    "snp_memory",
)
# For each value of `sev`: kvm_amd's parameter, the guests' ASID pool, and the firmware settings to enable.
_SEV = {
    "sev": ("sev", "sev", "SMEE and SEV Control"),
    "sev-es": ("sev_es", "sev_es", "SMEE and SEV Control, and an SEV-ES ASID Space Limit above 1"),
    "snp": ("sev_snp", "sev_es", "SMEE, SEV-SNP, SNP Memory Coverage, and an SEV-ES ASID Space Limit above 1"),
}


def rules(host: Host, plan: Plan) -> List[Rule]:
    known = seen.for_the_iommu(host, plan.topology)
    wanted = wants.of(plan.profile, plan.settings, known)
    return [
        *_cores(host, plan.topology, wanted),
        *_memory(host, plan, wanted),
        _iommu(host, plan.profile, known, wanted["iommu"]),
        *_protection(host, plan, wanted),
        *_fabric(host, plan.topology, wanted),
        _checklist(wanted),
    ]


def _is_on(wanted: _Wants, concept: str) -> Optional[bool]:
    """None if the profile has no preference."""
    states = wanted[concept].states if concept in wanted else ()
    return ON in states if states else None


def _cores(host: Host, topology: Topology, wanted: _Wants) -> Iterator[Rule]:
    smt, fast, deep = (_is_on(wanted, concept) for concept in ("smt", "boost", "c_states"))
    fix = say("Enable SMT in the firmware, and boot without nosmt.") if smt else say("Disable SMT in the firmware.")
    yield Rule(
        "firmware.smt", say("SMT {}", safe(wanted["smt"].advice)), fix, lambda: processor.smt(host, topology, smt)
    )
    if fast is not None:
        fix = say("Enable Core Performance Boost in the firmware.")
        if not fast:
            fix = say("Set boost = off, or in the firmware disable or cap boost (Fmax). Linux sees no cap.")
        yield Rule("firmware.boost", say("boost {}", on_off(fast)), fix, lambda: processor.boosting(host, bool(fast)))
    if deep is not None:
        fix = say("{} Global C-state Control in the firmware.", safe("Enable" if deep else "Disable"))
        expected = say("core C-states {}", on_off(deep))
        yield Rule("firmware.c_states", expected, fix, lambda: processor.c_states(host, topology, bool(deep)))


def _memory(host: Host, plan: Plan, wanted: _Wants) -> Iterator[Rule]:
    topology, nps = plan.topology, wanted["nps"]
    fix = say("Set NUMA Nodes Per Socket to {} in the firmware.", safe(nps.advice))
    yield Rule("firmware.nps", safe(nps.advice), fix, lambda: layout.nps(topology, nps.states))
    if "l3_as_numa" in wanted:
        fix = say("Disable ACPI SRAT L3 Cache As NUMA Domain in the firmware.")
        yield Rule("firmware.l3_as_numa", say("L3 as NUMA off"), fix, lambda: layout.l3_as_numa(topology))
    expected = say("sockets of one size, and nodes of one size")
    fix = say("Look for a failed or missing DIMM, and for cores or CCDs switched off in the firmware.")
    yield Rule("firmware.symmetry", expected, fix, lambda: layout.symmetry(topology))
    fix = say("Fit the same DIMMs to every channel, in the order of the board's manual.")
    yield Rule("firmware.dimms", say("the same DIMMs on every channel"), fix, lambda: dmi.dimms(host, topology))
    if plan.profile == HPC:
        fix = say("Fit dual-rank DIMMs. In AMD's tests, single-rank DIMMs gave about 6 % less bandwidth.")
        yield Rule("firmware.dimm_ranks", say("DIMMs of two ranks or more"), fix, lambda: dmi.ranks(host))


def _iommu(host: Host, profile: str, known: Known, want: Want) -> Rule:
    is_on = ON in want.states if want.states else None
    if is_on:
        fix = f"Enable the IOMMU in the firmware, and boot without amd_iommu=off or iommu=off. {want.reason}"
    else:
        fix = (
            want.waits_for
            or "Disable the IOMMU in the firmware, unless you need VFIO or its protection from stray DMA."
        )

    def look() -> Finding:
        depends_on_ids = known.highest_apic_id is None and profile != KVM_HOST and not known.uses_vfio
        if depends_on_ids and not (is_on and processor.has_iommu(host)):
            return processor.no_apic_ids(host)
        return processor.iommu(host, is_on)

    return Rule("firmware.iommu", say("IOMMU {}", safe(want.advice)), safe(fix), look)


def _protection(host: Host, plan: Plan, wanted: _Wants) -> Iterator[Rule]:
    if "tsme" in wanted:
        fix = say(
            "Unless your policy requires encryption, disable TSME in the firmware and boot without mem_encrypt=on."
        )
        yield Rule("firmware.memory_encryption", say("TSME and SME off"), fix, lambda: processor.encryption(host))
    if _is_on(wanted, "svm"):
        yield Rule("firmware.svm", say("SVM on"), say("Enable SVM Mode in the firmware."), lambda: processor.svm(host))
    if "sev" in wanted:
        mode = safe(plan.settings.sev)
        parameter, pool, switches = _SEV[mode]
        expected = say("KVM can run {} guests", mode)
        fix = say("Boot with the plan's arguments, and in the firmware enable {}.", safe(switches))
        yield Rule("firmware.sev", expected, fix, lambda: processor.sev(host, mode, parameter, pool))


def _fabric(host: Host, topology: Topology, wanted: _Wants) -> Iterator[Rule]:
    if "power_limit" in wanted:
        expected = say("the power limit at its maximum")
        fix = say("Set cTDP and PPL to the part's maximum in the firmware, or set power_limit = max.")
        yield Rule(
            "firmware.power_limit", expected, fix, lambda: processor.on_each_socket(processor.power, host, topology)
        )
    if "fabric_pstate" in wanted:
        expected = say("the memory clock of P-state P0")
        fix = say("Set APBDIS to 1 and the SoC P-state to P0 in the firmware.")
        yield Rule(
            "firmware.fabric_pstate", expected, fix, lambda: processor.on_each_socket(processor.clocks, host, topology)
        )


def _checklist(wanted: _Wants) -> Rule:
    covered = _COVERED + (("svm",) if _is_on(wanted, "svm") else ())
    unseen = (want for name, want in wanted.items() if name not in covered)
    items = tuple(say("{}: {}", safe(want.title), safe(want.advice)) for want in unseen)
    finding = Finding(False, say("{} that Linux cannot see", counted(len(items), "firmware setting")), items)
    fix = say("Judge them with `epyc-tune firmware --bios FILE`, or in the firmware's set-up, then waive this check.")
    return Rule("firmware.checklist", say("checked by hand"), fix, lambda: finding, is_by_hand=True)
