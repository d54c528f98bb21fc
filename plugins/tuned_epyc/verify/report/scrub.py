"""Removes the names, addresses and ids that would identify a machine or its site."""

import re
from typing import Any, Dict, Iterable, Match

from tuned_epyc.planning import kernel_args

REMOVED = "removed"

_IDENTIFIERS = re.compile(
    r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"  # UUID
    r"|(?:[0-9a-f]{2}:){5,}[0-9a-f]{2}|(?:[0-9a-f]{2}-){5,}[0-9a-f]{2}"  # MAC
    r"|(?:[0-9a-f]{4}:){3,}[0-9a-f]{4}"  # InfiniBand GUID
    r"|(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|[0-9a-f:]{0,39}::[0-9a-f:]{1,39}(?:\.[0-9]+){0,3}"  # IPv6
    r"|(?:[0-9]{1,3}\.){3}[0-9]{1,3}"  # IPv4
    r"|[0-9a-f]{16,}|(?=[0-9]*[a-f])[0-9a-f]{12,}",  # Machine and container ids. Up to 15 decimal digits are a size.
    re.IGNORECASE,
)
_NAMED_BY_MAC = re.compile(r"(enx|wlx|wwx|ibx)[0-9a-f]{4,}", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"([\w.-]{1,64})=([^\s;'`]*[^\s;'`.,)])")
_PLAIN_VALUE = re.compile(r"[0-9]{1,6}[KMG]?(?:[-,][0-9]{1,6})*|on|off|auto|force")
# Arguments whose values are the kernel's own keywords.
_KEYWORD_ARGUMENTS = (
    *kernel_args.ISOLATING,
    *("tsc", "clocksource", "idle", "iommu", "amd_iommu", "amd_pstate", "mce", "mitigations", "numa_balancing"),
    *("pci", "pcie_aspm.policy", "cpufreq.default_governor", "preempt", "transparent_hugepage"),
)
# A path outside the system's folders is a cgroup or the site's own, and may name services, users or customers.
_PRIVATE_PATH = re.compile(
    r"(?<![^\s'\"(])(?!/(?:etc|boot|usr|lib|run|var|proc|dev|sys(?!/fs/cgroup/))\b|/init\.scope)"
    r"((?:/sys/fs/cgroup)?(?:/(?:system|user|machine|qemu|kubepods)\.slice)?)/[^\s'\"]*[^\s'\".,;:)]"
)
_HWLOC_INFO = re.compile(r'\s*<info name="([^"]*)"')
_KEPT_INFO = (
    *("CPUVendor", "CPUFamilyNumber", "CPUModelNumber", "CPUModel", "CPUStepping", "PCIVendor", "PCIDevice"),
    *("DMISysVendor", "DMIProductName", "DMIBoardVendor", "DMIBoardName", "DMIBIOSVersion", "DMIBIOSDate"),
    *("Architecture", "Backend", "hwlocVersion"),
)


class Scrubber:
    """Use one Scrubber for a whole report, so that an interface gets the same placeholder in every file."""

    def __init__(self, host_names: Iterable[str]) -> None:
        whole = [name for name in host_names if name not in ("", "(none)")]
        parts = sorted({part for name in whole for part in (name, *name.split(".", 1)) if part}, key=len, reverse=True)
        names = "|".join(map(re.escape, parts)) or "(?!)"
        self._host = re.compile(rf"(?<![a-z0-9])(?:{names})(?![a-z0-9])(?:\.[a-z0-9-]+)*", re.IGNORECASE)
        self._interfaces: Dict[str, str] = {}

    def host_name(self, text: str) -> str:
        return self._host.sub(REMOVED, text)

    def text(self, text: str) -> str:
        text = _NAMED_BY_MAC.sub(self._interface, text)
        text = _PRIVATE_PATH.sub(rf"\1/{REMOVED}", _ASSIGNMENT.sub(_assignment, text))
        return self.host_name(_IDENTIFIERS.sub(REMOVED, text))

    def fields(self, data: Dict[str, Any], *names: str) -> Dict[str, Any]:
        """Scrubs only the named free-text fields. On a host called node1 or epyc, scrubbing would damage the rest."""
        return {key: self._value(value) if key in names else value for key, value in data.items()}

    def _value(self, value: Any) -> Any:
        return [self.text(item) for item in value] if isinstance(value, list) else self.text(value)

    def hwloc_xml(self, xml: str) -> str:
        """Edits line by line: hwloc needs its own order of attributes, which ElementTree loses before Python 3.8.

        hwloc writes one element on each line.
        """
        lines = []
        for line in xml.split("\n"):
            info = _HWLOC_INFO.match(line)
            if line.lstrip().startswith("<object "):
                lines.append(re.sub(r'(?<= name=")[^"]*', lambda name: self.text(name.group()), line))
            elif not info or info.group(1) in _KEPT_INFO:
                lines.append(line)
        return "\n".join(lines)

    def _interface(self, match: Match[str]) -> str:
        return self._interfaces.setdefault(match.group().lower(), f"{match.group(1)}-{len(self._interfaces)}")


def _assignment(match: Match[str]) -> str:
    """Keeps only values that are known to be harmless: any argument may hold an address, a volume or a secret."""
    name, value = match.groups()
    plain = kernel_args.name(name) in _KEYWORD_ARGUMENTS or _PLAIN_VALUE.fullmatch(value)
    return match.group() if plain else f"{name}={REMOVED}"
