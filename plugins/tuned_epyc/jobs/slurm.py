"""A node's line for slurm.conf."""

import os
import re

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import CpuSets, Topology, in_order
from tuned_epyc.units import MIB

SOCKET_KINDS = ("package", "l3cache", "numa_node")
_CONFIGLESS = "/run/slurm/conf/slurm.conf"  # In configless mode, slurmd keeps the controller's file here.


def configured_socket(host: Host) -> str:
    """Which of SOCKET_KINDS slurmd counts as a socket on this host."""
    text = host.get(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")) or host.get(_CONFIGLESS) or ""
    found = re.search(r"^\s*SlurmdParameters\s*=[^#\n]*\b(l3cache|numa_node)_as_socket", text, re.I | re.M)
    return found.group(1).lower() if found else "package"


def node_line(topology: Topology, name: str, socket_kind: str, reserved: CpuSet) -> str:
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
    }
    return " ".join(f"{key}={value}" for key, value in fields.items() if value)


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
