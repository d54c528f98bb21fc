"""Writes where a libvirt guest runs: its pins, and the nodes of its memory. The guest sees none of this."""

from typing import FrozenSet, Optional, Sequence
from xml.etree import ElementTree

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.machine.model import CpuSets
from tuned_epyc.vm import xmledit
from tuned_epyc.vm.formats import libvirt_changes, libvirt_marks
from tuned_epyc.vm.xmledit import Element

AFTER_TUNING = ("resource", "sysinfo", "os", "devices")


def moved(text: str, domain: Domain, has_state: bool = False) -> str:
    """`has_state` says that QEMU will load the guest's memory from a migration or a file. No <memnode> is then added,
    since on older machine types that renames the memory, and QEMU would refuse the state."""
    document = xmledit.parse(text)
    root, tree, old = document.child("domain"), ElementTree.fromstring(text.lstrip()), libvirt_xml.parse(text, "domain")
    libvirt_changes.check_allocations(tree, old, domain.allowed)
    if domain.wishes != old.wishes:
        libvirt_marks.write_wishes(
            root, tree, domain.wishes._replace(dies=domain.wishes.dies and not old.would_count_dies)
        )
    # The emulator and each I/O thread may have a pin of their own, which stays while none of them has to move.
    helpers_stay = (domain.emulator, domain.emulator_pinned) == (old.emulator, old.emulator_pinned)
    pin(root, tree, domain.allowed, None if helpers_stay and tree.find("vcpu[@cpuset]") is None else domain.emulator)
    root.child("vcpu", AFTER_TUNING).set(placement="static", cpuset=None).write(len(domain.allowed))
    if domain.realtime_vcpus != old.realtime_vcpus:
        tune = root.child("cputune")
        tune.remove(each for each in tune.all("vcpusched") if each.get("scheduler") in libvirt_xml.REALTIME)
    nodes = [bank.nodes for bank in domain.banks]
    if nodes != [bank.nodes for bank in old.banks]:
        named = [cell for cell in range(len(nodes)) if tree.find(f"numatune/memnode[@cellid='{cell}']") is not None]
        mode = next((each.get("mode", "strict") for each in tree.findall("numatune/memory")), "strict")
        mode = "strict" if mode == "preferred" and len(union(nodes)) > 1 else mode  # That mode takes only one node.
        bind(root, nodes, named if has_state or len(nodes) == 1 else range(len(nodes)), mode)
    return str(document)


def pin(root: Element, tree: ElementTree.Element, allowed: CpuSets, emulator: Optional[CpuSet]) -> None:
    """An empty `emulator` unpins that and the I/O threads, and None leaves them as they are."""
    tune = root.child("cputune", ("numatune", *AFTER_TUNING))
    pins = tune.keyed("vcpupin", "vcpu", range(len(allowed)), ("emulatorpin", "iothreadpin"))
    for each, cpus in zip(pins, allowed):
        each.set(cpuset=cpulist.to_text(cpus))
    if not emulator:
        tune.remove([] if emulator is None else tune.all("emulatorpin") + tune.all("iothreadpin"))
        return
    first = tune.child("emulatorpin", ("iothreadpin",))
    for each in [first, *tune.keyed("iothreadpin", "iothread", libvirt_xml.iothread_ids(tree))]:
        each.set(cpuset=cpulist.to_text(emulator))


def bind(root: Element, nodes: Sequence[FrozenSet[int]], cells: Sequence[int], mode: str = "strict") -> None:
    """`nodes` has the host's nodes for each cell of the guest, and `cells` are those that get a <memnode>."""
    tune = root.child("numatune", AFTER_TUNING)
    tune.child("memory", ("memnode",)).set(mode=mode, nodeset=cpulist.to_text(union(nodes)), placement=None)
    for memnode, cell in zip(tune.keyed("memnode", "cellid", cells), cells):
        memnode.set(mode=mode, nodeset=cpulist.to_text(nodes[cell]))
