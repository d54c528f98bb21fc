"""Finds when the SMT sibling of a measured CPU was busy. That slows the CPU without interrupting it."""

import os
from typing import Dict, List, Sequence, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.jitter import clock
from tuned_epyc.jitter.result import Sibling

# /proc/stat counts in steps of 10 ms, so a smaller share of a second would be noise.
_BUSY_SHARE = 0.05
_SEARCH_EVERY_NS, _MOST_NAMED = 10 * clock.SECOND, 5


class Siblings:
    def __init__(self, host: Host, pairs: Sequence[Tuple[int, int]], calendar: clock.Calendar) -> None:
        """Each pair is a measured CPU and its sibling."""
        self._host, self._pairs, self._calendar = host, pairs, calendar
        self._found: Dict[Tuple[int, int], Sibling] = {}
        self._searched_ns = -_SEARCH_EVERY_NS
        self._at_ns, self._idle = clock.now(), _idle_ns(host)

    def update(self, least_ns: int) -> None:
        """Looks again if that much time has passed since the last look."""
        since, now = self._at_ns, clock.now()
        if now - since < least_ns:
            return
        before, self._at_ns, self._idle = self._idle, now, _idle_ns(self._host)
        busy = {cpu: now - since - (idle - before[cpu]) for cpu, idle in self._idle.items() if cpu in before}
        floor = _BUSY_SHARE * max(now - since, clock.SECOND)
        contended = [pair for pair in self._pairs if min(busy.get(cpu, 0) for cpu in pair) >= floor]
        names = self._running(frozenset(pair[1] for pair in contended), now)
        for pair in contended:
            seen = self._found.get(pair) or Sibling(*pair, 0, self._calendar.text(since), "", [])
            named = list(dict.fromkeys([*seen.tasks, *sorted(names.get(pair[1], ()))]))
            named[_MOST_NAMED:] = ["others"] if named[_MOST_NAMED:] else []
            last = self._calendar.text(now)
            self._found[pair] = seen._replace(busy_ns=seen.busy_ns + busy[pair[1]], last=last, tasks=named)

    def result(self) -> List[Sibling]:
        return sorted(self._found.values())

    def _running(self, cpus: CpuSet, now: int) -> Dict[int, List[str]]:
        """A task that keeps a CPU to itself never appears in a trace of switches, so this searches /proc."""
        names: Dict[int, List[str]] = {}
        if cpus and now - self._searched_ns >= _SEARCH_EVERY_NS:
            self._searched_ns = now
            for pid, tid in tasks.user_threads(self._host, tasks.processes(self._host)):
                task = tasks.read(self._host, pid, tid)
                if task and task.state == "R" and task.cpu in cpus:
                    names.setdefault(task.cpu, []).append(f"{task.name} (pid {pid})")
        return names


def _idle_ns(host: Host) -> Dict[int, int]:
    """Reads idle time, because some kernels do not count the busy time of a tickless CPU exactly."""
    rows = (line.split() for line in (host.get("/proc/stat") or "").splitlines())
    step = clock.SECOND // os.sysconf("SC_CLK_TCK")
    return {int(row[0][3:]): (int(row[4]) + int(row[5])) * step for row in rows if row[0][3:].isdigit()}
