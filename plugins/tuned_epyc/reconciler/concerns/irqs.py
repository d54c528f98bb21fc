"""Device interrupts go to housekeeping CPUs near their device."""

import errno
import functools
from collections import Counter
from typing import Dict, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import interrupts
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.host.system import Host
from tuned_epyc.reconciler.concerns.masks import mask_want
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want


class IrqKnob(Knob):
    """Known by number and name, since a number is used again when a driver reloads."""

    kind = "irq"
    refusals = (errno.EIO, errno.EPERM)  # A managed IRQ; EPERM from Linux 6.12.

    def __str__(self) -> str:
        return "IRQ {} ({})".format(*self.arguments)

    def read(self, host: Host) -> Optional[str]:
        number = int(self.arguments[0])
        same = interrupts.name(host, number) == self.arguments[1]
        return host.get(interrupts.affinity_path(number)) if same else None

    def write(self, host: Host, value: str) -> None:
        host.write(interrupts.affinity_path(int(self.arguments[0])), value)

    def explain(self, error: OSError) -> str:
        if error.errno != errno.ENOSPC:
            return super().explain(error)
        return "vector exhaustion. Give housekeeping more CPUs, or the devices fewer queues."


def knob(irq: Irq) -> IrqKnob:
    return IrqKnob(str(irq.number), irq.name)


def is_managed(context: Context, irq: Irq) -> bool:
    return knob(irq).key in context.fixed or interrupts.is_read_only(context.host, irq.number)


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    default = mask_want(context, "/proc/irq/default_smp_affinity")
    return [
        Statement("irq.default", f"new IRQs {context.on_housekeeping}", [default]),
        Statement("irq.affinity", f"IRQs {context.on_housekeeping}", _wants(context)),
    ]


def _wants(context: Context) -> List[Want]:
    host, cpus_of = context.host, functools.lru_cache(maxsize=None)(cpulist.parse)
    ours = [irq for irq in context.irqs if not irq.matches(context.plan.settings.irq_keep)]
    masks = [(irq, host.get(interrupts.affinity_path(irq.number))) for irq in ours]
    spreader = _Spreader(context, [cpus_of(mask) for _, mask in masks if mask])
    wants = []
    for irq, mask in masks:
        if mask is None:
            continue
        stays = context.is_housekeeping(cpus_of(mask)) or is_managed(context, irq)
        # One that stays is written only to finish an interrupted run, and then with what it has.
        wants.append(Want(knob(irq), mask, stays, [mask] if stays else spreader.choices(irq)))
    return wants


class _Spreader:
    """Each IRQ gets one CPU: given a mask, x86 would pick for itself, and may fall back on a CPU outside it."""

    def __init__(self, context: Context, masks: List[CpuSet]) -> None:
        self.context = context
        self.load = Counter(min(mask) for mask in masks if len(mask) == 1)
        self.near: Dict[int, CpuSet] = {}

    def choices(self, irq: Irq) -> List[str]:
        node = interrupts.node(self.context.host, irq.number)
        if node not in self.near:
            self.near[node] = self.context.plan.topology.nearest(node, self.context.targets)
        near = self.near[node]
        cpus = sorted(self.context.targets, key=lambda cpu: (cpu not in near, self.load[cpu], cpu))
        self.load[cpus[0]] += 1
        return [str(cpu) for cpu in cpus]
