"""With isolation = dynamic, gives each workload's slice a cpuset partition, and batch work the CPUs that are lent."""

import contextlib
import errno
from typing import List, Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import FAULTS, UserError
from tuned_epyc.host import cgroups, systemd
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, safe, say
from tuned_epyc.owners import isolation, loans
from tuned_epyc.reconciler.concerns import pins, slices
from tuned_epyc.reconciler.concerns.slices import SliceKnob
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want
from tuned_epyc.workloads.model import SLICE_PREFIX, Placed


class BatchKnob(SliceKnob):
    """It has a kind of its own, so that `lend` and `reclaim` can leave the system's slices alone."""

    kind = "batch-cpus"


class LoanKnob(Knob):
    """The value is the list of the CPUs that are lent."""

    kind = "loan"
    is_journaled = False  # The journal must never put an earlier loan back.

    def __str__(self) -> str:
        return say("the loan")

    def read(self, host: Host) -> Optional[str]:
        return cpulist.to_text(loans.read(host)) if host.exists(loans.PATH) else None

    def write(self, host: Host, value: str) -> None:
        host.save(loans.PATH, value + "\n")

    def show(self, value: str) -> str:
        return say("CPUs {}", cpulist.parse(value)) if value else say("none")


class PartitionKnob(Knob):
    """The argument is the slice. The value is the kind of partition and its CPUs, or empty for an ordinary slice.

    The value leaves out whether the partition is valid, so that an invalid one is still known as ours.
    """

    kind = "partition"
    is_atomic = False

    def read(self, host: Host) -> Optional[str]:
        found = cgroups.partition(host, str(self))
        return f"{found.kind} {cpulist.to_text(found.cpus)}" if found else ""

    @staticmethod
    def prepare(host: Host, wants: Sequence[Want]) -> None:
        """Dissolves all the partitions before it forms any, since one workload may get the old CPUs of another.
        Masks that are restored in the same step also need their CPUs back first."""
        with pins.kept(host):
            for step in (_dissolve, _set_cpus, _form):
                for want in wants:
                    with contextlib.suppress(*FAULTS):
                        step(host, str(want.knob), want.values[0])

    def write(self, host: Host, value: str) -> None:
        if self.read(host) != value or _fault(host, str(self)):
            with pins.kept(host):
                for step in (_dissolve, _set_cpus, _form):
                    step(host, str(self), value)

    def show(self, value: str) -> str:
        kind, _, cpus = value.partition(" ")
        return say("{} partition of CPUs {}", Name(kind), cpulist.parse(cpus)) if value else say("no partition")


def _dissolve(host: Host, unit: str, _: str) -> None:
    if cgroups.partition(host, unit):
        host.write(cgroups.partition_path(unit), "member")


def _set_cpus(host: Host, unit: str, value: str) -> None:
    """A slice that stops being a partition keeps its CPUs while it has tasks, as a service keeps its affinity."""
    if value:
        systemd.control(host, "start", "--", unit)
        SliceKnob(unit).allow(host, value.split()[1])
    elif not cgroups.is_populated(host, unit):
        SliceKnob(unit).allow(host, "")


def _form(host: Host, unit: str, value: str) -> None:
    if not value:
        return
    kind, cpus = value.split()
    for other in _rivals(host, unit, cpulist.parse(cpus)):
        if other.startswith(SLICE_PREFIX) and not cgroups.partition(host, other):
            _set_cpus(host, other, "")  # A removed workload had these CPUs, and may have stopped since.
    try:
        host.write(cgroups.partition_path(unit), kind)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
        # Before Linux 6.1 the kernel also answers EINVAL where it now marks the partition as invalid.
        lacking = f"this kernel has no {kind} partitions. Use Linux 6.1 or later, or isolation = boot."
        raise OSError(_fault(host, unit, cpulist.parse(cpus)) or lacking) from None
    if _fault(host, unit):  # The write succeeds even if the partition cannot be formed.
        raise OSError(_fault(host, unit))


def _rivals(host: Host, unit: str, cpus: CpuSet) -> List[str]:
    """The kernel allows no partition while another top-level cgroup names one of its CPUs."""
    return [other for other in host.names(cgroups.MOUNT) if other != unit and cgroups.own_cpus(host, other) & cpus]


def _fault(host: Host, unit: str, wanted: CpuSet = NO_CPUS) -> str:
    """Why the partition is not valid, with the fix. Empty if nothing is wrong."""
    found = cgroups.partition(host, unit)
    said = say("the kernel calls the partition {}", safe(found.fault)) if found and found.fault else ""
    rivals = say(" and ").join(map(Name, _rivals(host, unit, found.cpus if found and said else wanted)))
    if rivals:
        fix = say("Restart the services there, or take those CPUs out of its AllowedCPUs=. Then run `epyc-tune apply`.")
        return say("{}{} has some of its CPUs. {}", said and say("{}, since ", said), rivals, fix)
    return said and say("{}. Bring its CPUs online, and run `epyc-tune apply`.", said)


def state(context: Context) -> List[Statement]:
    host, plan = context.host, context.plan
    if not isolation.has_partitions(host, plan):
        return []
    if not slices.is_unified(host):
        raise UserError("isolation = dynamic needs cgroup v2 with the cpuset controller", "Set isolation = boot.")
    workloads = [placed for placed in context.workloads.ready if placed.slice]
    lent = loans.in_force(host, plan, workloads)
    # Batch work leaves a CCX before its partition is formed. A workload that is lent gets no want, so that the
    # restore dissolves its partition before batch work enters.
    found = [_batch(context, lent)]
    wants = [_want(context, placed) for placed in workloads if placed.held.isdisjoint(lent)]
    return found + ([Statement("partitions.state", say("each workload has a valid partition"), wants)] if wants else [])


def _batch(context: Context, lent: CpuSet) -> Statement:
    """CPUs that batch work loses are first struck off the loan, or they would be lent again when a workload stops."""
    cpus, wants = lent or context.plan.housekeeping, []
    for knob, value in ((LoanKnob(), cpulist.to_text(lent)), (BatchKnob(cgroups.BATCH), cpulist.to_text(cpus))):
        actual = knob.read(context.host)
        wants += [] if actual is None else [Want(knob, actual, actual == value, [value])]
    return Statement("partitions.batch", say("batch work on CPUs {}", cpus), wants)


def _want(context: Context, placed: Placed) -> Want:
    knob, fault = PartitionKnob(placed.slice), _fault(context.host, placed.slice)
    actual = knob.read(context.host) or ""
    value = f"{'root' if context.plan.settings.load_balance else 'isolated'} {cpulist.to_text(placed.partition)}"
    return Want(knob, actual, actual == value and not fault, [value], fault)
