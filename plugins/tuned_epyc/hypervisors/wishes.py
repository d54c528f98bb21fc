"""What an administrator asks for a guest beside its size. Each wish is an option, and a key of --guest."""

import re
from typing import Any, Callable, Dict, FrozenSet, List, Mapping, NamedTuple, Optional

from tuned_epyc import cpulist, units
from tuned_epyc.errors import UserError, located, quoted, suggest
from tuned_epyc.planning import hugepages, values
from tuned_epyc.planning.settings import Sev
from tuned_epyc.words import Word

_COMMENT = "# tuned-epyc:"


class Mode(Word):
    PINNED = "pinned"
    FLOATING = "floating"
    SHARED = "shared"


class Packing(Word):
    SPREAD = "spread"
    DENSE = "dense"


class Cpu(Word):
    KEEP = "keep"
    HOST = "host"


class Wishes(NamedTuple):
    mode: Mode = Mode.PINNED
    threads: Optional[int] = None  # vCPUs on each core; None for as many as the count of vCPUs allows.
    realtime: bool = False
    node: FrozenSet[int] = frozenset()  # The host nodes that the guest may use; empty for any.
    sev: Sev = Sev.OFF
    page_size: Optional[int] = None  # The bytes of a huge page; None for ordinary memory.
    dies: bool = True
    exclusive_l3: bool = False
    packing: Packing = Packing.SPREAD
    cpu: Cpu = Cpu.KEEP  # What a retune does with the guest's CPU model. A new guest has the host's.

    @property
    def is_shared(self) -> bool:
        return self.mode == Mode.SHARED

    @property
    def is_dense(self) -> bool:
        return self.packing == Packing.DENSE

    def allows(self, node: int) -> bool:
        return not self.node or node in self.node


NONE = Wishes()
KEYS = tuple(field.replace("_", "-") for field in Wishes._fields)
SWITCHES = ("realtime", "exclusive-l3")  # These need no value.

# A guest's file keeps these, so that a retune and the audit know them. SEV, the page size and the CPU need no mark,
# because the hypervisor's own settings show them.
_MARKED = tuple(key for key in KEYS if key not in ("sev", "page-size", "cpu"))


def _threads(text: str) -> Optional[int]:
    word = values.choice("1", "2", "auto")(text)
    return None if word == "auto" else int(word)


def _nodes(text: str) -> FrozenSet[int]:
    if text.lower() == "any":
        return frozenset()
    if not re.fullmatch(r"[0-9]{1,4}([-,+][0-9]{1,4})*", text):
        raise UserError(f"{quoted(text)} names no NUMA node", "Write a number, a range such as 0-3, or any.")
    return cpulist.parse(text.replace("+", ","))


def _page_size(text: str) -> Optional[int]:
    size = units.parse_size(text)
    if size not in (4 * units.KIB, *hugepages.SIZES.values()):
        raise UserError(f"there are no pages of {quoted(text)}", "Write 2M or 1G, or 4K for ordinary memory.")
    return size if size in hugepages.SIZES.values() else None


_PARSERS: Dict[str, Callable[[str], Any]] = {
    "mode": values.choice(*Mode),
    "threads": _threads,
    "realtime": values.switch,
    "node": _nodes,
    "sev": values.choice(*Sev),
    "page-size": _page_size,
    "dies": values.switch,
    "exclusive-l3": values.switch,
    "packing": values.choice(*Packing),
    "cpu": values.choice(*Cpu),
}


def parse(given: Mapping[str, str], base: Wishes = NONE) -> Wishes:
    """`given` maps keys to their text, and overrides `base`."""
    for key, text in given.items():
        if key not in _PARSERS:
            raise UserError(f"unknown key {quoted(key)}", suggest(key, KEYS))
        with located(key):
            base = base._replace(**{key.replace("-", "_"): _PARSERS[key](text.strip())})
    return base


def marks(wishes: Wishes) -> Dict[str, str]:
    """The wishes that a guest's file must keep, as `parse` reads them."""
    if wishes.realtime and wishes.threads == 1:  # Real time implies one thread, and a mark would outlast it.
        wishes = wishes._replace(threads=None)
    changed = ((key, value) for key, value, usual in zip(KEYS, wishes, NONE) if key in _MARKED and value != usual)
    return {key: _text(value) for key, value in changed}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return cpulist.to_text(value) if isinstance(value, frozenset) else str(value)


def as_comment(wishes: Wishes) -> List[str]:
    """The line that keeps the marks in a file of Proxmox or Xen, if there are any."""
    words = [f"{key}={text}" for key, text in marks(wishes).items()]
    return [" ".join([_COMMENT, *words])] if words else []


def is_comment(line: str) -> bool:
    return line.startswith(_COMMENT)


def from_comment(lines: List[str]) -> Wishes:
    words = [word for line in lines if is_comment(line) for word in line[len(_COMMENT) :].split()]
    return parse({key: text for key, _, text in (word.partition("=") for word in words)})
