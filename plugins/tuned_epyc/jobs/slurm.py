"""A node's line for slurm.conf."""

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import CpuSets, Topology, in_order
from tuned_epyc.units import MIB

SOCKET_KINDS = ("package", "l3cache", "numa_node")


def node_line(topology: Topology, name: str, socket_kind: str, reserved: CpuSet, parameters: str = "") -> str:
    sockets = _sockets(topology, socket_kind)
    _check_even(topology, sockets, socket_kind)
    memory = sum(node.memory or 0 for node in topology.nodes) // MIB
    fields = {
        "NodeName": name,
        "CPUs": len(topology.online),
        "Boards": 1,
        "SocketsPerBoard": len(sockets),
        "CoresPerSocket": len(topology.cores) // len(sockets),
        "ThreadsPerCore": topology.threads_per_core,
        "RealMemory": memory,
        # Slurm's abstract ids count threads in hwloc's order.
        "CpuSpecList": cpulist.to_text(index for index, cpu in enumerate(topology.logical_order) if cpu in reserved),
        "Parameters": parameters,
    }
    return " ".join(f"{key}={value}" for key, value in fields.items() if value)


def with_socket(parameters: str, kind: str) -> str:
    """A node's Parameters, with this kind of socket in place of any other."""
    others = [word for word in parameters.split(",") if word and not word.lower().endswith("_as_socket")]
    return ",".join(others + ([] if kind == "package" else [f"{kind}_as_socket"]))


def _sockets(topology: Topology, kind: str) -> CpuSets:
    nodes = in_order(node.cpus for node in topology.nodes)
    return {"package": topology.sockets, "l3cache": topology.ccxs, "numa_node": nodes}[kind]


def _check_even(topology: Topology, sockets: CpuSets, kind: str) -> None:
    if len(set(map(len, topology.cores))) > 1:
        problem = "the cores differ in their count of threads, which a Slurm node line cannot describe"
        raise UserError(problem, "Bring every CPU online, or turn SMT off.")
    if len(set(map(len, sockets))) > 1:
        problem = f"with a socket for each {kind} the sockets differ in size, which a Slurm node line cannot describe"
        raise UserError(problem, "Bring every CPU online, or choose another --slurm-socket.")
