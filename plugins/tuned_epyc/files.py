"""Reads the files that users name, and writes ours."""

import contextlib
import fcntl
import os
from typing import Iterator

from tuned_epyc.errors import UserError
from tuned_epyc.units import MIB


def read_limited(path: str, what: str, limit_mb: int) -> bytes:
    """Counts the bytes as it reads them, so that the limit also holds for a pipe or a device, which has no size."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(limit_mb * MIB + 1)
    except OSError as error:
        problem = f"cannot read the {what} {path}: {error.strerror}"
        raise UserError(problem, "Check the path and its permissions.") from None
    if len(data) > limit_mb * MIB:
        raise UserError(f"the {what} {path} is over the limit of {limit_mb} MB", "Check that it is the right file.")
    return data


def replace(path: str, text: str, mode: int = 0o644) -> None:
    """Replaces the file in one step, so that a reader, or a boot after a power cut, sees the old content or the new."""
    folder = os.path.dirname(path) or "."
    make_folder(folder)
    draft = os.path.join(folder, f".{os.path.basename(path)}.new")
    try:
        with open(draft, "w", encoding="utf-8", errors="surrogateescape") as stream:
            os.fchmod(stream.fileno(), mode)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        os.rename(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, path) from None  # The error of a full disk names no file.


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Only root may open the file, because any user who can open it could hold the lock for ever."""
    make_folder(os.path.dirname(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def make_folder(folder: str) -> None:
    """Lets every user read the folder whatever the umask is, so that verify works without root."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)
