"""Signs of memory pressure on a compute node."""

from typing import List

from tuned_epyc.host.system import Host
from tuned_epyc.planning import profiles
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.check import ADVICE, Check, judged, unavailable

_SIGNS = {"allocstall": "direct reclaims", "compact_stall": "compaction stalls", "numa_miss": "NUMA misses"}


def checks(host: Host, plan: Plan) -> List[Check]:
    if plan.profile != profiles.HPC:
        return []
    counters = [line.split() for line in host.read("/proc/vmstat").splitlines()]
    if not any(name.startswith(tuple(_SIGNS)) for name, _ in counters):
        return [unavailable("memory.pressure", "no memory pressure", "/proc/vmstat does not count its signs")]
    totals = {label: sum(int(n) for name, n in counters if name.startswith(sign)) for sign, label in _SIGNS.items()}
    actual = ", ".join(f"{total} {label}" for label, total in totals.items()) + " since boot"
    fix = "Fit each rank in its node's memory, and drop caches between jobs with the Slurm epilog."
    return [judged("memory.pressure", not any(totals.values()), "no memory pressure", actual, fix, ADVICE)]
