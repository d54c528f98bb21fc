"""A knob is one value on the machine. A concern states what it wants of its knobs; that statement alone drives
apply, dry run, restore and verify."""

from typing import Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Tuple, Type

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.interrupts import Irq
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.planning.plan import Plan

Key = Tuple[str, ...]

_KINDS: Dict[str, Type["Knob"]] = {}


class Knob:
    """The kind and the arguments are stored in the journal, so neither may ever change."""

    kind = ""
    refusals: Tuple[int, ...] = ()  # The errors by which the kernel says that it manages this value itself.
    is_atomic = True  # False where a write takes several steps, so that reading cannot tell whether it ended.

    def __init_subclass__(cls) -> None:
        _KINDS.setdefault(cls.kind, cls)

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments
        self.key: Key = (self.kind, *arguments)

    def __str__(self) -> str:
        return self.arguments[0]

    def read(self, host: Host) -> Optional[str]:
        """None when the thing is gone."""
        raise NotImplementedError

    def write(self, host: Host, value: str) -> None:
        raise NotImplementedError

    @staticmethod
    def prepare(host: Host, wants: Sequence["Want"]) -> Dict[Key, str]:
        """Does what is cheaper for all of a statement's knobs at once, and gives those that it finished, with their
        values as read back. The others are then written one by one."""
        return {}

    @staticmethod
    def prepare_restore(host: Host, originals: Dict[Key, str]) -> None:
        """Does for all knobs of this kind what must come before any of them is put back."""

    def show(self, value: str) -> str:
        return value or "unset"

    def explain(self, error: OSError) -> str:
        return error.strerror or str(error)


def from_key(key: Key) -> Knob:
    return _KINDS[key[0]](*key[1:])


class FileKnob(Knob):
    kind = "file"

    def read(self, host: Host) -> Optional[str]:
        return host.get(self.arguments[0])

    def write(self, host: Host, value: str) -> None:
        host.write(self.arguments[0], value)


class Want(NamedTuple):
    knob: Knob
    actual: str
    complies: bool
    values: Sequence[str]  # What to write otherwise; the later ones if the first finds no room.
    note: str = ""  # What a user should know about this change.


class Statement(NamedTuple):
    id: str  # Of its check in verify.
    expected: str
    wants: List[Want]
    unavailable: str = ""  # Why the machine cannot show or do this.
    notes: Sequence[str] = ()
    strict: bool = True  # False where a difference is expected now and then, and is only advice.


class Context(NamedTuple):
    host: Host
    plan: Plan
    online: CpuSet
    targets: CpuSet  # Housekeeping CPUs that the running kernel does not isolate: the only ones to move work to.
    processes: List[Task]
    irqs: List[Irq]
    held: Dict[Key, Optional[str]]  # Knobs that we have changed, with what we wrote.
    fixed: FrozenSet[Key]  # Knobs that the kernel would not let us change.

    def is_housekeeping(self, mask: CpuSet) -> bool:
        """Masks keep bits for CPUs that are offline or were never there."""
        return mask & self.online <= self.plan.housekeeping

    @property
    def on_housekeeping(self) -> str:
        return f"on CPUs {cpulist.to_text(self.plan.housekeeping)}"


def files_statement(
    context: Context, check_id: str, expected: str, paths: Sequence[str], value: str, absent: str
) -> Statement:
    """Each of the files holds the value."""
    try:
        found = [(path, context.host.read(path)) for path in paths]
    except PermissionError:
        return Statement(check_id, expected, [], unreadable(context.host))
    wants = [Want(FileKnob(path), actual, actual == value, [value]) for path, actual in found]
    return Statement(check_id, expected, wants, "" if wants else absent)


def unreadable(host: Host) -> str:
    return "kernel lockdown (Secure Boot) closes debugfs" if host.is_root() else "only root can read it"
