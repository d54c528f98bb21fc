"""Compares a value in a profile with the form in which the kernel prints that value."""

import os
import re
from typing import FrozenSet, List

# Only a file's name tells a hexadecimal mask, a list and a decimal number apart: 10 can be any of the three.
_LIST_FILE = re.compile(r"watchdog_cpumask|ip_local_reserved_ports|cpuset\.(cpus|mems).*|.*[u_]list")
_MASK_FILE = re.compile(r".*cpumask|[rx]ps_cpus|xps_rxqs|rps_default_mask|flow_limit_cpu_bitmap")

_LIST = re.compile(r"[0-9]{1,5}(-[0-9]{1,5})?(,[0-9]{1,5}(-[0-9]{1,5})?)*")
_MASK = re.compile(r"[0-9a-f]+(,[0-9a-f]+)*", re.IGNORECASE)
# A number with a leading zero is left out, because some files read it as octal and others as decimal.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*|0x[0-9a-f]+)", re.IGNORECASE)
_TRUE, _FALSE = ("1", "y", "yes", "on", "true"), ("0", "n", "no", "off", "false")
_BOOLEANS = {"Y": _TRUE, "1": _TRUE, "N": _FALSE, "0": _FALSE}


def meets(path: str, expected: str, actual: str) -> bool:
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
