"""Which of a workload's threads has which core. This is a pure function, so the keeper, verify and status agree."""

import os
from typing import Dict, Iterator, List, Optional, Set, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet, union
from tuned_epyc.keeper.moves import NORMAL, Move, Scheduling, scheduling_of, without_our_priority
from tuned_epyc.owners.kept import Pin
from tuned_epyc.owners.threads import Thread, container_of
from tuned_epyc.workloads import thread_list
from tuned_epyc.workloads.model import NamedThread, OtherThreads, Placed


class Assignment:
    """A thread that matches a pattern becomes a holder of a core, an heir, or one too many.

    An heir only inherited its name from a holder. It stays with the other threads, and that is no fault.
    """

    def __init__(self, placed: Placed, threads: List[Thread], pins: Dict[int, Pin], housekeeping: CpuSet) -> None:
        self.placed, self._threads = placed, threads
        self._pins = {t.task.tid: pins[t.task.tid] for t in threads if _is_pin_of(pins.get(t.task.tid), t)}
        # A thread with one of these masks got it from us, or from its parent, and has not pinned itself.
        earlier = [pin for pin in pins.values() if pin.workload == placed.name]
        self._given = {frozenset([pin.cpu]) for pin in earlier if pin.cpu is not None}
        roles = ((thread, thread.role(placed)) for thread in sorted(threads, key=_age))
        self._matches = [(thread, role) for thread, role in roles if role]
        self._roles = {thread.task.tid: role for thread, role in self._matches}
        self._spare = self._spare_cpus()
        self.cpus: Dict[int, int] = {}  # From the tid of each holder to its CPU.
        self._holders: Dict[int, List[Thread]] = {}  # By CPU. Only threads without a real-time priority share one.
        self.heirs: List[Thread] = []
        self.surplus: List[Thread] = []
        self._assign()
        self.unused = placed.spare - union(core for core in placed.cores if min(core) in self._holders)
        self._named_cores = union(core for core in placed.cores if core.isdisjoint(self.unused))
        self.home = placed.start_cpus(housekeeping) - self._named_cores  # Where the other threads run.
        self._given.update(mask for mask in map(cpulist.parse, {pin.home for pin in earlier}) if mask < self.home)

    def _spare_cpus(self) -> List[int]:
        """The spare cores that a pattern without a count may use. The other threads keep the last one if they run in
        the workload, and any core to which one of them has pinned itself."""
        workload, spare = self.placed.workload, self.placed.spare
        cores = [core for core in self.placed.cores if core & spare]
        is_shared = workload.other_threads == OtherThreads.WORKLOAD or workload.extra_cores
        others = {t.mask for t in self._threads if t.task.tid not in self._roles and t.task.tid not in self._pins}
        cores = cores[:-1] if is_shared else cores
        return [min(core) for core in cores if not any(mask <= core for mask in others - self._given)]

    def _assign(self) -> None:
        for thread, role in self._matches:  # The first holder keeps its core.
            cpu = self._pinned_cpu(thread)
            if cpu is not None and cpu in self._choices(role) and cpu not in self._holders:
                self._give(thread, cpu)
        for thread, role in self._waiting():  # Adopts a thread that is in its place already.
            if len(thread.mask) == 1 and thread.cpu in self._choices(role) and thread.cpu not in self._holders:
                self._give(thread, thread.cpu)
        names = {holders[0].task.name for holders in self._holders.values()}
        alike = [t for t, role in self._waiting() if t.task.name in names and not _names_may_repeat(t, role)]
        self.heirs = list(filter(self._inherited, alike))
        for thread, role in self._waiting():  # Each name gets a core before any name gets a second.
            if thread.task.name not in names:
                self._give(thread, self._free_cpu(role))
                names.add(thread.task.name)
        for thread, role in self._waiting():
            cpu = self._free_cpu(role)
            self._give(thread, self._shared_cpu(thread, role) if cpu is None else cpu)
        self.surplus = [thread for thread, _ in self._waiting()]

    def _waiting(self) -> List[Tuple[Thread, NamedThread]]:
        settled = {*self.cpus, *(thread.task.tid for thread in self.heirs)}
        return [(thread, role) for thread, role in self._matches if thread.task.tid not in settled]

    def _give(self, thread: Thread, cpu: Optional[int]) -> None:
        if cpu is not None:
            self.cpus[thread.task.tid] = cpu
            self._holders.setdefault(cpu, []).append(thread)

    def _pinned_cpu(self, thread: Thread) -> Optional[int]:
        pin = self._pins.get(thread.task.tid)
        return pin.cpu if pin else None

    def _choices(self, role: NamedThread) -> List[int]:
        return self.placed.reserved(role.pattern) + ([] if role.count else self._spare)

    def _free_cpu(self, role: NamedThread) -> Optional[int]:
        return next((cpu for cpu in self._choices(role) if cpu not in self._holders), None)

    def _shared_cpu(self, thread: Thread, role: NamedThread) -> Optional[int]:
        """Without a count, threads that have no real-time priority share the cores when none is free."""
        if role.count or self._is_real_time(thread):
            return None
        cpus = [cpu for cpu in self._choices(role) if not any(map(self._is_real_time, self._holders[cpu]))]
        return min(cpus, key=lambda cpu: (cpu != self._pinned_cpu(thread), len(self._holders[cpu])), default=None)

    def _is_real_time(self, thread: Thread) -> bool:
        return bool(self._roles[thread.task.tid].priority or thread.task.priority)

    def _inherited(self, thread: Thread) -> bool:
        """Whether the thread was born on the CPU of a holder with its name."""
        pin = self._pins.get(thread.task.tid)
        if pin:
            return pin.cpu is None and pin.name == thread.task.name
        return any(holder.task.name == thread.task.name for holder in self._holders_under(thread))

    def _holders_under(self, thread: Thread) -> List[Thread]:
        return self._holders.get(thread.cpu, []) if len(thread.mask) == 1 else []

    def priority(self, thread: Thread) -> int:
        """The FIFO priority that a holder gets from us, or 0."""
        return self._roles[thread.task.tid].priority if thread.is_trusted else 0

    def holders(self) -> List[Thread]:
        return [thread for thread, _ in self._matches if thread.task.tid in self.cpus]

    def others(self) -> List[Thread]:
        return [thread for thread in self._threads if thread.task.tid not in self.cpus]

    def moves_in(self) -> List[Move]:
        """What the holders still need."""
        moves = []
        for thread in self.holders():
            given = Scheduling(os.SCHED_FIFO, self.priority(thread))
            wanted = given if given.priority else self._own_scheduling(thread)
            moves.append(Move(thread, frozenset([self.cpus[thread.task.tid]]), wanted, bool(given.priority)))
        return [move for move in moves if move.is_due]

    def moves_out(self) -> List[Move]:
        """What the other threads must give up. Do these first, so that no CPU ever has two real-time threads."""
        found = (Move(t, self.home if self._is_loose(t) else t.mask, self._own_scheduling(t)) for t in self.others())
        return [move for move in found if move.is_due]

    def _is_loose(self, thread: Thread) -> bool:
        """Any other thread stays where it is: its program has pinned it, or its service must restart."""
        mask = thread.mask
        if mask & self._named_cores or mask in self._given:
            return True
        # A container's runtime, and before Linux 6.2 any change of cpusets, resets a mask to all CPUs.
        was_reset = mask > self.home or bool(container_of(thread.cgroup))
        return was_reset and not (mask <= self.unused or mask <= self.home)

    def _own_scheduling(self, thread: Thread) -> Scheduling:
        """The thread's scheduling without a priority that came from us, or from the holder that started it."""
        pin, now = self._pins.get(thread.task.tid), scheduling_of(thread)
        if pin:
            return without_our_priority(thread, pin)
        role = self._roles.get(thread.task.tid)
        if role and len(thread.mask) == 1 and thread.cpu in self.placed.cpus and now == (os.SCHED_FIFO, role.priority):
            return NORMAL  # It was pinned before the keeper knew of it.
        parents = [holder for holder in self._holders_under(thread) if holder is not thread]
        return NORMAL if now.priority and now in map(scheduling_of, parents) else now

    def pins(self) -> Iterator[Pin]:
        for thread in self.holders() + self.heirs:
            task, cpu = thread.task, self.cpus.get(thread.task.tid)
            given, own = 0 if cpu is None else self.priority(thread), self._own_scheduling(thread)
            # If the thread has the workload's priority already, that counts as ours.
            own = NORMAL if own == (os.SCHED_FIFO, given) else own
            home = cpulist.to_text(self.home)
            yield Pin(task.pid, task.tid, task.started, task.name, self.placed.name, cpu, given, home, *own)

    def needs_spreading(self, unbalanced: CpuSet) -> bool:
        return len(self.home) > 1 and self.home <= unbalanced & self.placed.cpus

    def spreading(self, busy: List[Thread]) -> List[Move]:
        """Evens out busy threads over the other threads' CPUs.

        A thread that has a core to itself stays, and so does one that has narrowed its own mask.
        """
        load: Dict[int, List[Thread]] = {cpu: [] for cpu in sorted(self.home)}
        busy = [thread for thread in busy if thread.cpu in load and thread.task.tid not in self.cpus]
        for thread in busy:
            load[thread.cpu].append(thread)
        cores = {cpu: core & self.home for core in self.placed.cores for cpu in core}

        def crowd(cpu: int) -> Tuple[int, int]:
            return len(load[cpu]), sum(len(load[each]) for each in cores[cpu])

        moves = []
        for thread in sorted((t for t in busy if t.mask >= self.home), key=_age, reverse=True):
            load[thread.cpu].remove(thread)
            taken = self._real_time_cpus(load) if thread.task.priority else set()
            best = min(sorted(load.keys() - taken), key=crowd, default=thread.cpu)
            cpu = best if crowd(best) < crowd(thread.cpu) else thread.cpu
            load[cpu].append(thread)
            moves += [Move(thread, frozenset([cpu]), scheduling_of(thread))] if cpu != thread.cpu else []
        return moves

    def _real_time_cpus(self, load: Dict[int, List[Thread]]) -> Set[int]:
        """`load` says where the busy threads are now, since they may have moved after this assignment was made."""
        busy = {cpu for cpu, threads in load.items() if any(thread.task.priority for thread in threads)}
        return busy | {thread.cpu for thread in self.others() if thread.task.priority}


def _names_may_repeat(thread: Thread, role: NamedThread) -> bool:
    """Whether a pool's workers may all have one name. That name then does not tell a worker from its helper."""
    name = thread.task.name
    return role.count > 1 and (name == role.pattern or len(name) >= thread_list.NAME_BYTES)


def _is_pin_of(pin: Optional[Pin], thread: Thread) -> bool:
    return pin is not None and pin.started == thread.task.started


def _age(thread: Thread) -> Tuple[int, int]:
    return int(thread.task.started), thread.task.tid
