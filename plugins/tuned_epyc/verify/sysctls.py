"""Checks the merged profile's [sysctl], [sysfs] and [vm] sections against the kernel."""

import os
import re
from typing import Dict, List, Optional

from tuned_epyc import cmdline
from tuned_epyc.bridge import published
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.host.system import Host
from tuned_epyc.verify.check import ADVICE, FAILED, PENDING, Check, judged, none_of, unavailable
from tuned_epyc.verify.values import meets

# TuneD applies these folders again after the profile. Of two files with the same name, the first folder's wins.
_FOLDERS = ("/run/sysctl.d", "/etc/sysctl.d")
_THP = "/sys/kernel/mm/transparent_hugepage"
_THP_OPTIONS = {
    "transparent_hugepage": "enabled",
    "transparent_hugepages": "enabled",
    "transparent_hugepage.defrag": "defrag",
}
# The kernel zeroes the ratio when the bytes are set, and the other way round.
_TWINS = {"vm.dirty_ratio": "vm.dirty_bytes", "vm.dirty_background_ratio": "vm.dirty_background_bytes"}
# Release 1.3.0 did not set these. An upgrade restarts nothing, so they must not fail a host until TuneD has seen them.
_NEWER = ("vm.compaction_proactiveness", "vm.compact_unevictable_allowed")


def checks(host: Host, active: Active, pending: bool) -> List[Check]:
    found = [_sysctl(host, name, value) for name, value in _in_force(active.options("sysctl")).items()]
    found += [_sysfs(host, pattern, value) for pattern, value in active.options("sysfs").items()]
    thp = {_THP_OPTIONS[option]: value for option, value in active.options("vm").items() if option in _THP_OPTIONS}
    return found + [_thp(host, name, value, pending) for name, value in thp.items()]


def _in_force(options: Dict[str, str]) -> Dict[str, str]:
    """Where a profile sets both a dirty ratio and its bytes, only the later line takes effect."""
    order = list(options)
    lost = [min(pair, key=order.index) for pair in _TWINS.items() if set(pair) <= set(options)]
    return {name: _plain(value) for name, value in options.items() if name not in lost}


def _plain(value: str) -> str:
    return " ".join(value.strip('"').split())


def _path_of(sysctl: str) -> str:
    return "/proc/sys/" + sysctl.translate(str.maketrans("./", "/."))


def _sysctl(host: Host, name: str, expected: str) -> Check:
    check_id, path = f"sysctl.{name}", _path_of(name)
    value = host.get(path)
    if value is None:
        return unavailable(
            check_id, expected, "the sysctl cannot be read" if host.exists(path) else "the kernel has no such sysctl"
        )
    actual = _plain(value)
    good = meets(path, expected, actual)
    override = None if good else _overriding_file(host, name, expected)
    if override:
        fix = f"Take the line out of {override} and run `systemctl restart tuned`, or set the value in a child profile."
        return Check(check_id, FAILED, expected, f"{actual}, set by {override}", fix)
    if not good and name in _NEWER and _was_upgraded(host):
        fix = "The upgraded profile sets this. Run `systemctl restart tuned`, or reboot."
        return Check(check_id, ADVICE, expected, actual, fix)
    fix = f"Run `sysctl -w {name}='{expected.lstrip('<>')}'`, and find what changed the value."
    return judged(check_id, good, expected, actual, fix)


def _was_upgraded(host: Host) -> bool:
    """Whether this package was installed after TuneD last loaded the profile."""
    return host.exists(published.PLAN) and os.stat(__file__).st_ctime > os.stat(host.path(published.PLAN)).st_mtime


def _overriding_file(host: Host, name: str, expected: str) -> Optional[str]:
    """The sysctl file that overrides the profile's value, if any. TuneD applies such files after the profile."""
    by_name = {os.path.basename(path): path for folder in reversed(_FOLDERS) for path in host.glob(folder + "/*.conf")}
    twins = [other for pair in _TWINS.items() if name in pair for other in pair]
    for path in ["/etc/sysctl.conf", *(by_name[file] for file in sorted(by_name, reverse=True))]:
        for spelling, value in reversed(re.findall(r"^\s*-?([\w./-]+)\s*=(.*)", host.get(path) or "", re.MULTILINE)):
            key = spelling.replace("/", ".")
            if key == name or key in twins:
                return None if key == name and meets(_path_of(name), expected, _plain(value)) else path
    return None


def _selected(text: str) -> str:
    """The selected word in a list such as 'always [madvise] never'."""
    match = re.search(r"\[(.*)\]", text)
    return match.group(1) if match else _plain(text)


def _sysfs(host: Host, pattern: str, expected: str) -> Check:
    check_id = "sysfs." + pattern.replace("/sys/", "", 1).replace("/", ".")
    values = {path: host.get(path) for path in host.glob(pattern)}
    readable = {path: _selected(value) for path, value in values.items() if value is not None}
    if not readable:
        return unavailable(check_id, expected, f"{pattern} {'cannot be read' if values else 'does not exist'}")
    faults = [f"{path} is {value}" for path, value in readable.items() if not meets(path, _plain(expected), value)]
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
