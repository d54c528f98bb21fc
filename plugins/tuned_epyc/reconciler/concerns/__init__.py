"""What the unit does that boot arguments cannot. Each module's `state` reads the machine and says what it wants."""

from types import ModuleType
from typing import List, NamedTuple, Optional, Tuple

from tuned_epyc.host import interrupts
from tuned_epyc.host.system import Host
from tuned_epyc.owners import isolation, snapshot
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns import (
    boost,
    drop_ins,
    guests,
    hugepages,
    irqbalance,
    irqs,
    keeper,
    kthreads,
    limits,
    nic_queues,
    partitions,
    priorities,
    scheduler,
    services,
    slices,
    throttling,
    workloads,
    workqueues,
)
from tuned_epyc.reconciler.decision import Decision, decide
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.reconciler.knobs import Context, Statement


class Concern(NamedTuple):
    module: ModuleType
    kinds: List[str]  # The kinds of knob that the concern sets.

    @property
    def name(self) -> str:
        return self.module.__name__.rpartition(".")[2]

    def read(self, context: Context) -> Tuple[List[Statement], List[Exception]]:
        """Returns the statements about what could be read, and an error for each thing that could not."""
        context = context._replace(errors=[])
        found: List[List[Statement]] = context.each(self.module.state, [context])
        return found[0] if found else [], context.errors


# A change of queues gives the NIC new IRQs, so it is done before the IRQs are read.
QUEUES = Concern(nic_queues, ["nic-queues"])
# Each of these is enforced before the next concern is read. irqbalance keeps moving IRQs until it is banned.
# Only a write shows that the kernel manages an IRQ, and the thread of such an IRQ must then stay where it is.
FIRST = [Concern(irqbalance, ["irqbalance"]), Concern(irqs, ["irq", "mask"])]
KTHREADS = Concern(kthreads, ["thread-affinity"])
PARTITIONS = Concern(partitions, ["loan", "batch-cpus", "partition"])
GUESTS = Concern(guests, ["libvirt-hook", "container-cpus"])
REST = [
    Concern(workloads, ["workloads"]),
    Concern(hugepages, ["hugepages"]),  # Huge pages come early, before memory fragments further.
    Concern(workqueues, ["mask", "file"]),
    KTHREADS,
    Concern(priorities, ["thread-priority"]),
    Concern(scheduler, ["file"]),
    Concern(boost, ["file"]),
    Concern(limits, ["boost-limit", "power-limit"]),
    Concern(slices, ["allowed-cpus"]),
    PARTITIONS,  # No partition is valid until the system's slices have given up its CPUs.
    GUESTS,
    Concern(services, ["unit"]),
    Concern(drop_ins, ["drop-in"]),
    Concern(throttling, ["file"]),  # With RT_GROUP_SCHED, a cgroup may refuse a real-time priority until this is done.
    Concern(keeper, ["keeper"]),
]


def context(host: Host, plan: Plan, journal: Journal, decision: Optional[Decision] = None) -> Context:
    online, targets = host.cpus("online"), isolation.housekeeping(host, plan)
    active = interrupts.active(host) if plan.isolated else []
    managed = frozenset(journal.kernel_managed)
    decision = decision or decide(host, plan)
    seen = snapshot.take(host, decision.placement.workloads, plan.isolated)
    return Context(host, plan, online, targets, seen, active, dict(journal.entries), managed, decision, [])
