"""Notices the threads of a process that start, end or take another name."""

import contextlib
import os
from typing import Dict, Set

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host


class Names:
    """Each thread's name stays open as a file. That makes reading it three times as cheap."""

    def __init__(self, host: Host, pid: int) -> None:
        self._host, self._pid, self._folder = host, pid, host.path(f"/proc/{pid}/task")
        self._files: Dict[int, int] = {}  # By tid.
        self._names: Dict[int, bytes] = {}

    def changed(self) -> Set[int]:
        """The tids for which anything has changed since the last call."""
        before, self._names = self._names, {tid: _name(file) for tid, file in self._files.items()}
        if self._names == before and self._count() == len(before):
            return set()
        ended = {tid for tid, name in self._names.items() if not name}
        for tid in ended:
            os.close(self._files.pop(tid))
            del self._names[tid]
        started = set(tasks.thread_ids(self._host, self._pid)) - self._files.keys()
        for tid in started:
            with contextlib.suppress(OSError):
                self._files[tid] = os.open(f"{self._folder}/{tid}/comm", os.O_RDONLY)
                self._names[tid] = _name(self._files[tid])
        return {*ended, *started, *(tid for tid, _ in self._names.items() - before.items())}

    def _count(self) -> int:
        """The folder has a link for each thread, and two more. This is far cheaper than listing it."""
        try:
            return os.stat(self._folder).st_nlink - 2
        except OSError:
            return 0

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def _name(file: int) -> bytes:
    """A name ends in a newline, so only a thread that has ended gives nothing."""
    try:
        return os.pread(file, 64, 0)
    except OSError:
        return b""
