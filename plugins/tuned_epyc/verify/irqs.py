"""Checks on which CPUs interrupts really arrive. An IRQ's effective affinity can differ from its mask."""

from typing import List

from tuned_epyc import cpulist, units
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.host import interrupts
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.reconciler.concerns.irqs import is_managed
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, PASSED, Check, none_of, summary, unavailable

_WATCH_SECONDS = 0.5
_NONE_FIRES, _LEFT = "no IRQ fires on an isolated CPU", "IRQs left on isolated CPUs"


def checks(context: Context) -> List[Check]:
    if not context.plan.isolated:
        return []
    return _isolated_cpus(context) + ([_nics(context)] if context.plan.settings.nic else [])


def _isolated_cpus(context: Context) -> List[Check]:
    if not any(interrupts.effective(context.host, irq.number) for irq in context.irqs):
        reason = "the kernel shows no IRQ's effective CPU"
        return [unavailable("irq.effective", _NONE_FIRES, reason), unavailable("irq.managed", _LEFT, reason)]
    outside = [irq for irq in context.irqs if _on_isolated(context, irq) and not _is_at_home(context, irq)]
    kept = [irq for irq in outside if irq.matches(context.plan.settings.irq_keep)]
    managed = [irq for irq in outside if irq not in kept and is_managed(context, irq)]
    left = [f"{_place(context, irq)}: managed by the kernel" for irq in managed]
    left += [f"{_place(context, irq)}: in irq_keep" for irq in kept]
    actual = f"{len(managed)} managed by the kernel, {len(kept)} in irq_keep"
    listing = Check("irq.managed", PASSED, _LEFT, actual, details=tuple(left))
    others = sorted(set(outside) - set(kept) - set(managed))
    return [_firing(context, others), listing]


def _is_at_home(context: Context, irq: Irq) -> bool:
    placed = context.workload_of(irq)
    return placed is not None and _on_isolated(context, irq) <= placed.irq_core


def _on_isolated(context: Context, irq: Irq) -> CpuSet:
    return (interrupts.effective(context.host, irq.number) or NO_CPUS) & context.plan.isolated


def _place(context: Context, irq: Irq) -> str:
    return f"{irq} on CPU {cpulist.to_text(interrupts.effective(context.host, irq.number) or NO_CPUS)}"


def _firing(context: Context, suspects: List[Irq]) -> Check:
    """A moved IRQ shows its old CPU until its next interrupt. So an IRQ fails only if it fires and stays there."""
    host = context.host
    before = {irq: interrupts.counts(host, irq.number) for irq in suspects}
    if suspects:
        host.sleep(_WATCH_SECONDS)
    faults = []
    for irq in suspects:
        after = interrupts.counts(host, irq.number)
        rise = sum(after.get(cpu, 0) - before[irq].get(cpu, 0) for cpu in _on_isolated(context, irq))
        if rise > 0:
            faults.append(f"{_place(context, irq)} fired {rise} times in {_WATCH_SECONDS} s")
    fix = "Run `epyc-tune apply`. If the IRQ stays, the housekeeping CPUs are out of vectors: add more CPUs."
    uncounted = [f"the kernel does not count {_place(context, irq)}" for irq in suspects if not before[irq]]
    if uncounted and not faults:
        return unavailable("irq.effective", _NONE_FIRES, summary(uncounted))
    return none_of("irq.effective", _NONE_FIRES, faults, fix)


def _nics(context: Context) -> Check:
    topology = context.plan.topology
    lines: List[str] = []
    far: List[str] = []
    unseen: List[str] = []
    active = {irq.number for irq in context.irqs}
    for name in context.plan.settings.nic:
        device = topology.device(name)
        if device is None:
            far.append(f"{name} is not on this machine")
            continue
        numbers = active.intersection(interrupts.of_device(context.host, device.address))
        cpus = cpulist.union(interrupts.effective(context.host, number) or NO_CPUS for number in numbers)
        if not cpus:
            unseen.append(f"{name} has no IRQ in use; it may be down, or polled by its driver")
            continue
        nodes = ", ".join(node.name for node in topology.nodes_of(device.cpus))
        line = f"{name}, on {nodes}, has {units.count(len(numbers), 'IRQ')} on CPUs {cpulist.to_text(cpus)}"
        (lines if cpus <= device.cpus else far).append(line)
    fix = "Use housekeeping = core-per-node, or place the NIC's IRQs yourself and list them in irq_keep."
    found = none_of("irq.nic", "each nic's IRQs are on its node", far, fix, ADVICE)
    if unseen and not far:
        found = unavailable(found.id, found.expected, summary(unseen))
    return found._replace(details=(*far, *unseen, *lines))
