"""Notices the threads of a process that start, end or take another name."""

import contextlib
import os
from itertools import repeat
from typing import Dict, List, Set

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host

_MOST_BYTES = 64


class Names:
    """Each thread's name stays open as a file. Opening it in each pass would cost more than reading it."""

    def __init__(self, host: Host, pid: int) -> None:
        self._host, self._pid, self._folder = host, pid, host.path(f"/proc/{pid}/task")
        self._files: Dict[int, int] = {}  # By tid.
        self._names: List[bytes] = []  # In the order of the files.

    def changed(self) -> Set[int]:
        """The tids for which anything has changed since the last call."""
        with contextlib.suppress(OSError):
            # Most of the keeper's time goes here, so no Python code runs for each thread.
            names = list(map(os.pread, self._files.values(), repeat(_MOST_BYTES), repeat(0)))
            # The folder has a link for each thread, and two more. Counting those is far cheaper than listing it.
            if names == self._names and os.stat(self._folder).st_nlink == len(names) + 2:
                return set()
        before, now = dict(zip(self._files, self._names)), {tid: _name(file) for tid, file in self._files.items()}
        for tid in [tid for tid, name in now.items() if not name]:
            os.close(self._files.pop(tid))
        started = set(tasks.thread_ids(self._host, self._pid)) - self._files.keys()
        for tid in started:
            with contextlib.suppress(OSError):
                self._files[tid] = os.open(f"{self._folder}/{tid}/comm", os.O_RDONLY)
                now[tid] = _name(self._files[tid])
        self._names = [now[tid] for tid in self._files]
        return started.union(tid for tid, name in now.items() if not name or name != before.get(tid))

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def _name(file: int) -> bytes:
    """A name ends in a newline, so only a thread that has ended gives nothing."""
    try:
        return os.pread(file, _MOST_BYTES, 0)
    except OSError:
        return b""
