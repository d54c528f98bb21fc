"""Where cgroups are mounted, which of them we confine, which CPUs a cgroup allows, and which are partitions."""

from typing import Dict, List, NamedTuple, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import Host

MOUNT = "/sys/fs/cgroup"
CONFINED = ("init.scope", "system.slice", "user.slice")
BATCH = "epyc_batch.slice"


class Partition(NamedTuple):
    kind: str  # The scheduler balances the CPUs of a "root" partition, and not those of an "isolated" one.
    cpus: CpuSet
    fault: str  # The kernel's words if it has made the partition invalid, which gives the CPUs back to all tasks.


def lineage(path: str) -> List[str]:
    """The cgroup, then each of its parents."""
    parts = [part for part in path.split("/") if part]
    return ["/" + "/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def effective_cpus(host: Host, path: str, mount: str = MOUNT, name: str = "cpuset.cpus.effective") -> CpuSet:
    """A cgroup without the cpuset controller has its parent's CPUs. A container sees its own cgroup as the root."""
    texts = (host.get(f"{mount}{group}/{name}") for group in lineage(path))
    return cpulist.parse(next((text for text in texts if text), "")) or host.cpus("online")


def top_of(path: str) -> str:
    """The top-level slice or scope that the cgroup lies in."""
    return path.lstrip("/").partition("/")[0]


def is_populated(host: Host, unit: str) -> bool:
    return "populated 1" in (host.get(f"{MOUNT}/{unit}/cgroup.events") or "")


def own_cpus(host: Host, unit: str) -> CpuSet:
    """The CPUs that a top-level cgroup asks for. Without any, it may use all that are in no partition."""
    return cpulist.parse(host.get(f"{MOUNT}/{unit}/cpuset.cpus") or "")


def partition_path(unit: str) -> str:
    return f"{MOUNT}/{unit}/cpuset.cpus.partition"


def partition(host: Host, unit: str) -> Optional[Partition]:
    kind, _, fault = (host.get(partition_path(unit)) or "member").partition(" ")
    return None if kind == "member" else Partition(kind, own_cpus(host, unit), fault)


def partitions(host: Host) -> Dict[str, Partition]:
    """The top-level slices that are partitions, valid or not."""
    found = {unit: partition(host, unit) for unit in host.names(MOUNT) if unit.endswith(".slice")}
    return {unit: each for unit, each in found.items() if each}


def unbalanced(host: Host) -> CpuSet:
    """The CPUs over which the scheduler does not spread threads."""
    found = (each.cpus for each in partitions(host).values() if each.kind == "isolated" and not each.fault)
    return host.cpus("isolated") | cpulist.union(found)
