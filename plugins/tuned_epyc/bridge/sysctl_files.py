"""The sysctl files that TuneD replays after a profile. The administrator's win over the profile, and no others do."""

import os
import re
from typing import Callable, Dict, Iterable, List, NamedTuple, Sequence

from tuned_epyc.bridge import active_profile
from tuned_epyc.errors import NO_WARNINGS, Warnings, one_line
from tuned_epyc.host.system import Host

# Of two files with the same name, the first folder's wins.
_SITE_FOLDERS = ("/run/sysctl.d", "/etc/sysctl.d")
_VENDOR_FOLDERS = ("/usr/local/lib/sysctl.d", "/usr/lib/sysctl.d", "/lib/sysctl.d")
# The kernel zeroes the ratio when the bytes are set, and the other way round.
_PAIRS = {"vm.dirty_ratio": "vm.dirty_bytes", "vm.dirty_background_ratio": "vm.dirty_background_bytes"}
_TWINS = {**_PAIRS, **{other: one for one, other in _PAIRS.items()}}


class Line(NamedTuple):
    name: str
    value: str
    path: str = ""  # Empty for a line of the profile.

    def changes(self, name: str) -> bool:
        return name in (self.name, _TWINS.get(self.name))


def plain(value: str) -> str:
    return " ".join(value.strip('"').split())


def path_of(sysctl: str) -> str:
    return "/proc/sys/" + sysctl.translate(str.maketrans("./", "/."))


def of_profile(options: Dict[str, str]) -> List[Line]:
    return [Line(name, plain(value)) for name, value in options.items()]


def of_site(host: Host) -> List[Line]:
    """The administrator's lines, in the order in which they are applied."""
    return _lines(host, [*_files(host, _SITE_FOLDERS), "/etc/sysctl.conf"])


def of_vendor(host: Host) -> List[Line]:
    """The lines of packages, if this TuneD replays them. SUSE's sysctl reads the kernel package's file first."""
    # TuneD before 2.11, as on SLES 15, runs `sysctl --system`. Later versions read only the administrator's files.
    if active_profile.tuned_version() >= (2, 11):
        return []
    files = _files(host, _SITE_FOLDERS + _VENDOR_FOLDERS)
    kernel = f"/boot/sysctl.conf-{host.get('/proc/sys/kernel/osrelease')}"
    return _lines(host, [kernel, *(path for path in files if path.startswith(_VENDOR_FOLDERS))])


def in_force(lines: Iterable[Line]) -> List[Line]:
    """Leaves out each line that a later one undoes."""
    kept: List[Line] = []
    for line in lines:
        kept = [earlier for earlier in kept if not line.changes(earlier.name)] + [line]
    return kept


def undo_vendor_replay(host: Host, expand: Callable[[str], str]) -> Warnings:
    """Gives the profile's sysctls the values that a later TuneD would leave, and returns any failures. `expand` puts
    the daemon's variables in a text."""
    vendor = of_vendor(host)
    if not vendor or not active_profile.replays_sysctls(host):
        return NO_WARNINGS
    wanted = of_profile(active_profile.options_in_daemon(host, "sysctl", expand))
    hit = [line for line in wanted if any(each.changes(line.name) for each in vendor)]
    site = [line for line in of_site(host) if any(line.changes(each.name) for each in hit)]
    failures = []
    for line in in_force(hit + site):
        try:
            _set(host, line)
        except OSError as error:
            failures.append(f"Cannot set {line.name} to {line.value}: {one_line(error)}")
    return Warnings(failures)


def _set(host: Host, line: Line) -> None:
    actual, value = host.get(path_of(line.name)), line.value
    if actual is None:
        return  # The kernel has no such sysctl, and verify says so.
    if re.fullmatch(r"[<>]-?[0-9]+", value) and re.fullmatch(r"-?[0-9]+", actual):  # At least N, or at most N.
        value = str((max if value[0] == ">" else min)(int(actual), int(value[1:])))
    if value != plain(actual):
        host.write(path_of(line.name), value)


def _files(host: Host, folders: Sequence[str]) -> List[str]:
    by_name = {os.path.basename(path): path for folder in reversed(folders) for path in host.glob(folder + "/*.conf")}
    return [by_name[name] for name in sorted(by_name)]


def _lines(host: Host, paths: Sequence[str]) -> List[Line]:
    return [
        Line(name.replace("/", "."), plain(value), path)
        for path in paths
        for name, value in re.findall(r"^\s*-?([\w./-]+)\s*=(.*)", host.get(path) or "", re.MULTILINE)
    ]
