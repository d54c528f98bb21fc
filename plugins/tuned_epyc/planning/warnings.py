"""Warnings about a plan that is valid but may not do what the user wants, and about a topology that cannot be true."""

from typing import Iterator

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import to_text, union
from tuned_epyc.errors import Warnings
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import CpuSets, DeviceKind, Topology, split_by
from tuned_epyc.message import listed
from tuned_epyc.planning import kernel_args, profiles
from tuned_epyc.planning.settings import Settings, Sev
from tuned_epyc.planning.split import Split, workable_policies

VECTORS_PER_CPU = 200
_LARGEST_CCX = 32


def about_topology(topology: Topology, is_mapped: bool = False) -> Warnings:
    """A hypervisor or the firmware may misreport the caches. With `is_mapped` the CCXs come from ccx_map, and they are
    believed, since a guest may misname its processor too."""
    from_hwloc = Warnings(f'hwloc complains: "{text}"' for text in topology.complaints)
    if is_mapped:
        return from_hwloc
    found = [f"{text} If the CCXs are wrong, give the real ones in ccx_map." for text in from_hwloc]
    return Warnings(found, (f"{fault}. Give the real CCXs in ccx_map." for fault in _about_ccxs(topology)))


def _about_ccxs(topology: Topology) -> Iterator[str]:
    known = generations.generation(topology.processor)
    largest = max(len(topology.cores_in(ccx)) for ccx in topology.ccxs)
    if known is None or known.cores_per_ccx is None:
        # A hypervisor can give its guests any processor's name, but a Xeon does have one L3 for a whole socket.
        if largest > _LARGEST_CCX and "Intel" not in topology.processor.name:
            yield f"{largest} cores appear to share an L3, but no EPYC has over {_LARGEST_CCX} in a CCX"
        return
    if largest > known.cores_per_ccx:
        yield f"{largest} cores appear to share an L3, but {known.name} has at most {known.cores_per_ccx} in a CCX"
        return
    for noun, parts in (("sockets", topology.sockets), ("NUMA nodes", [node.cpus for node in topology.nodes])):
        for ccx in topology.ccxs:
            if not any(ccx <= part for part in parts):
                yield f"CPUs {to_text(ccx)} appear to share an L3 across {noun}, which {known.name} cannot do"
                return


def about_plan(topology: Topology, profile: str, settings: Settings, split: Split) -> Warnings:
    found = list(_about_machine(topology, settings, split))
    if split.isolated:
        found += _about_sharing(topology, split)
        found += _about_vectors(topology, profile, settings, split)
        found += _about_confinement(topology, profile, split)
    # A refusal here would leave such a host untuned at its next boot. `vm` refuses the guests instead.
    lacking = generations.lacks_sev(topology.processor, settings.sev)
    if lacking:
        found.append(f"{lacking}. No such guest will start.")
    if settings.sev == Sev.SNP and settings.hugepages.amounts:
        found.append("SEV-SNP guests cannot use reserved huge pages. Leave enough ordinary memory for them.")
    elif settings.sev != Sev.OFF and settings.hugepages.amounts:
        found.append("Some hosts (SLES 15 SP1) cannot start an SEV guest on reserved huge pages. Try one guest first.")
    return Warnings(found)


def _about_machine(topology: Topology, settings: Settings, split: Split) -> Iterator[str]:
    if topology.parked_cores or (topology.offline and not kernel_args.disable_smt(settings.boot_args_add)):
        numbers = to_text(topology.offline)
        which = f"CPU {numbers} is" if len(topology.offline) == 1 else f"CPUs {numbers} are"
        yield f"{which} offline." + (" The boot arguments still cover every CPU." if split.isolated else "")
    memoryless = union(node.cpus for node in topology.nodes if node.memory == 0)
    if memoryless:
        yield f"CPUs {to_text(memoryless)} have no local memory. Fit memory to every node."
    yield from about_topology(topology, is_mapped=bool(settings.ccx_map))
    for name in settings.nic:
        device = topology.device(name)
        if device is None:
            yield f"nic names {name}, which is not on this machine."
        elif device.kind in (DeviceKind.STORAGE, DeviceKind.GPU):  # An FPGA card may report any other kind.
            yield f"nic names {name}, which is a {device.kind} device. `epyc-tune topology` lists the NICs."


def _about_sharing(topology: Topology, split: Split) -> Iterator[str]:
    cores = split_by(topology.cores, split.housekeeping)
    if cores:
        yield f"{_are_split('Core', cores)}: housekeeping runs on SMT siblings of isolated CPUs."
    ccxs = split_by(topology.ccxs, split.housekeeping)
    if ccxs:
        sharing = cpulist.to_text(union(ccxs) & split.isolated)
        yield f"{_are_split('CCX', ccxs)}: the L3 is shared between housekeeping and isolated CPUs {sharing}."


def _are_split(noun: str, sets: CpuSets) -> str:
    names = listed(list(map(to_text, sets)), 4, "; ")
    return f"{noun} {names} is split" if len(sets) == 1 else f"{noun}s {names} are split"


def _about_vectors(topology: Topology, profile: str, settings: Settings, split: Split) -> Iterator[str]:
    room = VECTORS_PER_CPU * len(split.housekeeping)
    if topology.irqs is None or topology.irqs <= room:
        return
    fits = _larger_housekeeping(topology, profile, settings, split, -(-topology.irqs // VECTORS_PER_CPU))
    remedy = f"Use housekeeping = {fits}." if fits else "Give the devices fewer queues."
    cpus = units.count(len(split.housekeeping), "housekeeping CPU")
    yield f"{topology.irqs} IRQs exceed the roughly {room} vectors of {cpus}. {remedy}"


def _larger_housekeeping(topology: Topology, profile: str, settings: Settings, split: Split, needed: int) -> str:
    """A value for `housekeeping` that gives at least `needed` CPUs, or an empty string if no CPU would stay isolated.

    Prefers the smallest policy that is large enough. Otherwise grows the present set by whole CCXs.
    """
    fitting = [(len(c), name) for name, c in workable_policies(topology, profile, settings) if len(c) >= needed]
    if fitting:
        return min(fitting)[1]
    larger = split.housekeeping
    for ccx in topology.ccxs:
        larger |= ccx if len(larger) < needed else cpulist.NO_CPUS
    return "" if larger == topology.online else to_text(larger)


def _about_confinement(topology: Topology, profile: str, split: Split) -> Iterator[str]:
    if profile == profiles.LOWLATENCY:
        return
    if profile != profiles.KVM_HOST:
        yield "This profile moves IRQs and kernel threads to housekeeping CPUs, but leaves services where they are."
        return
    if topology.cgroup_v1:
        yield "Under cgroup v1 host services stay unconfined. Boot with systemd.unified_cgroup_hierarchy=1."
    devices = (device for device in topology.devices if device.kind != DeviceKind.OTHER)
    with_io = union(device.cpus for device in devices if len(topology.nodes_of(device.cpus)) == 1)
    bare = [node.name for node in topology.nodes_of(with_io) if not node.cpus & split.housekeeping]
    if bare:
        yield f"No housekeeping CPU is near the devices on {', '.join(bare)}. Consider housekeeping = core-per-node."
