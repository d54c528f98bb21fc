"""Checks the merged profile's [sysctl], [sysfs] and [vm] sections against the kernel."""

import re
from typing import List, Optional

from tuned_epyc import cmdline
from tuned_epyc.bridge import sysctl_files
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.bridge.sysctl_files import Line, path_of, plain
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, as_names, safe, say
from tuned_epyc.verify.check import FAILED, PENDING, Check, judged, none_of, unavailable
from tuned_epyc.verify.values import meets

# These hold sizes, times and switches. Any other sysctl or file may hold a key, a command or an address.
_TUNABLE = re.compile(
    r"sysctl\.(?:vm\.\w+|net\.core\.(?:busy_\w+|[rw]mem_\w+|netdev_(?:budget\w*|max_backlog)|somaxconn)"
    r"|net\.ipv4\.(?:(?:tcp|udp)_[rw]?mem\w*|tcp_(?:fastopen|low_latency|sack|timestamps))"
    r"|kernel\.(?:(?:sched|hung_task|numa_balancing|watchdog|nmi_watchdog)\w*|timer_migration))"
    r"|sysfs\.(?:kernel\.mm|devices\.system|bus\.workqueue|devices\.virtual\.workqueue)\..*"
)
# The kernel chooses the last part of such a name. Deeper folders are named after interfaces and the like.
_KERNELS_SYSCTL = re.compile(r"((?:fs|kernel|vm|net\.(?:core|ipv[46](?:\.(?:conf|neigh)\..+)?))\.)(\w+)")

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
    return found + [_thp(host, name, Name(value), pending) for name, value in thp.items()]


def _sysctl(host: Host, name: str, expected: str) -> Check:
    path, parts = path_of(name), _KERNELS_SYSCTL.fullmatch(name)
    label = say("{}{}", Name(parts.group(1)), safe(parts.group(2))) if parts and host.exists(path) else Name(name)
    check_id, value = say("sysctl.{}", label), host.get(path)
    expected = _value(check_id, expected)
    if value is None:
        reason = say("the sysctl cannot be read") if host.exists(path) else say("the kernel has no such sysctl")
        return unavailable(check_id, expected, reason)
    actual = _value(check_id, plain(value))
    good = meets(path, expected, actual)
    override = None if good else _overriding_file(host, name, expected)
    if override:
        fix = say(
            "Take the line out of {} and run `systemctl restart tuned`, or set the value in a child profile.", override
        )
        return Check(check_id, FAILED, expected, say("{}, set by {}", actual, override), fix)
    replayed = None if good else _replayed_file(host, name, actual)
    if replayed:
        fix = say("Run `systemctl restart tuned`. `sysctl --system` applies that file over the profile.")
        return Check(check_id, FAILED, expected, say("{}, set by {}", actual, replayed), fix)
    wanted = _value(check_id, expected.lstrip("<>"))
    fix = say("Run `sysctl -w {}='{}'`, and find what changed the value.", label, wanted)
    return judged(check_id, good, expected, actual, fix)


def _overriding_file(host: Host, name: str, expected: str) -> Optional[str]:
    """The administrator's file that overrides the profile's value, if any. TuneD applies it after the profile."""
    line = _last(sysctl_files.of_site(host), name)
    return Name(line.path) if line and not (line.name == name and meets(path_of(name), expected, line.value)) else None


def _replayed_file(host: Host, name: str, actual: str) -> Optional[str]:
    """A package's file that explains the present value. A line for a dirty ratio zeroes the bytes, and the reverse."""
    line = _last(sysctl_files.of_vendor(host), name)
    return Name(line.path) if line and meets(path_of(name), line.value if line.name == name else "0", actual) else None


def _last(lines: List[Line], name: str) -> Optional[Line]:
    return next((line for line in reversed(lines) if line.changes(name)), None)


def _value(check_id: str, text: str) -> str:
    """The value, typed so that a report shows it only for a tunable."""
    return as_names(text) if _TUNABLE.fullmatch(check_id) else text


def _selected(text: str) -> str:
    """The selected word in a list such as 'always [madvise] never'."""
    match = re.search(r"\[(.*)\]", text)
    return match.group(1) if match else plain(text)


def _sysfs(host: Host, pattern: str, expected: str) -> Check:
    check_id = say("sysfs.{}", Name(pattern.replace("/sys/", "", 1).replace("/", ".")))
    expected = _value(check_id, expected)
    values = {path: host.get(path) for path in host.glob(pattern)}
    readable = {Name(path): _value(check_id, _selected(value)) for path, value in values.items() if value is not None}
    if not readable:
        reason = say("cannot be read") if values else say("does not exist")
        return unavailable(check_id, expected, say("{} {}", Name(pattern), reason))
    faults = [say("{} is {}", path, now) for path, now in readable.items() if not meets(path, plain(expected), now)]
    return none_of(check_id, expected, faults, say("Run `systemctl restart tuned`, and find what changed the value."))


def _thp(host: Host, name: str, expected: str, pending: bool) -> Check:
    check_id, path = "memory.thp" + ("_defrag" if name == "defrag" else ""), f"{_THP}/{name}"
    value = host.get(path)
    if value is None:
        return unavailable(check_id, expected, say("the kernel has no transparent huge pages"))
    actual, status = Name(_selected(value)), FAILED
    fix = say("Run `echo {} > {}`, and find what changed the value.", expected, safe(path))
    if name == "enabled" and f"transparent_hugepage={actual}" in cmdline.for_kernel(host.command_line()):
        status = PENDING if pending else FAILED
        fix = say("The boot argument transparent_hugepage overrides TuneD. Remove it (boot_args_drop), and reboot.")
    return judged(check_id, actual == expected, expected, actual, fix, status)
