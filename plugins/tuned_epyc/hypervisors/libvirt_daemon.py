"""Asks libvirt about its domains and capabilities, without changing anything."""

import contextlib
from typing import Any, Iterator, List

from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Domain

DEFAULT_URI = "qemu:///system"


@contextlib.contextmanager
def _connection(uri: str, read_only: bool) -> Iterator[Any]:
    try:
        import libvirt  # Imported late, because only a libvirt host has the binding.
    except ImportError:
        fix = "Install python3-libvirt (on SLES, python3-libvirt-python)."
        raise UserError("libvirt's Python binding is not installed", fix) from None
    # Without a handler, libvirt prints each error to stderr as well as raising it.
    libvirt.registerErrorHandler(lambda *_: None, None)
    try:
        with contextlib.closing(libvirt.openReadOnly(uri) if read_only else libvirt.open(uri)) as connection:
            yield connection
    except libvirt.libvirtError as error:
        raise UserError(f"libvirt at {uri}: {error}", "Check --connect, libvirtd and your permissions.") from None


def domains(uri: str) -> List[Domain]:
    """A running domain is listed with its live configuration, and again with its saved one if the two differ."""
    found = []
    with _connection(uri, read_only=True) as connection:
        import libvirt

        for handle in sorted(connection.listAllDomains(), key=lambda handle: str(handle.name())):
            source = f"libvirt's domain {handle.name()!r}"
            now = libvirt_xml.parse(handle.XMLDesc(0), source)
            later = libvirt_xml.parse(handle.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE), source)
            found += [now._replace(running=bool(handle.isActive()))] + ([later] if later != now else [])
    return found


def capabilities(uri: str) -> str:
    """Opens a read-write connection, because libvirt refuses getDomainCapabilities on a read-only one."""
    with _connection(uri, read_only=False) as connection:
        return str(connection.getDomainCapabilities(None, "x86_64", "q35", "kvm"))
