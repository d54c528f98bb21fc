"""Changes libvirt's guests through its daemon."""

from typing import Any, Dict, Optional, Tuple
from xml.etree import ElementTree

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import libvirt_daemon, libvirt_xml
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.libvirt_daemon import INACTIVE, SECURE
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.changes import Source
from tuned_epyc.vm.formats import libvirt_marks
from tuned_epyc.vm.life import libvirt_parts
from tuned_epyc.vm.life.manager import Manager, Parts

# libvirt's constants, which are part of its ABI. The binding is imported only where it is needed.
_LIVE, _METADATA_ELEMENT = 1, 2
# Pairs of a state and its reason: paused for a migration, paused while starting, and running in post-copy.
_ARRIVING = ((3, 2), (3, 11), (1, 10))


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
        return Source(
            key, stored, text, versions[-1]._replace(running=False), versions[0] if versions[0].running else None
        )

    def is_arriving(self, key: str) -> bool:
        return tuple(self._connection.lookupByUUIDString(key).state()) in _ARRIVING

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
        return part.startswith(("/cputune", "/numatune"))

    def has(self, now: Optional[str], written: Optional[str]) -> bool:
        return libvirt_parts.has(now, written)


def _mark(handle: Any, tag: str, attributes: Optional[Dict[str, str]]) -> None:
    """Sets one of our elements in the running guest's <metadata>, or with None removes it."""
    namespace, _, name = tag[1:].partition("}")
    xml = None if attributes is None else ElementTree.tostring(ElementTree.Element(name, attributes), "unicode")
    handle.setMetadata(_METADATA_ELEMENT, xml, libvirt_marks.PREFIXES[namespace], namespace, _LIVE)
