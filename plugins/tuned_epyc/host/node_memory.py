"""How much memory each NUMA node can spare."""

import re
from typing import Dict

from tuned_epyc import cpulist
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.units import KIB


def available(host: Host, topology: Topology) -> Dict[int, int]:
    """Bytes, for each node that our cpuset allows."""
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", host.get("/proc/self/status") or "")
    ids = (node.id for node in topology.nodes if node.id is not None)
    return {node: _of_node(host, node) for node in ids if not allowed or node in cpulist.parse(allowed[1])}


def _of_node(host: Host, node: int) -> int:
    """The kernel gives MemAvailable only for the whole machine. A node can spare its free memory and its page cache."""
    whole = total(host.read("/proc/meminfo"), "MemAvailable")
    own = host.get(f"/sys/devices/system/node/node{node}/meminfo")
    return KIB * (min(whole, total(own, r"MemFree|Active\(file\)|Inactive\(file\)")) if own else whole)


def total(text: str, names: str) -> int:
    """Adds up the lines of a meminfo or memory.stat whose names match."""
    return sum(map(int, re.findall(rf"\b(?:{names}):? +([0-9]+)", text)))
