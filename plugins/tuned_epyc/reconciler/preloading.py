"""Loads the modules of `preload_modules`. Loading one interrupts every CPU, so it must be over before the work starts.

No module is ever unloaded, since that would interrupt every CPU again, and something may have come to rely on it.
"""

from typing import List

from tuned_epyc.bridge.limits_driver import MODPROBE
from tuned_epyc.host.system import Host
from tuned_epyc.owners import snapshot
from tuned_epyc.planning import modules
from tuned_epyc.planning.plan import Plan
from tuned_epyc.reconciler.outcome import Outcome
from tuned_epyc.workloads import record

_LOAD = (MODPROBE, "--use-blacklist", "--quiet", "--all")


def _waiting(host: Host, plan: Plan) -> List[str]:
    """The modules that are not loaded, without those that are missing, built in or blacklisted."""
    absent = [name for name in modules.names(plan.settings.preload_modules) if not host.exists(f"/sys/module/{name}")]
    steps = host.run(*_LOAD, "--dry-run", "--verbose", *absent).out.replace("-", "_") if absent else ""
    return [name for name in absent if f"/{name}.ko" in steps]


def preload(host: Host, plan: Plan, outcome: Outcome, dry_run: bool = False) -> None:
    names = _waiting(host, plan)
    if not names:
        return
    if snapshot.take(host, record.read(host), plan.isolated, but_not=plan.housekeeping).threads:
        outcome.notes.append(f"a workload is running, so these modules wait for the next boot: {' '.join(names)}")
        return
    if not dry_run:
        host.run(*_LOAD, *names)
    for name in names:
        if dry_run or host.exists(f"/sys/module/{name}"):
            outcome.changes.append(f"the module {name}: not loaded -> loaded")
        else:
            outcome.notes.append(f"the kernel did not load the module {name}. `modprobe {name}` gives the reason")
