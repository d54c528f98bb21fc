"""Pairs each interrupt and preemption on a measured CPU with what set it off."""

import math
import re
from typing import Callable, Container, Dict, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.jitter import remedies, result
from tuned_epyc.jitter.blame import lengths, reasons
from tuned_epyc.jitter.blame.actors import Actor, Actors, Recent, Requester, Requests
from tuned_epyc.jitter.blame.reasons import Reason
from tuned_epyc.jitter.blame.records import VECTORS, Record
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.facts import Facts

# An IPI takes microseconds, but the host of a guest can hold a CPU up for far longer.
_IPI_NS = SECOND
# The tick goes on for a period or two after the second task has left.
_LAST_TICK_NS = SECOND // 20
_LONG_WAIT_NS = 10 * SECOND
_UNLESS_YOURS = "Unless it is your workload, keep it on housekeeping CPUs, with taskset or CPUAffinity= in its unit."
_IPI_NAMES = {"CAL": "a function call", "RES": "a request to reschedule", "IWI": "IRQ work"}
_TICKS = ("tick_nohz_handler", "tick_nohz_highres_handler", "tick_sched_timer")
_USER_TIMERS = ("hrtimer_wakeup", "it_real_fn", "posix_timer_fn", "timerfd_tmrproc", "io_timeout_fn")
# With one of these functions on its stack, an IPI serves to put a task on the CPU.
_ENQUEUES = re.compile(r"try_to_wake_up|ttwu_\w+|wake_up_new_task|move_queued_task|attach_task|enqueue_task\w*")


class MeasuredTasks(NamedTuple):
    threads: Container[int]  # The threads whose interruptions we count: the sampler's, or the pinned ones.
    is_intended: Callable[[int, str], bool]  # Whether a process, given by pid and unit, was put on the CPUs on purpose.


class Origin(NamedTuple):
    actor: Actor
    reason: Reason

    @property
    def culprit(self) -> Tuple[str, ...]:
        """A program that runs again and again is one culprit, whatever its pid."""
        return self.actor.process, self.actor.thread, self.actor.unit, self.reason.text


MANY = Origin(Actor(), reasons.MANY)


class Interruption(NamedTuple):
    cpu: int
    at_ns: int
    is_preemption: bool
    origin: Origin
    length_ns: Optional[int] = None  # For a sum, that of the longest.
    # The recorder sums a storm. These say how many there were, and how long after the first the last one came.
    times: int = 1
    span_ns: int = 0

    @property
    def cause(self) -> str:
        actor, reason = self.origin
        return f"{result.who(actor.process, actor.thread, [actor.pid], actor.unit)} {reason.text}"


Listener = Callable[[Interruption], None]


class _CpuState:
    """What is under way on one measured CPU. An IPI or a second task explains only what follows it soon."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        # The latest interrupt is held back, because the records that follow may explain it better.
        self.pending: Optional[Interruption] = None
        self.woken: Recent[int, Origin] = Recent(64)  # By tid: who woke each task that has not run yet.
        self.work: Optional[Origin] = None  # The kernel work that was last queued here.
        self.tick_need = "NONE"
        self.timer_ns = 0  # When the CPU's timer last fired.
        # The last IPI on its way and its time, by the row of /proc/interrupts in which it will count.
        self.ipis: Dict[str, Tuple[Origin, int]] = {}
        self._second_task: Optional[Origin] = None
        self._second_until_ns = math.inf

    def sender(self, row: str, at_ns: int) -> Optional[Origin]:
        origin, sent_ns = self.ipis.pop(row, (None, 0))
        return origin if at_ns - sent_ns <= _IPI_NS else None

    def join(self, origin: Origin) -> None:
        """Another task has come to the CPU, which restarts the tick."""
        self._second_task, self._second_until_ns = origin, math.inf

    def leave(self, at_ns: int) -> None:
        self._second_until_ns = min(self._second_until_ns, at_ns + _LAST_TICK_NS)

    def second_task(self, at_ns: int) -> Optional[Origin]:
        return self._second_task if at_ns <= self._second_until_ns else None


class Attributor:
    """Takes records in the order of their times, and tells the listener of each interruption once it is explained."""

    def __init__(self, actors: Actors, measured: MeasuredTasks, sees_ipis: bool, listener: Listener) -> None:
        self._actors, self._requests = actors, Requests(actors)
        self._cpus: Dict[int, _CpuState] = {}
        self._measured, self._sees_ipis, self._listener = measured, sees_ipis, listener
        self.read_until_ns = 0  # The trace has been read up to this time.

    def follow(self, facts: Dict[int, Facts]) -> None:
        """Adds measured CPUs, or renews their facts. None is dropped, since its last records may still be held."""
        for cpu, each in facts.items():
            self._cpus.setdefault(cpu, _CpuState(each)).facts = each

    def take(self, record: Record) -> None:
        self._requests.take(record)
        fields, here = record.fields, self._cpus.get(record.cpu)
        if record.event.startswith("ipi_send"):
            self._ipi(record)
        elif "cpu" in fields and int(fields["cpu"]) in self._cpus:
            target = self._cpus[int(fields["cpu"])]
            if "work" in fields:
                self._work(record, target)
            else:
                self._waking(record, target)
        elif here:
            self._arrival(record, here)

    def settle(self, until_ns: float) -> None:
        """Tells of the interrupts up to that time that are still held back."""
        for here in self._cpus.values():
            if here.pending and here.pending.at_ns <= until_ns:
                self._flush(here)

    def _ipi(self, record: Record) -> None:
        fields = record.fields
        targets = cpulist.from_mask(fields["mask"]) if "mask" in fields else {int(fields["cpu"])}
        origin, enqueues = self._origin(record, reasons.OTHER), any(map(_ENQUEUES.fullmatch, record.stack))
        for cpu in self._cpus.keys() & targets:
            # An IPI with no function only makes the CPU reschedule. An IPI to the sender's own CPU is IRQ work.
            row = "RES" if fields["function"] == "0x0" else "IWI" if cpu == record.cpu else "CAL"
            waking = self._cpus[cpu].second_task(record.at_ns) if enqueues else None
            self._cpus[cpu].ipis[row] = waking or origin, record.at_ns

    def _origin(self, record: Record, otherwise: Reason) -> Origin:
        """Whatever a measured CPU does in an interrupt belongs to that interrupt."""
        here = self._cpus.get(record.cpu)
        if record.in_interrupt and here and here.pending:
            return here.pending.origin
        return _origin(self._requests.requester(record), record.stack, otherwise)

    def _work(self, record: Record, target: _CpuState) -> None:
        target.work = _origin(self._requests.of_item(record.fields["work"]), [record.fields["function"]], reasons.WORK)
        if target.pending and target.pending.origin.reason.function == "delayed_work_timer_fn":
            target.pending = target.pending._replace(origin=target.work)

    def _waking(self, record: Record, target: _CpuState) -> None:
        tid, is_local = int(record.fields["tid"]), self._cpus.get(record.cpu) is target
        if record.event == "sched_migrate_task" and target.woken.get(tid):
            return
        origin = self._waker(record, tid, target)
        target.join(origin)
        target.woken.set(tid, origin)
        pending = target.pending
        if is_local and record.in_interrupt and pending and pending.origin.reason.id == reasons.OWN_TIMER.id:
            # A timer that was set before the run has no known owner, until it wakes that owner.
            actor, reason = pending.origin
            owner = actor if actor.pid else self._actors.actor(tid, record.at_ns)
            target.pending = pending._replace(origin=Origin(owner, reason))
        if not self._sees_ipis:
            # One wake-up can cost an IPI of each kind: to queue the task, to reschedule, and to restart the tick.
            for row in ["IWI"] if is_local else _IPI_NAMES:
                target.ipis[row] = origin, record.at_ns

    def _waker(self, record: Record, tid: int, target: _CpuState) -> Origin:
        woken = self._actors.actor(tid, record.at_ns)
        if woken.is_kernel:
            origin = self._origin(record, reasons.OTHER)
            # Where the stack shows no purpose that we know, the work's own function is the best clue.
            is_work = woken.process == "kworker" and (record.in_interrupt or origin.reason.id == reasons.OTHER.id)
            return target.work if is_work and target.work else origin
        if tid not in self._measured.threads:
            return self._ran(woken)
        if record.in_interrupt or record.event != "sched_waking":
            # With kernel.timer_migration, a thread's own timer expires on another CPU and wakes it from there.
            by_timer = any(name in _USER_TIMERS for name in record.stack)
            return Origin(woken, reasons.OWN_TIMER if by_timer else reasons.WOKE_UP)
        return self._origin(record, reasons.WAKE.about(woken.thread or woken.process))

    def _arrival(self, record: Record, here: _CpuState) -> None:
        event, fields = record.event, record.fields
        if event in VECTORS or event in ("irq_handler_entry", "nmi_handler"):
            self._flush(here)
            here.pending = self._interruption(record, False, self._interrupt(record, here))
        elif event.endswith("timer_expire_entry"):
            if here.pending and here.pending.origin.reason.id in (reasons.TIMER_LIMIT.id, reasons.TICK.id):
                here.pending = here.pending._replace(origin=self._timer(record, here) or here.pending.origin)
        elif event == "tick_stop":
            here.tick_need = fields["dependency"]
        elif event == "sched_switch":
            self._flush(here)
            self._switch(record, here)

    def _interrupt(self, record: Record, here: _CpuState) -> Origin:
        fields = record.fields
        if "irq" in fields:
            reason = reasons.DEVICE.about(f"IRQ {fields['irq']} ({fields['device']})")
            return Origin(Actor(), reason._replace(remedy=remedies.irq(fields["irq"], here.facts)))
        if record.event == "nmi_handler":
            return _origin(Requester(), [fields["function"]], reasons.NMI)
        row = VECTORS[record.event]
        if row == "LOC":
            # A cancelled timer also causes an interrupt with nothing due. Only a long wait shows the timer's limit.
            has_waited, here.timer_ns = record.at_ns - here.timer_ns > _LONG_WAIT_NS, record.at_ns
            remedy = remedies.timer_limit(here.facts) if has_waited else ""
            return Origin(Actor(), reasons.TIMER_LIMIT._replace(remedy=remedy))
        return here.sender(row, record.at_ns) or Origin(Actor(), reasons.UNTOLD.about(_IPI_NAMES[row]))

    def _timer(self, record: Record, here: _CpuState) -> Optional[Origin]:
        function, requester = record.fields["function"], self._requests.of_item(record.fields["timer"])
        if function in _TICKS:
            return self._tick(record, here)
        if function in _USER_TIMERS:
            return _origin(requester, [function], reasons.OWN_TIMER)
        if record.event == "hrtimer_expire_entry":
            # The kernel starts its own precise timers from whichever task happens to run.
            return _origin(Requester(), [function], reasons.KERNEL_TIMER)
        # An ordinary timer runs from the tick. It costs an interrupt of its own only where the tick is stopped.
        return _origin(requester, [function], reasons.KERNEL_TIMER) if here.facts.tickless else None

    def _tick(self, record: Record, here: _CpuState) -> Origin:
        if not here.facts.tickless:
            return Origin(Actor(), reasons.TICK._replace(remedy=remedies.tick(here.facts)))
        second_task = here.second_task(record.at_ns)
        if here.tick_need == "SCHED" and second_task:
            return second_task
        is_own = here.tick_need in ("POSIX_TIMER", "SCHED")
        actor = self._actors.actor(record.tid, record.at_ns) if is_own else Actor()
        return Origin(actor, reasons.TICK_NEEDS.get(here.tick_need, reasons.TICK))

    def _switch(self, record: Record, here: _CpuState) -> None:
        tid, leaving = int(record.fields["tid"]), self._actors.actor(record.tid, record.at_ns)
        arriving, origin = self._actors.actor(tid, record.at_ns), here.woken.pop(tid)
        is_runnable, measured = record.fields["state"].startswith("R"), self._measured.threads
        if origin and not self._sees_ipis:
            here.ipis.clear()
        if not is_runnable:
            here.leave(record.at_ns)
        if leaving.is_kernel or not is_runnable or (tid in measured and record.tid not in measured):
            return
        if not tid:
            origin = Origin(leaving, reasons.THROTTLED)
        elif not arriving.is_kernel:
            origin = Origin(arriving, reasons.SHARED) if tid in measured else self._ran(arriving)
        origin = origin or here.second_task(record.at_ns) or self._ran(arriving)
        here.join(origin)
        self._emit(self._interruption(record, True, origin), here)

    def _interruption(self, record: Record, is_preemption: bool, origin: Origin) -> Interruption:
        return Interruption(record.cpu, record.at_ns, is_preemption, origin, lengths.of(record, self.read_until_ns))

    def _ran(self, actor: Actor) -> Origin:
        belongs = actor.is_kernel or self._measured.is_intended(actor.pid, actor.unit)
        return Origin(actor, reasons.RAN._replace(remedy="" if belongs else _UNLESS_YOURS))

    def _flush(self, here: _CpuState) -> None:
        if here.pending:
            self._emit(here.pending, here)
            here.pending = None

    def _emit(self, seen: Interruption, here: _CpuState) -> None:
        actor, reason = seen.origin
        if remedies.is_done(reason.id, here.facts):
            seen = seen._replace(origin=Origin(actor, reason._replace(remedy="")))
        self._listener(seen)


def _origin(requester: Requester, stack: Sequence[str], otherwise: Reason) -> Origin:
    return Origin(requester.actor, reasons.of(stack, otherwise).about(requester.module or "(unnamed)"))
