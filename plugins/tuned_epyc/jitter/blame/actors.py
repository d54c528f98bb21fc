"""Says which process and unit a thread belonged to at some moment, and for which process the kernel was working.

Many culprits end before /proc can be read, so most of this is learnt from the trace.
"""

import re
from typing import Dict, Generic, List, NamedTuple, Optional, Tuple, TypeVar

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.blame.records import Record
from tuned_epyc.jitter.switches import STARTING
from tuned_epyc.owners.threads import unit_of

_INIT, _KTHREADD, _CLONE_THREAD = 1, 2, 0x10000
_TGID = re.compile(r"\nTgid:\s*(\d+)")
_HISTORY, _MOST_ANCESTORS = 8, 16
# Periodic work queues itself again for ever. After this many steps it no longer acts for whoever started it.
_MOST_STEPS = 4

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """A dictionary of bounded size, so that a watch of any length needs the same memory.

    It keeps at least the last `size` entries that were set or read, and at most twice as many.
    """

    def __init__(self, size: int = 4096) -> None:
        self._size = size
        self._new: Dict[K, V] = {}
        self._old: Dict[K, V] = {}

    def set(self, key: K, value: V) -> None:
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}
        self._new[key] = value

    def get(self, key: K) -> Optional[V]:
        if key in self._old and key not in self._new:
            self.set(key, self._old[key])
        return self._new.get(key)

    def pop(self, key: K) -> Optional[V]:
        return self._new.pop(key, self._old.pop(key, None))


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
        self.names: List[Tuple[int, str]] = [(0, name)]  # Each name follows the time at which the thread took it.
        self.modules: List[Tuple[int, str]] = []  # Each module follows the time at which it was loaded or freed.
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
        """The module whose load or unload is nearest to that time. A load interrupts before and after its record."""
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


class Requester(NamedTuple):
    """The process for which the kernel does something."""

    actor: Actor = Actor()
    module: str = ""
    steps: int = 0


class Requests:
    """Follows a request through the kernel's timers, workers and helper programs to the process that made it."""

    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self._of_task: Recent[int, Requester] = Recent()
        self._of_item: Recent[str, Requester] = Recent()  # By the address of a timer or a work item.
        # By CPU: the requester of the delayed work that is about to be queued.
        self._expiring: Dict[int, Requester] = {}

    def take(self, record: Record) -> None:
        event, fields = record.event, record.fields
        if event in ("timer_start", "hrtimer_start", "workqueue_queue_work"):
            requester = self._expiring.pop(record.cpu, None) if "work" in fields else None
            requester = requester or self.requester(record)
            self._of_item.set(fields.get("timer") or fields["work"], requester._replace(steps=requester.steps + 1))
        elif event == "timer_expire_entry" and fields["function"] == "delayed_work_timer_fn":
            self._expiring[record.cpu] = self.of_item(fields["timer"])
        elif event == "workqueue_execute_start":
            self._act_for(record.tid, self._of_item.pop(fields["work"]))
        elif event == "task_newtask":
            # This is how the kernel's own modprobe comes to act for the program that needed the module.
            self._act_for(int(fields["child"]), self._of_task.get(record.tid))

    def requester(self, record: Record) -> Requester:
        if record.in_interrupt:
            return Requester()
        requester = self._of_task.get(record.tid) or Requester(self._actors.actor(record.tid, record.at_ns))
        return requester._replace(module=self._actors.module(record.tid, record.at_ns) or requester.module)

    def of_item(self, address: str) -> Requester:
        return self._of_item.get(address) or Requester()

    def _act_for(self, tid: int, requester: Optional[Requester]) -> None:
        if requester and requester.actor.pid and requester.steps <= _MOST_STEPS:
            self._of_task.set(tid, requester)
        else:
            self._of_task.pop(tid)
