"""Pairs each interrupt and preemption on a measured CPU with what set it off."""

import re
from typing import Callable, Container, Dict, NamedTuple, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.jitter import remedies
from tuned_epyc.jitter.blame import reasons
from tuned_epyc.jitter.blame.actors import Actor, Actors
from tuned_epyc.jitter.blame.errands import Client, Errands
from tuned_epyc.jitter.blame.events import VECTORS
from tuned_epyc.jitter.blame.reasons import Reason
from tuned_epyc.jitter.blame.records import Record
from tuned_epyc.jitter.blame.scene import Origin, Scene, Verdict
from tuned_epyc.jitter.facts import Facts

_LONG_WAIT_NS = 10 * 10**9
_UNLESS_YOURS = "Unless it is your workload, keep it on housekeeping CPUs, with taskset or CPUAffinity= in its unit."
_KINDS = {"CAL": "a function call", "RES": "a request to reschedule", "IWI": "IRQ work"}
_TICKS = ("tick_nohz_handler", "tick_nohz_highres_handler", "tick_sched_timer")
_USER_TIMERS = ("hrtimer_wakeup", "it_real_fn", "posix_timer_fn", "timerfd_tmrproc", "io_timeout_fn")
# With one of these functions on its stack, an IPI serves to put a task on the CPU.
_ENQUEUES = re.compile(r"try_to_wake_up|ttwu_\w+|wake_up_new_task|move_queued_task|attach_task|enqueue_task\w*")


class Tenants(NamedTuple):
    threads: Container[int]  # The threads whose interruptions we count: the sampler's, or the pinned ones.
    is_meant: Callable[[int, str], bool]  # Whether a process, given by pid and unit, was put on the CPUs on purpose.


class Judge:
    def __init__(
        self,
        actors: Actors,
        facts: Dict[int, Facts],
        tenants: Tenants,
        sees_ipis: bool,
        report: Callable[[Verdict], None],
    ) -> None:
        self._actors, self._errands = actors, Errands(actors)
        self._cpus = {cpu: Scene(each) for cpu, each in facts.items()}
        self._tenants, self._sees_ipis, self._report = tenants, sees_ipis, report

    def take(self, record: Record) -> None:
        self._errands.take(record)
        fields, here = record.fields, self._cpus.get(record.cpu)
        if record.event.startswith("ipi_send"):
            self._ipi(record)
        elif "cpu" in fields and int(fields["cpu"]) in self._cpus:
            target = self._cpus[int(fields["cpu"])]
            (self._work if "work" in fields else self._waking)(record, target)
        elif here:
            self._arrival(record, here)

    def finish(self) -> None:
        for here in self._cpus.values():
            self._close(here)

    def _ipi(self, record: Record) -> None:
        fields = record.fields
        targets = cpulist.from_mask(fields["mask"]) if "mask" in fields else {int(fields["cpu"])}
        origin, enqueues = self._origin(record, reasons.OTHER), any(map(_ENQUEUES.fullmatch, record.stack))
        for cpu in self._cpus.keys() & targets:
            # An IPI with no function only makes the CPU reschedule, and one to the sender's own CPU is IRQ work.
            row = "RES" if fields["function"] == "0x0" else "IWI" if cpu == record.cpu else "CAL"
            waking = self._cpus[cpu].second_task(record.at_ns) if enqueues else None
            self._cpus[cpu].send(row, waking or origin, record.at_ns)

    def _origin(self, record: Record, otherwise: Reason) -> Origin:
        """Whatever a measured CPU does in an interrupt belongs to that interrupt."""
        here = self._cpus.get(record.cpu)
        if record.in_interrupt and here and here.open:
            return here.open.origin
        return _origin(self._errands.client(record), record.stack, otherwise)

    def _work(self, record: Record, target: Scene) -> None:
        target.work = _origin(self._errands.of_item(record.fields["work"]), [record.fields["function"]], reasons.WORK)
        if target.open and target.open.origin.reason.function == "delayed_work_timer_fn":
            target.open = target.open._replace(origin=target.work)

    def _waking(self, record: Record, target: Scene) -> None:
        tid, is_local = int(record.fields["tid"]), self._cpus.get(record.cpu) is target
        if record.event == "sched_migrate_task" and target.woken.get(tid):
            return
        origin = self._waker(record, tid, target)
        target.join(origin)
        target.woken.set(tid, origin)
        if is_local and record.in_interrupt and target.open and target.open.origin.reason.id == "timer":
            # A timer that was set before the run has no known owner, until it wakes that owner.
            actor = target.open.origin.actor
            owner = actor if actor.pid else self._actors.actor(tid, record.at_ns)
            target.open = target.open._replace(origin=target.open.origin._replace(actor=owner))
        if not self._sees_ipis:
            # One wake-up can cost an IPI of each kind: to queue the task, to reschedule, and to restart the tick.
            for row in ["IWI"] if is_local else _KINDS:
                target.send(row, origin, record.at_ns)

    def _waker(self, record: Record, tid: int, target: Scene) -> Origin:
        woken = self._actors.actor(tid, record.at_ns)
        if woken.is_kernel:
            origin = self._origin(record, reasons.OTHER)
            # Where the stack shows no purpose that we know, the work's own function is the best clue.
            is_work = woken.process == "kworker" and (record.in_interrupt or origin.reason.id == "other")
            return target.work if is_work and target.work else origin
        if tid not in self._tenants.threads:
            return self._ran(woken)
        if record.in_interrupt or record.event != "sched_waking":
            # With kernel.timer_migration, a thread's own timer expires on another CPU and wakes it from there.
            by_timer = any(name in _USER_TIMERS for name in record.stack)
            return Origin(woken, reasons.OWN_TIMER if by_timer else reasons.WOKE_UP)
        return self._origin(record, reasons.WAKE.about(woken.thread or woken.process))

    def _arrival(self, record: Record, here: Scene) -> None:
        event, fields = record.event, record.fields
        if event in VECTORS or event in ("irq_handler_entry", "nmi_handler"):
            self._close(here)
            here.open = Verdict(record.cpu, record.at_ns, False, self._interrupt(record, here))
        elif (
            event.endswith("timer_expire_entry") and here.open and here.open.origin.reason.id in ("timer-limit", "tick")
        ):
            here.open = here.open._replace(origin=self._timer(record, here) or here.open.origin)
        elif event == "tick_stop":
            here.tick_need = fields["dependency"]
        elif event == "sched_switch":
            self._close(here)
            self._switch(record, here)

    def _interrupt(self, record: Record, here: Scene) -> Origin:
        fields = record.fields
        if "irq" in fields:
            reason = reasons.DEVICE.about(f"IRQ {fields['irq']} ({fields['device']})")
            return Origin(Actor(), reason._replace(remedy=remedies.irq(fields["irq"], here.facts)))
        if record.event == "nmi_handler":
            return _origin(Client(), [fields["function"]], reasons.NMI)
        row = VECTORS[record.event]
        if row == "LOC":
            # A timer that was cancelled also leaves an interrupt with nothing due, but that comes after no long wait.
            has_waited, here.timer_ns = record.at_ns - here.timer_ns > _LONG_WAIT_NS, record.at_ns
            remedy = remedies.timer_limit(here.facts) if has_waited else ""
            return Origin(Actor(), reasons.TIMER_LIMIT._replace(remedy=remedy))
        return here.sender(row, record.at_ns) or Origin(Actor(), reasons.UNTOLD.about(_KINDS[row]))

    def _timer(self, record: Record, here: Scene) -> Optional[Origin]:
        function, client = record.fields["function"], self._errands.of_item(record.fields["timer"])
        if function in _TICKS:
            return self._tick(record, here)
        if function in _USER_TIMERS:
            return _origin(client, [function], reasons.OWN_TIMER)
        if record.event == "hrtimer_expire_entry":
            # The kernel starts its own precise timers from whichever task happens to run.
            return _origin(Client(), [function], reasons.KERNEL_TIMER)
        # An ordinary timer runs from the tick. It costs an interrupt of its own only where the tick is stopped.
        return _origin(client, [function], reasons.KERNEL_TIMER) if here.facts.tickless else None

    def _tick(self, record: Record, here: Scene) -> Origin:
        if not here.facts.tickless:
            return Origin(Actor(), reasons.TICK._replace(remedy=remedies.tick(here.facts)))
        second_task = here.second_task(record.at_ns)
        if here.tick_need == "SCHED" and second_task:
            return second_task
        is_own = here.tick_need in ("POSIX_TIMER", "SCHED")
        actor = self._actors.actor(record.tid, record.at_ns) if is_own else Actor()
        return Origin(actor, reasons.TICK_NEEDS.get(here.tick_need, reasons.TICK))

    def _switch(self, record: Record, here: Scene) -> None:
        tid, leaving = int(record.fields["tid"]), self._actors.actor(record.tid, record.at_ns)
        arriving, origin = self._actors.actor(tid, record.at_ns), here.woken.pop(tid)
        is_runnable, tenants = record.fields["state"].startswith("R"), self._tenants.threads
        if origin and not self._sees_ipis:
            here.forget_ipis()
        if not is_runnable:
            here.leave(record.at_ns)
        if leaving.is_kernel or not is_runnable or (tid in tenants and record.tid not in tenants):
            return
        if not tid:
            origin = Origin(leaving, reasons.THROTTLED)
        elif not arriving.is_kernel:
            origin = Origin(arriving, reasons.SHARED) if tid in tenants else self._ran(arriving)
        origin = origin or here.second_task(record.at_ns) or self._ran(arriving)
        here.join(origin)
        self._pass_on(Verdict(record.cpu, record.at_ns, True, origin), here)

    def _ran(self, actor: Actor) -> Origin:
        belongs = actor.is_kernel or self._tenants.is_meant(actor.pid, actor.unit)
        return Origin(actor, reasons.RAN._replace(remedy="" if belongs else _UNLESS_YOURS))

    def _close(self, here: Scene) -> None:
        if here.open:
            self._pass_on(here.open, here)
            here.open = None

    def _pass_on(self, verdict: Verdict, here: Scene) -> None:
        actor, reason = verdict.origin
        if remedies.is_done(reason.id, here.facts):
            verdict = verdict._replace(origin=Origin(actor, reason._replace(remedy="")))
        self._report(verdict)


def _origin(client: Client, stack: Sequence[str], otherwise: Reason) -> Origin:
    return Origin(client.actor, reasons.of(stack, otherwise).about(client.module or "(unnamed)"))
