"""Every movable kernel thread goes to housekeeping CPUs."""

import re
from typing import List, Optional, Set

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.message import Name, say
from tuned_epyc.reconciler.concerns import irqs
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

HIDDEN = say("/proc hides the kernel's threads here")
_LINUX_7 = say(
    "from Linux 7, nohz_full does not keep kernel threads away. On a node with no housekeeping CPU the kernel "
    "can put that node's threads back on isolated CPUs, as it does when a CPU comes online"
)


class ThreadKnob(Knob):
    """The arguments are the thread's pid and start time, because the kernel reuses pids."""

    name: str = say("kernel thread")  # The journal does not keep the thread's own name.

    def __init__(self, *arguments: str, name: str = "") -> None:
        super().__init__(*arguments)
        self.pid, self.name = int(arguments[0]), Name(name) or self.name

    def __str__(self) -> str:
        return say("{} (pid {})", self.name, self.pid)

    def task(self, host: Host) -> Optional[Task]:
        task = tasks.read(host, self.pid, self.pid)
        return task if task and task.started == self.arguments[1] and not self.is_gone(host) else None

    def is_gone(self, host: Host) -> bool:
        """Whether the thread is no longer the journal's to restore."""
        return False

    def check_alive(self, host: Host) -> None:
        """The thread may have ended since it was read, and a user's task may now have its pid."""
        if not self.task(host):
            raise ProcessLookupError(f"{self} has ended")


class AffinityKnob(ThreadKnob):
    kind = "thread-affinity"

    def read(self, host: Host) -> Optional[str]:
        mask = self.task(host) and tasks.allowed(host, self.pid, self.pid)
        return cpulist.to_text(mask) if mask else None

    def write(self, host: Host, value: str) -> None:
        self.check_alive(host)
        host.set_affinity(self.pid, cpulist.parse(value))

    def normalise(self, host: Host, value: str) -> object:
        return cpulist.parse(value) & host.cpus("online")  # The kernel drops offline CPUs from a mask that is set.


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    threads = [task for task in context.seen.processes if task.is_kernel]
    left_alone = _irqs_left_alone(context, threads)
    movable = [task for task in threads if task.is_movable and _irq_of(task) not in left_alone]
    expected = say("movable kernel threads {}", context.on_housekeeping)
    wants = context.each(lambda task: _want(context, task), movable)
    is_linux_7 = context.host.kernel_release() >= [7]
    # The kernel may start later threads on these CPUs, so a thread that is found there is only advice.
    reachable = (context.plan.isolated & context.online) - context.host.cpus("isolated" if is_linux_7 else "nohz_full")
    # The warning explains a thread that has come back. Before we have changed anything, none can have.
    is_exposed = is_linux_7 and reachable and not all(want.complies for want in wants) and context.entries
    warnings = Warnings(_LINUX_7 if is_exposed else None)
    return [Statement("kthread.affinity", expected, wants, "" if threads else HIDDEN, warnings, strict=not reachable)]


def _irq_of(task: Task) -> Optional[int]:
    match = re.match(r"irq/([0-9]+)-", task.name)
    return int(match.group(1)) if match else None


def _irqs_left_alone(context: Context, threads: List[Task]) -> Set[int]:
    """The IRQs that may be on isolated CPUs. The kernel makes an IRQ's thread follow it, so those threads stay."""
    threaded = set(map(_irq_of, threads))
    candidates = (irq for irq in context.irqs if irq.number in threaded)
    keep = context.plan.settings.irq_keep
    return {i.number for i in candidates if i.matches(keep) or context.workload_of(i) or irqs.is_managed(context, i)}


def _want(context: Context, task: Task) -> Optional[Want]:
    mask = tasks.allowed(context.host, task.pid, task.pid)
    if mask is None:
        return None
    knob, actual = AffinityKnob(str(task.pid), task.started, name=task.name), cpulist.to_text(mask)
    # Start from the mask that the thread had before we narrowed it, so that the target grows with housekeeping.
    original = cpulist.parse(context.entries[knob.key].original) if context.is_ours(knob, actual) else mask
    target = _target(context, task, original)
    complies = context.is_placed(knob, actual, mask, target)
    # vhost and KVM put their threads in the guest's cgroup, where libvirt places them.
    if not complies and tasks.cgroup(context.host, task.pid, task.pid) not in ("/", "/init.scope"):
        return None
    return Want(knob, actual, complies, [cpulist.to_text(target)])


def _target(context: Context, task: Task, mask: CpuSet) -> CpuSet:
    per_node = re.fullmatch(r"(?:kswapd|kcompactd)([0-9]+)(?::[0-9]+)?", task.name)
    if per_node:
        return context.plan.topology.nearest(int(per_node.group(1)), context.targets)
    return mask & context.targets or context.targets
