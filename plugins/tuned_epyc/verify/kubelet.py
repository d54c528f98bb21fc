"""On a Kubernetes node, checks that the kubelet reserves the housekeeping CPUs."""

import os
import re
import time
from typing import Iterator, List

from tuned_epyc import cpulist
from tuned_epyc.errors import FAULTS
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.message import Name, safe, say, why
from tuned_epyc.reconciler.knobs import Context
from tuned_epyc.verify.check import Check, none_of, unavailable
from tuned_epyc.workloads import file

_ID = "kubelet.reserved"
# This finds the one setting in YAML and in JSON, for which the system's Python may have no parser.
_SETTING = re.compile(r"""(?m)^[^#\n]*?\breservedSystemCPUs["']?\s*:[ \t]*["']?([0-9][0-9, -]*|)""")
_FIX = say(
    "Drain the node, save `epyc-tune plan --format kubelet` in the kubelet's --config-dir, delete cpu_manager_state "
    "and memory_manager_state in /var/lib/kubelet, and restart the kubelet."
)


def checks(context: Context) -> List[Check]:
    if not context.plan.is_dynamic:
        return []
    host, expected = context.host, say("the kubelet reserves CPUs {}", context.plan.housekeeping)
    named = (task for task in context.seen.processes if task.name == "kubelet")
    kubelet = next((task for task in named if tasks.user(host, task.pid) == 0), None)  # Any user can take that name.
    if kubelet is None:
        has_pods = any(cgroups.is_populated(host, name) for name in ("kubepods.slice", "kubepods"))
        return [unavailable(_ID, expected, say("there are pods, but no process is named kubelet"))] if has_pods else []
    if context.workloads.placement.workloads:
        fault = say("the kubelet ignores partitions, and gives the CPUs of workloads to pods")
        fix = say("Empty {} and run `epyc-tune apply`, or stop the kubelet.", safe(file.PATH))
        return [none_of(_ID, expected, [fault], fix)]
    try:
        return [none_of(_ID, expected, _faults(context, kubelet), _FIX)]
    except FAULTS as error:
        return [unavailable(_ID, expected, say("cannot read the kubelet's settings: {}", why(error)))]


def _faults(context: Context, kubelet: Task) -> List[str]:
    """An option outranks the drop-ins, and a later drop-in outranks an earlier one and the main file."""
    host = context.host
    words = host.read(f"/proc/{kubelet.pid}/cmdline")
    main, folder, reserved = (_option(words, name) for name in ("config", "config-dir", "reserved-cpus"))
    source, has_changed = "--reserved-cpus", False
    for path in [] if reserved else filter(None, [main, *(_drop_ins(host, folder) if folder else [])]):
        for value in _SETTING.findall(host.read(path)):
            source, reserved = path, value
            has_changed = _is_newer(host, path, kubelet)
    cpus = cpulist.parse(reserved)
    if cpus == context.plan.housekeeping:
        return [say("{} has changed since the kubelet started", Name(source))] if has_changed else []
    return [say("{} reserves CPUs {}", Name(source), cpus) if cpus else say("the kubelet reserves no CPU by number")]


def _drop_ins(host: Host, folder: str) -> Iterator[str]:
    """The kubelet walks the folders below too, in the order of their names, and follows no link to a folder."""
    for path in (os.path.join(folder, name) for name in host.names_if_present(folder)):
        if os.path.isdir(host.path(path)) and not os.path.islink(host.path(path)):
            yield from _drop_ins(host, path)
        elif path.endswith(".conf"):
            yield path


def _option(words: str, name: str) -> str:
    """`words` is a command line from /proc, where a null ends each word."""
    return str(["", *re.findall(rf"\0--{name}[=\0]([^\0]*)", words)][-1])


def _is_newer(host: Host, path: str, task: Task) -> bool:
    age = tasks.age(host, task)
    # The task's start is known only to the nearest clock tick, so allow a second.
    return os.stat(host.path(path)).st_mtime > time.time() - age + 1
