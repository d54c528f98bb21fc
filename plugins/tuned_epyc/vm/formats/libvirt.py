"""Writes a guest's placement into the XML of a new or an existing libvirt domain."""

from typing import Optional
from xml.etree.ElementTree import fromstring

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.vm import domain, xmledit
from tuned_epyc.vm.formats import libvirt_cpu, libvirt_sev
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.sev import Launch
from tuned_epyc.vm.xmledit import Element

_BARE = """<domain type='kvm'>
  <name/>
  <memory/>
  <currentMemory/>
  <vcpu/>
  <iothreads>1</iothreads>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <clock offset='utc'/>
  <devices>
    <console type='pty'/>
    <memballoon model='none'/>
  </devices>
</domain>
"""
_AFTER_TUNING = ("resource", "sysinfo", "os", "devices")


def new(guest: Guest, amd: bool, launch: Optional[Launch]) -> str:
    """A domain with a console, and no disk or network."""
    document = xmledit.parse(_BARE)
    root = document.child("domain")
    root.child("name").write(guest.name)
    for device in guest.devices:
        parts = zip(("domain", "bus", "slot", "function"), device.address.replace(".", ":").split(":"))
        hostdev = root.child("devices").add("hostdev").set(mode="subsystem", type="pci", managed="yes")
        hostdev.add("source").add("address").set(**{key: "0x" + digits for key, digits in parts})
    if launch:
        libvirt_sev.choose_uefi(root, launch)
    return retune(str(document), guest, amd, launch)


def retune(text: str, guest: Guest, amd: bool, launch: Optional[Launch]) -> str:
    document = xmledit.parse(text)
    root = document.child("domain")
    _check_type(root)
    _check_cell_references(root, guest)
    _check_tuning(root, guest)
    _size(root, guest)
    _backing(root, guest, launch is not None)
    _pins(root, guest, text)
    _binding(root, guest)
    libvirt_cpu.describe(root, guest, amd)
    if launch:
        libvirt_sev.encrypt(root, launch)
    return str(document)


def _check_type(root: Element) -> None:
    """Only KVM can pass the host's processor through. The type `test`, of libvirt's test driver, is accepted too."""
    kind = root.get("type") or "kvm"
    if kind not in ("kvm", "test"):
        fix = "Turn on SVM in the firmware if /dev/kvm is missing, and write <domain type='kvm'>."
        problem = f"the domain is of type {quoted(kind)}, and only a KVM guest can be retuned"
        raise UserError(problem, fix if kind == "qemu" else "Name a KVM guest's file; for Xen, use --format xen.")


def _check_cell_references(root: Element, guest: Guest) -> None:
    """Refuses memory hot-plug and PCI expander buses that refer to NUMA cells, since retuning replaces the cells."""
    if root.find("maxMemory"):
        fix = "Take out <maxMemory> and the memory devices, or keep the present tuning."
        raise UserError("the domain has memory hot-plug, which needs NUMA cells of its own", fix)
    targets = [target for bus in root.child("devices").all("controller") for target in bus.all("target")]
    cells = [str(cell) for cell in range(len(guest.cells))] if len(guest.cells) > 1 else []
    for node in (node for target in targets for node in target.all("node") if node.text not in cells):
        problem = f"a PCI expander bus is tied to guest cell {node.text}, which the retuned guest does not have"
        raise UserError(problem, "Take the <node> element out of that controller.")


def _check_tuning(root: Element, guest: Guest) -> None:
    """Refuses existing settings that libvirt would reject together with the new size or with huge pages."""
    for sched in (sched for tune in root.all("cputune") for sched in tune.all("vcpusched")):
        if max(cpulist.parse(sched.get("vcpus") or ""), default=0) >= len(guest.pins):
            problem = "<vcpusched> names vCPUs that the resized guest does not have"
            raise UserError(problem, f"Keep its vcpus within 0-{len(guest.pins) - 1}.")
    for backing in root.all("memoryBacking") if guest.page_bytes else ():
        clash = backing.find("source", type="anonymous") or backing.find("allocation", mode="ondemand")
        if clash:
            raise UserError(f"libvirt allows no huge pages with {clash.opening}", "Take it out of <memoryBacking>.")


def _size(root: Element, guest: Guest) -> None:
    for tag in ("memory", "currentMemory"):
        root.child(tag, ("vcpu", *_AFTER_TUNING)).set(unit="KiB").write(guest.memory // units.KIB)
    vcpu = root.child("vcpu", _AFTER_TUNING).set(placement="static", cpuset=None)
    if vcpu.text != str(len(guest.pins)):
        vcpu.set(current=None).write(len(guest.pins))
        root.remove(root.all("vcpus"))


def _backing(root: Element, guest: Guest, encrypted: bool) -> None:
    backing = root.child("memoryBacking", ("vcpu",))
    if guest.page_bytes:
        pages = backing.child("hugepages")
        pages.remove(pages.all("page")[1:])
        pages.child("page").set(size=guest.page_bytes // units.KIB, unit="KiB", nodeset=None)
    backing.child("nosharepages")
    if guest.page_bytes or encrypted:
        backing.child("locked")
    if backing.find("locked") or any(tune.find("hard_limit") for tune in root.all("memtune")):
        # QEMU's own memory counts against the limit. 11 % of a small guest does not cover it, so add at least 1 GiB.
        least = guest.memory + max(guest.memory * 11 // 100, units.GIB)
        limit = root.child("memtune", ("memoryBacking",)).child("hard_limit")
        if not limit.text.isdecimal() or domain.size_of(limit.text, limit.get("unit")) < least - units.KIB:
            limit.set(unit="KiB").write(least // units.KIB)


def _pins(root: Element, guest: Guest, text: str) -> None:
    tune = root.child("cputune", ("numatune", *_AFTER_TUNING))
    pins = tune.keyed("vcpupin", "vcpu", range(len(guest.pins)), ("emulatorpin", "iothreadpin"))
    for pin, cpus in zip(pins, guest.allowed):
        pin.set(cpuset=cpulist.to_text(cpus))
    if not guest.emulator:
        tune.remove(tune.all("emulatorpin") + tune.all("iothreadpin"))
        return
    emulator = tune.child("emulatorpin", ("iothreadpin",))
    for pin in [emulator, *tune.keyed("iothreadpin", "iothread", domain.iothread_ids(fromstring(text.lstrip())))]:
        pin.set(cpuset=cpulist.to_text(guest.emulator))


def _binding(root: Element, guest: Guest) -> None:
    tune = root.child("numatune", _AFTER_TUNING)
    nodes = cpulist.to_text(cell.node for cell in guest.cells)
    tune.child("memory", ("memnode",)).set(mode="strict", nodeset=nodes, placement=None)
    cells = guest.cells if len(guest.cells) > 1 else ()
    for memnode, cell in zip(tune.keyed("memnode", "cellid", range(len(cells))), cells):
        memnode.set(mode="strict", nodeset=cell.node)
