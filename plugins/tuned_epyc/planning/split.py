"""Divides the CPUs into housekeeping and isolated, by a list or a named policy, for now and for the next boot."""

from typing import Iterator, List, NamedTuple, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.planning import kernel_args, profiles, values
from tuned_epyc.planning.settings import Settings

_CORES_PER_HOUSEKEEPER = 16
_LARGEST_WHOLE_CCX = 16  # In cores.
_MOST_SOCKETS = 2


class _Pick(NamedTuple):
    cpus: CpuSet
    reason: str


class Split(NamedTuple):
    housekeeping: CpuSet
    isolated: CpuSet
    reasons: Tuple[str, ...]


def with_ccx_map(topology: Topology, ccxs: CpuSets) -> Topology:
    if not ccxs:
        return topology
    named = union(ccxs)
    _check_exist("ccx_map", named, topology)
    owner = {cpu: index for index, ccx in enumerate(ccxs) for cpu in ccx}
    repeated = frozenset(cpu for index, ccx in enumerate(ccxs) for cpu in ccx if owner[cpu] != index)
    split_cores = union(core for core in topology.cores if len(set(map(owner.get, core))) > 1)
    for cpus, fault in ((repeated, "repeats"), (topology.online - named, "leaves out"), (split_cores, "separates")):
        if cpus:
            fix = "Put each core, with all its threads, in exactly one list."
            raise UserError(f"ccx_map {fault} CPUs {cpulist.to_text(cpus)}", fix)
    return topology._replace(ccxs=within(ccxs, topology.online), l3_bytes=None)


def divide(topology: Topology, profile: str, settings: Settings) -> Split:
    if settings.housekeeping == "none" and not settings.isolated_cores:
        return Split(topology.online, NO_CPUS, ("Nothing is isolated: every CPU runs both the system and the work.",))
    if len(topology.cores) < 2 and not topology.parked_cores:
        fix = "Use a machine with two cores or more, or isolate nothing, as epyc-hpc and epyc-eda do by default."
        raise UserError("this machine has only one core, and isolation needs at least two", fix)
    if settings.isolated_cores:
        _check_exist("isolated_cores", settings.isolated_cores, topology)
        return _as_written("isolated_cores", topology.online - settings.isolated_cores, topology)
    if not isinstance(settings.housekeeping, str):
        _check_exist("housekeeping", settings.housekeeping, topology)
        return _as_written("housekeeping", topology.online & settings.housekeeping, topology)
    picks = _by_policy(settings.housekeeping, topology, profile, settings)
    housekeeping = union(pick.cpus for pick in picks)
    if housekeeping == topology.online:
        problem = f"housekeeping = {settings.housekeeping} leaves no online CPU to isolate on this machine"
        raise UserError(problem, _remedy(topology, profile, settings))
    return Split(housekeeping, topology.online - housekeeping, tuple(pick.reason for pick in picks))


def _remedy(topology: Topology, profile: str, settings: Settings) -> str:
    working = workable_policies(topology, profile, settings)
    if topology.parked_cores or not working:
        return f"Bring some of the offline CPUs, {cpulist.to_text(topology.offline)}, back online."
    return f"Use housekeeping = {working[0][0]}."


def workable_policies(topology: Topology, profile: str, settings: Settings) -> List[Tuple[str, CpuSet]]:
    """Each named policy that leaves something isolated, with its housekeeping CPUs."""
    names = [name for name in values.POLICIES if name != "none"]
    found = [(name, union(pick.cpus for pick in _by_policy(name, topology, profile, settings))) for name in names]
    return [(name, cpus) for name, cpus in found if cpus != topology.online]


def _by_policy(policy: str, topology: Topology, profile: str, settings: Settings) -> List[_Pick]:
    nics = filter(None, map(topology.device, settings.nic))
    nic_cpus = union(node.cpus for nic in nics for node in topology.nodes_of(nic.cpus))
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


def _pick(area: str, cpus: CpuSet, why: str) -> _Pick:
    return _Pick(cpus, f"{area.capitalize()} keeps {cpulist.to_text(cpus)}: {why}.")


def _auto(topology: Topology, profile: str, nic_cpus: CpuSet) -> List[_Pick]:
    sockets = topology.sockets
    picks = [_auto_on(f"socket {i}", socket, topology, profile, nic_cpus) for i, socket in enumerate(sockets)]
    used_up = any(p.cpus >= socket and not _offline_cores(topology, socket) for p, socket in zip(picks, sockets))
    socket_per_core = len(sockets) == len(topology.cores) > _MOST_SOCKETS
    if socket_per_core or (used_up and len(sockets) > 1):
        name = "the machine, planned as one socket since its sockets are too small to split,"
        return [_auto_on(name, topology.online, topology, profile, nic_cpus)]
    return picks


def _auto_on(name: str, socket: CpuSet, topology: Topology, profile: str, nic_cpus: CpuSet) -> _Pick:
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
    ccxs = topology.ccxs_in(area)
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


def near_nics(topology: Topology, settings: Settings, split: Split) -> Iterator[str]:
    """A sentence for each NIC that names its isolated CPUs, so that the user can pin threads near the NIC."""
    for name in settings.nic if split.isolated else ():
        device = topology.device(name)
        nodes = topology.nodes_of(device.cpus) if device else ()
        if nodes:
            near = cpulist.to_text(union(node.cpus for node in nodes) & split.isolated)
            cpus = f"isolated CPUs {near}" if near else "no isolated CPU"
            yield f"The nic {name} is on {', '.join(node.name for node in nodes)}, with {cpus}."


def _check_exist(key: str, cpus: CpuSet, topology: Topology) -> None:
    present = topology.present
    if cpus - present:
        problem = f"{key} names CPU {cpulist.to_text(cpus - present)}, which this machine does not have"
        raise UserError(problem, f"Choose from this machine's CPUs, {cpulist.to_text(present)}.")


def _as_written(key: str, housekeeping: CpuSet, topology: Topology) -> Split:
    if not housekeeping:
        raise UserError(f"{key} leaves no online CPU for housekeeping", f"Keep the boot CPU, {topology.boot_cpu}.")
    if topology.boot_cpu not in housekeeping:
        fix = f"Keep CPU {topology.boot_cpu} for housekeeping: it does the kernel's time keeping."
        raise UserError(f"{key} isolates the boot CPU, {topology.boot_cpu}", fix)
    if housekeeping == topology.online:
        raise UserError(f"{key} leaves no online CPU to isolate", "Change the list, or write housekeeping = none.")
    return Split(housekeeping, topology.online - housekeeping, (f"The CPUs are as written in {key}.",))


def at_next_boot(topology: Topology, settings: Settings, split: Split) -> Tuple[CpuSet, CpuSet]:
    """Housekeeping and isolated CPUs for the boot arguments, which must not change when CPUs go on or offline."""
    if not split.isolated:
        return split.housekeeping, NO_CPUS
    kept = topology.offline & (_meant_for_housekeeping(topology, settings, split) | {0})  # A boot starts on CPU 0.
    housekeeping, isolated = split.housekeeping | kept, split.isolated | (topology.offline - kept)
    if not kernel_args.disable_smt(settings.boot_args_add):
        return housekeeping, isolated
    # With nosmt, only the first thread of each core boots. If whole cores are offline, we cannot tell which of the
    # offline CPUs are first threads, so include them all.
    booting = frozenset(map(min, topology.cores)) | (topology.offline if topology.parked_cores else NO_CPUS)
    if not isolated & booting:
        raise UserError("with nosmt, none of the isolated CPUs will be online", "Isolate whole cores.")
    return housekeeping & booting, isolated & booting


def _meant_for_housekeeping(topology: Topology, settings: Settings, split: Split) -> CpuSet:
    if settings.isolated_cores:
        return topology.offline - settings.isolated_cores
    if isinstance(settings.housekeeping, str):
        return _siblings(topology, split.housekeeping)
    return settings.housekeeping


def _siblings(topology: Topology, cpus: CpuSet) -> CpuSet:
    """Guesses the offline SMT siblings of `cpus`.

    The kernel hides the topology of offline CPUs. If all fully online cores number their threads by one pattern,
    assume that the other cores do too.
    """
    pairs = [core for core in topology.cores if len(core) == 2]
    strides = {max(core) - min(core) for core in pairs}
    if len(strides) != 1:
        return NO_CPUS
    stride = strides.pop()
    phases = {min(core) // stride % 2 for core in pairs}
    if len(phases) != 1:
        return NO_CPUS
    lone = (min(core) for core in topology.cores if len(core) == 1 and core <= cpus)
    return frozenset(cpu + stride if cpu // stride % 2 in phases else cpu - stride for cpu in lone)
