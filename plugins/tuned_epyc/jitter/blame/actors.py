"""Says which process and unit a thread belonged to at some moment. Many a culprit ends before we can look at it."""

import re
from typing import List, NamedTuple, Optional, Tuple

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.blame.recent import Recent
from tuned_epyc.jitter.blame.records import Record
from tuned_epyc.jitter.switches import STARTING
from tuned_epyc.owners.threads import unit_of

_INIT, _KTHREADD, _CLONE_THREAD = 1, 2, 0x10000
_TGID = re.compile(r"\nTgid:\s*(\d+)")
_HISTORY, _MOST_ANCESTORS = 8, 16


class Actor(NamedTuple):
    """With the defaults, this stands for the kernel itself."""

    process: str = ""
    thread: str = ""  # Empty for the first thread of a process.
    pid: int = 0
    unit: str = ""
    is_kernel: bool = True


class _Thread:
    def __init__(self, name: str, pid: int, parent: int, is_kernel: bool) -> None:
        self.pid, self.parent, self.is_kernel = pid, parent, is_kernel
        self.names: List[Tuple[int, str]] = [(0, name)]  # Each with the time from which it held.
        self.modules: List[Tuple[int, str]] = []
        self.cgroup: Optional[str] = None

    def name_at(self, at_ns: int) -> str:
        earlier = [name for since, name in self.names if since <= at_ns] or [self.names[0][1]]
        names = [earlier[-1], *(name for since, name in self.names if since > at_ns)]
        name = next((name for name in names if not STARTING.fullmatch(name)), names[0])
        return "kworker" if self.is_kernel and name.startswith("kworker/") else name


class Actors:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._threads: Recent[int, _Thread] = Recent()
        self._filled: Tuple[int, str] = (0, "")  # The last task to fill an empty cgroup, and that cgroup.

    def learn(self, record: Record) -> None:
        """Takes each record as soon as it is read, while its tasks are most likely to be alive."""
        fields = record.fields
        if record.event == "task_newtask":
            self._fork(record)
        elif record.event == "task_rename":
            thread = self._thread(int(fields["renamed"] or record.tid), fields["old"])
            thread.names = [*thread.names[-_HISTORY:-1], (thread.names[-1][0], fields["old"])]
            thread.names.append((record.at_ns, fields["name"]))
        elif record.event == "cgroup_attach_task":
            self._thread(int(fields["moved"]), "?").cgroup = fields["path"]
            self._filled = (0, "")
        elif record.event == "cgroup_notify_populated":
            # The cgroup itself is reported first, and then each ancestor that was empty too.
            if not self._filled[1].startswith(fields["path"] + "/"):
                self._filled = (record.tid, fields["path"])
        elif "module" in fields:
            thread = self._thread(record.tid, record.comm)
            thread.modules = [*thread.modules[-_HISTORY:], (record.at_ns, fields["module"])]
        else:
            self._find_cgroup(record.tid, self._thread(record.tid, record.comm))
            if "tid" in fields:
                self._find_cgroup(int(fields["tid"]), self._thread(int(fields["tid"]), fields["name"]))

    def actor(self, tid: int, at_ns: int) -> Actor:
        thread = self._threads.get(tid)
        if not tid or not thread:
            return Actor("?", "", tid, "", False) if tid else Actor()
        name, unit = thread.name_at(at_ns), unit_of(thread.cgroup or "")
        if thread.pid == tid:
            return Actor(name, "", tid, unit, thread.is_kernel)
        return Actor(self._thread(thread.pid, name).name_at(at_ns), name, thread.pid, unit, False)

    def module(self, tid: int, at_ns: int) -> str:
        """The module that the thread loaded or freed nearest to that time. The interrupts come before and after."""
        thread = self._threads.get(tid)
        return min(thread.modules, key=lambda item: abs(item[0] - at_ns))[1] if thread and thread.modules else ""

    def _fork(self, record: Record) -> None:
        child, shares = int(record.fields["child"]), int(record.fields["flags"], 16) & _CLONE_THREAD
        pid = self._thread(record.tid, record.fields["name"]).pid if shares else child
        thread = _Thread(record.fields["name"], pid, record.tid, record.tid == _KTHREADD)
        # Newer systemd starts a service straight in its cgroup. The only trace of that is the cgroup filling.
        if self._filled[0] == record.tid:
            thread.cgroup, self._filled = self._filled[1], (0, "")
        self._threads.set(child, thread)

    def _thread(self, tid: int, name: str) -> _Thread:
        thread = self._threads.get(tid)
        if not thread:
            task, tgid = tasks.read(self._host, tid, tid), _TGID.search(self._host.get(f"/proc/{tid}/status") or "")
            pid = int(tgid.group(1)) if tgid else tid
            thread = _Thread(task.name, pid, task.parent, task.is_kernel) if task else _Thread(name, pid, 0, False)
            self._threads.set(tid, thread)
        return thread

    def _find_cgroup(self, tid: int, thread: _Thread, depth: int = 0) -> str:
        """A task that has ended was in its parent's cgroup, unless systemd started it."""
        if thread.cgroup is None:
            thread.cgroup = tasks.cgroup(self._host, tid, tid)
            if thread.cgroup == "/" and thread.parent > _INIT and depth < _MOST_ANCESTORS:
                thread.cgroup = self._find_cgroup(thread.parent, self._thread(thread.parent, "?"), depth + 1)
        return thread.cgroup
