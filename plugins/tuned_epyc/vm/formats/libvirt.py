"""Writes a guest's placement into the XML of a new or an existing libvirt domain."""

from typing import FrozenSet, List, Optional
from xml.etree import ElementTree

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import Cpu
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning.settings import Sev
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.formats import libvirt_buses, libvirt_changes, libvirt_marks, libvirt_placement
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.formats.libvirt_placement import AFTER_TUNING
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
_HINTS = ("hint-dedicated", "poll-control")


class Libvirt(Hypervisor):
    suffix = ".xml"
    keeps_own_settings = True
    needs_launch = True
    reports_launch = True

    def documents(self, result: Result) -> List[str]:
        amd = generations.is_amd(result.plan.topology.processor)
        return [
            retune(result.originals[guest.name], guest, amd, result.launches.get(guest.wishes.sev))
            if result.originals
            else new(guest, amd, result.launches.get(guest.wishes.sev))
            for guest in result.guests
        ]

    def moved(self, text: str, domain: Domain, topology: Topology) -> str:
        return libvirt_placement.moved(text, domain)

    def warnings(self, topology: Topology, guest: Guest, original: Optional[str] = None) -> Warnings:
        return Warnings(super().warnings(topology, guest), original and libvirt_changes.warnings(guest, original))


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
        _choose_uefi(root, launch)
    return retune(str(document), guest._replace(wishes=guest.wishes._replace(cpu=Cpu.HOST)), amd, launch)


def retune(text: str, guest: Guest, amd: bool, launch: Optional[Launch]) -> str:
    document = xmledit.parse(text)
    root = document.child("domain")
    tree, old = ElementTree.fromstring(text.lstrip()), libvirt_xml.parse(text, "the domain")
    libvirt_changes.check(tree, old, guest)
    libvirt_buses.attach(root, tree, guest)
    libvirt_marks.write_wishes(root, tree, guest.wishes)
    _size(root, guest)
    _backing(root, guest, launch is not None or guest.wishes.realtime)
    libvirt_placement.pin(root, tree, guest.allowed, guest.emulator)
    _schedulers(root, old, guest)
    nodes = [frozenset([cell.node]) for cell in guest.cells]
    libvirt_placement.bind(root, nodes, range(len(nodes)) if len(nodes) > 1 else ())
    _cpu(root, guest, amd)
    _hints(root, old, guest)
    if launch:
        _encrypt(root, launch, old.wishes.sev)
    return str(document)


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
        root.child(tag, ("vcpu", *AFTER_TUNING)).set(unit="KiB").write(guest.memory // units.KIB)
    vcpu = root.child("vcpu", AFTER_TUNING).set(placement="static", cpuset=None)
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


def _hints(root: Element, old: Domain, guest: Guest) -> None:
    """With these, an idle vCPU polls inside the guest for a moment, and does not leave it. A stated `off` stays."""
    if not guest.floating:
        kvm = root.child("features", ("cpu", "clock", "devices")).child("kvm")
        for tag in (tag for tag in _HINTS if not kvm.find(tag)):
            kvm.add(tag).set(state="on")
    elif guest.wishes.mode != old.wishes.mode:
        for kvm in (kvm for features in root.all("features") for kvm in features.all("kvm")):
            kvm.remove(hint for hint in kvm.all() if hint.tag in _HINTS and hint.get("state") == "on")


def _cpu(root: Element, guest: Guest, amd: bool) -> None:
    """The SMT siblings, caches and NUMA cells that the guest sees."""
    cpu = root.child("cpu", ("clock", "devices"))
    if guest.wishes.cpu == Cpu.HOST and cpu.get("mode") != "host-passthrough":
        cpu.set(mode="host-passthrough", check="none", match=None).remove(cpu.all("model") + cpu.all("vendor"))
    elif cpu.get("mode") in (None, "custom") and not cpu.find("model"):
        # libvirt allows no feature without a model, so the default has to be named.
        cpu.set(mode="custom", check="none").add("model", ("topology",)).write(libvirt_changes.DEFAULT_MODEL)
    named = cpu.get("mode") != "host-passthrough"
    topology = cpu.child("topology", ("feature", "numa")).set(**guest.shape._asdict())
    topology.set(clusters=topology.get("clusters") and 1)
    passthrough = guest.whole_ccxs and not named
    cache = cpu.child("cache", ("feature", "numa"))
    cache.set(level=None if passthrough else 3, mode="passthrough" if passthrough else "emulate")
    if not named and not cpu.find("maxphysaddr"):
        cpu.add("maxphysaddr", ("feature", "numa")).set(mode="passthrough")
    if amd:
        (cpu.find("feature", name="topoext") or cpu.add("feature", ("numa",))).set(policy="require", name="topoext")
    _cells(cpu, guest)
    if guest.shape.needs_x2apic:
        _remap_interrupts(root)


def _cells(cpu: Element, guest: Guest) -> None:
    if len(guest.cells) == 1:
        if any(cell.get("memAccess") == "shared" for numa in cpu.all("numa") for cell in numa.all("cell")):
            fix = "Put <access mode='shared'/> in <memoryBacking> instead, and take out memAccess."
            raise UserError("the domain shares its memory through a NUMA cell, but a one-node guest gets no cells", fix)
        cpu.remove(cpu.all("numa"))
        return
    numa, ids = cpu.child("numa"), range(len(guest.cells))
    access = next((cell.get("memAccess") for cell in numa.all("cell")), None)
    for element, cell in zip(numa.keyed("cell", "id", ids), guest.cells):
        element.set(cpus=cpulist.to_text(cell.vcpus), memory=cell.memory // units.KIB, unit="KiB")
        element.set(memAccess=element.get("memAccess") or access)
        for sibling, distance in zip(element.child("distances").keyed("sibling", "id", ids), cell.distances):
            sibling.set(value=distance)


def _require_q35(root: Element, reason: str, other_fix: str = "") -> None:
    if "q35" not in (root.child("os").child("type").get("machine") or ""):
        fix = "Install the guest again with `--machine q35`." + other_fix
        raise UserError(f"{reason} needs the q35 machine type", fix)


def _remap_interrupts(root: Element) -> None:
    """APIC ids above 254 need interrupt remapping, for which libvirt requires Intel's virtual IOMMU even on AMD."""
    _require_q35(root, "a guest of this size")
    root.child("features", ("cpu",)).child("ioapic").set(driver="qemu")
    devices = root.child("devices")
    iommu = devices.find("iommu") or devices.add("iommu").set(model="intel")
    if iommu.get("model") == "intel":
        driver = iommu.child("driver").set(intremap="on", eim="on")
        if devices.find("hostdev", type="pci") or devices.find("interface", type="hostdev"):
            driver.set(caching_mode="on")  # QEMU refuses VFIO devices without caching mode.


def _choose_uefi(root: Element, launch: Launch) -> None:
    """Turns off Secure Boot: it needs SMM, which SEV-ES and SNP rule out. SNP firmware has no variable store."""
    system = root.child("os").set(firmware="efi")
    system.child("firmware").child("feature", enabled="no", name="secure-boot")
    if launch.mode == Sev.SNP:
        system.child("loader").set(stateless="yes")


def _encrypt(root: Element, launch: Launch, present: Sev) -> None:
    """`present` is the domain's mode of SEV so far. A policy for the same mode is kept."""
    _require_q35(root, "SEV", " Or give --sev off.")
    if root.child("os").get("firmware") != "efi" and not root.child("os").find("loader"):
        fix = "Reinstall the guest with `--boot uefi`, or give --sev off."
        raise UserError("SEV needs UEFI, but this domain boots with a BIOS", fix)
    root.remove(other for other in root.all("launchSecurity") if other.get("type") != launch.kind)
    security = root.child("launchSecurity", type=launch.kind)
    security.child("cbitpos", ("reducedPhysBits", "policy")).write(launch.cbitpos)
    security.child("reducedPhysBits", ("policy",)).write(launch.reduced_phys_bits)
    if present != launch.mode or not security.child("policy").text:
        security.child("policy").write(launch.policy)
    for device in filter(_is_virtio, root.child("devices").all()):
        device.child("driver").set(iommu="on")
        if device.tag == "interface" and not device.find("rom"):
            device.add("rom").set(enabled="no")  # iPXE cannot run in encrypted memory.


def _is_virtio(device: Element) -> bool:
    if device.tag in ("channel", "console"):
        return False  # These are only ports; the virtio-serial controller gets the IOMMU setting.
    words = [device.get(key) for key in ("model", "bus", "type")]
    words += [part.get(key) for part in device.all("target") + device.all("model") for key in ("bus", "type")]
    return any((word or "").startswith("virtio") for word in words)
