"""Top-level cpusets and their partitions, as Linux 6.1 treats them."""

import errno

from tuned_epyc import cpulist
from tuned_epyc.host import cgroups, tasks

INVALID = "invalid (Cpu list in cpuset.cpus not exclusive)"


class FakeCgroups:
    def __init__(self, host):
        self.host = host
        self.kinds = ("member", "root", "isolated")

    def _put(self, name, file, text):
        self.host.put(f"{cgroups.MOUNT}/{name}/{file}", text)

    def start(self, name, cpus=""):
        if not self.host.exists(f"{cgroups.MOUNT}/{name}"):
            self._put(name, "cpuset.cpus", cpus)
            self._put(name, "cpuset.cpus.partition", "member")
            self.populate(name, False)

    def populate(self, name, has_tasks=True):
        self._put(name, "cgroup.events", f"populated {int(has_tasks)}")

    def set_cpus(self, name, cpus):
        """The kernel does not empty a cpuset that has tasks, as the system's own always do."""
        has_tasks = name in cgroups.CONFINED or cgroups.is_populated(self.host, name)
        if (cpus or not has_tasks) and (name in cgroups.CONFINED or self.host.exists(f"{cgroups.MOUNT}/{name}")):
            self._put(name, "cpuset.cpus", cpus)
            self._settle()

    def set_partition(self, name, kind):
        if kind not in self.kinds:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._put(name, "cpuset.cpus.partition", kind)
        self._settle()
        free = self.host.read(cgroups.MOUNT + "/cpuset.cpus.effective")
        for task in tasks.processes(self.host):
            if task.is_kernel and task.is_movable:
                self.host.change_task(task.pid, mask=free)

    def _settle(self):
        """A partition that another cgroup overlaps becomes invalid, and stays so until it is formed again."""
        names, free = self.host.names(cgroups.MOUNT), self.host.machine.online
        for name, found in cgroups.partitions(self.host).items():
            if any(cgroups.own_cpus(self.host, other) & found.cpus for other in names if other != name):
                self._put(name, "cpuset.cpus.partition", f"{found.kind} {INVALID}")
            elif not found.fault:
                free -= found.cpus
        if self.host.exists(cgroups.MOUNT + "/cpuset.cpus.effective"):
            self._put("", "cpuset.cpus.effective", cpulist.to_text(free))
