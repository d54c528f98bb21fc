"""Device interrupts go to housekeeping CPUs near their device, or to the core that a workload has for them."""

import errno
import functools
from collections import Counter
from typing import Dict, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import interrupts
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.host.system import Host
from tuned_epyc.message import as_names, say
from tuned_epyc.reconciler.concerns.masks import MaskKnob, mask_statement
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want

_cpus = functools.lru_cache(maxsize=None)(cpulist.parse)


class IrqKnob(Knob):
    """The arguments are the IRQ's number and name, because the kernel reuses a number when a driver reloads."""

    kind = "irq"
    refusals = (errno.EIO, errno.EPERM)  # A write to a managed IRQ gives EIO, or EPERM from Linux 6.12.

    def __str__(self) -> str:
        return say("IRQ {} ({})", *map(as_names, self.arguments))

    def read(self, host: Host) -> Optional[str]:
        number = int(self.arguments[0])
        same = host.read_if_present(interrupts.name_path(number)) == self.arguments[1]
        return host.read_if_present(interrupts.affinity_path(number)) if same else None

    def write(self, host: Host, value: str) -> None:
        host.write(interrupts.affinity_path(int(self.arguments[0])), value)

    def explain(self, error: Exception) -> str:
        if getattr(error, "errno", None) != errno.ENOSPC:
            return super().explain(error)
        return "vector exhaustion. Give housekeeping more CPUs, or the devices fewer queues."


def knob(irq: Irq) -> IrqKnob:
    return IrqKnob(str(irq.number), irq.name)


def is_managed(context: Context, irq: Irq) -> bool:
    return knob(irq).key in context.kernel_managed or interrupts.is_read_only(context.host, irq.number)


def state(context: Context) -> List[Statement]:
    if not context.plan.isolated:
        return []
    default = ("irq.default", say("new IRQs"), "/proc/irq/default_smp_affinity")
    found = context.each(lambda row: mask_statement(context, *row), [default])
    # If a mask that we wrote lacks some targets, housekeeping has grown since we placed the IRQs.
    written = {key[1]: entry.written for key, entry in context.entries.items() if key[0] == MaskKnob.kind}
    ours = [mask for path, mask in written.items() if mask and mask == context.host.get(path)]
    has_grown = any(context.targets - cpulist.from_mask(mask) for mask in ours)
    found.append(Statement("irq.affinity", say("IRQs {}", context.on_housekeeping), _wants(context, has_grown)))
    if any(placed.irq_core for placed in context.workloads.ready):
        wants = context.each(lambda irq: _workload_want(context, irq), context.irqs)
        found.append(Statement("workloads.irqs", say("each workload's IRQs on its core for them"), wants))
    return found


def _workload_want(context: Context, irq: Irq) -> Optional[Want]:
    placed = context.workload_of(irq)
    mask = context.host.read_if_present(interrupts.affinity_path(irq.number)) if placed else None
    if placed is None or mask is None:
        return None
    cpu = str(min(placed.irq_core))
    return Want(knob(irq), mask, mask == cpu or is_managed(context, irq), [cpu])


def _wants(context: Context, spread_again: bool) -> List[Want]:
    keep = context.plan.settings.irq_keep
    irqs = {knob(irq).key: irq for irq in context.irqs if not irq.matches(keep) and not context.workload_of(irq)}
    wants = context.each(lambda irq: _want(context, irq, spread_again), irqs.values())
    spreader = _Spreader(context, [_cpus(want.actual) for want in wants if want.complies])
    return [want if want.complies else want._replace(values=spreader.choices(irqs[want.knob.key])) for want in wants]


def _want(context: Context, irq: Irq, spread_again: bool) -> Optional[Want]:
    mask = context.host.read_if_present(interrupts.affinity_path(irq.number))
    if mask is None:
        return None
    stays = context.is_housekeeping(_cpus(mask)) and not (spread_again and context.is_ours(knob(irq), mask))
    # An IRQ that complies is written only to finish an interrupted run, and then gets the mask that it has.
    return Want(knob(irq), mask, stays or is_managed(context, irq), [mask])


class _Spreader:
    """Gives each IRQ a single CPU. Given a wider mask, x86 picks for itself and may fall back on a CPU outside it."""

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
