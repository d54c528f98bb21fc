"""Which CPUs the jobs of `epyc-tune run` hold, shared by all users with no daemon.

A claim is a symbolic link, which anyone can read whatever the umask is. Its name identifies a process, and its target
is a CPU list, the name of a workload, or a need of memory. The claim counts while the process lives, and only if root
or the process's own user made it. A file lock could not serve, since csh closes every descriptor.
"""

import contextlib
import os
import re
from stat import S_IWOTH
from typing import Dict, FrozenSet, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host

# The package mounts a small tmpfs here, so that nobody can fill /run. A claim in it outlasts a logout, and a change of
# profile. Unlike /tmp and /var/tmp, it is the same folder for a service with PrivateTmp= and for a job of Slurm's.
FOLDER = "/run/tuned-epyc-claims"
# Without the package, as in a checkout, this folder serves. With RemoveIPC=yes, logind empties it at a user's logout.
WITHOUT_PACKAGE = "/dev/shm"

JOB, WORKLOAD, NEED = "epyc-tune-claim", "epyc-tune-workload", "epyc-tune-needs"
# After the prefix, a claim's name holds the pid namespace, the pid, and the process's start time.
_NAME = re.compile(r"([a-z-]+)\.([0-9]+)\.([1-9][0-9]{0,6})\.([0-9]+)")


class Link(NamedTuple):
    path: str
    pid: int
    started: str


class Joined(NamedTuple):
    workload: str
    user: int  # The uid that made the claim.


class Job(NamedTuple):
    user: int  # The uid that made the claim.
    cpus: CpuSet


class Need(NamedTuple):
    size: int  # In bytes, on all the nodes together.
    nodes: FrozenSet[int]

    @property
    def target(self) -> str:
        return f"{self.size}@{cpulist.to_text(self.nodes)}"


def folder(host: Host) -> str:
    """A mount that was stopped leaves a folder in which only root could make claims."""
    is_shared = host.exists(FOLDER) and os.stat(host.path(FOLDER)).st_mode & S_IWOTH
    return FOLDER if is_shared else WITHOUT_PACKAGE


def own_path(host: Host, prefix: str) -> str:
    """Where this process's claim goes. It outlasts exec, since that keeps the pid and the start time."""
    started = _start_time(host.read("/proc/self/stat"), os.getpid())
    return host.path(f"{folder(host)}/{prefix}.{_namespace(host)}.{os.getpid()}.{started}")


def held(host: Host) -> List[CpuSet]:
    return [job.cpus for job in jobs(host).values()]


def jobs(host: Host) -> Dict[int, Job]:
    """Each other process's job, by pid."""
    found = {}
    for pid, maker, target in _of_others(host, JOB):
        with contextlib.suppress(UserError):
            found[pid] = Job(maker, cpulist.parse(target))
    return found


def needs(host: Host) -> Dict[int, Need]:
    """What each other job has said that it needs, by pid."""
    found = {}
    for pid, _, target in _of_others(host, NEED):
        size, _at, nodes = target.partition("@")
        with contextlib.suppress(UserError, ValueError):
            found[pid] = Need(int(size), cpulist.parse(nodes))
    return found


def workloads(host: Host) -> Dict[int, Joined]:
    """The processes that were started as a workload, by pid."""
    return {pid: Joined(target, maker) for pid, maker, target in _of_others(host, WORKLOAD)}


def _of_others(host: Host, prefix: str) -> Iterator[Tuple[int, int, str]]:
    """The pid, maker and target of each claim that counts."""
    for link in _links(host, prefix):
        with contextlib.suppress(OSError):
            maker = os.lstat(link.path).st_uid
            if not _is_over(host, link) and _may_claim(host, maker, link.pid):
                yield link.pid, maker, os.readlink(link.path)


def ended(host: Host) -> List[str]:
    """The paths of the claims that will never count again."""
    return [link.path for link in _links(host, JOB, WORKLOAD, NEED) if _is_over(host, link)]


def _is_over(host: Host, link: Link) -> bool:
    """A claim with our own pid is from an outer `run` that became this process."""
    return link.pid == os.getpid() or not _lives(host, link.pid, link.started)


def _may_claim(host: Host, maker: int, pid: int) -> bool:
    """Root may claim for any process, since its job may go on as another user."""
    user = tasks.user(host, pid)
    if maker == 0 or user is not None:
        return maker in (0, user)
    # With hidepid, the kernel tells only whether the process is our own. Root is never in that position.
    try:
        os.kill(pid, 0)
    except PermissionError:
        return maker != os.getuid()
    return maker == os.getuid()


def _links(host: Host, *prefixes: str) -> List[Link]:
    """The claims from this pid namespace."""
    place = folder(host)
    return [
        Link(host.path(f"{place}/{match.group(0)}"), int(match.group(3)), match.group(4))
        for match in map(_NAME.fullmatch, host.names(place))
        if match and match.group(1) in prefixes and match.group(2) == _namespace(host)
    ]


def _namespace(host: Host) -> str:
    return str(os.stat(host.path("/proc/self/ns/pid")).st_ino)


def _start_time(stat: str, pid: int) -> Optional[str]:
    """Returns None for a process that has ended, and only waits for its parent to collect it."""
    task = tasks.parse(stat, pid, pid)
    return task.started if task and (task.state not in "ZX" or task.threads > 1) else None


def _lives(host: Host, pid: int, started: str) -> bool:
    stat = host.get(f"/proc/{pid}/stat")
    if stat:
        return _start_time(stat, pid) == started
    # With hidepid, /proc does not show other users' processes, so ask the kernel whether the pid exists.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
