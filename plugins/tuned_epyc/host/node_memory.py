"""How much memory each NUMA node can spare."""

import re
from typing import Dict

from tuned_epyc import cpulist
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.units import KIB

UNUSED = "MemFree"
WITH_CACHE = r"MemFree|Active\(file\)|Inactive\(file\)"


def available(host: Host, topology: Topology, kinds: str = WITH_CACHE) -> Dict[int, int]:
    """Bytes, for each node that our cpuset allows."""
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", host.get("/proc/self/status") or "")
    ids = (node.id for node in topology.nodes if node.id is not None)
    return {node: _of_node(host, node, kinds) for node in ids if not allowed or node in cpulist.parse(allowed[1])}


def _of_node(host: Host, node: int, kinds: str) -> int:
    """The kernel gives MemAvailable only for the whole machine."""
    whole = total(host.read("/proc/meminfo"), "MemAvailable")
    own = host.get(f"/sys/devices/system/node/node{node}/meminfo")
    return KIB * (min(whole, total(own, kinds)) if own else whole)


def total(text: str, names: str) -> int:
    """Adds up the lines of a meminfo, status or memory.stat whose names match."""
    return sum(map(int, re.findall(rf"\b(?:{names}):?\s+([0-9]+)", text)))
