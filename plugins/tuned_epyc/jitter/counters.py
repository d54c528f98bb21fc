"""Parses the per-CPU counts in /proc/interrupts and /proc/softirqs, and finds how much they rose."""

from typing import Dict, List, Mapping, NamedTuple, Tuple

from tuned_epyc.host.system import Host

_WRAP = 1 << 32
# A TLB shootdown is counted under CAL too, and a machine check poll runs from the timer, under LOC.
COUNTED_TWICE = ("TLB", "MCP")


class Counters(NamedTuple):
    columns: Dict[int, int]  # From CPU number to column. An offline CPU has no column.
    # A large machine has a million counts, so they stay text until a CPU's are needed.
    rows: Dict[str, List[str]]
    descriptions: Dict[str, str]

    def on(self, cpu: int) -> Dict[str, int]:
        return {label: int(counts[self.columns[cpu]]) for label, counts in self.rows.items()}


def read(host: Host) -> Tuple[Counters, Counters]:
    """The interrupts and the softirqs. Both files are read before either is parsed, so that they show one moment."""
    irqs, softirqs = host.read("/proc/interrupts"), host.read("/proc/softirqs")
    return parse(irqs), parse(softirqs)


def parse(text: str) -> Counters:
    header, *lines = text.strip().splitlines() or [""]
    columns = {int(name[len("CPU") :]): column for column, name in enumerate(header.split())}
    rows, descriptions = {}, {}
    for line in lines:
        label, _, rest = line.partition(":")
        words = rest.split()
        counts = words[: len(columns)]
        # ERR and MIS have one count for the whole machine.
        if len(counts) == len(columns) and "".join(counts).isdigit():
            rows[label.strip()], descriptions[label.strip()] = counts, " ".join(words[len(columns) :])
    return Counters(columns, rows, descriptions)


def risen(before: Counters, after: Counters, cpu: int) -> Dict[str, int]:
    """How much each row's count rose on the CPU. Leaves out the rows that did not change."""
    rises, counts_before = {}, before.on(cpu)
    for label, now in after.on(cpu).items():
        earlier = counts_before.get(label, 0)
        # A count wraps at 32 bits, and starts anew when its driver is reloaded.
        rise = (now - earlier) % _WRAP
        rises[label] = rise if now >= earlier or rise < _WRAP // 2 else now
    return {label: rise for label, rise in rises.items() if rise}


def total(rises: Mapping[str, int]) -> int:
    """The number of interrupts, each counted once. The kernel counts a PMI under NMI too."""
    once = sum(rise for label, rise in rises.items() if label not in COUNTED_TWICE)
    return once - min(rises.get("PMI", 0), rises.get("NMI", 0))
