"""The loop of epyc-record.service.

Turning tracing on or off interrupts every CPU. So the trace belongs to epyc-tracing.service, and outlasts this process.
"""

import contextlib
import math
import os
from collections import deque
from typing import Callable, Deque, Dict, Iterator, List, Optional

from tuned_epyc.bridge import published
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock, facts
from tuned_epyc.jitter.blame import instance
from tuned_epyc.jitter.blame.attribution import Interruption, MeasuredTasks
from tuned_epyc.jitter.blame.feed import STEP_S, Feed
from tuned_epyc.jitter.blame.instance import Instance
from tuned_epyc.jitter.clock import SECOND
from tuned_epyc.jitter.recorder import store
from tuned_epyc.jitter.recorder.store import Setup, Store, Stretch
from tuned_epyc.jitter.recorder.storms import Storms
from tuned_epyc.jitter.residents import Residents
from tuned_epyc.owners import loans
from tuned_epyc.reconciler import journal
from tuned_epyc.workloads import record

TRACE = instance.INSTANCES + "/epyc-record"
_SAVE_NS, _SEARCH_NS, _PRUNE_NS = SECOND // 3, 10 * SECOND, 60 * SECOND
_CLOCK_STEP_NS = SECOND // 100  # NTP slews the clock by far less than this from one look to the next.
_STEADY_NS = 3600 * SECOND  # A clock that has just been set may be wrong, and must not make the whole record old.
_CALM_NS = 10 * SECOND  # Losses that follow one another within this time are one gap, so that the stretches stay few.


class _Stretch:
    """A stretch that is not yet saved in full. Its times are those of the raw clock."""

    def __init__(self, setup: Setup, first_ns: int, lost: int) -> None:
        self.setup, self.lost, self.id = setup, lost, 0
        self.first_ns, self.last_ns = first_ns, math.inf


class Recorder:
    def __init__(self, host: Host, trace: Instance, saved: Store, days: float) -> None:
        self._host, self._trace, self._store, self._age_ns = host, trace, saved, round(days * 86400 * SECOND)
        self._residents = Residents(host, host.cpus("nohz_full"), host.cpus("nohz_full"))
        self._feed = Feed(host, trace, MeasuredTasks(self._residents, self._residents.includes), self._take)
        self._storms, self._offsets = Storms(), deque([clock.offset()], 64)
        self._stretches: Deque[_Stretch] = deque()
        self._stamps: List[int] = []
        self._done_ns: Dict[int, int] = {}  # By period: when its chore was last done.
        self._missed, self._lost_ns, self._stepped_ns = 0, -_CALM_NS, clock.now()
        self._follow()

    def step(self) -> bool:
        """Returns whether more is waiting."""
        self._watch_clock()
        emptied_ns, is_behind = self._feed.emptied_ns, self._feed.read()
        missed, self._missed = self._missed, self._feed.lost + self._feed.unparsed
        if missed != self._missed:
            delay_ns = _CALM_NS if clock.now() - self._lost_ns < _CALM_NS else 0
            self._turn(self._stretches[-1].setup, emptied_ns, self._missed - missed, delay_ns)
            self._lost_ns = clock.now()
        if self._is_due(_SAVE_NS):
            if not self._trace.is_recording:
                raise UserError(f"something has turned {TRACE} off", "A restart of the recorder turns it on again.")
            self._save(self._feed.told_until_ns)
            self._follow()
        if self._is_due(_SEARCH_NS):
            self._residents.search()
        return is_behind

    def finish(self) -> None:
        self._feed.flush()
        self._save(self._feed.emptied_ns)

    def _is_due(self, period_ns: int) -> bool:
        if period_ns in self._done_ns and clock.now() - self._done_ns[period_ns] < period_ns:
            return False
        self._done_ns[period_ns] = clock.now()
        return True

    def _watch_clock(self) -> None:
        """The times that a step of the clock skips must not count as recorded."""
        (before_ns, before), now = self._offsets[-1], clock.offset()
        self._offsets.append(now)
        if abs(now[1] - before) > _CLOCK_STEP_NS:
            self._turn(self._stretches[-1].setup, before_ns)
            self._stepped_ns = before_ns

    def _time_of_day(self, raw_ns: int) -> int:
        earlier = (offset for since_ns, offset in reversed(self._offsets) if since_ns <= raw_ns)
        return raw_ns + next(earlier, self._offsets[0][1])

    def _follow(self) -> None:
        """Goes by the kernel and the recorded placement, which both stay while TuneD restarts."""
        host = self._host
        stamps = [host.changed_at(path) for path in (record.PATH, loans.PATH, published.PLAN, journal.PATH)]
        stamps += sorted(host.cpus("online"))
        if stamps == self._stamps:
            return
        self._stamps, before = stamps, self._stretches[-1].setup if self._stretches else None
        cpus, plan = recorded_cpus(host), published.read_plan(host)
        owners = {cpu: placed.name for placed in record.read(host) for cpu in placed.cpus}
        profile = plan.profile if plan else before.profile if before else None
        setup = Setup({cpu: owners.get(cpu, "") for cpu in cpus}, os.uname().release, profile, self._feed.blind_spots())
        if not before or cpus != before.workloads.keys():
            self._trace.follow(cpus)
        self._feed.follow(facts.read(host, cpus))
        if setup != before:
            self._turn(setup, None)

    def _turn(self, setup: Setup, last_ns: Optional[int], lost: int = 0, delay_ns: int = 0) -> None:
        """Starts a new stretch after the delay. The earlier ones end at `last_ns`, or else with no gap."""
        new = _Stretch(setup, clock.now() + delay_ns, lost)
        for old in self._stretches:
            old.last_ns = min(old.last_ns, new.first_ns if last_ns is None else last_ns)
        while self._stretches and self._stretches[-1].last_ns <= self._stretches[-1].first_ns:
            new.lost += self._stretches.pop().lost
        self._stretches.append(new)

    def _take(self, seen: Interruption) -> None:
        setups = (each.setup for each in reversed(self._stretches) if each.first_ns <= seen.at_ns)
        workload = next(setups, self._stretches[0].setup).workloads.get(seen.cpu, "")
        self._storms.add(seen._replace(at_ns=self._time_of_day(seen.at_ns)), workload)

    def _save(self, until_ns: int) -> None:
        with self._store.transaction():
            for row in self._storms.unsaved(self._time_of_day(until_ns)):
                self._store.save(row)
            for each in (each for each in self._stretches if each.first_ns < until_ns):
                first_ns, last_ns = map(self._time_of_day, (each.first_ns, int(min(each.last_ns, until_ns))))
                each.id = each.id or self._store.begin(Stretch(first_ns, last_ns, each.lost, each.setup))
                self._store.extend(each.id, last_ns)
            if self._is_due(_PRUNE_NS):
                now_ns, is_steady = clock.time_of_day(), until_ns - self._stepped_ns >= min(_STEADY_NS, self._age_ns)
                self._store.prune(now_ns, self._age_ns if is_steady else now_ns)
        while self._stretches[0].last_ns <= until_ns:
            self._stretches.popleft()


def recorded_cpus(host: Host) -> CpuSet:
    return host.cpus("nohz_full") & host.cpus("online") - loans.read(host)


@contextlib.contextmanager
def tracing(host: Host) -> Iterator[Instance]:
    """Turns the trace on, unless it is on. It stays on afterwards."""
    instance.check(host, "the recorder")
    if not host.cpus("nohz_full"):
        raise UserError("every CPU keeps its tick, so there is none to record", "Activate epyc-lowlatency, and reboot.")
    with instance.attached(host, TRACE) as trace:
        if not trace.is_recording:
            trace.set_up(recorded_cpus(host))
            trace.record(True)
        yield trace


def run(host: Host, days: float, is_stopped: Callable[[], bool]) -> None:
    with tracing(host) as trace, store.for_writing(host) as saved:
        host.set_affinity(0, host.cpus("online") - host.cpus("nohz_full"))
        recorder = Recorder(host, trace, saved, days)
        while not is_stopped():
            if not recorder.step():
                host.sleep(STEP_S)
        recorder.finish()
