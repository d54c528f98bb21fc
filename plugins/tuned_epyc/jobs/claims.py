"""Which CPUs the jobs of `epyc-tune run` hold, shared by all users with no daemon and no set-up.

A claim is a symbolic link, which anyone can read whatever the umask is. Its name identifies a process, and its target
is a CPU list. The claim counts while the process lives. A file lock could not serve, since csh closes every descriptor.
"""

import contextlib
import fcntl
import os
import re
import time
from typing import Iterator, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host

FOLDER = "/dev/shm"
LOCK_SECONDS = 20

_PREFIX = "epyc-tune-claim"
# A claim's name holds the pid namespace, the pid, and the process's start time.
_NAME = re.compile(_PREFIX + r"\.([0-9]+)\.([1-9][0-9]{0,6})\.([0-9]+)")


@contextlib.contextmanager
def locked(host: Host) -> Iterator[bool]:
    """Lets one job choose at a time. Yields False if the wait ran out, as when the job with the lock is stopped."""
    descriptor = os.open(host.path(FOLDER), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield _lock(descriptor)
    finally:
        os.close(descriptor)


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
    """Returns the claims of other processes. It deletes the claims of dead processes, if this user may."""
    found = []
    namespace = _namespace(host)
    for match in map(_NAME.fullmatch, host.names(FOLDER)):
        if match and match.group(1) == namespace:
            path, pid = host.path(f"{FOLDER}/{match.group(0)}"), int(match.group(2))
            with contextlib.suppress(OSError, UserError):
                # A claim with our own pid is from an outer `run` that became this process. Ours will replace it.
                if pid != os.getpid() and _lives(host, pid, match.group(3)):
                    found.append(cpulist.parse(os.readlink(path)))
                else:
                    os.unlink(path)
    return found


def take(host: Host, cpus: CpuSet) -> None:
    """Claims the CPUs for this process. The claim outlasts exec, which keeps the pid and the start time."""
    name = f"{_PREFIX}.{_namespace(host)}.{os.getpid()}.{_start_time(host.read('/proc/self/stat'), os.getpid())}"
    os.symlink(cpulist.to_text(cpus), host.path(f"{FOLDER}/{name}"))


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
