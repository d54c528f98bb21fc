"""Gathers a report. Users need a report most on a broken machine, so a part that fails is noted and left out."""

import json
import platform
import re
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from tuned_epyc import VERSION, files
from tuned_epyc.bridge import active_profile, published
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import plan, profiles, settings, settings_file, stored
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify import output
from tuned_epyc.verify.report import archive
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber
from tuned_epyc.verify.run import verify

_FREE_TEXT = ("nic", "irq_keep", "trim_services", "boot_args_add", "boot_args_drop")
_HOST_NAMES = ("/proc/sys/kernel/hostname", "/proc/sys/kernel/domainname", "/etc/hostname")


class Collected(NamedTuple):
    members: Dict[str, str]
    problems: List[str]


def collect(host: Host, xml: str, complaints: Tuple[str, ...] = ()) -> Collected:
    """`xml` is hwloc's export of the host. hwloc has mended that, so `complaints` must be kept beside it."""
    scrubber = Scrubber(name for path in _HOST_NAMES for name in re.findall(r"(?m)^[^#\s]+", host.get(path) or ""))
    topology = hwloc.with_live_facts(hwloc.from_export(xml, "this machine"), host.path("/"))
    topology = topology._replace(complaints=complaints)
    found = Collected({archive.TOPOLOGY: scrubber.hwloc_xml(xml)}, [])

    def attempt(name: str, make: Callable[..., Any], *arguments: object) -> Any:
        try:
            return make(*arguments)
        except (UserError, OSError) as error:
            found.problems.append(f"{name} is left out: " + scrubber.text(str(error).partition("\n")[0]))
            return None

    running = attempt("The published plan", published.read_plan, host)
    profile = running.profile if running else _active(host)
    parts: Dict[str, Callable[[], str]] = {
        archive.PLAN: lambda: _plan(running or _fresh(host, topology, profile or profiles.LOWLATENCY), scrubber),
        archive.VERIFY: lambda: _verdict(host, scrubber),
    }
    texts = {name: attempt(name, make) for name, make in parts.items()}
    for name in profiles.DEFAULTS:
        texts[archive.settings_name(name)] = attempt(archive.settings_name(name), _settings, host, name, scrubber)
    summary = {
        "schema_version": archive.SCHEMA_VERSION,
        "profile": profile,
        "plan_published": running is not None,
        "irqs": topology.irqs,
        "cgroup_v1": topology.cgroup_v1,
        "complaints": list(map(scrubber.text, complaints)),
        "versions": _versions(host, xml, scrubber),
        "problems": found.problems,
    }
    found.members.update({name: text for name, text in texts.items() if text}, **{archive.SUMMARY: _dump(summary)})
    return found


def _dump(data: object) -> str:
    return json.dumps(data, indent=2) + "\n"


def _active(host: Host) -> Optional[str]:
    return next((name for name in active_profile.names(host) if name in profiles.DEFAULTS), None)


def _fresh(host: Host, topology: Topology, profile: str) -> Plan:
    entries = settings_file.read_if_present(host.path(profiles.settings_path(profile)))
    return plan.make(topology, profile, settings.build(profile, entries))


def _plan(made: Plan, scrubber: Scrubber) -> str:
    data = scrubber.fields(stored.to_json(made), "boot_args", "warnings", "reasons")
    data["settings"] = scrubber.fields(data["settings"], *_FREE_TEXT)
    data["topology"] = scrubber.fields(data["topology"], "complaints")
    data["topology"]["devices"] = [scrubber.fields(device, "names", "rdma") for device in data["topology"]["devices"]]
    return _dump(data)


def _verdict(host: Host, scrubber: Scrubber) -> str:
    data = output.to_json(verify(host))
    data["active_profiles"] = [n if n in profiles.DEFAULTS else scrubber.text(n) for n in data["active_profiles"]]
    checks = [scrubber.fields(check, "expected", "actual", "fix", "details") for check in data["checks"]]
    for check in checks:
        area, dot, name = check["id"].partition(".")  # A sysctl's id can name an interface.
        check.update(id=area + dot + scrubber.text(name), waiver=check["waiver"] and REMOVED)
    return _dump({**data, "checks": checks})


def _settings(host: Host, profile: str, scrubber: Scrubber) -> str:
    """The settings file without comments. Line numbers and mistakes stay, so it gives the same errors elsewhere."""
    path = host.path(profiles.settings_path(profile))
    if not host.exists(profiles.settings_path(profile)):
        return ""
    text = settings_file.decode(files.read_limited(path, "settings file", settings_file.LIMIT_MB), path)
    return "".join(_setting(line, profile, scrubber) + "\n" for line in settings_file.lines(text)).rstrip("\n") + "\n"


def _setting(line: str, profile: str, scrubber: Scrubber) -> str:
    try:
        entry = settings_file.parse_line(line, "")
    except UserError:
        return REMOVED
    if entry is None:
        return ""
    try:
        settings.build(profile, [entry])
    except UserError:
        return f"{scrubber.text(entry.key)} = {scrubber.text(entry.text)}"
    return f"{entry.key} = {scrubber.text(entry.text) if entry.key in _FREE_TEXT else entry.text}"


def _versions(host: Host, xml: str, scrubber: Scrubber) -> Dict[str, Optional[str]]:
    def first(pattern: str, text: Optional[str]) -> Optional[str]:
        match = re.search(pattern, text or "", re.MULTILINE)
        return match.group(1) if match else None

    return {
        "tuned-profiles-epyc": VERSION,
        "distribution": first(r"^PRETTY_NAME=\"?([^\"\n]*)", host.get("/etc/os-release")),
        "kernel": scrubber.host_name(host.get("/proc/sys/kernel/osrelease") or "") or None,
        "tuned": first(r"^tuned\S* (\S+)", host.run("tuned-adm", "--version").out),
        "systemd": first(r"^systemd (\S+)", host.run("systemctl", "--version").out),
        "hwloc": first(r'name="hwlocVersion" value="([^"]*)"', xml),
        "python": platform.python_version(),
    }
