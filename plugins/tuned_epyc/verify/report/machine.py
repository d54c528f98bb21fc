"""The report's account of the machine: hwloc's export, and the versions of its software."""

import html
import platform
import re
from typing import Dict, Optional

from tuned_epyc import VERSION
from tuned_epyc.host.system import Host
from tuned_epyc.verify.report.scrub import REMOVED, Scrubber

_HWLOC_INFO = re.compile(r'\s*<info name="([^"]*)"')
_KEPT_INFO = (
    *("CPUVendor", "CPUFamilyNumber", "CPUModelNumber", "CPUModel", "CPUStepping", "PCIVendor", "PCIDevice"),
    *("DMISysVendor", "DMIProductName", "DMIBoardVendor", "DMIBoardName", "DMIBIOSVersion", "DMIBIOSDate"),
    *("Architecture", "Backend", "hwlocVersion"),
)
# A site that builds its own kernel or image often puts its name in the version.
_RELEASE_WORD = re.compile(
    r"[a-z]|amd|arch|aws|azure|bpo|cloud|deb|debug|default|el|elrepo|fc|gcp|generic|lowlatency|lts|pve|rc|realtime|rt"
    r"|uek|almalinux|centos|coreos|debian|enterprise|fedora|gnu|hat|leap|linux|opensuse|oracle|red|rocky|server|sp"
    r"|stream|suse|tumbleweed|ubuntu",
    re.IGNORECASE,
)


def topology(xml: str, scrubber: Scrubber) -> str:
    """Edits line by line: hwloc needs its own order of attributes, which ElementTree loses before Python 3.8.

    hwloc writes one element on each line.
    """

    def safe_name(escaped: str) -> str:
        return html.escape(scrubber.name(html.unescape(escaped)))

    lines = []
    for line in xml.split("\n"):
        info = _HWLOC_INFO.match(line)
        if line.lstrip().startswith("<object "):
            lines.append(re.sub(r'(?<= name=")[^"]*', lambda name: safe_name(name.group()), line))
        elif not info or info.group(1) in _KEPT_INFO:
            lines.append(line)
    return "\n".join(lines)


def versions(host: Host, xml: str, scrubber: Scrubber) -> Dict[str, Optional[str]]:
    distribution = _first(r"^PRETTY_NAME=\"?([^\"\n(]*[^\"\s(])", host.get("/etc/os-release"))
    return {
        "tuned-profiles-epyc": VERSION,
        "distribution": _release(distribution, scrubber),
        "kernel": _release(host.get("/proc/sys/kernel/osrelease"), scrubber),
        "tuned": _first(r"^tuned\S* (\S+)", host.run("tuned-adm", "--version").out),
        "systemd": _first(r"^systemd (\S+)", host.run("systemctl", "--version").out),
        "hwloc": _first(r'name="hwlocVersion" value="([^"]*)"', xml),
        "python": platform.python_version(),
    }


def _first(pattern: str, text: Optional[str]) -> Optional[str]:
    match = re.search(pattern, text or "", re.MULTILINE)
    return match.group(1) if match else None


def _release(text: Optional[str], scrubber: Scrubber) -> Optional[str]:
    text = scrubber.host_name(text or "")
    return re.sub(r"[^\W\d_]+", lambda w: w.group() if _RELEASE_WORD.fullmatch(w.group()) else REMOVED, text) or None
