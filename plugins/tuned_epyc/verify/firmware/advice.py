"""What each profile wants of the firmware: rules for the settings that Linux sees, and a checklist for the rest."""

from typing import Iterator, List

from tuned_epyc.host import apic
from tuned_epyc.host.system import Host
from tuned_epyc.machine import generations
from tuned_epyc.message import counted, safe, say
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import EDA, HPC, KVM_HOST, LOWLATENCY
from tuned_epyc.planning.settings import Sev, Switch
from tuned_epyc.verify.firmware import dmi, layout, processor
from tuned_epyc.verify.firmware.processor import on_off
from tuned_epyc.verify.firmware.rule import Finding, Rule

# The settings on which the profiles differ. A profile that is not named has no preference.
_SMT = {LOWLATENCY: False, EDA: False, KVM_HOST: True}
_BOOST = {LOWLATENCY: False, HPC: True}
_C_STATES = {LOWLATENCY: False, HPC: True}
_IOMMU = {LOWLATENCY: False, KVM_HOST: True}
_NODES_PER_SOCKET = {LOWLATENCY: (1,), HPC: (4,), EDA: (2, 1), KVM_HOST: (1,)}
# The rules that only some profiles have.
_ONLY_FOR = {
    "firmware.l3_as_numa": (LOWLATENCY,),
    "firmware.memory_encryption": (LOWLATENCY, HPC),
    "firmware.svm": (KVM_HOST,),
    "firmware.power_limit": (HPC,),
    "firmware.dimm_ranks": (HPC,),
    "firmware.fabric_pstate": (LOWLATENCY, HPC, EDA),
}
# For each value of `sev`: kvm_amd's parameter, the guests' ASID pool, and the firmware settings to enable.
_SEV = {
    "sev": ("sev", "sev", "SMEE and SEV Control"),
    "sev-es": ("sev_es", "sev_es", "SMEE and SEV Control, and an SEV-ES ASID Space Limit above 1"),
    "snp": ("sev_snp", "sev_es", "SMEE, SEV-SNP, SNP Memory Coverage, and an SEV-ES ASID Space Limit above 1"),
}
# Without the IOMMU's interrupt remapping, Linux gives up x2APIC mode. An id then has 8 bits, and 255 means every CPU.
_HIGHEST_ID_WITHOUT_IOMMU = 254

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


def rules(host: Host, plan: Plan) -> List[Rule]:
    found = [rule for topic in (_cores, _memory, _protection, _fabric) for rule in topic(host, plan)]
    wanted = [rule for rule in found if rule.id not in _ONLY_FOR or plan.profile in _ONLY_FOR[rule.id]]
    items = tuple(map(safe, _checklist(plan)))
    finding = Finding(False, say("{} that Linux cannot see", counted(len(items), "firmware setting")), items)
    fix = say("Go through the list in the firmware's set-up, then waive this check.")
    return [*wanted, Rule("firmware.checklist", say("checked by hand"), fix, lambda: finding, is_by_hand=True)]


def _cores(host: Host, plan: Plan) -> Iterator[Rule]:
    smt = _SMT.get(plan.profile)
    expected = say("SMT as the application prefers") if smt is None else say("SMT {}", on_off(smt))
    fix = say("Enable SMT in the firmware, and boot without nosmt.") if smt else say("Disable SMT in the firmware.")
    yield Rule("firmware.smt", expected, fix, lambda: processor.smt(host, plan, smt))
    # An explicit boost setting is the site's decision, and replaces the profile's advice.
    fast = {Switch.ON: True, Switch.OFF: False}.get(plan.settings.boost, _BOOST.get(plan.profile))
    if fast is not None:
        fix = say("Enable Core Performance Boost in the firmware.")
        if not fast:
            fix = say("Set boost = off, or in the firmware disable or cap boost (Fmax). Linux sees no cap.")
        yield Rule("firmware.boost", say("boost {}", on_off(fast)), fix, lambda: processor.boosting(host, bool(fast)))
    if plan.profile in _C_STATES:
        deep = _C_STATES[plan.profile]
        fix = say("{} Global C-state Control in the firmware.", safe("Enable" if deep else "Disable"))
        expected = say("core C-states {}", on_off(deep))
        yield Rule("firmware.c_states", expected, fix, lambda: processor.c_states(host, plan, deep))


def _memory(host: Host, plan: Plan) -> Iterator[Rule]:
    topology = plan.topology
    wanted = layout.possible(topology, _NODES_PER_SOCKET[plan.profile])
    names = say(" or ").join(say("NPS{}", count) for count in wanted)
    fix = say("Set NUMA Nodes Per Socket to {} in the firmware.", names)
    yield Rule("firmware.nps", names, fix, lambda: layout.nps(topology, wanted))
    fix = say("Disable ACPI SRAT L3 Cache As NUMA Domain in the firmware.")
    yield Rule("firmware.l3_as_numa", say("L3 as NUMA off"), fix, lambda: layout.l3_as_numa(topology))
    expected = say("sockets of one size, and nodes of one size")
    fix = say("Look for a failed or missing DIMM, and for cores or CCDs switched off in the firmware.")
    yield Rule("firmware.symmetry", expected, fix, lambda: layout.symmetry(topology))
    fix = say("Fit the same DIMMs to every channel, in the order of the board's manual.")
    yield Rule("firmware.dimms", say("the same DIMMs on every channel"), fix, lambda: dmi.dimms(host, topology))
    fix = say("Fit dual-rank DIMMs. In AMD's tests, single-rank DIMMs gave about 6 % less bandwidth.")
    yield Rule("firmware.dimm_ranks", say("DIMMs of two ranks or more"), fix, lambda: dmi.ranks(host))


def _protection(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.profile in _IOMMU:
        yield _iommu(host, plan)
    fix = say("Unless your policy requires encryption, disable TSME in the firmware and boot without mem_encrypt=on.")
    yield Rule("firmware.memory_encryption", say("TSME and SME off"), fix, lambda: processor.encryption(host))
    yield Rule("firmware.svm", say("SVM on"), say("Enable SVM Mode in the firmware."), lambda: processor.svm(host))
    if plan.settings.sev != Sev.OFF:
        mode = safe(plan.settings.sev)
        parameter, pool, switches = _SEV[mode]
        expected = say("KVM can run {} guests", mode)
        fix = say("Boot with the plan's arguments, and in the firmware enable {}.", safe(switches))
        yield Rule("firmware.sev", expected, fix, lambda: processor.sev(host, mode, parameter, pool))


def _iommu(host: Host, plan: Plan) -> Rule:
    """Guests' devices need the IOMMU, and so does a CPU with a high APIC id."""

    def rule(expected: str, fix: str, wanted: bool) -> Rule:
        return Rule("firmware.iommu", expected, fix, lambda: processor.iommu(host, wanted))

    enable = say("Enable the IOMMU in the firmware, and boot without amd_iommu=off or iommu=off.")
    if _IOMMU[plan.profile]:
        return rule(say("IOMMU on"), enable, True)
    highest = apic.highest(host)
    if highest is None:
        return Rule("firmware.iommu", say("IOMMU off, unless a CPU needs it"), "", lambda: processor.no_apic_ids(host))
    if highest <= _HIGHEST_ID_WITHOUT_IOMMU:
        fix = say("Disable the IOMMU in the firmware, unless you need VFIO or its protection from stray DMA.")
        return rule(say("IOMMU off"), fix, False)
    # This profile advises disabling SMT in the firmware, which drops the thread's bit from each id. Under nosmt the
    # ids keep that bit, and a core has one thread. If the IOMMU is off already, CPUs are missing whatever SMT will be.
    if highest // plan.topology.threads_per_core <= _HIGHEST_ID_WITHOUT_IOMMU and processor.has_iommu(host):
        fix = say("Disable SMT in the firmware first, and verify again: ")
        fix += say("with SMT on, some CPUs cannot start without the IOMMU.")
        return rule(say("IOMMU off, once SMT is off"), fix, False)
    reason = say("APIC ids reach {}, and without it no CPU above {} can start.", highest, _HIGHEST_ID_WITHOUT_IOMMU)
    return rule(say("IOMMU on"), say("{} {}", enable, reason), True)


def _fabric(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.settings.power_limit in ("default", "max"):
        expected = say("the power limit at its maximum")
        fix = say("Set cTDP and PPL to the part's maximum in the firmware, or set power_limit = max.")
        yield Rule("firmware.power_limit", expected, fix, lambda: processor.on_each_socket(processor.power, host, plan))
    expected = say("the memory clock of P-state P0")
    fix = say("Set APBDIS to 1 and the SoC P-state to P0 in the firmware.")
    yield Rule("firmware.fabric_pstate", expected, fix, lambda: processor.on_each_socket(processor.clocks, host, plan))


def _checklist(plan: Plan) -> Iterator[str]:
    linked = len(plan.topology.sockets) > 1
    yield from (item for item in _ITEMS[plan.profile] if linked or not item.startswith("xGMI"))
    if plan.profile in _BOOST_ITEMS and plan.settings.boost != Switch.OFF:
        yield _BOOST_ITEMS[plan.profile]
    known = generations.generation(plan.topology.processor)
    if plan.profile == LOWLATENCY and known and known.name == "Rome":
        yield _ROME_ITEM
    if plan.settings.sev != Sev.OFF:
        yield _SEV_ITEM
