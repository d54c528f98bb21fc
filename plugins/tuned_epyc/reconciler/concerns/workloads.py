"""Records the workloads' placement, so that it stays."""

from typing import Iterator, List, Optional

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.owners import isolation
from tuned_epyc.reconciler.concerns import irqs
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads import file, record


class RecordKnob(Knob):
    """The value is the record's text, or empty if there is no record."""

    kind = "workloads"
    outlasts_boot = True

    def __str__(self) -> str:
        return "workloads"

    def read(self, host: Host) -> Optional[str]:
        return host.read_if_present(record.PATH) or ""

    def write(self, host: Host, value: str) -> None:
        if value:
            host.save(record.PATH, value + "\n")
        else:
            host.remove(record.PATH)

    def show(self, value: str) -> str:
        try:
            workloads = record.parse(value) if value else []
        except UserError:
            return "a damaged record"
        return ", ".join(f"{placed.name} on CPUs {cpulist.to_text(placed.cpus)}" for placed in workloads) or "none"


def state(context: Context) -> List[Statement]:
    host, (placement, _, ready) = context.host, context.workloads
    if not placement.workloads and not host.exists(record.PATH):
        return []
    knob, text = RecordKnob(), record.to_text(placement.workloads)
    actual = knob.read(host) or ""
    want = Want(knob, actual, bool(text) and actual == text, [text])
    waiting = [placed.name for placed in placement.workloads if placed not in ready]
    notes = [*isolation.first_boot_warning(host, context.plan), *irq_advice(context)]
    notes += [f"{name} waits for the reboot: its CPUs are not isolated yet" for name in waiting]
    return [Statement("workloads.applied", f"the placement follows {file.PATH}", [want], notes=notes)]


def irq_advice(context: Context) -> Iterator[str]:
    for placed in context.workloads.ready:
        own = [irq for irq in context.irqs if context.workload_of(irq) is placed] if placed.irq_core else []
        for pattern in placed.workload.irqs:
            if not any(irq.matches([pattern]) for irq in own):
                yield f"{placed.name} has no IRQ that matches {pattern}"
        for irq in own:
            if irqs.is_managed(context, irq):
                yield f"the kernel manages {irq}, so it cannot be moved to {placed.name}"
