"""A node's line in slurm.conf: reads what slurmd counts as a socket there, and writes a new line."""

import os
import re
from typing import Dict, Iterator, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import CpuSets, Topology, in_order
from tuned_epyc.units import MIB
from tuned_epyc.words import Word

_CONFIGLESS = "/run/slurm/conf/slurm.conf"  # In configless mode, slurmd keeps the controller's file here.
_INCLUDE_DEPTH = 5


class SocketKind(Word):
    PACKAGE = "package"
    L3 = "l3cache"
    NODE = "numa_node"


class Parameters(NamedTuple):
    cluster: str = ""  # SlurmdParameters, which applies to every node.
    node: str = ""  # Parameters on the node's own line, which Slurm has from 25.11.

    @property
    def socket(self) -> SocketKind:
        """If both kinds are set, slurmd takes the L3."""
        text = ",".join(self).lower()
        return next((kind for kind in SocketKind if f"{kind}_as_socket" in text), SocketKind.PACKAGE)


def parameters(host: Host, name: str) -> Parameters:
    path = os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")
    cluster = default = ""
    own: Optional[str] = None
    for line in _lines(host, path if host.get(path) else _CONFIGLESS, _INCLUDE_DEPTH):
        cluster = line.get("slurmdparameters", cluster)
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("parameters", default)
        elif "nodename" in line and any(_lists(line.get(key, ""), name) for key in ("nodename", "nodehostname")):
            own = line.get("parameters", default)
    return Parameters(cluster, default if own is None else own)


def _lines(host: Host, path: str, depth: int) -> Iterator[Dict[str, str]]:
    """The keys and values of each line, with those of included files in their place."""
    text = re.sub(r"\\\s*\n", "", re.sub(r"#.*", "", host.get(path) or ""))
    for line in text.splitlines():
        included = re.match(r"\s*include\s+(\S+)", line, re.I)
        if included and depth:
            yield from _lines(host, os.path.join(os.path.dirname(path), included.group(1)), depth - 1)
        yield {key.lower(): value.strip('"') for key, value in re.findall(r'(\w+)\s*=\s*("[^"]*"|\S+)', line)}


def _lists(hostlist: str, name: str) -> bool:
    """Whether a list such as `n[01-16,20],rack[1-2]gpu[1-4]` has the name."""
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", entry)
        match = re.fullmatch("([0-9]+)".join(map(re.escape, pieces[::2])), name)
        if match and all(map(_in_ranges, pieces[1::2], match.groups())):
            return True
    return False


def _in_ranges(ranges: str, digits: str) -> bool:
    number = int(digits)
    return any(
        int(low) <= number <= int(high or low) and digits == str(number).zfill(len(low))
        for low, high in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges)
    )


def sockets(topology: Topology, kind: SocketKind) -> CpuSets:
    nodes = in_order(node.cpus for node in topology.nodes)
    return {SocketKind.L3: topology.ccxs, SocketKind.NODE: nodes}.get(kind, topology.sockets)


def node_line(
    topology: Topology, name: str, kind: SocketKind, reserved: CpuSet, parameters: str = "", gpus: int = 0
) -> str:
    counted = sockets(topology, kind)
    if len(set(map(len, topology.cores))) > 1:
        problem = "the cores differ in their count of threads, which a Slurm node line cannot describe"
        raise UserError(problem, "Bring every CPU online, or turn SMT off.")
    if len(set(map(len, counted))) > 1:
        problem = f"with a socket for each {kind} the sockets differ in size, which a Slurm node line cannot describe"
        raise UserError(problem, "Bring every CPU online, or choose another --slurm-socket.")
    memory = sum(node.memory or 0 for node in topology.nodes) // MIB
    fields = {
        "NodeName": name,
        "CPUs": len(topology.online),
        "Boards": 1,
        "SocketsPerBoard": len(counted),
        "CoresPerSocket": len(topology.cores) // len(counted),
        "ThreadsPerCore": topology.threads_per_core,
        "RealMemory": memory,
        # Slurm's abstract ids count threads in hwloc's order.
        "CpuSpecList": cpulist.to_text(index for index, cpu in enumerate(topology.logical_order) if cpu in reserved),
        "Gres": gpus and f"gpu:{gpus}",
        "Parameters": parameters,
    }
    return " ".join(f"{key}={value}" for key, value in fields.items() if value)


def with_socket(parameters: str, kind: SocketKind) -> str:
    """A node's Parameters, with this kind of socket in place of any other."""
    others = [word for word in parameters.split(",") if word and not word.lower().endswith("_as_socket")]
    return ",".join(others + ([] if kind == SocketKind.PACKAGE else [f"{kind}_as_socket"]))
