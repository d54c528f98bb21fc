"""Which cgroups are containers', and which CPUs they must leave to the guests."""

import re
from typing import Sequence

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.owners import guests
from tuned_epyc.planning.plan import Plan

PROXMOX = "lxc"  # The cgroup above each of Proxmox's containers.

# Those of LXC, LXD and Incus, of libvirt's LXC driver, and of systemd-nspawn.
_SYSTEM = re.compile(r"^/lxc\.payload[./]|/machine-lxc\\x2d|/systemd-nspawn@|/machine-[^/]*\.scope/payload(/|$)")


def is_system_container(cgroup: str) -> bool:
    return bool(_SYSTEM.search(cgroup))


def closed_cpus(plan: Plan, defined: Sequence[Domain]) -> CpuSet:
    """The guests' CCXs, less the housekeeping CPUs and those of a container that is pinned beside the guests."""
    topology = plan.topology
    cpus = union(guests.claimed_cpus(topology, each) for each in defined if not each.is_container) - plan.reserved
    cores = topology.whole_cores(cpus)
    named = union(each.cpus for each in defined if each.is_container and each.cpus.isdisjoint(cores))
    return topology.whole_ccxs(cpus) - plan.reserved - named
