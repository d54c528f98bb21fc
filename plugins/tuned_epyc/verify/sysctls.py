"""Checks the merged profile's [sysctl], [sysfs] and [vm] sections against the kernel."""

import re
from typing import List, Optional

from tuned_epyc import cmdline
from tuned_epyc.bridge import sysctl_files
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.bridge.sysctl_files import Line, path_of, plain
from tuned_epyc.host.system import Host
from tuned_epyc.verify.check import FAILED, PENDING, Check, judged, none_of, unavailable
from tuned_epyc.verify.values import meets

_THP = "/sys/kernel/mm/transparent_hugepage"
_THP_OPTIONS = {
    "transparent_hugepage": "enabled",
    "transparent_hugepages": "enabled",
    "transparent_hugepage.defrag": "defrag",
}


def checks(host: Host, active: Active, pending: bool) -> List[Check]:
    lines = sysctl_files.in_force(sysctl_files.of_profile(active.options("sysctl")))
    found = [_sysctl(host, line.name, line.value) for line in lines]
    found += [_sysfs(host, pattern, value) for pattern, value in active.options("sysfs").items()]
    thp = {_THP_OPTIONS[option]: value for option, value in active.options("vm").items() if option in _THP_OPTIONS}
    return found + [_thp(host, name, value, pending) for name, value in thp.items()]


def _sysctl(host: Host, name: str, expected: str) -> Check:
    check_id, path = f"sysctl.{name}", path_of(name)
    value = host.get(path)
    if value is None:
        return unavailable(
            check_id, expected, "the sysctl cannot be read" if host.exists(path) else "the kernel has no such sysctl"
        )
    actual = plain(value)
    good = meets(path, expected, actual)
    override = None if good else _overriding_file(host, name, expected)
    if override:
        fix = f"Take the line out of {override} and run `systemctl restart tuned`, or set the value in a child profile."
        return Check(check_id, FAILED, expected, f"{actual}, set by {override}", fix)
    replayed = None if good else _replayed_file(host, name, actual)
    if replayed:
        fix = "Run `systemctl restart tuned`. `sysctl --system` applies that file over the profile."
        return Check(check_id, FAILED, expected, f"{actual}, set by {replayed}", fix)
    fix = f"Run `sysctl -w {name}='{expected.lstrip('<>')}'`, and find what changed the value."
    return judged(check_id, good, expected, actual, fix)


def _overriding_file(host: Host, name: str, expected: str) -> Optional[str]:
    """The administrator's file that overrides the profile's value, if any. TuneD applies it after the profile."""
    line = _last(sysctl_files.of_site(host), name)
    return line.path if line and not (line.name == name and meets(path_of(name), expected, line.value)) else None


def _replayed_file(host: Host, name: str, actual: str) -> Optional[str]:
    """A package's file that explains the present value. A line for a dirty ratio zeroes the bytes, and the reverse."""
    line = _last(sysctl_files.of_vendor(host), name)
    return line.path if line and meets(path_of(name), line.value if line.name == name else "0", actual) else None


def _last(lines: List[Line], name: str) -> Optional[Line]:
    return next((line for line in reversed(lines) if line.changes(name)), None)


def _selected(text: str) -> str:
    """The selected word in a list such as 'always [madvise] never'."""
    match = re.search(r"\[(.*)\]", text)
    return match.group(1) if match else plain(text)


def _sysfs(host: Host, pattern: str, expected: str) -> Check:
    check_id = "sysfs." + pattern.replace("/sys/", "", 1).replace("/", ".")
    values = {path: host.get(path) for path in host.glob(pattern)}
    readable = {path: _selected(value) for path, value in values.items() if value is not None}
    if not readable:
        return unavailable(check_id, expected, f"{pattern} {'cannot be read' if values else 'does not exist'}")
    faults = [f"{path} is {value}" for path, value in readable.items() if not meets(path, plain(expected), value)]
    return none_of(check_id, expected, faults, "Run `systemctl restart tuned`, and find what changed the value.")


def _thp(host: Host, name: str, expected: str, pending: bool) -> Check:
    check_id, path = "memory.thp" + ("_defrag" if name == "defrag" else ""), f"{_THP}/{name}"
    value = host.get(path)
    if value is None:
        return unavailable(check_id, expected, "the kernel has no transparent huge pages")
    actual, fix, status = _selected(value), f"Run `echo {expected} > {path}`, and find what changed the value.", FAILED
    if name == "enabled" and f"transparent_hugepage={actual}" in cmdline.for_kernel(host.command_line()):
        status = PENDING if pending else FAILED
        fix = "The boot argument transparent_hugepage overrides TuneD. Remove it (boot_args_drop), and reboot."
    return judged(check_id, actual == expected, expected, actual, "Reboot." if status == PENDING else fix, status)
