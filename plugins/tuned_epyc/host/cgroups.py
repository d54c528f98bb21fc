"""Where cgroups are mounted, which of them epyc-kvm-host confines, and which CPUs a cgroup allows."""

from typing import List

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import Host

MOUNT = "/sys/fs/cgroup"
CONFINED = ("init.scope", "system.slice", "user.slice")


def lineage(path: str) -> List[str]:
    """The cgroup, then each of its parents."""
    parts = [part for part in path.split("/") if part]
    return ["/" + "/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def effective_cpus(host: Host, path: str, mount: str = MOUNT, name: str = "cpuset.cpus.effective") -> CpuSet:
    """A cgroup without the cpuset controller has its parent's CPUs. A container sees its own cgroup as the root."""
    texts = (host.get(f"{mount}{group}/{name}") for group in lineage(path))
    return cpulist.parse(next((text for text in texts if text), "")) or host.cpus("online")
