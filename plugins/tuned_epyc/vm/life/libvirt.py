"""Changes libvirt's guests through its daemon."""

from typing import Any, Dict, Iterator, Optional, Tuple
from xml.etree import ElementTree

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_daemon, libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.libvirt_daemon import INACTIVE, SECURE
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.changes import Source, source_of
from tuned_epyc.vm.formats import libvirt_marks
from tuned_epyc.vm.life import libvirt_parts
from tuned_epyc.vm.life.manager import Manager, Parts

# libvirt's constants, which are part of its ABI. The binding is imported only where it is needed.
_LIVE, _ACTIVE, _METADATA_ELEMENT = 1, 1, 2
# Pairs of a state and its reason: paused for a migration, paused while starting, and running in post-copy.
_ARRIVING = ((3, 2), (3, 11), (1, 10))
_SIZES = ("memory", "memtune/hard_limit")


class Libvirt(Manager):
    def __init__(self, host: Host, plan: Plan, connection: Any) -> None:
        super().__init__(host, plan)
        self._connection = connection

    def keys(self) -> Dict[str, str]:
        return {h.name(): h.UUIDString() for h in libvirt_daemon.handles(self._connection) if h.isPersistent()}

    def source(self, key: str) -> Source:
        handle = self._connection.lookupByUUIDString(key)
        versions = libvirt_daemon.versions(handle)
        stored = handle.XMLDesc(INACTIVE | SECURE) if handle.isPersistent() else ""
        text = stored and libvirt_marks.with_adoption(stored, True)
        return source_of(key, stored, text, versions)

    def is_arriving(self, key: str) -> bool:
        """A guest that was restored paused keeps the state of an arrival, but has no job."""
        try:
            with libvirt_daemon.errors_at("libvirt", ""):
                handle = self._connection.lookupByUUIDString(key)
                return tuple(handle.state()) in _ARRIVING and handle.jobInfo()[0] != 0
        except UserError:  # libvirt refuses to describe the job of an incoming migration.
            return self.is_running(key)

    def is_running(self, key: str) -> bool:
        return any(each.UUIDString() == key for each in self._connection.listAllDomains(_ACTIVE))

    def change(self, source: Source, text: str, live: Optional[Domain]) -> None:
        with libvirt_daemon.errors_at("libvirt", "The guest keeps its definition."):
            handle = self._connection.lookupByUUIDString(source.key)
            if text != source.stored:
                if handle.XMLDesc(INACTIVE | SECURE) != source.stored:
                    raise UserError("its definition has just been changed", "Run the command again.")
                self._connection.defineXML(text)
        with libvirt_daemon.errors_at(
            "libvirt", "The guest has its new definition. To re-pin it, run the command again."
        ):
            if source.running and text:
                # A migration takes the running guest's XML along, and the hook goes by the mark in that.
                is_adopted = libvirt_xml.parse(text, "the domain").is_adopted
                if is_adopted != source.running.is_adopted:
                    _mark(handle, libvirt_xml.ADOPTED, {} if is_adopted else None)
            if source.running and live:
                self._pin(handle, source.running, live)

    def _pin(self, handle: Any, now: Domain, new: Domain) -> None:
        tree = ElementTree.fromstring(handle.XMLDesc(0))
        for vcpu, cpus in enumerate(new.allowed):
            if cpus != now.allowed[vcpu]:
                handle.pinVcpuFlags(vcpu, self._map(cpus), _LIVE)
        if (new.emulator, new.emulator_pinned) != (now.emulator, now.emulator_pinned):
            handle.pinEmulator(self._map(new.emulator), _LIVE)
            for thread in libvirt_xml.iothread_ids(tree):
                handle.pinIOThread(thread, self._map(new.emulator), _LIVE)
        if new.wishes._replace(sev=now.wishes.sev) != now.wishes:
            _mark(handle, libvirt_xml.MARK, libvirt_marks.attributes(tree, new.wishes) or None)

    def _map(self, cpus: CpuSet) -> Tuple[bool, ...]:
        """An empty set undoes a pin."""
        online = self.plan.topology.online
        return tuple(cpu in (cpus or online) for cpu in range(max(online) + 1))

    def released(self, text: str) -> str:
        return libvirt_marks.with_adoption(text, False)

    def parts(self, text: str) -> Parts:
        return libvirt_parts.parts(text)

    def with_parts(self, text: str, parts: Parts) -> str:
        return libvirt_parts.with_parts(text, parts)

    def is_placement(self, part: str) -> bool:
        return part.startswith(("/cputune", "/numatune", "/metadata"))

    def has(self, now: Optional[str], written: Optional[str]) -> bool:
        return libvirt_parts.has(now, written)

    def put_back(self, now: Optional[str], original: Optional[str], written: Optional[str]) -> Optional[str]:
        return libvirt_parts.put_back(now, original, written)

    def flaws(self, text: str) -> Iterator[str]:
        root, domain = ElementTree.fromstring(text), libvirt_xml.parse(text, "the domain")
        sizes = {
            e.tag: libvirt_xml.size_of(e.text or "0", e.get("unit")) for path in _SIZES for e in root.findall(path)
        }
        cells = union(cpulist.parse(cell.get("cpus", "")) for cell in root.findall("cpu/numa/cell"))
        vcpus, (sockets, dies, cores, threads) = len(domain.allowed), domain.shape
        yield from domain.stale
        if sizes["memory"] != domain.memory or (cells and cells != set(range(vcpus))):
            yield "its NUMA cells would not have its memory and its vCPUs"
        if sockets * dies * cores * threads != vcpus:
            yield "its topology would not have its count of vCPUs"
        if sizes.get("hard_limit", domain.memory) < domain.memory:
            yield "its <hard_limit> would be below its memory"
        if root.find("cpu[@mode='custom']") is not None and root.find("cpu/model") is None:
            yield "its <cpu> would have no model"


def _mark(handle: Any, tag: str, attributes: Optional[Dict[str, str]]) -> None:
    """Sets one of our elements in the running guest's <metadata>, or with None removes it."""
    namespace, _, name = tag[1:].partition("}")
    xml = None if attributes is None else ElementTree.tostring(ElementTree.Element(name, attributes), "unicode")
    handle.setMetadata(_METADATA_ELEMENT, xml, libvirt_marks.PREFIXES[namespace], namespace, _LIVE)
