"""Xen's boot arguments for dom0, and a guest's xl.cfg."""

from typing import Iterator, List, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.hypervisors import wishes, xen_domain
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.xen_domain import MOST_HVM_VCPUS, Size
from tuned_epyc.hypervisors.xen_file import File, literal
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest, of_domain
from tuned_epyc.vm.memory import HOST_PERCENT

# SUSE's figure for a host of 256 GiB. dom0 runs only drivers and device models, so a larger host needs no more.
_MOST_DOM0_GIB = 12
_BEFORE_START = "# Before the guest starts: "
_SIZES = {"vcpus": xen_domain.vcpus, "memory": xen_domain.memory}
# We cannot tell what these keys should become when a guest's size changes.
_SIZED_KEYS = ("cap", "shadow_memory", "max_event_channels")


class Xen(Hypervisor):
    suffix = ".cfg"
    configures_host = True
    shares_host_with_libvirt = False
    shows_topology = False

    def documents(self, result: Result) -> List[str]:
        plan, guests = result.plan, result.guests
        if any(guest.wishes.sev != Sev.OFF for guest in guests):
            raise UserError("Xen's xl.cfg has no setting for SEV", "Use --sev off.")
        if result.originals:
            return [retune(result.originals[guest.name], guest, plan.topology) for guest in guests]
        return [dom0(plan) + config(guest, plan.topology) for guest in guests] or [dom0(plan)]

    def moved(self, text: str, domain: Domain, topology: Topology) -> str:
        file = _with_cpus(File(text), of_domain(topology, domain), topology)
        if xen_domain.cells(file) not in ((), domain.banks):
            cells: List[List[str]] = file.get("vnuma", list, [])
            kept = ([item for item in cell if not item.strip().startswith("pnode")] for cell in cells)
            file = file.with_value("vnuma", [[f"pnode={min(b.nodes)}", *items] for b, items in zip(domain.banks, kept)])
        return file.with_comments(wishes.is_comment, wishes.as_comment(domain.wishes)).text

    def warnings(self, topology: Topology, guest: Guest, original: Optional[str] = None) -> Warnings:
        if original is None:
            return Warnings(_about_format(topology, guest, File(config(guest, topology))))
        old, new = File(original), File(retune(original, guest, topology))
        return Warnings(_about_format(topology, guest, new), _about_changes(old, new), _about_kept(old, new, guest))


def dom0(plan: Plan) -> str:
    """dom0's settings, as comments.

    dom0_vcpus_pin is not used, because it would pin dom0 to the first CPUs rather than to the housekeeping CPUs.
    """
    host = plan.reserved
    memory = sum(node.memory or 0 for node in plan.topology.nodes) * HOST_PERCENT // 100
    size = min(max(memory // units.GIB, 1), _MOST_DOM0_GIB) * 1024
    arguments = [f"dom0_mem={size}M,max:{size}M"] if memory else []
    arguments += [f"dom0_max_vcpus={len(host)}"] if host else []
    lines = [f"# Xen's command line: {' '.join([*arguments, 'cpufreq=xen:performance'])}"]
    lines += [f"# After each boot: xl vcpu-pin Domain-0 all {cpulist.to_text(host)}"] if host else []
    return "\n".join(lines) + "\n"


def config(guest: Guest, topology: Topology) -> str:
    # xl's default type is pv, which cannot have virtual NUMA.
    needs_hvm = len(guest.cells) > 1 and len(guest.allowed) <= MOST_HVM_VCPUS
    file = File("").with_value("name", guest.name).with_value("type", "hvm" if needs_hvm else None)
    return retune(file.with_value("vcpus", len(guest.allowed)).text, guest, topology)


def retune(text: str, guest: Guest, topology: Topology) -> str:
    """A key whose value already has the right meaning keeps its spelling."""
    file = File(text)
    if len(guest.allowed) > MOST_HVM_VCPUS and xen_domain.kind(file) != "pv":
        fix = f'Give --vcpus {MOST_HVM_VCPUS} or fewer, or set type = "pv".'
        raise UserError(f"Xen cannot give {len(guest.allowed)} vCPUs to an HVM or PVH guest", fix)
    if file.get("name", xen_domain.string, "") != guest.name:
        file = file.with_value("name", guest.name)
    file = _with_devices(_with_cells(_with_cpus(_with_size(file, guest), guest, topology), guest), guest, topology)
    return file.with_comments(wishes.is_comment, wishes.as_comment(guest.wishes)).text


def _has_vnuma(file: File, guest: Guest) -> bool:
    """libxl refuses vnuma for PV. For PVH it fails while building the ACPI tables, as seen on Xen 4.17."""
    return len(guest.cells) > 1 and xen_domain.kind(file) == "hvm"


def _with_size(file: File, guest: Guest) -> File:
    vcpus, memory = xen_domain.vcpus(file), xen_domain.memory(file)
    file = _resized(file, "vcpus", "maxvcpus", vcpus, len(guest.allowed))
    # libxl refuses to start a guest with virtual NUMA below its maximum of memory.
    memory = Size(memory.most, memory.most) if _has_vnuma(file, guest) else memory
    return _resized(file, "memory", "maxmem", memory, guest.memory // units.MIB)


def _resized(file: File, key: str, limit_key: str, old: Size, most: int) -> File:
    """A guest that started below its maximum still does so, if the new maximum allows."""
    start = old.start if old.start < min(old.most, most) else most
    wanted = [(key, start), (limit_key, most)] if limit_key in file or start < most else [(key, start)]
    for name, value in wanted:
        file = file if file.get(name, xen_domain.number, 0) == value else file.with_value(name, value)
    return file


def _with_cpus(file: File, guest: Guest, topology: Topology) -> File:
    """Shared guests overlap and cpupools cannot, so a node has one pool, in which each guest prefers its own CPUs."""
    pooled = guest.wishes.is_shared and not xen_domain.in_foreign_pool(file)
    pool = f"{xen_domain.POOL_PREFIX}{guest.cells[0].node}" if pooled else None
    if (pooled or xen_domain.in_our_pool(file)) and xen_domain.pool(file) != pool:
        file = file.with_value("pool", pool)
    key, unwanted = ("cpus_soft", "cpus") if pooled else ("cpus", "cpus_soft")
    if xen_domain.affinity(file, key, len(guest.allowed), topology) != guest.allowed:
        lists = [cpulist.to_text(cpus) for cpus in guest.allowed]
        file = file.with_value(key, lists[0] if len(set(lists)) == 1 else lists)
    commands = _pool_commands(pool, cpulist.to_text(union(guest.allowed))) if pool else []
    return file.with_value(unwanted, None).with_comments(lambda line: line.startswith(_BEFORE_START), commands)


def _pool_commands(pool: str, cpus: str) -> List[str]:
    """Each command succeeds when repeated, so guests that overlap can start in any order."""
    return [
        f"{_BEFORE_START}xl cpupool-list {pool} || xl cpupool-create 'name={literal(pool)}'",
        f"{_BEFORE_START}xl cpupool-cpu-remove Pool-0 {cpus}",
        f"{_BEFORE_START}xl cpupool-cpu-add {pool} {cpus}",
    ]


def _with_cells(file: File, guest: Guest) -> File:
    if not _has_vnuma(file, guest):
        return file.with_value("vnuma", None)
    cells = [
        [
            f"pnode={cell.node}",
            f"size={cell.memory // units.MIB}",
            f"vcpus={cpulist.to_text(cell.vcpus)}",
            f"vdistances={','.join(map(str, cell.distances))}",
        ]
        for cell in guest.cells
    ]
    new = file.with_value("vnuma", cells)
    return file if xen_domain.cells(file) == xen_domain.cells(new) else new


def _with_devices(file: File, guest: Guest, topology: Topology) -> File:
    present = set(xen_domain.devices(file, topology))
    missing = [device.address for device in guest.devices if device.address not in present]
    return file.with_lines([f"pci {'+=' if 'pci' in file else '='} {literal(missing)}"]) if missing else file


def _about_format(topology: Topology, guest: Guest, new: File) -> Iterator[str]:
    if any(len(cpulist.ranges(core)) > 1 for core in topology.cores):
        yield "The output has Linux's CPU numbers, but Xen may number siblings consecutively. Check with `xl info -n`."
    if guest.wishes.realtime:
        yield "xl.cfg has no real-time priority. Put the guest in a cpupool with the null or the rtds scheduler."
    if guest.page_bytes:
        yield "xl.cfg has no page size, and Xen does not use dom0's huge pages. Reserve none in dom0."
    if len(guest.cells) > 1 and "vnuma" not in new:
        yield (
            f"Only an HVM guest can have vnuma, so the guest does not see its {len(guest.cells)} nodes. "
            f"An HVM guest has at most {xen_domain.MOST_HVM_VCPUS} vCPUs."
        )


def _about_changes(old: File, new: File) -> Iterator[str]:
    if "cpus_soft" in old and "cpus_soft" not in new:
        yield "cpus_soft is removed, because cpus now places each vCPU."
    if "cpus" in old and "cpus" not in new:
        yield "cpus is removed, because a cpupool and cpus_soft now place the guest."
    if "vnuma" in old and "vnuma" not in new:
        yield "vnuma is removed, because only an HVM guest in several nodes can use it."
    pool = xen_domain.pool(old)
    if xen_domain.in_our_pool(old) and pool != xen_domain.pool(new):
        yield f"The guest leaves the cpupool {pool}. Return the CPUs that no shared guest uses to Pool-0."
    for key, size in _SIZES.items():
        if size(old).start < size(old).most and size(new).start == size(new).most:
            yield f"The guest started below its maximum, and now starts at its full size: {key} = {size(new).most}."


def _about_kept(old: File, new: File, guest: Guest) -> Iterator[str]:
    if xen_domain.in_foreign_pool(old):
        cpus = cpulist.to_text(cpulist.union(guest.allowed))
        yield f"The guest stays in the cpupool {quoted(xen_domain.pool(old))}, which must hold CPUs {cpus}."
    resized = any(size(old).most != size(new).most for size in _SIZES.values())
    for key in _SIZED_KEYS:
        if resized and key in old:
            yield f"{key} is kept, though the guest's size changes. Check its value."
    for key in ("device_model_args", "device_model_args_hvm"):
        if {"-smp", "-numa", "-m"} & set(map(str, old.get(key, list, []))):
            yield f"{key} gives QEMU its own -smp, -numa or -m. Check that it agrees with the guest's size and cells."
    for device in filter(xen_domain.is_named, xen_domain.pci(old)):
        yield f"The item {quoted(device)} of pci has no address, so the guest is not placed near that device."
    if "\r\n" in old.text:
        yield "The file has DOS line endings, which xl refuses. Convert it with dos2unix."
