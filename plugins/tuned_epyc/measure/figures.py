"""A measurement as a flat list of figures, for judging one against its peers here or on other machines."""

import statistics
from typing import Hashable, Iterator, NamedTuple, Optional, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.measure.result import Measurement, Scope


class Quantity(NamedTuple):
    name: str
    unit: str
    scale: float  # How many of the stored unit make one of the shown unit.
    more_is_better: bool
    floor: float  # A smaller difference, as a share, is never named, however steady the figures are.

    def show(self, value: float) -> str:
        return f"{self.number(value)} {self.unit}"

    def number(self, value: float) -> str:
        return f"{value / self.scale:.{2 if self.unit == 'GHz' else 1}f}"

    def loss(self, value: float, usual: float) -> float:
        """How much worse the value is than the usual value, in the stored unit."""
        return usual - value if self.more_is_better else value - usual


# One missing channel in twelve costs 8 % of the bandwidth.
READ, COPY, TRIAD = (Quantity(f"{kernel} bandwidth", "GB/s", 1e9, True, 0.07) for kernel in ("read", "copy", "triad"))
LATENCY = Quantity("memory latency", "ns", 1, False, 0.1)
CLOCK = Quantity("clock", "GHz", 1e9, True, 0.1)
CORE_TO_CORE = Quantity("core-to-core latency", "ns", 1, False, 0.15)


class Figure(NamedTuple):
    quantity: Quantity
    subject: str  # Such as "CCX 3".
    value: float
    spread: Optional[float]
    shape: Tuple[Hashable, ...] = ()  # The scope, and what else must be equal for two figures to compare.
    cpus: CpuSet = NO_CPUS  # Empty for a figure of the whole machine, which has no peer in it.

    @property
    def what(self) -> str:
        joint = " " if self.subject.startswith(("within", "between")) else " of "
        return self.quantity.name + joint + self.subject

    @property
    def where(self) -> str:
        return f"{self.subject} (CPUs {cpulist.to_text(self.cpus)})"


def of(found: Measurement) -> Iterator[Figure]:
    """From the smallest scope to the largest."""
    results, topology = found.results, found.topology
    for each in results.bandwidth:
        shape = (each.scope, *sorted(filter(None, (len(ccx & each.thread_cpus) for ccx in topology.ccxs))))
        subject, cpus = each.scope.named(each.id), NO_CPUS if each.scope == Scope.MACHINE else each.cpus
        values = {TRIAD: each.triad_bytes_per_s, READ: each.read_bytes_per_s, COPY: each.copy_bytes_per_s}
        yield from (Figure(quantity, subject, value, each.spread, shape, cpus) for quantity, value in values.items())
    yield from _latencies(found)
    for ccx, cpus, hz, spread in results.clocks:
        cores = sum(not core.isdisjoint(cpus) for core in topology.cores)
        yield Figure(CLOCK, Scope.CCX.named(ccx), hz, spread, (Scope.CCX, cores), cpus)
    for subject, ns in zip(("within a CCX", "between CCXs", "between sockets"), results.core_to_core):
        if ns:
            yield Figure(CORE_TO_CORE, subject, ns, None)


def _latencies(found: Measurement) -> Iterator[Figure]:
    topology, entries = found.topology, found.results.latency
    cpus = {node.id: node.cpus for node in topology.nodes}
    local = [each for each in entries if each.from_node == each.to_node]
    for each in local:
        name, own = Scope.NODE.named(each.to_node), cpus.get(each.to_node, NO_CPUS) & found.about.cpus
        yield Figure(LATENCY, name, each.ns, each.spread, (Scope.NODE, len(cpus)), own)
    socket = {cpu: number for number, part in enumerate(topology.sockets) for cpu in part}
    far = [e for e in entries if cpus.get(e.to_node) and socket.get(e.cpu) != socket[min(cpus[e.to_node])]]
    # These two compare even across a change of NPS.
    for subject, part in (("within a node", local), ("between sockets", far)):
        if part:
            spread = statistics.median(each.spread or 0 for each in part)
            yield Figure(LATENCY, subject, statistics.median(each.ns for each in part), spread)
