"""Reads a Proxmox guest's CPUs, memory and devices from its VMID.conf."""

import os
import re
from typing import Iterator, List, Optional, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, quoted
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import devices, domain
from tuned_epyc.hypervisors.domain import Bank, Domain, HypervisorName, Shape
from tuned_epyc.hypervisors.proxmox_conf import Conf, properties
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import values
from tuned_epyc.planning.settings import Sev

SEV_TYPES = {Sev.SEV: "std", Sev.ES: "es", Sev.SNP: "snp"}
CELL_KEYS = tuple(f"numa{number}" for number in range(8))

_PCI_ID = re.compile(r"(?:([0-9a-f]{4,}):)?([0-9a-f]{2}:[0-9a-f]{2})(\.[0-9a-f])?")


def versions(host: Host, path: str, topology: Topology) -> List[Domain]:
    """A running guest with pending changes is listed twice: as it runs, and then as it will next start."""
    vmid = os.path.basename(path).partition(".")[0]
    text = host.read_bytes(path).decode("utf-8", "replace")
    running = bool(pid_of(host, vmid))
    confs = [Conf(text, path, with_pending) for with_pending in ([False, True] if running else [True])]
    found = dict.fromkeys(domain_of(conf, topology) for conf in confs if not conf.is_on("template"))
    return [each._replace(running=running and not place) for place, each in enumerate(found)]


def pid_of(host: Host, vmid: str) -> int:
    """The guest's QEMU, or 0. A pid file can outlive its QEMU, so Proxmox too looks at the process's command line."""
    pid = host.get(f"/run/qemu-server/{vmid}.pid") or ""
    return int(pid) if pid.isdigit() and f"/{vmid}.pid" in (host.get(f"/proc/{pid}/cmdline") or "") else 0


def parse(text: str, source: str, topology: Topology) -> Domain:
    """The guest as it will next start."""
    conf = Conf(text, source)
    if not conf.values:
        raise UserError(f"{source} has no settings", "Give a guest's file from /etc/pve/qemu-server.")
    if conf.is_on("template"):
        problem = f"{conf.place('template')}: a template never runs, and its clones cannot all have the same CPUs"
        raise UserError(problem, "Leave this file out, and retune each clone.")
    return domain_of(conf, topology)


def domain_of(conf: Conf, topology: Topology) -> Domain:
    shape = shape_of(conf)
    vcpus = shape.sockets * shape.cores
    memory = conf.read("memory", lambda text: _bytes(properties(text, "current").get("current", "512")))
    banks = _banks(conf, vcpus) or _usual_banks(conf, shape, memory)
    return Domain(
        hypervisor=HypervisorName.PROXMOX,
        # `name:` may be missing or repeated. The file's name is unique on a node, and a copy of the file keeps it.
        name=re.sub(r"(?<=.)\.conf$", "", os.path.basename(conf.source)),
        memory=memory,
        allowed=(conf.read("affinity", cpulist.parse),) * vcpus,
        shape=shape,
        banks=banks,
        page_bytes=_page_bytes(conf, banks),
        devices=tuple(a for key in conf.numbered("hostpci") for a in conf.read(key, lambda t: _devices(t, topology))),
        wishes=conf.marks()._replace(sev=conf.read("amd-sev", _sev)),
        unplugged=max(vcpus - conf.read("vcpus", lambda text: domain.number(text, "vcpus"), str(vcpus)), 0),
        cpu_traits=(conf.values.get("cpu", ""),),
        is_adopted=conf.is_adopted,
    )


def shape_of(conf: Conf) -> Shape:
    """Counts the vCPUs that `vcpus` leaves unplugged too, since they can be plugged in at any time."""
    sockets = _count(conf, "sockets" if "sockets" in conf.values else "smp")
    cores = _count(conf, "cores")
    conf.read("cores", lambda _: domain.number(str(sockets * cores), "sockets times cores"))
    return Shape(sockets, 1, cores, 1)


def _count(conf: Conf, key: str) -> int:
    return conf.read(key, lambda text: domain.number(text, key), "1")


def _bytes(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,9}(\.0*)?", text):
        raise UserError(f"memory cannot be {quoted(text)}", "Write a whole number of MiB, such as 16384.")
    return int(float(text)) * units.MIB


def _banks(conf: Conf, vcpus: int) -> Tuple[Bank, ...]:
    def bank(text: str) -> Bank:
        cell = properties(text)
        cpus, nodes = (cpulist.parse(cell.get(key, "").replace(";", ",")) for key in ("cpus", "hostnodes"))
        return Bank(cpus & frozenset(range(vcpus)), _bytes(cell.get("memory", "")), nodes)

    return tuple(conf.read(key, bank) for key in CELL_KEYS if key in conf.values and conf.is_on("numa"))


def _usual_banks(conf: Conf, shape: Shape, memory: int) -> Tuple[Bank, ...]:
    """Without numaN lines, NUMA gives each socket a cell. A cell's huge pages come from the node of the same number."""
    cells, size = (shape.sockets, shape.cores) if conf.is_on("numa") else (1, shape.sockets * shape.cores)
    nodes = [frozenset([n] if conf.is_on("numa") and "hugepages" in conf.values else []) for n in range(cells)]
    return tuple(Bank(frozenset(range(n * size, (n + 1) * size)), memory // cells, nodes[n]) for n in range(cells))


def _page_bytes(conf: Conf, banks: Tuple[Bank, ...]) -> Optional[int]:
    if "hugepages" not in conf.values:
        return None
    size = conf.read("hugepages", values.choice("2", "1024", "any"))
    if size == "any":
        return 2 * units.MIB if any(bank.memory % units.GIB for bank in banks) else units.GIB
    return int(size) * units.MIB


def _sev(text: str) -> Sev:
    modes = {kind: mode for mode, kind in SEV_TYPES.items()}
    return modes[values.choice(*modes)(properties(text, "type").get("type", ""))] if text else Sev.OFF


def names_no_device(text: str) -> bool:
    """A mapping lets Proxmox pick a device at each start, and a mediated device is only a share of its card."""
    return not {"mapping", "mdev"}.isdisjoint(properties(text, "host"))


def _devices(text: str, topology: Topology) -> List[str]:
    ids = [] if names_no_device(text) else properties(text, "host").get("host", "").split(";")
    return [address for pci_id in ids for address in _functions(pci_id, topology)]


def _functions(pci_id: str, topology: Topology) -> Iterator[str]:
    match = _PCI_ID.fullmatch(pci_id.lower())
    if not match:
        raise UserError(f"{quoted(pci_id)} is not a PCI address", "Write 0000:c1:00.0, or 0000:c1:00 for a whole card.")
    card, function = f"{match.group(1) or '0000'}:{match.group(2)}", match.group(3)
    yield from [card + function] if function else devices.functions(topology, card)
