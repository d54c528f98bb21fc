"""What the unit does that boot arguments cannot. Each module's `state` says what it wants and reads what is."""

from types import ModuleType
from typing import List, Sequence, Tuple

from tuned_epyc.host import interrupts, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.concerns import (
    boost,
    hugepages,
    irqbalance,
    irqs,
    kthreads,
    priorities,
    scheduler,
    services,
    slices,
    workqueues,
)
from tuned_epyc.reconciler.journal import Journal
from tuned_epyc.reconciler.knobs import Context, Statement

# Until it is banned, irqbalance keeps moving IRQs, so nothing else is worth reading before that is done.
# Only a write shows that an IRQ is managed, and so that its thread must stay with it.
FIRST = (irqbalance, irqs)
# Huge pages early, before memory fragments further.
REST = (hugepages, workqueues, kthreads, priorities, scheduler, boost, slices, services)


def context(host: Host, plan: Plan, journal: Journal) -> Context:
    online = host.cpus("online")
    usable = online - host.cpus("isolated") - host.cpus("nohz_full")
    targets = plan.housekeeping & usable or frozenset([min(usable)])
    processes, active = (tasks.processes(host), interrupts.active(host)) if plan.isolated else ([], [])
    held = {key: entry.written for key, entry in journal.entries.items()}
    return Context(host, plan, online, targets, processes, active, held, frozenset(journal.fixed))


def statements(
    context: Context, modules: Sequence[ModuleType] = FIRST + REST
) -> Tuple[List[Statement], List[Tuple[str, OSError]]]:
    """Their statements, and each concern that could not read the machine. One such does not stop the others."""
    found: List[Statement] = []
    errors = []
    for concern in modules:
        try:
            found += concern.state(context)
        except OSError as error:
            errors.append((concern.__name__.rpartition(".")[2], error))
    return found, errors
