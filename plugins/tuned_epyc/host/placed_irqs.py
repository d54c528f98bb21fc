"""The IRQs that a run found in order. While there is no other, epyc-tune-irqs.service spares a link's change a run."""

import contextlib
import functools
from typing import Iterator, Optional

from tuned_epyc import cpulist
from tuned_epyc.host import concerns, interrupts, published
from tuned_epyc.host.concerns import irqs
from tuned_epyc.host.journal import Journal
from tuned_epyc.host.knobs import Context
from tuned_epyc.host.system import Host
from tuned_epyc.planning.plan import Plan

PATH = published.RUN_FOLDER + "/irqs-placed"


def note(host: Host, plan: Optional[Plan], journal: Journal) -> None:
    """`plan` is None unless the run met it in full."""
    # The list only saves work, so it is no reason to fail a run.
    with contextlib.suppress(OSError):
        # A new IRQ to keep may need a ban of its own in irqbalance, wherever it is.
        if not plan or not plan.isolated or plan.settings.irq_keep:
            host.remove(PATH)
            return
        text = "\n".join(_lines(concerns.context(host, plan, journal, with_tasks=False)))
        if host.get(PATH) != text:
            host.save(PATH, text + "\n")


def _lines(context: Context) -> Iterator[str]:
    """As `grep -H` prints them. Each is judged as it is read, since a driver may have moved it after the run did."""
    host, active = context.host, {str(irq.number): irq for irq in context.irqs}
    cpus_of = functools.lru_cache(maxsize=None)(cpulist.parse)
    for number in filter(str.isdigit, host.names("/proc/irq")):
        path, irq = interrupts.affinity_path(int(number)), active.get(number)
        mask = host.get(path)
        if mask and (not irq or context.is_housekeeping(cpus_of(mask)) or irqs.is_managed(context, irq)):
            yield f"{path}:{mask}"
        if irq:
            yield f"/sys/kernel/irq/{number}/actions:{irq.name}"
