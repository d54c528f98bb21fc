"""Records the workloads' placement, so that it stays."""

from typing import Iterator, List, Optional

from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, safe, say
from tuned_epyc.owners import isolation
from tuned_epyc.reconciler.concerns import irqs
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads import file, record


class RecordKnob(Knob):
    """The value is the record's text, or empty if there is no record."""

    kind = "workloads"
    is_journaled = False

    def __str__(self) -> str:
        return say("workloads")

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
            return say("a damaged record")
        return say(", ").join(say("{} on CPUs {}", Name(each.name), each.cpus) for each in workloads) or say("none")


def state(context: Context) -> List[Statement]:
    host, (placement, _, ready) = context.host, context.workloads
    if not placement.workloads and not host.exists(record.PATH):
        return []
    knob, text = RecordKnob(), record.to_text(placement.workloads)
    actual = knob.read(host) or ""
    want = Want(knob, actual, bool(text) and actual == text, [text])
    waiting = [Name(placed.name) for placed in placement.workloads if placed not in ready]
    late = (say("{} waits for the reboot: its CPUs are not isolated yet", name) for name in waiting)
    warnings = Warnings(isolation.first_boot_warning(host, context.plan), irq_advice(context), late)
    return [Statement("workloads.applied", say("the placement follows {}", safe(file.PATH)), [want], warnings=warnings)]


def irq_advice(context: Context) -> Iterator[str]:
    for placed in context.workloads.ready:
        own = [irq for irq in context.irqs if context.workload_of(irq) is placed] if placed.irq_core else []
        for pattern in placed.workload.irqs:
            if not any(irq.matches([pattern]) for irq in own):
                yield say("{} has no IRQ that matches {}", Name(placed.name), Name(pattern))
        for irq in own:
            if irqs.is_managed(context, irq):
                yield say("the kernel manages {}, so it cannot be moved to {}", irq, Name(placed.name))
