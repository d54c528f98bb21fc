"""What a measurement may take: half of the memory that each node and our cgroup can spare, and the cgroup's quota."""

from typing import Dict, Iterator, NamedTuple, Optional

from tuned_epyc.host import cgroups, node_memory
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology


class Room(NamedTuple):
    nodes: Dict[int, int]  # A node that our cpuset does not allow is absent.
    cgroup: Optional[int] = None
    quota: Optional[float] = None  # How many CPUs the cgroup may keep busy.


def read(host: Host, topology: Topology) -> Room:
    nodes = {node: size // 2 for node, size in node_memory.available(host, topology).items()}
    half = min((max(spare, 0) // 2 for spare in _under_limits(host)), default=None)
    return Room(nodes, half, min(_quotas(host), default=None))


def _folders(host: Host, controller: str) -> Iterator[str]:
    """The folders of our cgroup and its parents, under cgroup v2 and under the controller's hierarchy of v1."""
    for line in (host.get("/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{cgroups.MOUNT}/{controller}" if controllers else cgroups.MOUNT
            yield from (mount + group for group in cgroups.lineage(path))


def _under_limits(host: Host) -> Iterator[int]:
    """What each limit on memory leaves, once the page cache is dropped."""
    for folder in _folders(host, "memory"):
        for name, used in (("max", "anon|shmem"), ("high", "anon|shmem"), ("limit_in_bytes", "total_rss|total_shmem")):
            limit = host.get(f"{folder}/memory.{name}") or ""
            if limit.isdecimal():
                yield int(limit) - node_memory.total(host.get(f"{folder}/memory.stat") or "", used)


def _quotas(host: Host) -> Iterator[float]:
    for folder in _folders(host, "cpu"):
        texts = (host.get(f"{folder}/cpu.{name}") or "" for name in ("max", "cfs_quota_us", "cfs_period_us"))
        words = " ".join(texts).split()
        if words and words[0].isdecimal():
            yield int(words[0]) / int(words[1])
