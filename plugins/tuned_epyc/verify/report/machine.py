"""The report's account of the machine: hwloc's export, what that lacks, and the versions of the software."""

import html
import platform
import re
from typing import Any, Dict, List, NamedTuple, Optional

from tuned_epyc import VERSION, cmdline
from tuned_epyc.host import pcie
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import kernel_args
from tuned_epyc.verify.firmware import dmi
from tuned_epyc.verify.firmware.rule import Unseen
from tuned_epyc.verify.report import public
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


class Dimm(NamedTuple):
    """A field is 0 where the firmware does not give it."""

    bytes: int
    rank: int
    speed: int


class Hardware(NamedTuple):
    """An empty list means that nothing could be read, as without root."""

    microcode: List[str]  # Each version that a CPU has.
    dimms: List[Dimm]
    links: List[pcie.Link]


def hardware(host: Host, machine: Topology) -> Hardware:
    versions = {host.get(path) or "" for path in host.glob(f"{CPU_FOLDER}/cpu[0-9]*/microcode/version")}
    try:
        dimms = [Dimm(slot.size, slot.rank, slot.speed) for slot in dmi.slots(host) if slot.fitted]
    except Unseen:
        dimms = []
    return Hardware(sorted(filter(None, versions)), dimms, pcie.links(host, machine))


def arguments(host: Host, scrubber: Scrubber) -> List[str]:
    """The running kernel's tuning arguments. A placeholder for any other would differ between like machines."""
    words = cmdline.for_kernel(cmdline.split(host.get("/proc/cmdline") or ""))
    return [scrubber.argument(word) for word in words if kernel_args.name(word) in public.TUNING_ARGUMENTS]


def measurement(data: Dict[str, Any], profile: Optional[str], scrubber: Scrubber) -> Dict[str, Any]:
    """All other text in it is our own wording with numbers, or is in the report's topology too."""
    return {**data, "hostname": REMOVED, "kernel": release(data["kernel"], scrubber) or REMOVED, "profile": profile}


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
        "distribution": release(distribution, scrubber),
        "kernel": release(host.get("/proc/sys/kernel/osrelease"), scrubber),
        "tuned": _first(r"^tuned\S* (\S+)", host.run("tuned-adm", "--version").out),
        "systemd": _first(r"^systemd (\S+)", host.run("systemctl", "--version").out),
        "hwloc": _first(r'name="hwlocVersion" value="([^"]*)"', xml),
        "python": platform.python_version(),
    }


def _first(pattern: str, text: Optional[str]) -> Optional[str]:
    match = re.search(pattern, text or "", re.MULTILINE)
    return match.group(1) if match else None


def release(text: Optional[str], scrubber: Scrubber) -> Optional[str]:
    text = scrubber.host_name(text or "")
    return re.sub(r"[^\W\d_]+", lambda w: w.group() if _RELEASE_WORD.fullmatch(w.group()) else REMOVED, text) or None
