"""Advises on kernel modules that were loaded beside a workload. Each load interrupts every CPU."""

import re
from typing import List

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, as_names, safe, say
from tuned_epyc.planning import modules, profiles
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import ADVICE, Check, none_of


def checks(context: Context) -> List[Check]:
    """The check appears only while a workload runs."""
    host, setting = context.host, context.plan.settings.preload_modules
    own = [thread.task for thread in context.seen.threads if thread.workload]
    if not own:
        return []
    started = host.uptime() - tasks.age(host, min(own, key=lambda task: int(task.started)))
    loaded = [line.split()[0] for line in (host.get("/proc/modules") or "").splitlines()]
    late = sorted(name for name in loaded if _loaded_at(host, name) > started)
    new = [name for name in late if name not in modules.names(setting)]
    path = safe(profiles.settings_path(context.plan.profile))
    fix = say("Write `preload_modules = {}` in {}.", as_names(" ".join([*setting, *new])), path)
    faults = [say("{} was loaded while a workload ran", Name(name)) for name in late]
    expected = say("no module loaded while a workload runs")
    return [none_of("kernel.modules", expected, faults, fix if new else say("The next boot loads it in time."), ADVICE)]


def _loaded_at(host: Host, name: str) -> float:
    """In seconds since the boot. Our udev rule makes udev keep this time."""
    match = re.search(r"^I:([0-9]+)", host.get(f"/run/udev/data/+module:{name}") or "", re.MULTILINE)
    return int(match[1]) / 1e6 if match else 0
