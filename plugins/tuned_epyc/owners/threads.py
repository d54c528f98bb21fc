"""A user thread, with the CPUs that it may use and the unit, guest or workload that it belongs to."""

import fnmatch
import re
from typing import List, NamedTuple, Optional

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.tasks import Task
from tuned_epyc.message import Name, as_cgroup, say
from tuned_epyc.workloads.model import NamedThread, Placed

# libvirt's scope holds the domain's id and name, and Proxmox's the guest's number.
_GUEST = re.compile(r"/machine-qemu\\x2d[0-9]+\\x2d([^/]*)\.scope|^/qemu\.slice/([0-9]+)\.scope")
# podman and Docker name a container's cgroup by its id, under either cgroup driver. conmon only monitors a container.
_CONTAINER = re.compile(r"(?<!conmon)[-/]([0-9a-f]{64})(?:\.scope)?(?:/|$)")


class Thread(NamedTuple):
    task: Task
    mask: CpuSet
    cgroup: str
    workload: str = ""
    is_trusted: bool = True  # It may have its workload's real-time priorities.

    @property
    def unit(self) -> str:
        return unit_of(self.cgroup)

    @property
    def cpu(self) -> int:
        """A thread that was pinned while it slept still shows the CPU that it ran on before."""
        return self.task.cpu if self.task.cpu in self.mask else min(self.mask)

    @property
    def guest(self) -> Optional[str]:
        match = _GUEST.search(self.cgroup)
        return (match.group(1) or match.group(2) or "guest").replace("\\x2d", "-") if match else None

    def role(self, placed: Placed) -> Optional[NamedThread]:
        """The first of the workload's named threads whose pattern matches this thread."""
        named = placed.workload.threads
        return next((each for each in named if fnmatch.fnmatchcase(self.task.name, each.pattern)), None)

    def __str__(self) -> str:
        return say("{} (pid {}) in {}", Name(self.task.name), self.task.tid, as_cgroup(self.cgroup))


def unit_of(cgroup: str) -> str:
    """The system's own unit. A user's or a container's units lie deeper, and may have any name."""
    # systemd puts _ before a name that could be taken for one of the kernel's files.
    return next((part.lstrip("_") for part in cgroup.split("/") if part and not part.endswith(".slice")), "")


def container_of(cgroup: str) -> str:
    """The id of the container, or an empty string. The containers of a Kubernetes pod do not count."""
    match = _CONTAINER.search(cgroup)
    return match[1] if match and not cgroup.startswith("/kubepods") else ""


def missing(placed: Placed, own: List[Thread]) -> List[str]:
    """The workload's patterns that none of its threads matches."""
    found = {thread.role(placed) for thread in own}
    return [named.pattern for named in placed.workload.threads if named not in found]
