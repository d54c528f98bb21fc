"""Divides the CPUs into housekeeping and isolated, for now and for the next boot."""

from typing import Iterator, List, NamedTuple, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import CpuSets, Topology, within
from tuned_epyc.planning import kernel_args, policies, values
from tuned_epyc.planning.settings import Settings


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
    picks = policies.pick(settings.housekeeping, topology, profile, nic_cpus(topology, settings))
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
    near_nics = nic_cpus(topology, settings)
    names = [name for name in values.POLICIES if name != "none"]
    found = [(name, union(pick.cpus for pick in policies.pick(name, topology, profile, near_nics))) for name in names]
    return [(name, cpus) for name, cpus in found if cpus != topology.online]


def nic_cpus(topology: Topology, settings: Settings) -> CpuSet:
    """The CPUs of the nodes that the workload's NICs are on."""
    devices = filter(None, map(topology.device, settings.nic))
    return union(node.cpus for device in devices for node in topology.nodes_of(device.cpus))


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
