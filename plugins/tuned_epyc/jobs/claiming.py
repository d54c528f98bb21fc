"""Makes this process's claim. owners/claims.py describes claims, and reads them."""

import contextlib
import fcntl
import os
import time
from typing import Iterator

from tuned_epyc.host.system import Host
from tuned_epyc.owners import claims

LOCK_SECONDS = 20


@contextlib.contextmanager
def locked(host: Host) -> Iterator[bool]:
    """Lets one job choose at a time. Yields False if the wait ran out, as when the job with the lock is stopped."""
    descriptor = os.open(host.path(claims.folder(host)), os.O_RDONLY | os.O_DIRECTORY)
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


def take(host: Host, prefix: str, target: str) -> None:
    """First deletes the claims that have ended, as far as this user may."""
    for path in claims.ended(host):
        with contextlib.suppress(OSError):
            os.unlink(path)
    add(host, prefix, target)


def add(host: Host, prefix: str, target: str) -> None:
    os.symlink(target, claims.own_path(host, prefix))
