"""Measures this machine: chooses the CPUs, refuses beside running work, and notes the circumstances."""

import os
import sys
import time
from typing import Optional, Sequence

from tuned_epyc import cpulist
from tuned_epyc.bridge import active_profile, published
from tuned_epyc.cpulist import NO_CPUS, CpuSet, to_text
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host import scope
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Topology, within
from tuned_epyc.measure import occupants, room, schedule, session
from tuned_epyc.measure.meter import Meter
from tuned_epyc.measure.result import Circumstances, Measurement
from tuned_epyc.measure.schedule import Part, Schedule
from tuned_epyc.message import listed
from tuned_epyc.owners import isolation
from tuned_epyc.planning.plan import Plan
from tuned_epyc.render.terminal import printable
from tuned_epyc.verify.firmware import dmi, processor
from tuned_epyc.verify.firmware.rule import Unseen

_MOST_NAMED = 5
_OUT_OF_REACH = "they are outside this cpuset, or in a workload's partition"


class Machine:
    """Making one may start this command again in a scope of its own, so print nothing before that."""

    def __init__(self, host: Host, asked: Optional[CpuSet], force: bool) -> None:
        self._host, self._plan = host, published.read_plan(host)
        self._topology = _with_ccx_map(host.topology(), self._plan)._replace(devices=(), complaints=())
        self._meter = Meter(host, len(self._topology.nodes) > 1)
        online, here = self._topology.online, scope.cpuset(host)
        self._cpus = here.reachable & online if asked is None else scope.online(host, asked)
        self._left_out = online - self._cpus if asked is None else NO_CPUS
        beside = occupants.find(host, self._plan)
        if beside and not force:
            problem = f"measuring saturates the memory, and would slow {printable(listed(beside, _MOST_NAMED))}"
            raise UserError(problem, "Stop that work first, or add --force.")
        # We keep to the system's CPUs, since the scheduler would leave us on an isolated CPU beside a busy thread.
        ours = here.cpus & online - isolation.now(host) or here.cpus & online
        scope.enter(host, self._cpus | ours)
        host.set_affinity(0, ours & host.affinity(0) or ours)

    def measure(self, parts: Sequence[Part]) -> Measurement:
        steps = schedule.make(self._topology, self._cpus, parts, room.read(self._host, self._topology))
        unreached = f"Skipped CPUs {to_text(self._left_out)}: {_OUT_OF_REACH}." if self._left_out else None
        found = self._run(steps._replace(skipped=Warnings(unreached, steps.skipped)))
        results = found.results
        if not (results.bandwidth or results.latency or results.clocks or results.faults or results.interrupted):
            raise UserError(f"nothing could be measured. {' '.join(results.skipped)}", "Mend that, and run it again.")
        return found

    def watch_pairs(self) -> Measurement:
        if self._left_out:
            problem = f"a ccx_map must hold CPUs {to_text(self._left_out)} too, but {_OUT_OF_REACH}"
            raise UserError(problem, "Run it outside this job or container, and with no workload's partition.")
        return self._run(schedule.for_map(self._topology))

    def _run(self, steps: Schedule) -> Measurement:
        about = self._circumstances()
        if steps.steps:
            print(f"Measuring CPUs {to_text(self._cpus)} for about {max(steps.seconds, 1):.0f} s.", file=sys.stderr)
        results, matrix = session.run(self._host, self._meter, self._topology, steps)
        return Measurement(about, results, self._topology, matrix)

    def _circumstances(self) -> Circumstances:
        host, plan = self._host, self._plan
        is_apart = plan and plan.settings.boost_limit.housekeeping != plan.settings.boost_limit.isolated
        return Circumstances(
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            hostname=os.uname().nodename,
            product=host.get("/sys/class/dmi/id/product_name") or "",
            processor=self._topology.processor.name,
            kernel=os.uname().release,
            profile=" ".join(active_profile.names(host)) or None,
            virtual=processor.has_feature(host, processor.HYPERVISOR),
            cpus=self._cpus,
            housekeeping_apart=plan.housekeeping if plan and is_apart else NO_CPUS,
            peak_bytes_per_s=_peak(host, self._topology),
        )


def _with_ccx_map(topology: Topology, plan: Optional[Plan]) -> Topology:
    """Unlike the plan's topology, this keeps the size of the L3, which the arrays must exceed."""
    mapped = plan.settings.ccx_map if plan else ()
    is_whole = topology.online <= cpulist.union(mapped)
    return topology._replace(ccxs=within(mapped, topology.online)) if is_whole else topology


def _peak(host: Host, topology: Topology) -> Optional[int]:
    try:
        return dmi.peak(dmi.slots(host), topology) or None
    except Unseen:
        return None
