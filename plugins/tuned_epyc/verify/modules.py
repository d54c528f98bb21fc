"""Advises on kernel modules that were loaded beside a workload. Each load interrupts every CPU."""

import re
from typing import List

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, as_names, safe, say
from tuned_epyc.planning import modules, profiles
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, Check, none_of, unavailable

_ID = "kernel.modules"


def checks(context: Context) -> List[Check]:
    host, plan, setting = context.host, context.plan, context.plan.settings.preload_modules
    if plan.profile != profiles.LOWLATENCY and not setting:
        return []
    expected, pinned = say("no module loaded while a workload runs"), context.seen.on(plan.isolated, plan.housekeeping)
    own = [thread.task for thread in context.seen.threads if thread.workload] + [thread.task for thread in pinned]
    if not own:
        return [unavailable(_ID, expected, say("no workload is running"))]
    started = host.uptime() - tasks.age(host, min(own, key=lambda task: int(task.started)))
    loaded = (line.split()[0] for line in (host.get("/proc/modules") or "").splitlines())
    times = {name: _loaded_at(host, name) for name in loaded}
    late = sorted(name for name, seconds in times.items() if seconds > started)
    if not late and not all(times.values()):
        return [unavailable(_ID, expected, say("udev has no time for some modules, until the next boot"))]
    new = [name for name in late if name not in modules.names(setting)]
    fix = say(
        "Write `preload_modules = {}` in {}. Leave out any that makes an interface or filters packets, unless you "
        "use it.",
        as_names(" ".join([*setting, *new])),
        safe(profiles.settings_path(plan.profile)),
    )
    faults = [say("{} was loaded while a workload ran", Name(name)) for name in late]
    return [none_of(_ID, expected, faults, fix if new else say("The next boot loads it in time."), ADVICE)]


def _loaded_at(host: Host, name: str) -> float:
    """In seconds since the boot. Our udev rule makes udev keep this time."""
    match = re.search(r"^I:([0-9]+)", host.get(f"/run/udev/data/+module:{name}") or "", re.MULTILINE)
    return int(match[1]) / 1e6 if match else 0
