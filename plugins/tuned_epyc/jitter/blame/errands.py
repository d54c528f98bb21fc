"""Follows a request through the kernel's timers, workers and helper programs, back to the process that made it."""

from typing import Dict, NamedTuple, Optional

from tuned_epyc.jitter.blame.actors import Actor, Actors
from tuned_epyc.jitter.blame.recent import Recent
from tuned_epyc.jitter.blame.records import Record

# Periodic work queues itself again for ever. After this many steps it no longer acts for whoever started it.
_MOST_STEPS = 4


class Client(NamedTuple):
    """The process for which something is done."""

    actor: Actor = Actor()
    module: str = ""
    steps: int = 0


class Errands:
    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self._of_task: Recent[int, Client] = Recent()
        self._of_item: Recent[str, Client] = Recent()  # By the address of a timer or a work item.
        self._expiring: Dict[int, Client] = {}  # By CPU: the client of the delayed work that is about to be queued.

    def take(self, record: Record) -> None:
        event, fields = record.event, record.fields
        if event in ("timer_start", "hrtimer_start", "workqueue_queue_work"):
            client = self._expiring.pop(record.cpu, None) if "work" in fields else None
            client = client or self.client(record)
            self._of_item.set(fields.get("timer") or fields["work"], client._replace(steps=client.steps + 1))
        elif event == "timer_expire_entry" and fields["function"] == "delayed_work_timer_fn":
            self._expiring[record.cpu] = self.of_item(fields["timer"])
        elif event == "workqueue_execute_start":
            self._act_for(record.tid, self._of_item.pop(fields["work"]))
        elif event == "task_newtask":
            # This is how the kernel's own modprobe comes to act for the program that needed the module.
            self._act_for(int(fields["child"]), self._of_task.get(record.tid))

    def client(self, record: Record) -> Client:
        if record.in_interrupt:
            return Client()
        client = self._of_task.get(record.tid) or Client(self._actors.actor(record.tid, record.at_ns))
        return client._replace(module=self._actors.module(record.tid, record.at_ns) or client.module)

    def of_item(self, address: str) -> Client:
        return self._of_item.get(address) or Client()

    def _act_for(self, tid: int, client: Optional[Client]) -> None:
        if client and client.actor.pid and client.steps <= _MOST_STEPS:
            self._of_task.set(tid, client)
        else:
            self._of_task.pop(tid)
