"""Kernel files that hold, as a hexadecimal mask, the CPUs on which something may run."""

from tuned_epyc import cpulist
from tuned_epyc.host.system import Host
from tuned_epyc.message import safe, say
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want


class MaskKnob(FileKnob):
    kind = "mask"

    def normalise(self, host: Host, value: str) -> object:
        return cpulist.from_mask(value) & host.cpus("online")

    def show(self, value: str) -> str:
        return say("{} (CPUs {})", safe(value), cpulist.from_mask(value))


def mask_statement(context: Context, check_id: str, what: str, path: str) -> Statement:
    expected, knob = say("{} {}", what, context.on_housekeeping), MaskKnob(path)
    actual = knob.read(context.host)
    if actual is None:
        return Statement(check_id, expected, [], say("the kernel has no {}", safe(path)))
    complies = context.is_placed(knob, actual, cpulist.from_mask(actual), context.targets)
    return Statement(check_id, expected, [Want(knob, actual, complies, [cpulist.to_mask(context.targets)])])
