"""Records the workloads' placement, so that it stays."""

from typing import Iterator, List, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.owners import table, this_host
from tuned_epyc.reconciler.concerns import irqs
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads import file, record
from tuned_epyc.workloads.model import Placed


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
    decision = context.workloads
    statement = recording(context.host, decision.placement.workloads)
    if not statement.wants[0].actual and not decision.placement.workloads:
        return []
    waiting = [placed.name for placed in decision.placement.workloads if placed not in decision.ready]
    notes = [*decision.placement.warnings, *this_host.first_boot_warning(context.host, context.plan)]
    notes += [f"{name} waits for the reboot: its CPUs are not isolated yet" for name in waiting]
    notes += irq_advice(context)
    notes += [] if statement.wants[0].complies else _occupants(context)
    return [statement._replace(notes=notes)]


def recording(host: Host, workloads: Sequence[Placed]) -> Statement:
    knob, text = RecordKnob(), record.to_text(workloads)
    actual = knob.read(host) or ""
    is_right = actual == text and (bool(text) or not host.exists(record.PATH))
    return Statement("workloads.applied", f"the placement follows {file.PATH}", [Want(knob, actual, is_right, [text])])


def irq_advice(context: Context) -> Iterator[str]:
    for placed in context.workloads.ready:
        own = [irq for irq in context.irqs if context.workload_of(irq) is placed] if placed.irq_core else []
        for pattern in placed.workload.irqs:
            if not any(irq.matches([pattern]) for irq in own):
                yield f"{placed.name} has no IRQ that matches {pattern}"
        for irq in own:
            if irqs.is_managed(context, irq):
                yield f"the kernel manages {irq}, so it cannot be moved to {placed.name}"


def _occupants(context: Context) -> Iterator[str]:
    """We move no task that is already on a workload's new cores, so the user must hear of it."""
    workloads = context.workloads.placement.workloads
    others = [owner for owner in table.live(context.host, context.plan, workloads) if owner.kind != table.WORKLOAD]
    for placed in workloads:
        if table.held(others) & placed.occupied:
            yield f"the cores of {placed.name} are in use by {table.holding(others, placed.occupied)}"
