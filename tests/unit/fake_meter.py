"""Measurements of made-up machines. The real schedule and session drive a stand-in for the compiled meter."""

import random
import tempfile

from fake_host import FakeHost
from tuned_epyc.cpulist import NO_CPUS
from tuned_epyc.measure import schedule, session
from tuned_epyc.measure.meter import Outcome
from tuned_epyc.measure.result import Circumstances, Measurement
from tuned_epyc.measure.room import Room
from tuned_epyc.measure.schedule import Job, Part
from tuned_epyc.units import TIB

IDLE = "cpu  100 0 100 5000 0 0 0 0 0 0"


class FakeMeter:
    """`slow` maps a job to the CPUs that do it at 0.7 of the speed. `each` may replace a step's outcome."""

    def __init__(self, topology, noise=0.0, seed=1, slow=None, each=lambda step, outcome: outcome):
        self.noise, self.random, self.slow, self.each = noise, random.Random(seed), slow or {}, each
        self.ccx, self.socket = ({c: n for n, s in enumerate(p) for c in s} for p in (topology.ccxs, topology.sockets))
        self.nodes = {node.id: node.cpus for node in topology.nodes}

    def run(self, step):
        first, *others = cpus = [place.cpu for place in step.places]
        speeds = [0.7 if cpu in self.slow.get(step.job, ()) else 1 for cpu in cpus]
        if step.job == Job.BANDWIDTH:
            figures = [sum(speeds) * each for each in (5e9, 4.5e9, 4e9)]
        elif step.job == Job.CLOCK:
            figures = [3.7e9 * speed for speed in speeds]
        elif step.job == Job.PAIRS:
            figures = [
                self._by_distance(first, cpu, self.ccx[cpu] == self.ccx[first], (25, 100, 200)) for cpu in others
            ]
        else:
            home = self.nodes[step.places[0].node]
            figures = [self._by_distance(first, c, c in home, (100, 115, 200)) / s for c, s in zip(cpus, speeds)]
        noisy = [figure * self.random.gauss(1, self.noise) for figure in figures]
        return self.each(step, Outcome(noisy, "avx512" if step.job == Job.BANDWIDTH else None))

    def _by_distance(self, one, other, is_near, times):
        return times[0 if is_near else 1 if self.socket[one] == self.socket[other] else 2]


def plenty(topology):
    return Room({node.id: TIB for node in topology.nodes})


def measured(topology, meter=None, cpus=None, steps=None, host=None, **about):
    cpus = frozenset(cpus or topology.online)
    steps = steps or schedule.make(topology, cpus, list(Part), plenty(topology))
    if host is None:
        host = FakeHost(tempfile.mkdtemp())
        host.put("/proc/stat", IDLE)
    results, matrix = session.run(host, meter or FakeMeter(topology), topology, steps)
    usual = Circumstances(
        "2027-01-01T00:00:00Z", "n1", "R7625", topology.processor.name, "6.12.0", None, False, cpus, NO_CPUS, None
    )
    return Measurement(usual._replace(**about), results, topology, matrix)
