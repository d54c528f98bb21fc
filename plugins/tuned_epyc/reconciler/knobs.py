"""A knob is one value on the machine, and a concern states what it wants of its knobs. Apply, the dry run, restore and
verify all work from those statements, so they cannot disagree."""

from typing import Callable, Dict, FrozenSet, Iterable, List, NamedTuple, Optional, Sequence, Tuple, Type, TypeVar

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import FAULTS, NO_WARNINGS, UserError, Warnings, one_line
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, say
from tuned_epyc.owners.snapshot import Snapshot
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.decision import Decision
from tuned_epyc.workloads.model import Placed

Key = Tuple[str, ...]
Item = TypeVar("Item")
Made = TypeVar("Made")

_KINDS: Dict[str, Type["Knob"]] = {}


class Knob:
    """The journal stores a knob's kind, arguments and values as strings, so a later release must not change them."""

    kind = ""
    refusals: Tuple[int, ...] = ()  # The error numbers by which the kernel says that it manages this value itself.
    is_atomic = True  # False if a write takes several steps, so that reading the knob cannot show that all were done.
    # False for what outlasts the plan, such as a file of ours on disk. It is removed by name when the profile is left.
    is_journaled = True

    def __init_subclass__(cls) -> None:
        _KINDS.setdefault(cls.kind, cls)

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments
        self.key: Key = (self.kind, *arguments)

    def __str__(self) -> str:
        return Name(self.arguments[0])

    def read(self, host: Host) -> Optional[str]:
        """Returns None if the file, task or IRQ no longer exists. Any other failure raises."""
        raise NotImplementedError

    def write(self, host: Host, value: str) -> None:
        raise NotImplementedError

    def normalise(self, host: Host, value: str) -> object:
        """Returns the part of a value that must read back as it was written."""
        return value

    @staticmethod
    def prepare(host: Host, wants: Sequence["Want"]) -> None:
        """Does the steps that knobs of this kind must take together, before each is written by itself."""

    def show(self, value: str) -> str:
        return Name(value) if value else say("unset")

    def explain(self, error: Exception) -> str:
        return getattr(error, "strerror", None) or one_line(error)


class _UnknownKnob(Knob):
    """Stands for a journal entry whose kind this release does not have. Its arguments are the entry's whole key."""

    def __str__(self) -> str:
        return " ".join(self.arguments)

    def read(self, host: Host) -> Optional[str]:
        fix = "To undo it, reboot, or run `epyc-tune reset` under that release."
        raise UserError("a later release of tuned-profiles-epyc made this change", fix)


def from_key(key: Key) -> Knob:
    return _KINDS[key[0]](*key[1:]) if key[0] in _KINDS else _UnknownKnob(*key)


class FileKnob(Knob):
    kind = "file"

    def read(self, host: Host) -> Optional[str]:
        return host.read_if_present(self.arguments[0])

    def write(self, host: Host, value: str) -> None:
        host.write(self.arguments[0], value)


class Entry(NamedTuple):
    """What the journal knows of a knob that we have changed."""

    original: str
    written: Optional[str]  # The value read back after our write. While it is None, the knob may hold anything.


class Want(NamedTuple):
    knob: Knob
    actual: str
    complies: bool
    values: Sequence[str]  # What to write if it does not comply. The next value is tried if the kernel has no room.
    warning: str = ""  # What a user should know about this change.
    original: Optional[str] = None  # What to put back, for a value of which only a part is ours.


class Statement(NamedTuple):
    id: str  # The id of the check that verify makes of this statement.
    expected: str
    wants: List[Want]
    unavailable: str = ""  # Why the machine cannot show or do this.
    warnings: Warnings = NO_WARNINGS
    strict: bool = True  # False if a healthy host can differ now and then, so that verify only advises.
    if_refused: str = ""  # What to tell the user in the run in which the kernel refuses a knob.


class Context(NamedTuple):
    host: Host
    plan: Plan
    online: CpuSet
    targets: CpuSet  # Work moves only to these CPUs: the housekeeping CPUs that the running kernel does not isolate.
    seen: Snapshot  # The processes, and the threads that are a workload's or may run on an isolated CPU.
    irqs: List[Irq]
    entries: Dict[Key, Entry]
    kernel_managed: FrozenSet[Key]
    workloads: Decision
    errors: List[Exception]  # What the present concern has failed to read.

    def each(self, make: Callable[[Item], Optional[Made]], items: Iterable[Item]) -> List[Made]:
        """Calls `make` for each item and drops None. A failure goes into `errors`, and does not stop the others."""
        made = []
        for item in items:
            try:
                made.append(make(item))
            except FAULTS as error:
                self.errors.append(error)
        return [result for result in made if result is not None]

    def is_ours(self, knob: Knob, actual: str) -> bool:
        """Whether the knob still holds the value that we wrote."""
        return knob.key in self.entries and self.entries[knob.key].written == actual

    def is_housekeeping(self, mask: CpuSet) -> bool:
        """Only online CPUs count, because the kernel's masks keep bits for CPUs that are offline or absent."""
        return mask & self.online <= self.plan.housekeeping

    def is_placed(self, knob: Knob, actual: str, mask: CpuSet, target: CpuSet) -> bool:
        """A mask that we wrote must equal the target, so that it grows with housekeeping. Others may be narrower."""
        return mask & self.online == target if self.is_ours(knob, actual) else self.is_housekeeping(mask)

    def workload_of(self, irq: Irq) -> Optional[Placed]:
        """The first workload whose `irqs` match the IRQ."""
        return next((placed for placed in self.workloads.ready if irq.matches(placed.workload.irqs)), None)

    @property
    def on_housekeeping(self) -> str:
        return say("on CPUs {}", self.plan.housekeeping)


def files_statement(
    context: Context, check_id: str, expected: str, paths: Sequence[str], value: str, absent: str
) -> Statement:
    """States that each file holds the value. `absent` is the reason to give when there are no files."""
    reader = context._replace(errors=[])
    found = reader.each(lambda path: (path, context.host.read(path)), paths)
    if any(isinstance(error, PermissionError) for error in reader.errors):
        kept = [Want(FileKnob(path), "", True, [value]) for path in paths]  # Without a want, each would be restored.
        return Statement(check_id, expected, kept, why_denied(context.host))
    context.errors.extend(reader.errors)
    wants = [Want(FileKnob(path), actual, actual == value, [value]) for path, actual in found]
    return Statement(check_id, expected, wants, "" if paths else absent)


def why_denied(host: Host) -> str:
    return say("kernel lockdown (Secure Boot) closes debugfs") if host.is_root() else say("only root can read it")
