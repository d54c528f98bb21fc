"""A job's NUMA policy. We never use MPOL_BIND, which would let one full node get a long job killed."""

import ctypes
import enum
import errno
import os
from typing import FrozenSet, NamedTuple

from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.machine.model import Topology

# The C library has no wrapper for set_mempolicy.
_SYSTEM_CALL = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}


class Mode(enum.IntEnum):
    """The kernel's MPOL_ numbers."""

    DEFAULT = 0
    PREFERRED = 1
    INTERLEAVE = 3


class Policy(NamedTuple):
    mode: Mode
    nodes: FrozenSet[int]


def local(topology: Topology, cpus: CpuSet) -> Policy:
    """Prefers the job's node. A job on several nodes gets the kernel's default, which allocates on first touch."""
    nodes = nodes_with_memory(topology, cpus)
    is_one_node = len(nodes) == len(topology.nodes_of(cpus)) == 1
    return Policy(Mode.PREFERRED, nodes) if is_one_node else Policy(Mode.DEFAULT, frozenset())


def interleaved(topology: Topology, cpus: CpuSet) -> Policy:
    """Interleaves over the narrowest span that has several nodes: the job's CPUs, its sockets, or the machine."""
    spans = (cpus, union(socket for socket in topology.sockets if socket & cpus), topology.online)
    options = [nodes_with_memory(topology, span) for span in spans]
    return Policy(Mode.INTERLEAVE, next((nodes for nodes in options if len(nodes) > 1), options[-1]))


def nodes_with_memory(topology: Topology, cpus: CpuSet) -> FrozenSet[int]:
    return frozenset(node.id for node in topology.nodes_of(cpus) if node.id is not None and node.memory != 0)


def apply(policy: Policy) -> None:
    """Sets the policy of this process. The kernel leaves out any node that the cpuset does not allow."""
    number = _SYSTEM_CALL.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = max(policy.nodes, default=0) // 64 + 1
    mask = sum(1 << node for node in policy.nodes).to_bytes(8 * words, "little")
    # The kernel reads only maxnode - 1 bits of the mask, hence the + 1.
    arguments = (ctypes.c_long(number), ctypes.c_long(policy.mode), mask, ctypes.c_ulong(64 * words + 1))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
