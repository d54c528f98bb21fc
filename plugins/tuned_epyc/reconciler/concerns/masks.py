"""Kernel files that hold the CPUs on which something may run."""

from tuned_epyc import cpulist
from tuned_epyc.reconciler.knobs import Context, FileKnob, Want


class MaskKnob(FileKnob):
    kind = "mask"

    def show(self, value: str) -> str:
        return f"{value} (CPUs {cpulist.to_text(cpulist.from_mask(value))})"


def mask_want(context: Context, path: str) -> Want:
    actual = context.host.read(path)
    complies = context.is_housekeeping(cpulist.from_mask(actual))
    return Want(MaskKnob(path), actual, complies, [cpulist.to_mask(context.targets)])
