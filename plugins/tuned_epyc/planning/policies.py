"""The named rules that pick housekeeping CPUs."""

from typing import List, NamedTuple, Sequence

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import profiles

_CORES_PER_HOUSEKEEPER = 16
_LARGEST_WHOLE_CCX = 16  # In cores.
_MOST_SOCKETS = 2


class Pick(NamedTuple):
    cpus: CpuSet
    reason: str


def pick(policy: str, topology: Topology, profile: str, nic_cpus: CpuSet) -> List[Pick]:
    if policy == "auto":
        return _auto(topology, profile, nic_cpus)
    unit, _, area = policy.split("-")
    if area == "socket":
        areas = [(f"socket {index}", cpus) for index, cpus in enumerate(topology.sockets)]
    else:
        areas = [(node.name, node.cpus) for node in topology.nodes if node.cpus]
    picks = []
    for name, cpus in areas:
        first = min(_preferred(topology, cpus, nic_cpus))
        chosen = next(part for part in (topology.ccxs if unit == "ccx" else topology.cores) if first in part)
        picks.append(_pick(name, chosen, f"one {'CCX' if unit == 'ccx' else 'core'}, by housekeeping = {policy}"))
    return picks


def _pick(area: str, cpus: CpuSet, why: str) -> Pick:
    return Pick(cpus, f"{area.capitalize()} keeps {cpulist.to_text(cpus)}: {why}.")


def _auto(topology: Topology, profile: str, nic_cpus: CpuSet) -> List[Pick]:
    sockets = topology.sockets
    picks = [_auto_on(f"socket {i}", socket, topology, profile, nic_cpus) for i, socket in enumerate(sockets)]
    used_up = any(p.cpus >= socket and not _offline_cores(topology, socket) for p, socket in zip(picks, sockets))
    socket_per_core = len(sockets) == len(topology.cores) > _MOST_SOCKETS
    if socket_per_core or (used_up and len(sockets) > 1):
        name = "the machine, planned as one socket since its sockets are too small to split,"
        return [_auto_on(name, topology.online, topology, profile, nic_cpus)]
    return picks


def _auto_on(name: str, socket: CpuSet, topology: Topology, profile: str, nic_cpus: CpuSet) -> Pick:
    ccx = _preferred(topology, socket, nic_cpus)
    cores = topology.cores_in(ccx)
    total = len(topology.cores_in(socket)) + _offline_cores(topology, socket)
    divisor, share = (2, "half") if profile == profiles.LOWLATENCY else (4, "a quarter")
    which = "its first CCX" if min(ccx) == min(socket) else "its first CCX away from the NICs"
    if len(cores) * divisor <= total and len(cores) <= _LARGEST_WHOLE_CCX:
        return _pick(name, ccx, f"{which}, whole, so that no isolated core shares an L3 with the system")
    taken = cores[: -(-total // _CORES_PER_HOUSEKEEPER)]
    excess = f"{_LARGEST_WHOLE_CCX} cores" if len(cores) * divisor <= total else f"{share} of its cores"
    return _pick(name, union(taken), f"{units.count(len(taken), 'core')} of {total}, as {which} is over {excess}")


def _preferred(topology: Topology, area: CpuSet, nic_cpus: CpuSet) -> CpuSet:
    """The area's first CCX away from the NICs, which the workload needs. The boot CPU's area always uses its first."""
    ccxs: Sequence[CpuSet] = topology.ccxs_in(area)
    if topology.boot_cpu in area:
        return ccxs[0]
    return next((ccx for ccx in ccxs if not ccx & nic_cpus), ccxs[0])


def _offline_cores(topology: Topology, socket: CpuSet) -> int:
    """Estimates the socket's offline cores. Counting them keeps housekeeping the same when idle cores go offline."""
    parked = topology.parked_cores
    if not parked:
        return 0
    sockets = 1 if socket == topology.online else len(topology.sockets)
    full_size = (len(topology.cores) + parked) // sockets
    return min(max(full_size - len(topology.cores_in(socket)), 0), parked)
