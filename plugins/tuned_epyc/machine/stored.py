"""The topology as JSON: what `topology --format json` prints and what a plan carries."""

from typing import Any, Dict, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.machine.model import Device, DeviceKind, Distance, Node, Processor, Topology
from tuned_epyc.stored_json import check_version, field

SCHEMA_VERSION = 1

_LEVELS = ("sockets", "dies", "ccxs", "cores")


def to_json(topology: Topology) -> Dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "processor": dict(topology.processor._asdict()),
        "online": cpulist.to_text(topology.online),
        "offline": cpulist.to_text(topology.offline),
        **{level: [cpulist.to_text(cpus) for cpus in getattr(topology, level)] for level in _LEVELS},
        "l3_bytes": topology.l3_bytes,
        "nodes": [{"id": n.id, "cpus": cpulist.to_text(n.cpus), "memory_bytes": n.memory} for n in topology.nodes],
        "distances": [list(entry) for entry in topology.distances],
        "devices": [{**d._asdict(), "names": list(d.names), "cpus": cpulist.to_text(d.cpus)} for d in topology.devices],
        "logical_order": list(topology.logical_order),
        "irqs": topology.irqs,
        "cgroup_v1": topology.cgroup_v1,
        "complaints": list(topology.complaints),
        **made_up_json(topology),
    }


def made_up_json(topology: Topology) -> Dict[str, bool]:
    """The field that marks any result for a made-up machine."""
    return {"made_up": True} if topology.is_made_up else {}


def from_json(data: Any) -> Topology:
    """Raises ValueError or UserError for a topology that is damaged, or comes from a newer release."""
    check_version(data, SCHEMA_VERSION)
    levels = {level: tuple(map(cpulist.parse, field(data, level, List[str]))) for level in _LEVELS}
    topology = Topology(
        **levels,
        nodes=tuple(
            Node(field(n, "id", Optional[int]), _cpus(n, "cpus"), field(n, "memory_bytes", Optional[int]))
            for n in field(data, "nodes", list)
        ),
        logical_order=tuple(field(data, "logical_order", List[int])),
        offline=_cpus(data, "offline"),
        l3_bytes=field(data, "l3_bytes", Optional[int]),
        distances=tuple(Distance(a, b, value) for a, b, value in field(data, "distances", List[List[int]])),
        devices=tuple(map(_device, field(data, "devices", list))),
        processor=field(data, "processor", Processor),
        irqs=field(data, "irqs", Optional[int]),
        cgroup_v1=field(data, "cgroup_v1", bool),
        complaints=tuple(field(data, "complaints", List[str])) if "complaints" in data else (),
        is_made_up=field(data, "made_up", bool) if "made_up" in data else False,
    )
    # A node may have no CPUs, and a kernel may report no dies.
    levels.update(nodes=tuple(n.cpus for n in topology.nodes if n.cpus), dies=topology.dies or topology.sockets)
    for level, parts in levels.items():
        if not all(parts) or cpulist.union(parts) != topology.online:
            raise ValueError(f"'{level}' and 'logical_order' do not list the same CPUs")
    return topology


def _device(data: Any) -> Device:
    names, cpus = tuple(field(data, "names", List[str])), _cpus(data, "cpus")
    optional = (field(data, name, str) if name in data else "" for name in ("pci_class", "pci_id", "rdma"))
    return Device(field(data, "address", str), field(data, "kind", DeviceKind), names, cpus, *optional)


def _cpus(data: Any, name: str) -> cpulist.CpuSet:
    return cpulist.parse(field(data, name, str))
