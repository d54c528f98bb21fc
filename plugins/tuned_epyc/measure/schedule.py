"""What to measure, where, and for how long. This is a pure function of the machine."""

from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import units
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import Warnings
from tuned_epyc.machine.model import Node, Topology
from tuned_epyc.measure.result import Scope
from tuned_epyc.measure.room import Room
from tuned_epyc.units import MIB
from tuned_epyc.words import Word

# Each pass goes through all steps, so that a short disturbance spoils only one of a step's figures.
PASSES = 3
# A hypervisor may move vCPUs every few seconds, so a map of the CCXs must hold for this long.
WATCH_SECONDS = 20
ANY_NODE = -1

_MOST_WATCH_PASSES = 40
# STREAM's rule gives each of the three arrays four times the L3.
_ARRAYS, _TIMES_L3 = 3, 4
_USUAL_L3 = 32 * MIB
# A cloud guest may report one L3 where it has many. So no thread assumes less of the L3 than this usual share.
_L3_PER_CORE = 4 * MIB


class Part(Word):
    BANDWIDTH = "bandwidth"
    LATENCY = "latency"
    CORES = "cores"


class Job(Word):
    BANDWIDTH = "bandwidth"
    LATENCY = "latency"
    PAIRS = "pairs"
    CLOCK = "clock"


class _Timing(NamedTuple):
    """In seconds. The figures of a pass share the budget, within the limits. The overheads are estimates."""

    budget: float
    least: float
    most: float
    per_figure: float
    per_step: float


_TIMINGS = {
    Job.BANDWIDTH: _Timing(6, 0.05, 0.3, 0.02, 0.06),
    Job.LATENCY: _Timing(1.3, 0.005, 0.04, 0.003, 0.1),
    Job.PAIRS: _Timing(2, 0.0001, 0.01, 0.00015, 0.003),
    Job.CLOCK: _Timing(1.2, 0.05, 0.2, 0, 0.003),
}


class Place(NamedTuple):
    cpu: int
    node: int = ANY_NODE
    bytes: int = 0


class Target(NamedTuple):
    scope: Scope
    id: Optional[int]
    cpus: CpuSet


class Step(NamedTuple):
    """One run of the meter."""

    job: Job
    places: Tuple[Place, ...]
    targets: Tuple[Target, ...] = ()  # What the figures describe. Scopes with the same CPUs share a step.
    seconds: float = 0  # For each figure.

    @property
    def figures(self) -> int:
        """How many figures the meter times one after the other."""
        return {Job.BANDWIDTH: 3, Job.LATENCY: len(self.places), Job.PAIRS: len(self.places) - 1}.get(self.job, 1)

    @property
    def expected_seconds(self) -> float:
        timing = _TIMINGS[self.job]
        return timing.per_step + self.figures * (self.seconds + timing.per_figure)

    @property
    def name(self) -> str:
        if self.job == Job.PAIRS:
            return f"the core-to-core latency of CPU {self.places[0].cpu}"
        names = ", ".join(target.scope.named(target.id) for target in self.targets)
        return f"the {'memory latency' if self.job == Job.LATENCY else self.job} of {names}"


class Schedule(NamedTuple):
    steps: List[Step]
    skipped: Warnings
    passes: int = PASSES
    pause: float = 0  # Seconds between passes.

    @property
    def seconds(self) -> float:
        return self.passes * sum(step.expected_seconds for step in self.steps) + (self.passes - 1) * self.pause


def make(topology: Topology, cpus: CpuSet, parts: Sequence[Part], room: Room) -> Schedule:
    steps = list(_bandwidth(topology, cpus)) if Part.BANDWIDTH in parts else []
    steps += _latency(topology, cpus) if Part.LATENCY in parts else []
    steps += [*_pairs(topology, cpus), *_clocks(topology, cpus)] if Part.CORES in parts else []
    reasons = [_lacking(step, room) for step in steps]
    skipped = Warnings(f"Skipped {step.name}: {reason}" for step, reason in zip(steps, reasons) if reason)
    return Schedule(_timed([step for step, reason in zip(steps, reasons) if not reason]), skipped)


def for_map(topology: Topology) -> Schedule:
    """Repeats only the pairs, and sleeps between the passes, since a vCPU is most often moved when it wakes."""
    once = Schedule(_timed(list(_pairs(topology, topology.online))), Warnings(), passes=1)
    passes = min(max(int(WATCH_SECONDS / 2 / once.seconds), PASSES), _MOST_WATCH_PASSES) if once.steps else 1
    return once._replace(passes=passes, pause=max(WATCH_SECONDS - passes * once.seconds, 1) / max(passes - 1, 1))


def threads(topology: Topology, cpus: CpuSet) -> List[int]:
    """One CPU of each core. A second thread adds no bandwidth."""
    return [min(core) for core in topology.cores_in(cpus)]


def _timed(steps: List[Step]) -> List[Step]:
    figures: Dict[Job, int] = Counter()
    for step in steps:
        figures[step.job] += step.figures
    times = {job: min(max(t.budget / max(figures[job], 1), t.least), t.most) for job, t in _TIMINGS.items()}
    return [step._replace(seconds=times[step.job]) for step in steps]


def _targets(topology: Topology, cpus: CpuSet) -> Iterator[Target]:
    yield from (Target(Scope.CCX, number, ccx & cpus) for number, ccx in enumerate(topology.ccxs))
    yield from (Target(Scope.NODE, node.id, node.cpus & cpus) for node in topology.nodes)
    yield from (Target(Scope.SOCKET, number, socket & cpus) for number, socket in enumerate(topology.sockets))
    yield Target(Scope.MACHINE, None, cpus)


def _bandwidth(topology: Topology, cpus: CpuSet) -> Iterator[Step]:
    homes = {cpu: _nearest_memory(topology, node) for node in topology.nodes_of(cpus) for cpu in node.cpus}
    by_cpus: Dict[CpuSet, List[Target]] = {}
    for target in _targets(topology, cpus):
        by_cpus.setdefault(target.cpus, []).append(target)
    for own, targets in by_cpus.items():
        places = []
        for ccx in (threads(topology, part) for part in topology.ccxs_in(own)):
            share = max((topology.l3_bytes or _USUAL_L3) // len(ccx), _L3_PER_CORE)
            places += [Place(cpu, homes[cpu], _ARRAYS * _TIMES_L3 * share) for cpu in ccx]
        if places:
            yield Step(Job.BANDWIDTH, tuple(places), tuple(targets))


def _with_memory(topology: Topology) -> Dict[int, Node]:
    return {node.id: node for node in topology.nodes if node.id is not None and node.memory != 0}


def _nearest_memory(topology: Topology, node: Node) -> int:
    nodes = _with_memory(topology)
    return min(nodes, key=lambda number: topology.distance(node, nodes[number]))


def _latency(topology: Topology, cpus: CpuSet) -> Iterator[Step]:
    """A node's last core reads for it, since its first core often has the interrupts."""
    readers = [threads(topology, node.cpus & cpus)[-1] for node in topology.nodes_of(cpus)]
    size = _TIMES_L3 * max(topology.l3_bytes or 0, _USUAL_L3)
    for number, node in _with_memory(topology).items():
        first, *others = sorted(readers, key=lambda cpu: cpu not in node.cpus)
        places = (Place(first, number, size), *map(Place, others))
        yield Step(Job.LATENCY, places, (Target(Scope.NODE, number, node.cpus),))


def _pairs(topology: Topology, cpus: CpuSet) -> Iterator[Step]:
    """Each step is a row of the lower triangle, so a run that is stopped has a whole matrix of fewer cores."""
    cores = threads(topology, cpus)
    return (Step(Job.PAIRS, tuple(map(Place, [cpu, *cores[:row]]))) for row, cpu in enumerate(cores) if row)


def _clocks(topology: Topology, cpus: CpuSet) -> Iterator[Step]:
    ccxs = (target for target in _targets(topology, cpus) if target.scope == Scope.CCX and target.cpus)
    return (Step(Job.CLOCK, tuple(map(Place, threads(topology, ccx.cpus))), (ccx,)) for ccx in ccxs)


def _lacking(step: Step, room: Room) -> str:
    """Why there is no room for the step, or an empty string."""
    # A quota would freeze the threads while they are timed. The other jobs time stretches too short for that to show.
    if step.job == Job.BANDWIDTH and room.quota is not None and len(step.places) > room.quota:
        return f"it needs {units.count(len(step.places), 'busy CPU')}, and the cgroup's CPU quota is {room.quota:g}."
    needs: Dict[int, int] = Counter()
    for place in (place for place in step.places if place.bytes):
        needs[place.node] += place.bytes
    for node, size in needs.items():
        if node not in room.nodes:
            return f"this cpuset does not allow the memory of node {node}."
        if size > room.nodes[node]:
            return _too_much(size, room.nodes[node], f"node {node} has available")
    total = sum(needs.values())
    if room.cgroup is not None and total > room.cgroup:
        return _too_much(total, room.cgroup, "the cgroup's limit leaves")
    return ""


def _too_much(size: int, half: int, source: str) -> str:
    return f"it needs {units.human_size(size)}, and {units.human_size(half)} is half of what {source}."
