"""One pass of the keeper, and the loop of epyc-keeper.service.

The keeper goes by the recorded placement, and by its own copy of the plan. So it works on while TuneD is stopped, and
no edit of the workloads file reaches it. It saves a pin before it makes it, so it can be killed at any point.
"""

import json
import os
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Set

from tuned_epyc import files
from tuned_epyc.bridge import published
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import FAULTS, one_line
from tuned_epyc.host import cgroups, systemd
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.keeper import containers, moves, tracking
from tuned_epyc.keeper.assignment import Assignment
from tuned_epyc.keeper.confining import Confiner
from tuned_epyc.keeper.moves import Move
from tuned_epyc.owners import claims, isolation, kept, members
from tuned_epyc.owners.kept import Kept
from tuned_epyc.owners.members import Member
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.workloads import record
from tuned_epyc.workloads.model import Placed

SECONDS = 0.9  # The time between passes. A thread must have its core within a second.

PLAN = RUN_FOLDER + "/keeper-plan.json"
_LOCK = RUN_FOLDER + "/keeper.lock"


class Line(NamedTuple):
    text: str
    is_failure: bool = False


def is_needed(plan: Optional[Plan], workloads: List[Placed]) -> bool:
    return plan is not None and bool(plan.isolated) and (bool(workloads) or plan.profile in profiles.CONFINING)


class Keeper:
    def __init__(self, host: Host) -> None:
        self._host, self._tracker, self._confiner = host, tracking.Tracker(host), Confiner(host)
        self.is_needed = True
        self.housekeeping = self._unbalanced = NO_CPUS
        self._workloads: List[Placed] = []
        self._kept = Kept({}, {})
        self._stamps: Optional[List[int]] = None
        self._claims_stamp = self._passes = 0
        self._names: Dict[str, str] = {}  # Of containers, by id.
        self._members: Dict[str, Dict[int, Member]] = {}  # By workload, and then by pid.
        self._assignments: Dict[str, Assignment] = {}
        self._spread_over: Set[str] = set()  # The workloads whose busy threads we spread.
        self._failed: Dict[int, str] = {}  # By tid: the last failure, which is told only once.

    def step(self) -> List[Line]:
        with files.locked(self._host.path(_LOCK)):
            try:
                return self._step()
            except FAULTS:
                self._stamps = None  # The tracker tells each change only once, so the next pass starts afresh.
                raise

    def _step(self) -> List[Line]:
        if self._stamps != self._read_stamps():
            self._load()
        if self._confiner.notices_reset():
            self._load()  # Every task is new to a fresh tracker, and so is read at once.
        self._passes += 1
        named, stamp = self._kept.containers, self._host.changed_at(claims.folder(self._host))
        if self._tracker.start_pass() or stamp != self._claims_stamp:
            named, self._claims_stamp = self._find_members(), stamp
        return [*self._confine(), *self._assign(named), *self._spread()]

    def close(self) -> None:
        self._tracker.close()

    def _read_stamps(self) -> List[int]:
        return [self._host.changed_at(path) for path in (published.PLAN, record.PATH, kept.PATH)]

    def _load(self) -> None:
        host = self._host
        stamps, text = self._read_stamps(), host.get(published.PLAN)
        if text:
            host.provide(PLAN, text)
        plan, workloads = published.read_plan(host, PLAN), record.read(host)
        self.is_needed, self._workloads, self._kept = is_needed(plan, workloads), [], kept.read(host)
        self._confiner.isolated = NO_CPUS
        if plan and self.is_needed:
            self.housekeeping = self._confiner.housekeeping = isolation.housekeeping(host, plan)
            self._workloads = isolation.ready(host, plan, workloads)
            if plan.profile in profiles.CONFINING:
                self._confiner.isolated = plan.isolated - isolation.not_yet(host, plan)
            self._confiner.inherits = isolation.has_boot_affinity(host)
        self._tracker.close()
        self._tracker, self._assignments, self._stamps = tracking.Tracker(host), {}, stamps

    def _find_members(self) -> Dict[str, str]:
        """Returns the containers that are a workload's."""
        processes = self._tracker.processes
        wanted = {name: placed.name for placed in self._workloads for name in placed.workload.containers}
        self._names = containers.names(self._host, list(processes.values()), self._names) if wanted else {}
        named = {key: wanted[name] for key, name in self._names.items() if name in wanted}
        leaders = [process.leader for process in processes.values()]
        found = members.find(self._host, self._workloads, named, leaders, lambda pid: processes[pid].cgroup)
        self._members = {placed.name: {} for placed in self._workloads}
        for pid in found.keys() & processes.keys():
            self._members[found[pid].workload][pid] = found[pid]
        self._confiner.forget_all_but(processes)
        return named

    def _confine(self) -> List[Line]:
        own = {pid for each in self._members.values() for pid in each}
        due = self._tracker.due() if self._confiner.isolated else []
        return self._make(move for each in due for move in self._confiner.moves(each, each.leader.pid in own))

    def _assign(self, named: Dict[str, str]) -> List[Line]:
        before, changed = self._kept.pins, []
        if self._passes % tracking.TURNS == 1:  # A partition can be formed or dissolved at any time.
            self._unbalanced = cgroups.unbalanced(self._host)
        # A move that has failed is tried again, since the cpuset that refused it may have changed.
        tries_again = bool(self._failed) and self._passes % tracking.TURNS == 0
        if tries_again:
            self._failed = {tid: text for tid, text in self._failed.items() if self._host.affinity(tid)}
        for placed in self._workloads:
            name = placed.name
            is_new = self._tracker.follow(name, self._members[name], before.keys(), name in self._spread_over)
            if is_new or tries_again or name not in self._assignments:
                changed.append(Assignment(placed, self._tracker.threads(name), before, self.housekeeping))
        self._assignments.update((each.placed.name, each) for each in changed)
        if changed or self._passes % tracking.TURNS == 1:
            self._spread_over = {n for n, each in self._assignments.items() if each.needs_spreading(self._unbalanced)}
        unchanged = set(self._assignments) - {each.placed.name for each in changed}
        pins = {tid: pin for tid, pin in before.items() if pin.workload in unchanged}
        pins.update((pin.tid, pin) for each in changed for pin in each.pins())
        inside = {thread.task.tid for each in changed for thread in each.others()}
        left = (moves.release(self._host, pin) for tid, pin in before.items() if tid not in pins and tid not in inside)
        lines = self._make([*filter(None, left), *(move for each in changed for move in each.moves_out())])
        self._save(Kept(pins, named))
        return lines + self._make(move for each in changed for move in each.moves_in())

    def _save(self, now: Kept) -> None:
        if now != self._kept:
            self._host.save(kept.PATH, json.dumps(kept.to_json(now)) + "\n")
            self._kept, self._stamps = now, [*(self._stamps or [])[:-1], self._host.changed_at(kept.PATH)]

    def _spread(self) -> List[Line]:
        """Each thread gets its wide mask back at once. The kernel leaves it on its new CPU, and its children do not
        inherit a pin. Only a thread that is running or waiting to run can be moved in this way."""
        lines = []
        for name in sorted(self._spread_over & self._assignments.keys()):
            busy = self._tracker.busy(name)
            for move in self._assignments[name].spreading(busy) if len(busy) > 1 else ():
                if move.thread.task.state == "R":
                    lines += self._make([move], then=move.thread.mask)
        return lines

    def _make(self, due: Iterable[Move], then: Optional[CpuSet] = None) -> List[Line]:
        lines = []
        for move in (move for move in due if move.is_due):
            thread, who = move.thread, move.subject
            try:
                moves.make(self._host, move)
                if then and self._host.affinity(thread.task.tid) == move.mask:
                    self._host.set_affinity(thread.task.tid, then)
                before = f"busy on CPU {thread.cpu}" if then else move.actual
                lines.append(Line(f"{who}: {before} -> {move.expected}"))
            except ProcessLookupError:
                pass
            except OSError as error:
                failure = f"{who}: cannot have {move.expected}: {error.strerror}"
                lines += [] if self._failed.get(thread.task.tid) == failure else [Line(failure, is_failure=True)]
                self._failed[thread.task.tid] = failure
            else:
                self._failed.pop(thread.task.tid, None)
            self._tracker.read_again(thread)
        return lines


def once(host: Host) -> List[Line]:
    """One pass, for a command that must not return before the threads are in place."""
    keeper = Keeper(host)
    try:
        return keeper.step()
    finally:
        keeper.close()


def run(host: Host) -> Iterator[Line]:
    """Ends when there is nothing to keep."""
    keeper, problem = Keeper(host), ""
    while True:
        mask = host.affinity(os.getpid())  # A reset that comes after this must still show in the next pass.
        try:
            yield from keeper.step()
            problem = ""
        except FAULTS as error:
            if problem != one_line(error):
                problem = one_line(error)
                yield Line(problem, is_failure=True)
        if not keeper.is_needed:
            return
        if keeper.housekeeping and mask != keeper.housekeeping:
            host.set_affinity(os.getpid(), keeper.housekeeping)
        host.sleep(SECONDS)


def stop(host: Host) -> List[Line]:
    """Takes back every core and priority. Call this once the record of the workloads is gone."""
    if not host.exists(_LOCK) and not systemd.is_active(host, systemd.KEEPER):
        return []
    host.run("systemctl", "stop", systemd.KEEPER)
    host.remove(PLAN)
    lines = once(host)
    for path in (kept.PATH, PLAN, _LOCK):
        host.remove(path)
    return lines
