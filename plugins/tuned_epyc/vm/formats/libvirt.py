"""Writes a guest's placement into the XML of a new or an existing libvirt domain."""

from typing import FrozenSet, List, Optional
from xml.etree import ElementTree

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml, wishes
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.formats import libvirt_buses, libvirt_changes, libvirt_cpu, libvirt_sev
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.sev import Launch
from tuned_epyc.vm.xmledit import Element

_BARE = """<domain type='kvm'>
  <name/>
  <memory>1</memory>
  <currentMemory/>
  <vcpu>1</vcpu>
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
    tree, old = ElementTree.fromstring(text.lstrip()), libvirt_xml.parse(text, "the domain")
    libvirt_changes.check(tree, old, guest)
    libvirt_buses.attach(root, tree, guest)
    _mark(root, tree, guest)
    _size(root, guest)
    _backing(root, guest, launch is not None or guest.wishes.realtime)
    _pins(root, guest, libvirt_xml.iothread_ids(tree))
    _schedulers(root, old, guest)
    _binding(root, guest)
    libvirt_cpu.describe(root, guest, amd)
    if launch:
        libvirt_sev.encrypt(root, launch, old.wishes.sev)
    return str(document)


def _mark(root: Element, tree: ElementTree.Element, guest: Guest) -> None:
    """Other tools rename prefixes and move their declarations, so `tree`, which knows namespaces, finds our element."""
    # Windows gets no dies unless they are asked for, so its mark says `on` too.
    marks = {**({"dies": "on"} if libvirt_xml.is_windows(tree) else {}), **wishes.marks(guest.wishes)}
    entries = [(data, each) for data in root.all("metadata") for each in data.all()]
    ours = [entry for entry, twin in zip(entries, tree.findall("metadata/*")) if twin.tag == libvirt_xml.MARK]
    for data, each in ours if not marks else ():
        data.remove([each])
    if marks:
        data = root.child("metadata", ("memory",))
        mark = ours[0][1] if ours else data.add("epyc:guest").set(**{"xmlns:epyc": libvirt_xml.NAMESPACE})
        mark.set(**{key: marks.get(key) for key in wishes.KEYS})


def _schedulers(root: Element, old: Domain, guest: Guest) -> None:
    """libvirt saves a <vcpusched> for each vCPU. If all vCPUs had the same, those of a resized guest get it too."""
    tune, every = root.child("cputune"), range(len(guest.pins))
    scheds = tune.all("vcpusched")
    named = _named(scheds)
    is_uniform = len({(s.get("scheduler"), s.get("priority")) for s in scheds}) == 1 and len(named) >= len(old.allowed)
    realtime = [sched for sched in scheds if sched.get("scheduler") in libvirt_xml.REALTIME]
    if old.wishes.realtime and not guest.wishes.realtime:
        tune.remove(realtime)
        for features in root.all("features"):
            features.remove(pmu for pmu in features.all("pmu") if pmu.get("state") == "off")
    elif is_uniform and named != set(every):
        tune.remove(scheds[1:])
        scheds[0].set(vcpus=cpulist.to_text(every))
    elif not named <= set(every):
        problem = "<vcpusched> names vCPUs that the resized guest does not have"
        raise UserError(problem, f"Keep its vcpus within 0-{len(guest.pins) - 1}.")
    if guest.wishes.realtime:
        tune.remove(sched for sched in tune.all("vcpusched") if sched not in realtime)
        rest = set(every) - _named(tune.all("vcpusched"))
        if rest:
            tune.add("vcpusched").set(vcpus=cpulist.to_text(rest), scheduler="fifo", priority=1)
        root.child("features", ("cpu", "devices")).child("pmu").set(state="off")  # Counters cause exits and NMIs.


def _named(scheds: List[Element]) -> FrozenSet[int]:
    return cpulist.union(cpulist.parse(sched.get("vcpus") or "") for sched in scheds)


def _size(root: Element, guest: Guest) -> None:
    for tag in ("memory", "currentMemory"):
        root.child(tag, ("vcpu", *_AFTER_TUNING)).set(unit="KiB").write(guest.memory // units.KIB)
    vcpu = root.child("vcpu", _AFTER_TUNING).set(placement="static", cpuset=None)
    if vcpu.text != str(len(guest.pins)):
        vcpu.set(current=None).write(len(guest.pins))
        root.remove(root.all("vcpus"))


def _backing(root: Element, guest: Guest, must_lock: bool) -> None:
    backing = root.child("memoryBacking", ("vcpu",))
    if guest.page_bytes:
        pages = backing.child("hugepages")
        pages.remove(pages.all("page")[1:])
        pages.child("page").set(size=guest.page_bytes // units.KIB, unit="KiB", nodeset=None)
    else:
        backing.remove(backing.all("hugepages"))
    backing.child("nosharepages")
    if guest.page_bytes or must_lock:
        backing.child("locked")
    if backing.find("locked") or any(tune.find("hard_limit") for tune in root.all("memtune")):
        # QEMU's own memory counts against the limit. 11 % of a small guest does not cover it, so add at least 1 GiB.
        least = guest.memory + max(guest.memory * 11 // 100, units.GIB)
        limit = root.child("memtune", ("memoryBacking",)).child("hard_limit")
        if not limit.text.isdecimal() or libvirt_xml.size_of(limit.text, limit.get("unit")) < least - units.KIB:
            limit.set(unit="KiB").write(least // units.KIB)


def _pins(root: Element, guest: Guest, iothreads: List[int]) -> None:
    tune = root.child("cputune", ("numatune", *_AFTER_TUNING))
    pins = tune.keyed("vcpupin", "vcpu", range(len(guest.pins)), ("emulatorpin", "iothreadpin"))
    for pin, cpus in zip(pins, guest.allowed):
        pin.set(cpuset=cpulist.to_text(cpus))
    if not guest.emulator:
        tune.remove(tune.all("emulatorpin") + tune.all("iothreadpin"))
        return
    emulator = tune.child("emulatorpin", ("iothreadpin",))
    for pin in [emulator, *tune.keyed("iothreadpin", "iothread", iothreads)]:
        pin.set(cpuset=cpulist.to_text(guest.emulator))


def _binding(root: Element, guest: Guest) -> None:
    tune = root.child("numatune", _AFTER_TUNING)
    nodes = cpulist.to_text(cell.node for cell in guest.cells)
    tune.child("memory", ("memnode",)).set(mode="strict", nodeset=nodes, placement=None)
    cells = guest.cells if len(guest.cells) > 1 else ()
    for memnode, cell in zip(tune.keyed("memnode", "cellid", range(len(cells))), cells):
        memnode.set(mode="strict", nodeset=cell.node)
