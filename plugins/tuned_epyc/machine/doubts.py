"""Warnings about a topology that cannot be true. A hypervisor or the firmware has usually misreported the caches."""

from typing import Iterator, List

from tuned_epyc.cpulist import to_text
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology


def about(topology: Topology, is_mapped: bool = False) -> List[str]:
    """`is_mapped` means that the CCXs are from ccx_map. They are believed: a guest may misname its processor too."""
    complaints = [f'hwloc complains: "{complaint}"' for complaint in topology.complaints]
    if is_mapped:
        return complaints
    found = [f"{complaint} If the CCXs are wrong, give the real ones in ccx_map." for complaint in complaints]
    return found + [f"{fault}. Give the real CCXs in ccx_map." for fault in _about_ccxs(topology)]


def _about_ccxs(topology: Topology) -> Iterator[str]:
    known = generations.generation(topology.processor)
    if known is None or known.cores_per_ccx is None:
        return
    largest = max(len(topology.cores_in(ccx)) for ccx in topology.ccxs)
    if largest > known.cores_per_ccx:
        yield f"{largest} cores appear to share an L3, but {known.name} has at most {known.cores_per_ccx} in a CCX"
        return
    for noun, parts in (("sockets", topology.sockets), ("NUMA nodes", [node.cpus for node in topology.nodes])):
        for ccx in topology.ccxs:
            if not any(ccx <= part for part in parts):
                yield f"CPUs {to_text(ccx)} appear to share an L3 across {noun}, which {known.name} cannot do"
                return
