"""How much memory a measurement may take: half of what each node, and our cgroup, has to spare."""

import re
from typing import Dict, Iterator, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import cgroups
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.units import KIB


class Room(NamedTuple):
    nodes: Dict[int, int]  # A node that our cpuset does not allow is absent.
    cgroup: Optional[int] = None


def read(host: Host, topology: Topology) -> Room:
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", host.get("/proc/self/status") or "")
    ids = (node.id for node in topology.nodes if node.id is not None)
    nodes = {n: _available(host, n) // 2 for n in ids if not allowed or n in cpulist.parse(allowed[1])}
    return Room(nodes, min((max(spare, 0) // 2 for spare in _under_limits(host)), default=None))


def _available(host: Host, node: int) -> int:
    """The kernel gives MemAvailable only for the whole machine. A node can spare its free memory and its page cache."""
    whole = _sum(host.read("/proc/meminfo"), "MemAvailable")
    own = host.get(f"/sys/devices/system/node/node{node}/meminfo")
    return KIB * (min(whole, _sum(own, r"MemFree|Active\(file\)|Inactive\(file\)")) if own else whole)


def _sum(text: str, names: str) -> int:
    return sum(map(int, re.findall(rf"\b(?:{names}):? +([0-9]+)", text)))


def _under_limits(host: Host) -> Iterator[int]:
    """For each limit of our cgroup and its parents, what is left once the page cache is dropped."""
    for line in (host.get("/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, limits, used = cgroups.MOUNT + "/memory", ["limit_in_bytes"], "total_rss|total_shmem"
        elif not controllers:
            mount, limits, used = cgroups.MOUNT, ["max", "high"], "anon|shmem"
        else:
            continue
        for folder in (mount + group for group in cgroups.lineage(path)):
            for limit in (host.get(f"{folder}/memory.{name}") or "" for name in limits):
                if limit.isdecimal():
                    yield int(limit) - _sum(host.get(f"{folder}/memory.stat") or "", used)
