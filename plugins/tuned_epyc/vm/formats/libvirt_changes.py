"""Says what a retune changes in a domain beside its pins, and refuses what it cannot carry along."""

from typing import Iterator
from xml.etree.ElementTree import Element, fromstring

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import union
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import Cpu
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm.formats import libvirt_buses
from tuned_epyc.vm.guest import Guest

DEFAULT_MODEL = "qemu64"  # Of a domain that names no CPU.

# Elements that only make sense with the domain's own NUMA cells or host nodes, which a retune replaces.
_REFUSED = (
    ("maxMemory", "memory hot-plug", "<maxMemory> and the memory devices"),
    ("devices/memory/source/nodemask", "a <memory> device that names host nodes", "its <nodemask>"),
    ("devices/memory/target/node", "a <memory> device in one of its NUMA cells", "that device"),
    ("devices/*/acpi[@nodeset]", "a device with NUMA cells of its own", "<acpi nodeset>"),
    ("cpu/numa/interconnects", "latencies or bandwidths between its NUMA cells", "<interconnects>"),
    ("cpu/numa/cell/cache", "a memory-side cache in a NUMA cell", "the cell's <cache>"),
)

# Elements whose right value depends on the count of vCPUs. Only the guest's owner knows the right value.
_SIZED = (
    ("devices/*/driver[@queues]", "the queues of a device's <driver>"),
    ("devices/*/backend[@queues]", "the queues of a device's <backend>"),
    ("cputune/global_quota", "<global_quota>"),
    ("features/smm/tseg", "<tseg>"),
)


def check(root: Element, old: Domain, guest: Guest) -> None:
    """Only KVM can pass the host's processor through. The type `test`, of libvirt's test driver, is accepted too."""
    kind = root.get("type") or "kvm"
    if kind not in ("kvm", "test"):
        fix = "Turn on SVM in the firmware if /dev/kvm is missing, and write <domain type='kvm'>."
        problem = f"the domain is of type {quoted(kind)}, and only a KVM guest can be retuned"
        raise UserError(problem, fix if kind == "qemu" else "Name a KVM guest's file, or a Xen guest's xl.cfg.")
    for path, what, remedy in _REFUSED:
        if root.find(path) is not None:
            problem = f"the domain has {what}, which a retune cannot carry along"
            raise UserError(problem, f"Take out {remedy}, or keep the present tuning.")
    check_allocations(root, old, guest.allowed)
    for clash in ("source[@type='anonymous']", "allocation[@mode='ondemand']"):
        if guest.page_bytes and root.find("memoryBacking/" + clash) is not None:
            tag = clash.replace("[@", " ").rstrip("]")
            raise UserError(f"libvirt allows no huge pages with <{tag}/>", "Take it out of <memoryBacking>.")


def check_allocations(root: Element, old: Domain, allowed: CpuSets) -> None:
    for element in libvirt_xml.allocations(root):
        vcpus = sorted(libvirt_xml.vcpus_of(element))
        before, after = (union(cpus[v] for v in vcpus if v < len(cpus)) for cpus in (old.allowed, allowed))
        if before != after or max(vcpus, default=0) >= len(allowed):
            problem = f"<{element.tag}> names L3 caches by the host's ids, and its vCPUs would move"
            raise UserError(problem, "Take it out, retune, and put it back with the ids that `lscpu -e` shows.")


def warnings(guest: Guest, original: str) -> Warnings:
    root, old = fromstring(original.lstrip()), libvirt_xml.parse(original, "the domain")
    parts = (_about_cpus, _about_memory, _about_cells, _about_size, _about_kept)
    return Warnings(*(part(root, old, guest) for part in parts))


def _about_kept(root: Element, old: Domain, guest: Guest) -> Iterator[str]:
    yield from (f"{text}, so that part of the retune has no effect. Take it out." for text in old.overrides)
    if old.wishes.sev != Sev.OFF and guest.wishes.sev == Sev.OFF:
        yield f"the guest stays encrypted ({old.wishes.sev}). To end that, take out <launchSecurity>."
    partition = root.findtext("resource/partition", "/machine").strip()
    if partition.split("/")[:2] != ["", "machine"]:
        yield f"the <partition> {quoted(partition)} is outside machine.slice. Check that it allows the guest's CPUs."


def _about_cpus(root: Element, old: Domain, guest: Guest) -> Iterator[str]:
    cpu = root.find("cpu")
    mode, model = "" if cpu is None else cpu.get("mode", "custom"), root.findtext("cpu/model", "").strip()
    was = quoted(model or DEFAULT_MODEL if mode in ("", "custom") else mode)
    if mode != "host-passthrough" and guest.wishes.cpu == Cpu.HOST:
        yield f"the CPU changes from {was} to host-passthrough, which limits migration to identical hosts."
    elif mode != "host-passthrough":
        yield (
            f"the CPU stays {was}, so the guest can still migrate among AMD hosts. It sees that model's size of L3, "
            "and may lack instructions of this host. --cpu host gives up migration for those."
        )
    if old.would_count_dies and not guest.wishes.dies:
        yield "Windows is reported to count dies as sockets, so the guest is shown none. To show them, give --dies on."
    if old.realtime_vcpus and not guest.wishes.realtime:
        fate = "are real-time no longer" if old.wishes.realtime else "stay real-time, by the domain's own <vcpusched>"
        yield f"vCPUs {cpulist.to_text(old.realtime_vcpus)} {fate}."
    for tag in ("emulatorsched", "iothreadsched"):
        if any(each.get("scheduler") in libvirt_xml.REALTIME for each in root.findall("cputune/" + tag)):
            cpus = cpulist.to_text(guest.emulator)
            yield f"<{tag}> is real-time, so those threads go before anything else on CPUs {cpus or 'of the host'}."


def _about_memory(root: Element, old: Domain, guest: Guest) -> Iterator[str]:
    for current in root.findall("currentMemory"):
        if libvirt_xml.size_of(current.text or "0", current.get("unit")) < old.memory:
            yield f"<currentMemory> becomes {units.human_size(guest.memory)}, so the guest starts at full size."
    loose = sorted({each.get("mode", "strict") for each in root.findall("numatune/*")} - {"strict"})
    if loose:
        yield f"the mode of <numatune> changes from {' and '.join(loose)} to strict."
    if root.find("memoryBacking/hugepages/page[@nodeset]") is not None and guest.page_bytes:
        yield f"every cell now has {units.exact_size(guest.page_bytes)} pages, and <page> loses its nodeset."


def _about_cells(root: Element, old: Domain, guest: Guest) -> Iterator[str]:
    before = [(bank.vcpus, bank.memory) for bank in old.banks]
    if len(before) > 1 and before != [(frozenset(cell.vcpus), cell.memory) for cell in guest.cells]:
        change = "are resized" if len(before) == len(guest.cells) else f"are replaced by {len(guest.cells)}"
        yield f"the guest's {len(before)} NUMA cells {change}, to match the host's nodes."
    for bus in libvirt_buses.stranded(root, guest):
        yield f"the expander bus with index {bus.get('index')} loses its <node>, since the guest has no such cell now."
    moved = ", ".join(address for each in libvirt_buses.unattached(root, guest).values() for address in each)
    if moved and libvirt_buses.is_q35(root):
        yield f"{moved} move behind expander buses. Their addresses in the guest change, and so may interface names."
    elif moved:
        yield f"the guest cannot see which cell {moved} are in, because only the q35 machine gets expander buses."


def _about_size(root: Element, old: Domain, guest: Guest) -> Iterator[str]:
    if len(old.allowed) == len(guest.pins):
        return
    if root.find("vcpu[@current]") is not None or root.find("vcpus") is not None:
        yield "all vCPUs now start online: <vcpus> and the current of <vcpu> were for the old count, and are taken out."
    for path, what in _SIZED:
        if root.find(path) is not None:
            yield f"the count of vCPUs changes, but {what} did not. Check the value."
