"""What one file says of its machine, as a flat list that compares across the kinds of file."""

from typing import FrozenSet, Hashable, List, NamedTuple, Optional, Tuple, Union

from tuned_epyc.measure.figures import Quantity
from tuned_epyc.units import GIB
from tuned_epyc.words import Word

# Memory varies a little with the firmware and the kernel. One DIMM in 24 is 4 %.
MEMORY = Quantity("memory", "GiB", GIB, True, 0.03)


class Kind(Word):
    PROCESSOR = "processor"
    SMT = "smt"
    NPS = "nps"
    MEMORY = "memory"
    DIMMS = "dimms"
    DEVICE = "device"
    LINK = "link"
    BIOS = "bios"
    BIOS_SETTING = "bios_setting"
    MICROCODE = "microcode"
    KERNEL = "kernel"
    ARGUMENT = "argument"
    PROFILE = "profile"
    SETTING = "setting"
    CHECK = "check"
    MEASUREMENT = "measurement"
    BANDWIDTH = "bandwidth"
    LATENCY = "latency"
    CLOCK = "clock"


# A file that lists one of these kinds lists it whole. So a fact that the file lacks has this value, and is not unknown.
ABSENT = {Kind.DEVICE: "absent", Kind.ARGUMENT: "absent", Kind.CHECK: "no fault"}

Value = Union[str, float]


class Topic(NamedTuple):
    kind: Kind
    what: str
    shape: Hashable = None  # Under NPS1 and NPS4, for example, "node 0" is not the same thing.
    quantity: Optional[Quantity] = None  # None for a fact that is text.

    def show(self, value: Value) -> str:
        return self.quantity.show(float(value)) if self.quantity else str(value)


class Fact(NamedTuple):
    topic: Topic
    value: Value
    spread: float = 0


class Machine(NamedTuple):
    processor: str
    product: str
    facts: List[Fact]
    whole_kinds: FrozenSet[Kind] = frozenset()  # The kinds in ABSENT that the file lists.
    is_steady: bool = True
    faults: Tuple[str, ...] = ()  # The steps of its measurement that failed.
    is_bios: bool = False  # It comes from a BIOS dump.

    @property
    def model(self) -> str:
        if self.is_bios:
            return f"BIOS of {self.product}"
        return " in ".join(filter(None, [self.processor or "Unnamed processor", self.product]))


def text(kind: Kind, what: str, value: object, shape: Hashable = None) -> List[Fact]:
    """No fact, if the value is None or empty."""
    return [] if value in (None, "") else [Fact(Topic(kind, what, shape), str(value))]
