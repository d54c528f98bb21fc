"""The firmware's settings that Linux sees for certain. They settle what a BIOS dump calls Auto."""

from typing import Any, Callable, Dict, Optional

from tuned_epyc.bios.wants import OFF, ON, Known
from tuned_epyc.host import apic
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.stored_json import field
from tuned_epyc.verify.firmware import layout, processor
from tuned_epyc.verify.firmware.rule import Unseen


def why_unseen(host: Host, topology: Topology) -> str:
    """Empty if Linux sees an EPYC server's firmware here."""
    if processor.has_feature(host, processor.HYPERVISOR):
        return "a virtual machine cannot see its host's firmware"
    return "" if generations.is_epyc(topology.processor) else "the advice is for EPYC processors only"


def in_topology(topology: Topology) -> Known:
    """Offline CPUs may be siblings that the kernel has turned off, so they leave SMT unknown."""
    smt = ON if topology.threads_per_core > 1 else None if topology.offline else OFF
    states = _states(
        smt=lambda: smt,
        nps=lambda: str(layout.nps_setting(topology)),
        l3_as_numa=lambda: OFF if layout.l3_as_numa(topology).good else ON,
    )
    return Known(topology, states)


def for_the_iommu(host: Host, topology: Topology) -> Known:
    """Only the facts that the advice depends on."""
    uses_vfio = bool(host.glob("/sys/bus/pci/drivers/*vfio*/????*:??:??.?") or host.glob("/dev/vfio/[0-9]*"))
    return Known(topology, {"iommu": ON} if processor.has_iommu(host) else {}, apic.highest(host), uses_vfio)


def on_host(host: Host, topology: Topology) -> Known:
    """Linux can turn boost, SVM and SEV off by itself, so only `on` says something about the firmware."""
    if why_unseen(host, topology):
        return Known()
    states = _states(
        boost=lambda: ON if processor.boosting(host, True).good else None,
        c_states=lambda: ON if processor.c_states(host, topology, True).good else OFF,
        iommu=lambda: processor.iommu_setting(host),
        svm=lambda: ON if processor.svm(host).good else None,
        tsme=lambda: processor.tsme_setting(host),
        sev=lambda: ON if processor.sev(host, "sev", "sev", "sev").good else None,
        snp=lambda: ON if processor.sev(host, "snp", "sev_snp", "sev_es").good else None,
        power_limit=lambda: "max" if processor.on_each_socket(processor.power, host, topology).good else None,
    )
    states.update(in_topology(topology).states)
    if host.get(f"{CPU_FOLDER}/smt/control") in ("off", "forceoff"):
        states.pop("smt", None)
    return for_the_iommu(host, topology)._replace(states=states)


def to_json(known: Known) -> Dict[str, Any]:
    return {"states": known.states, "highest_apic_id": known.highest_apic_id, "uses_vfio": known.uses_vfio}


def from_json(data: Any, topology: Topology) -> Known:
    states = field(data, "states", dict)
    return Known(
        topology,
        {concept: field(states, concept, str) for concept in states},
        field(data, "highest_apic_id", Optional[int]),
        field(data, "uses_vfio", bool),
    )


def _states(**looks: Callable[[], Optional[str]]) -> Dict[str, str]:
    found = {}
    for concept, look in looks.items():
        try:
            found[concept] = look() or ""
        except Unseen:
            continue
    return {concept: state for concept, state in found.items() if state}
