"""Checks on which CPUs interrupts really arrive. An IRQ's effective affinity can differ from its mask."""

from typing import List

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.host import interrupts
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.message import Name, counted, safe, say
from tuned_epyc.reconciler.concerns.irqs import is_managed
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, PASSED, Check, none_of, summary, unavailable

_WATCH_SECONDS = 0.5
_NONE_FIRES, _LEFT = say("no IRQ fires on an isolated CPU"), say("IRQs left on isolated CPUs")


def checks(context: Context) -> List[Check]:
    if not context.plan.isolated:
        return []
    return _isolated_cpus(context) + ([_nics(context)] if context.plan.settings.nic else [])


def _isolated_cpus(context: Context) -> List[Check]:
    if not any(interrupts.effective(context.host, irq.number) for irq in context.irqs):
        reason = say("the kernel shows no IRQ's effective CPU")
        return [unavailable("irq.effective", _NONE_FIRES, reason), unavailable("irq.managed", _LEFT, reason)]
    outside = [irq for irq in context.irqs if _on_isolated(context, irq) and not _is_at_home(context, irq)]
    kept = [irq for irq in outside if irq.matches(context.plan.settings.irq_keep)]
    managed = [irq for irq in outside if irq not in kept and is_managed(context, irq)]
    left = [say("{}: managed by the kernel", _place(context, irq)) for irq in managed]
    left += [say("{}: in irq_keep", _place(context, irq)) for irq in kept]
    actual = say("{} managed by the kernel, {} in irq_keep", len(managed), len(kept))
    others = sorted(set(outside) - set(kept) - set(managed))
    return [_firing(context, others), Check("irq.managed", PASSED, _LEFT, actual, details=tuple(left))]


def _is_at_home(context: Context, irq: Irq) -> bool:
    placed = context.workload_of(irq)
    return placed is not None and _on_isolated(context, irq) <= placed.irq_core


def _on_isolated(context: Context, irq: Irq) -> CpuSet:
    return (interrupts.effective(context.host, irq.number) or NO_CPUS) & context.plan.isolated


def _place(context: Context, irq: Irq) -> str:
    return say("{} on CPU {}", irq, interrupts.effective(context.host, irq.number) or NO_CPUS)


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
            faults.append(say("{} fired {} times in {} s", _place(context, irq), rise, _WATCH_SECONDS))
    fix = say("Run `epyc-tune apply`. If the IRQ stays, the housekeeping CPUs are out of vectors: add more CPUs.")
    uncounted = [say("the kernel does not count {}", _place(context, irq)) for irq in suspects if not before[irq]]
    if uncounted and not faults:
        return unavailable("irq.effective", _NONE_FIRES, summary(uncounted))
    return none_of("irq.effective", _NONE_FIRES, faults, fix)


def _nics(context: Context) -> Check:
    topology = context.plan.topology
    lines: List[str] = []
    far: List[str] = []
    unseen: List[str] = []
    active = {irq.number for irq in context.irqs}
    for name in map(Name, context.plan.settings.nic):
        device = topology.device(name)
        if device is None:
            far.append(say("{} is not on this machine", name))
            continue
        numbers = active.intersection(interrupts.of_device(context.host, device.address))
        cpus = cpulist.union(interrupts.effective(context.host, number) or NO_CPUS for number in numbers)
        if not cpus:
            unseen.append(say("{} has no IRQ in use; it may be down, or polled by its driver", name))
            continue
        nodes = say(", ").join(safe(node.name) for node in topology.nodes_of(device.cpus))
        line = say("{}, on {}, has {} on CPUs {}", name, nodes, counted(len(numbers), "IRQ"), cpus)
        (lines if cpus <= device.cpus else far).append(line)
    fix = say("Use housekeeping = core-per-node, or place the NIC's IRQs yourself and list them in irq_keep.")
    found = none_of("irq.nic", say("each nic's IRQs are on its node"), far, fix, ADVICE)
    if unseen and not far:
        found = unavailable(found.id, found.expected, summary(unseen))
    return found._replace(details=(*far, *unseen, *lines))
