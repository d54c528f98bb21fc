"""Which CPUs the jobs of `epyc-tune run` hold, shared by all users with no daemon.

A claim is a symbolic link, which anyone can read whatever the umask is. Its name identifies a process, and its target
is a CPU list, or the name of a workload. The claim counts while the process lives, and only if root or the process's
own user made it. A file lock could not serve, since csh closes every descriptor.
"""

import contextlib
import fcntl
import os
import re
import time
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host

# The package mounts a small tmpfs here, so that nobody can fill /run. A claim in it outlasts a logout, and a change of
# profile. Unlike /tmp and /var/tmp, it is the same folder for a service with PrivateTmp= and for a job of Slurm's.
FOLDER = "/run/tuned-epyc-claims"
# This folder serves where the package is not installed or its folder is full, and release 1.3.0 knows no other. With
# RemoveIPC=yes, logind deletes a user's files in it when that user logs out.
FALLBACK = "/dev/shm"
LOCK_SECONDS = 20

_JOB, _WORKLOAD = "epyc-tune-claim", "epyc-tune-workload"
# After the prefix, a claim's name holds the pid namespace, the pid, and the process's start time.
_NAME = re.compile(r"([a-z-]+)\.([0-9]+)\.([1-9][0-9]{0,6})\.([0-9]+)")


class Job(NamedTuple):
    user: int  # The uid that made the claim.
    cpus: CpuSet


@contextlib.contextmanager
def locked(host: Host) -> Iterator[bool]:
    """Lets one job choose at a time. Yields False if the wait ran out, as when the job with the lock is stopped.

    It locks both folders, since another job may see only one of them: Slurm can give each job a /dev/shm of its own.
    """
    with contextlib.ExitStack() as stack:
        descriptors = []
        for path in filter(host.exists, (FALLBACK, FOLDER)):
            descriptors.append(os.open(host.path(path), os.O_RDONLY | os.O_DIRECTORY))
            stack.callback(os.close, descriptors[-1])
        yield all(map(_lock, descriptors))


def _lock(descriptor: int) -> bool:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(0.01)
    return False


def held(host: Host) -> List[CpuSet]:
    return [job.cpus for job in jobs(host).values()]


def jobs(host: Host) -> Dict[int, Job]:
    """Each other process's job, by pid."""
    found = {}
    for pid, maker, target in _of_others(host, _JOB):
        with contextlib.suppress(UserError):
            found[pid] = Job(maker, cpulist.parse(target))
    return found


def workloads(host: Host) -> Dict[int, str]:
    """The workload that each process was started as."""
    return {pid: target for pid, _, target in _of_others(host, _WORKLOAD)}


def _of_others(host: Host, prefix: str) -> Iterator[Tuple[int, int, str]]:
    """The pid, maker and target of each claim that counts.

    A claim with our own pid is from an outer `run` that became this process, so it does not count.
    """
    for path, pid, started in _claims(host, prefix):
        with contextlib.suppress(OSError):
            maker = os.lstat(path).st_uid
            if pid != os.getpid() and _lives(host, pid, started) and _may_claim(host, maker, pid):
                yield pid, maker, os.readlink(path)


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


def _claims(host: Host, prefix: str) -> List[Tuple[str, int, str]]:
    """The path, pid and start time of each claim from this pid namespace."""
    return [
        (host.path(f"{path}/{match.group(0)}"), int(match.group(3)), match.group(4))
        for path in (FALLBACK, FOLDER)
        for match in map(_NAME.fullmatch, host.names(path))
        if match and match.group(1) == prefix and match.group(2) == _namespace(host)
    ]


def take(host: Host, cpus: CpuSet) -> None:
    _link(host, _JOB, cpulist.to_text(cpus))


def join(host: Host, workload: str) -> None:
    _link(host, _WORKLOAD, workload)


def _link(host: Host, prefix: str, target: str) -> None:
    """Makes this process's one claim, which outlasts exec, since that keeps the pid and the start time. It first
    deletes those claims of dead processes that this user may delete."""
    for path, pid, started in _claims(host, _JOB) + _claims(host, _WORKLOAD):
        if pid == os.getpid() or not _lives(host, pid, started):
            with contextlib.suppress(OSError):
                os.unlink(path)
    name = f"{prefix}.{_namespace(host)}.{os.getpid()}.{_start_time(host.read('/proc/self/stat'), os.getpid())}"
    try:
        os.symlink(target, host.path(f"{FOLDER}/{name}"))
    except OSError:
        os.symlink(target, host.path(f"{FALLBACK}/{name}"))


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
