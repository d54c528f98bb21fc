"""Names the tasks that run on the measured CPUs, from perf's records of context switches."""

import contextlib
import itertools
import os
import re
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.words import Word

_PAGES = 64
# perf reports this tid in the last record of an exiting task.
_EXITING = -1
_UNNAMED = "(ended before it was named)"
_IDLE_NAME = "(idle, or in another container)"
# systemd gives a new service a name in brackets until it runs the service's own program.
STARTING = re.compile(r"\([^ ]+\)")


class TaskKind(Word):
    USER = "user"
    PINNED = "pinned"  # A user task that can run on no housekeeping CPU.
    KERNEL = "kernel"
    FIXED = "fixed"  # A task that cannot be moved.


class Visits(NamedTuple):
    times: int
    total_ns: int
    kind: TaskKind = TaskKind.USER


class Tracker:
    """Call update() often, because a task's name can be looked up only while the task lives."""

    def __init__(self, host: Host, cpus: CpuSet, reserved: CpuSet) -> None:
        """`reserved` are the isolated CPUs. A task whose affinity lies within them was pinned on purpose."""
        self._why_unnamed = ""
        self._lost = 0
        self._reserved = reserved | cpus
        self._kinds: Dict[str, TaskKind] = {}
        self._starting: Dict[Tuple[int, int], Tuple[str, Visits]] = {}  # Tasks with no final name, by CPU and tid.
        self.visits: Dict[int, Dict[str, Visits]] = {cpu: {} for cpu in cpus}
        self._host = host
        self._samplers: Dict[int, int] = {}
        self._running: Dict[int, Tuple[int, int]] = {}  # By CPU: the tid that runs there, and since when.
        self._names: Dict[int, str] = {}
        self._last_names: Dict[int, str] = {}
        self._events: Any = None
        try:
            self._open(cpus)
        except ImportError:
            self._why_unnamed = "install python3-perf (on Debian, linux-perf)."
        except PermissionError:
            self._why_unnamed = "naming needs root, or kernel.perf_event_paranoid=0."
        except (OSError, AttributeError, TypeError) as error:
            self._why_unnamed = f"perf cannot record context switches here ({error})."

    def _open(self, cpus: CpuSet) -> None:
        import perf

        # The perf module keeps no reference to these maps, so we must keep them alive.
        self._maps = perf.cpu_map(cpulist.to_text(cpus)), perf.thread_map(-1)
        # Give the dummy event a period, because an event with a frequency would keep the tick running.
        fields = perf.SAMPLE_TID | perf.SAMPLE_TIME | perf.SAMPLE_CPU
        wanted = {"context_switch": 1, "comm": 1, "task": 1, "freq": 0, "sample_period": 1, "sample_type": fields}
        selector = perf.evsel(type=perf.TYPE_SOFTWARE, config=perf.COUNT_SW_DUMMY, **wanted)
        with _silenced():
            selector.open(cpus=self._maps[0], threads=self._maps[1])
            events = perf.evlist(*self._maps)
            events.add(selector)
            events.mmap(pages=_PAGES)
        self._perf, self._events = perf, events

    def begin(self, samplers: Dict[int, int]) -> None:
        """Discards the records so far. `samplers` maps each CPU to the tid of our thread on it."""
        self._samplers = samplers
        for cpu in samplers:
            self._read(cpu)

    def update(self) -> None:
        self._last_names, self._names = self._names, {}
        for cpu in self._samplers:
            for event in self._read(cpu):
                self._take(cpu, event)

    def end(self) -> None:
        """Also counts a task that is still running on a CPU. Its visit is of unknown length, and adds no time."""
        self.update()
        for cpu, (_, since) in list(self._running.items()):
            self._switch(cpu, self._samplers[cpu], since)
        for (cpu, _), (name, visits) in self._starting.items():
            self._add(cpu, name, visits)

    def warnings(self) -> Warnings:
        lost = f"Tasks switched too fast for perf, which lost {self._lost:,} records. Their counts are low."
        unnamed = f"Tasks are counted but not named: {self._why_unnamed}"
        return Warnings(lost if self._lost else None, unnamed if self._why_unnamed else None)

    def _read(self, cpu: int) -> List[Any]:
        """Reads at most one buffer of records, so that a storm of context switches cannot keep us here for ever."""
        events = iter(lambda: self._events and self._events.read_on_cpu(cpu), None)
        return list(itertools.islice(events, _PAGES * 128))

    def _take(self, cpu: int, event: Any) -> None:
        # The perf module gives a record of lost events no `type`.
        if hasattr(event, "lost"):
            self._lost += event.lost
        elif event.type == self._perf.RECORD_SWITCH_CPU_WIDE and event.sample_tid != _EXITING:
            self._switch(cpu, event.sample_tid, event.sample_time)
        elif event.type == self._perf.RECORD_COMM:
            self._names[event.tid] = _comm(event)
        elif event.type == self._perf.RECORD_FORK:
            self._names[event.tid] = self._name(event.ptid)

    def _switch(self, cpu: int, tid: int, now_ns: int) -> None:
        """perf records each switch twice: once for the outgoing task, and once for the incoming task."""
        previous, since = self._running.get(cpu, (self._samplers[cpu], now_ns))
        if tid == previous:
            return
        self._running[cpu] = (tid, now_ns)
        if previous != self._samplers[cpu]:
            name = self._name(previous)
            _, earlier = self._starting.pop((cpu, previous), ("", Visits(0, 0)))
            visits = Visits(earlier.times + 1, earlier.total_ns + max(now_ns - since, 0))
            if name not in self._kinds:
                self._kinds[name] = self._kind(previous)
            if STARTING.fullmatch(name):
                self._starting[cpu, previous] = name, visits
            else:
                self._add(cpu, name, visits)

    def _add(self, cpu: int, name: str, visits: Visits) -> None:
        earlier = self.visits[cpu].get(name, Visits(0, 0))
        times, total_ns = earlier.times + visits.times, earlier.total_ns + visits.total_ns
        self.visits[cpu][name] = Visits(times, total_ns, self._kinds[name])

    def _kind(self, tid: int) -> TaskKind:
        task, mask = tasks.read(self._host, tid, tid), tasks.allowed(self._host, tid, tid)
        if not tid or (task and not task.is_movable):
            return TaskKind.FIXED
        if task and task.is_kernel:
            return TaskKind.KERNEL
        return TaskKind.PINNED if mask and mask <= self._reserved else TaskKind.USER

    def _name(self, tid: int) -> str:
        if tid not in self._names:
            found: Optional[str] = self._host.get(f"/proc/{tid}/comm") if tid else _IDLE_NAME
            # A kworker's name ends in +WORKQUEUE while it is busy and in -WORKQUEUE afterwards. Count both as one.
            self._names[tid] = re.sub(r"^(kworker/\S+?)\+", r"\1-", found or self._last_names.get(tid, _UNNAMED))
        return self._names[tid]


def _comm(event: Any) -> str:
    """The kernel cuts a name at 15 bytes, even inside a character."""
    try:
        return str(event.comm)
    except UnicodeDecodeError as error:
        return error.object.decode("utf-8", "replace")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides stderr, where the perf module of Linux 6.1 prints debugging messages."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
