"""Finds the CPUs that are busy with work that `epyc-tune run` did not start."""

from typing import Dict, Tuple

from tuned_epyc.cpulist import CpuSet
from tuned_epyc.host.system import Host

# A CPU must be busy in both samples. Other jobs that are just starting can fill the short sample, but not the long one.
_SAMPLE_SECONDS = (0.1, 0.5)


def busy(host: Host, cpus: CpuSet) -> CpuSet:
    for seconds in _SAMPLE_SECONDS:
        if cpus:
            before = _ticks(host)
            host.sleep(seconds)
            after = _ticks(host)
            cpus = frozenset(cpu for cpu in cpus if cpu in before and cpu in after and _worked(before[cpu], after[cpu]))
    return cpus


def _worked(before: Tuple[int, int], after: Tuple[int, int]) -> bool:
    """Whether the CPU worked for longer than it idled between the two readings."""
    return after[0] - before[0] > after[1] - before[1]


def _ticks(host: Host) -> Dict[int, Tuple[int, int]]:
    """Working and idle time of each CPU."""
    found = {}
    for name, *values in map(str.split, (host.get("/proc/stat") or "").splitlines()):
        if name.startswith("cpu") and name != "cpu":
            user, nice, system, idle, iowait = map(int, values[:5])
            found[int(name[3:])] = (user + nice + system, idle + iowait)
    return found
