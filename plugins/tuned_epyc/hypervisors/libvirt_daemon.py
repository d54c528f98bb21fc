"""Connects to libvirt, and asks it about its domains and capabilities."""

import contextlib
from typing import Any, Iterator, List

from tuned_epyc.errors import UserError
from tuned_epyc.hypervisors import libvirt_xml
from tuned_epyc.hypervisors.domain import Domain

DEFAULT_URI = "qemu:///system"
SECURE, INACTIVE = 1, 2  # The flags of XMLDesc that include passwords, and that give the saved definition.


@contextlib.contextmanager
def connected(uri: str, read_only: bool) -> Iterator[Any]:
    try:
        import libvirt  # Imported late, because only a libvirt host has the binding.
    except ImportError:
        fix = "Install python3-libvirt (on SLES, python3-libvirt-python)."
        raise UserError("libvirt's Python binding is not installed", fix) from None
    # Without a handler, libvirt prints each error to stderr as well as raising it.
    libvirt.registerErrorHandler(lambda *_: None, None)
    opening = libvirt.openReadOnly if read_only else libvirt.open
    fix = "Check --connect, libvirtd and your permissions."
    with errors_at(f"libvirt at {uri}", fix), contextlib.closing(opening(uri)) as connection:
        yield connection


@contextlib.contextmanager
def errors_at(place: str, fix: str) -> Iterator[None]:
    """Turns an error of libvirt's into ours. Use it inside `connected`."""
    import libvirt

    try:
        yield
    except libvirt.libvirtError as error:
        raise UserError(f"{place}: {error}", fix) from None


def domains(uri: str) -> List[Domain]:
    """A running domain is listed with its live configuration, and again with its saved one if the two differ."""
    with connected(uri, read_only=True) as connection:
        return [version for handle in handles(connection) for version in versions(handle)]


def handles(connection: Any) -> List[Any]:
    return sorted(connection.listAllDomains(), key=lambda handle: str(handle.name()))


def versions(handle: Any) -> List[Domain]:
    source = f"libvirt's domain {handle.name()!r}"
    now, later = (libvirt_xml.parse(handle.XMLDesc(flags), source) for flags in (0, INACTIVE))
    return [now._replace(running=bool(handle.isActive()))] + ([later] if later != now else [])


def capabilities(uri: str) -> str:
    """Opens a read-write connection, because libvirt refuses getDomainCapabilities on a read-only one."""
    with connected(uri, read_only=False) as connection:
        return str(connection.getDomainCapabilities(None, "x86_64", "q35", "kvm"))
