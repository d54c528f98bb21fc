"""Narrows the masks that have been reset to all CPUs, for tasks that are no workload's.

A container's runtime resets the masks in the container. It also turns the cpuset controller on. Before Linux 6.2 the
kernel then resets the mask of each service that starts, and most of those kernels reset all other tasks too. A cpuset
on the system's slices would prevent this, but would also keep `run` without root and batch jobs off the isolated CPUs.
"""

import os
import re
from typing import Dict, Iterator, List

from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.keeper import moves
from tuned_epyc.keeper.moves import Move
from tuned_epyc.keeper.tracking import Process
from tuned_epyc.owners.containers import is_system_container
from tuned_epyc.owners.threads import container_of

# Kubernetes pods, guests and batch jobs get their CPUs from their own managers.
_MANAGED = re.compile(r"^/(kubepods|qemu|lxc)|/machine-(?!libpod)|/(slurm|lsf|pbs|htcondor)[^/]*/|/slurmstepd")


class Confiner:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.housekeeping = self.isolated = NO_CPUS
        self.inherits = False  # Whether the system has its CPUs only by inheritance from PID 1.
        self._is_resetting = False
        self._may_reset = host.kernel_release() < [6, 2]
        self._masks: Dict[int, Dict[int, CpuSet]] = {}  # By pid and tid: the masks that are not just housekeeping.

    def _is_wide(self, mask: CpuSet) -> bool:
        return mask > self.housekeeping and not mask.isdisjoint(self.isolated)

    def notices_reset(self) -> bool:
        """The keeper is a service like any other, so its own mask shows that the kernel has reset all of them."""
        is_reset = self.inherits and self._is_wide(self._host.affinity(os.getpid()))
        if self._may_reset and not self._is_resetting:
            controllers = self._host.get(cgroups.MOUNT + "/cgroup.subtree_control") or ""
            self._is_resetting = is_reset or "cpuset" in controllers.split()
        return is_reset

    def forget_all_but(self, pids: Dict[int, Process]) -> None:
        self._masks = {pid: masks for pid, masks in self._masks.items() if pid in pids}

    def moves(self, process: Process, is_member: bool) -> List[Move]:
        """A workload's threads only get back a mask that they had. Their assignment does the rest."""
        is_system = is_system_container(process.cgroup)
        container = not is_member and (is_system or bool(container_of(process.cgroup)))
        if not (container or (self._may_reset and self.inherits)) or (
            _MANAGED.search(process.cgroup) and not is_system
        ):
            return []
        return list(self._narrowed(process, is_member, container))

    def _narrowed(self, process: Process, is_member: bool, is_container: bool) -> Iterator[Move]:
        pid, masks = process.leader.pid, {}
        before = self._masks.pop(pid, {})
        for tid in tasks.thread_ids(self._host, pid):
            mask = self._host.affinity(tid)
            if self._is_wide(mask) and (is_container or self._is_resetting) and not self._names_cpus(process.cgroup):
                mask = before.get(tid, NO_CPUS if is_member else self.housekeeping)
                thread = moves.read(self._host, pid, tid, process.cgroup)
                if thread and mask:
                    yield Move(thread, mask, moves.scheduling_of(thread))
            if self._is_wide(mask):  # The next pass may find that this was a reset.
                mask = before.get(tid, NO_CPUS)
            if mask and mask != self.housekeeping:
                masks[tid] = mask
        if masks:
            self._masks[pid] = masks

    def _names_cpus(self, cgroup: str) -> bool:
        """Whether the cgroup, or a parent below the top slice, has asked for CPUs of its own. LXC uses no slice."""
        paths = cgroups.lineage(cgroup)[: -1 if cgroup.startswith("/lxc.") else -2]
        return any(cgroups.own_cpus(self._host, path.strip("/")) for path in paths)
