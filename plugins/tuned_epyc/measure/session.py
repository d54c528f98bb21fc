"""Goes through a schedule, and reduces each step's passes to one figure and its spread."""

import os
import statistics
from itertools import takewhile
from typing import Dict, List, Optional, Sequence, Tuple

from tuned_epyc.errors import Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.measure import groups
from tuned_epyc.measure.meter import Meter, Outcome
from tuned_epyc.measure.result import Bandwidth, Clock, Latency, Matrix, Medians, Results, Scope
from tuned_epyc.measure.schedule import PASSES, Job, Schedule, Step
from tuned_epyc.render.progress import Progress

Passes = List[List[float]]  # The figures of each pass of a step.

_STEADY_SPREAD = 0.1
# Other programs may use this many CPUs, and this share of our own time on top, which allows for the kernel's rounding.
_IDLE_CPUS, _ROUNDING = 0.25, 0.05


def run(host: Host, meter: Meter, topology: Topology, schedule: Schedule) -> Tuple[Results, Optional[Matrix]]:
    before = _cpu_seconds(host)
    with Progress(max(round(schedule.seconds), 1) * 10**9) as progress:
        outcomes = _go_through(host, meter, schedule, progress)
    elapsed, own, everyone = (now - then for now, then in zip(_cpu_seconds(host), before))
    everything = [outcome for each in outcomes.values() for outcome in each]
    done = {step: [outcome.figures for outcome in each if outcome.figures] for step, each in outcomes.items()}
    by_job = {job: {step: passes for step, passes in done.items() if step.job == job and passes} for job in Job}
    bandwidth = sorted(_bandwidth(by_job[Job.BANDWIDTH]), key=lambda each: list(Scope).index(each.scope))
    latency, clocks = _latency(topology, by_job[Job.LATENCY]), _clocks(by_job[Job.CLOCK])
    matrix = _matrix([(step, passes) for step, passes in done.items() if step.job == Job.PAIRS])
    spreads = ([each.spread or 0 for each in part] for part in (bandwidth, latency, clocks) if part)
    is_busy = everyone - own > _IDLE_CPUS * max(elapsed, 1) + _ROUNDING * own
    return Results(
        vectors=next((outcome.vectors for outcome in everything if outcome.vectors), None),
        bandwidth=bandwidth,
        latency=latency,
        clocks=clocks,
        core_to_core=groups.medians(matrix, topology.ccxs, topology.sockets) if matrix else Medians(),
        skipped=Warnings(schedule.skipped, (outcome.skipped for outcome in everything if outcome.skipped)),
        faults=Warnings(outcome.fault for outcome in everything if outcome.fault),
        steady=not is_busy and all(statistics.median(part) <= _STEADY_SPREAD for part in spreads),
        interrupted=progress.is_stopped,
    ), matrix


def _go_through(host: Host, meter: Meter, schedule: Schedule, progress: Progress) -> Dict[Step, List[Outcome]]:
    outcomes: Dict[Step, List[Outcome]] = {step: [] for step in schedule.steps}
    seconds = 0.0
    for number in range(schedule.passes):
        if number:
            host.sleep(schedule.pause)
            seconds += schedule.pause
        for step in schedule.steps:
            progress.show(seconds)
            outcome = None if progress.is_stopped else meter.run(step)
            # Ctrl-C reaches the meter too, and that is no fault.
            if outcome is None or (progress.is_stopped and not outcome.figures):
                return outcomes
            outcomes[step].append(outcome)
            if outcome.is_stuck:
                return outcomes
            seconds += step.expected_seconds
    return outcomes


def _cpu_seconds(host: Host) -> Tuple[float, float, float]:
    """The time, the CPU time of the meter and ourselves, and that of the machine, with what a hypervisor has taken."""
    user, nice, system, _, _, irq, softirq, stolen = map(int, host.read("/proc/stat").split()[1:9])
    return host.clock(), sum(os.times()[:4]), (user + nice + system + irq + softirq + stolen) / os.sysconf("SC_CLK_TCK")


def _settled(values: Sequence[float]) -> Tuple[float, Optional[float]]:
    middle = statistics.median(values)
    return middle, round((max(values) - min(values)) / middle, 4) if len(values) >= PASSES else None


def _bandwidth(done: Dict[Step, Passes]) -> List[Bandwidth]:
    found = []
    for step, passes in done.items():
        (read, copy, triad), spreads = zip(*map(_settled, zip(*passes)))
        cpus, nodes, sizes = zip(*step.places)
        used = frozenset(cpus), sorted(set(nodes)), sum(sizes)
        spread = max(spreads) if len(passes) >= PASSES else None
        found += [Bandwidth(*target, *used, round(read), round(copy), round(triad), spread) for target in step.targets]
    return found


def _latency(topology: Topology, done: Dict[Step, Passes]) -> List[Latency]:
    node_of = {cpu: node.id for node in topology.nodes for cpu in node.cpus}
    found = [
        Latency(place.cpu, node_of[place.cpu], step.places[0].node, round(ns, 1), spread)
        for step, passes in done.items()
        for place, (ns, spread) in zip(step.places, map(_settled, zip(*passes)))
    ]
    return sorted(found, key=lambda each: (each.cpu, each.to_node))


def _clocks(done: Dict[Step, Passes]) -> List[Clock]:
    found = []
    for step, passes in done.items():
        hz, spread = _settled([statistics.median(cores) for cores in passes])
        found.append(Clock(step.targets[0].id or 0, step.targets[0].cpus, round(hz), spread))
    return found


def _matrix(rows: List[Tuple[Step, Passes]]) -> Optional[Matrix]:
    rows = list(takewhile(lambda row: row[1], rows))
    if not rows:
        return None
    last, *earlier = (place.cpu for place in rows[-1][0].places)
    cpus, triangle = [*earlier, last], [passes for _, passes in rows]
    maps = {groups.find(Matrix(cpus, [[], *one_pass])) for one_pass in zip(*triangle)}
    ns = [[round(statistics.median(times), 1) for times in zip(*passes)] for passes in triangle]
    return Matrix(cpus, [[], *ns], moved=len(maps) > 1)
