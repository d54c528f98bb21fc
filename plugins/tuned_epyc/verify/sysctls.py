"""Checks the merged profile's [sysctl], [sysfs] and [vm] sections against the values that the kernel prints."""

import os
import re
from typing import FrozenSet, List, Optional

from tuned_epyc import cmdline
from tuned_epyc.bridge import sysctl_files
from tuned_epyc.bridge.active_profile import Active
from tuned_epyc.bridge.sysctl_files import Line, path_of, plain
from tuned_epyc.host.system import Host
from tuned_epyc.message import Name, as_names, safe, say
from tuned_epyc.verify.check import FAILED, PASSED, PENDING, Check, judged, none_of, unavailable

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

# Only a file's name tells a hexadecimal mask, a list and a decimal number apart: 10 can be any of the three.
_LIST_FILE = re.compile(r"watchdog_cpumask|ip_local_reserved_ports|cpuset\.(cpus|mems).*|.*[u_]list")
_MASK_FILE = re.compile(r".*cpumask|[rx]ps_cpus|xps_rxqs|rps_default_mask|flow_limit_cpu_bitmap")

_LIST = re.compile(r"[0-9]{1,5}(-[0-9]{1,5})?(,[0-9]{1,5}(-[0-9]{1,5})?)*")
_MASK = re.compile(r"[0-9a-f]+(,[0-9a-f]+)*", re.IGNORECASE)
# A number with a leading zero is left out, because some files read it as octal and others as decimal.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*|0x[0-9a-f]+)", re.IGNORECASE)
_TRUE, _FALSE = ("1", "y", "yes", "on", "true"), ("0", "n", "no", "off", "false")
_BOOLEANS = {"Y": _TRUE, "1": _TRUE, "N": _FALSE, "0": _FALSE}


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
    if _meets(path, expected, actual):
        return Check(check_id, PASSED, expected, actual)
    site = _last(sysctl_files.of_site(host), name)
    # TuneD applies the administrator's files after the profile.
    if site and not (site.name == name and _meets(path, expected, site.value)):
        fix = say("Take the line out of {} and run `systemctl restart tuned`", Name(site.path))
        fix += say(", or set the value in a child profile.")
        return Check(check_id, FAILED, expected, say("{}, set by {}", actual, Name(site.path)), fix)
    vendor = _last(sysctl_files.of_vendor(host), name)
    # A package's file may explain the present value. A line for a dirty ratio zeroes the bytes, and the reverse.
    if vendor and _meets(path, vendor.value if vendor.name == name else "0", actual):
        fix = say("Run `systemctl restart tuned`. `sysctl --system` applies that file over the profile.")
        return Check(check_id, FAILED, expected, say("{}, set by {}", actual, Name(vendor.path)), fix)
    wanted = _value(check_id, expected.lstrip("<>"))
    fix = say("Run `sysctl -w {}='{}'`, and find what changed the value.", label, wanted)
    return Check(check_id, FAILED, expected, actual, fix)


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
    faults = [say("{} is {}", path, now) for path, now in readable.items() if not _meets(path, plain(expected), now)]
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


def _meets(path: str, expected: str, actual: str) -> bool:
    """Both values must have single spaces between their words."""
    name = os.path.basename(path)
    # In a TuneD profile, >N means at least N, and <N means at most N.
    if re.fullmatch(r"[<>]-?[0-9]+", expected) and re.fullmatch(r"-?[0-9]+", actual):
        return int(actual) >= int(expected[1:]) if expected[0] == ">" else int(actual) <= int(expected[1:])
    if _LIST_FILE.fullmatch(name) and _LIST.fullmatch(expected) and _LIST.fullmatch(actual):
        return _members(expected) == _members(actual)
    if _MASK_FILE.fullmatch(name) and _MASK.fullmatch(expected) and _MASK.fullmatch(actual):
        return _bits(expected) == _bits(actual)
    wanted, found = _numbers(expected), _numbers(actual)
    if wanted and found:
        # A sysctl with several numbers, such as kernel.printk, keeps those that a write leaves out.
        return wanted == (found[: len(wanted)] if path.startswith("/proc/sys/") else found)
    return expected == actual or expected.lower() in _BOOLEANS.get(actual, ())


def _members(text: str) -> FrozenSet[int]:
    """A list can hold ports, which lie above the highest number that cpulist accepts."""
    ranges = (item.split("-") for item in text.split(","))
    return frozenset(member for ends in ranges for member in range(int(ends[0]), int(ends[-1]) + 1))


def _bits(mask: str) -> int:
    """Each comma ends a group of 32 bits, however few digits the group has."""
    return int("".join(group.zfill(8) for group in mask.split(",")), 16)


def _numbers(text: str) -> List[int]:
    """Empty unless every word is a number."""
    words = text.split()
    return [int(word, 0) for word in words] if all(map(_NUMBER.fullmatch, words)) else []
