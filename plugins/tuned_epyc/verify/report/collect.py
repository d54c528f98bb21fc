"""Gathers a report. Users need a report most on a broken machine, so a part that fails is noted and left out."""

import json
import re
from functools import partial
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

from tuned_epyc import stored_json
from tuned_epyc.bridge import active_profile, published
from tuned_epyc.errors import FAULTS, UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.message import ErrorText, Message
from tuned_epyc.planning import profiles, stored
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.firmware import seen
from tuned_epyc.verify.report import activity, archive, configuration, machine
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber
from tuned_epyc.verify.run import verify

_HOST_NAMES = ("/proc/sys/kernel/hostname", "/proc/sys/kernel/domainname", "/etc/hostname")


class Collected(NamedTuple):
    members: Dict[str, str]
    warnings: Warnings


def collect(
    host: Host,
    xml: str,
    status: Callable[[Host], Dict[str, Any]],
    complaints: Tuple[str, ...] = (),
    measurement: Optional[Dict[str, Any]] = None,
) -> Collected:
    """`xml` is hwloc's export of the host. hwloc has mended that, so its `complaints` must be kept beside it.
    `status` gives the JSON of that command, and `measurement` is that of `measure`. Both lie in a later layer."""
    scrubber = Scrubber(name for path in _HOST_NAMES for name in re.findall(r"(?m)^[^#\s]+", host.get(path) or ""))
    safe_xml = machine.topology(xml, scrubber)
    topology = hwloc.with_live_facts(hwloc.from_export(safe_xml, "this machine"), host.path("/"))
    topology = topology._replace(complaints=tuple(REMOVED for _ in complaints))
    problems = []

    def attempt(name: str, make: Callable[[], Any]) -> Any:
        try:
            return make()
        except FAULTS as error:
            problem = error.problem if isinstance(error, UserError) else str(error)
            reason = scrubber.show(problem if isinstance(problem, Message) else ErrorText(problem))
            problems.append(f"{name} is left out: {reason}")
            return None

    running = attempt("The published plan", lambda: published.read_plan(host))
    profile = running.profile if running else _active(host)

    def plan() -> Plan:
        if running:
            return configuration.published_plan(running, scrubber)
        return configuration.fresh_plan(host, topology, profile or profiles.LOWLATENCY, scrubber)

    parts: Dict[str, Callable[[], str]] = {
        archive.PLAN: lambda: _dump(stored.to_json(plan())),
        archive.WORKLOADS: lambda: configuration.workloads_text(host, scrubber),
        archive.PLACEMENT: lambda: configuration.placement(host, scrubber),
        archive.VERIFY: lambda: _dump(activity.verdict(verify(host), scrubber)),
        archive.STATUS: lambda: _dump(activity.status(status(host), scrubber)),
        archive.HARDWARE: lambda: _dump(stored_json.plain(machine.hardware(host, topology))),
        archive.FIRMWARE: lambda: _dump(seen.to_json(seen.on_host(host, topology))),
        archive.MEASUREMENT: lambda: _dump(machine.measurement(measurement, profile, scrubber)) if measurement else "",
        archive.INTERRUPTS: lambda: activity.interrupts(host, scrubber),
        archive.LOG: lambda: activity.log(host, scrubber),
    }
    for name in profiles.DEFAULTS:
        parts[archive.settings_name(name)] = partial(configuration.settings_text, host, name, topology, scrubber)
    texts = {name: attempt(name, make) for name, make in parts.items()}
    summary = {
        "schema_version": archive.SCHEMA_VERSION,
        "profile": profile,
        "plan_published": running is not None,
        "irqs": topology.irqs,
        "cgroup_v1": topology.cgroup_v1,
        "complaints": topology.complaints,
        "versions": machine.versions(host, xml, scrubber),
        "arguments": machine.arguments(host, scrubber),
        "problems": problems,
    }
    members = {archive.TOPOLOGY: safe_xml, **texts, archive.SUMMARY: _dump(summary)}
    return Collected({name: text for name, text in members.items() if text}, Warnings(problems))


def _dump(data: object) -> str:
    return json.dumps(data, indent=2) + "\n"


def _active(host: Host) -> Optional[str]:
    return next((name for name in active_profile.names(host) if name in profiles.DEFAULTS), None)
