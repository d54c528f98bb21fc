"""Host reads and changes the running machine. Tests give it the root of a made-up tree instead."""

import array
import fcntl
import glob
import os
import re
import socket
import struct
import time
from typing import Callable, List, Optional, Sequence

from tuned_epyc import cmdline, cpulist, files, process
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.machine import hwloc
from tuned_epyc.machine.model import Topology

CPU_FOLDER = "/sys/devices/system/cpu"
RUN_FOLDER = "/run/tuned-epyc"
JOURNAL = RUN_FOLDER + "/journal.json"

_SIOCETHTOOL = 0x8946


class Host:
    def __init__(self, root: str = "") -> None:
        self.root = root

    def path(self, path: str) -> str:
        return self.root + path

    def read(self, path: str) -> str:
        """Returns the stripped text."""
        return self.read_bytes(path).decode("utf-8", "replace").strip()

    def read_bytes(self, path: str) -> bytes:
        """Uses plain system calls, because verify reads tens of thousands of files."""
        descriptor = os.open(self.root + path, os.O_RDONLY)
        try:
            chunks = list(iter(lambda: os.read(descriptor, 65536), b""))
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(descriptor)
        return b"".join(chunks)

    def read_exactly(self, path: str) -> str:
        """Returns text that `save` and `replace` turn back into the very same bytes."""
        return self.read_bytes(path).decode("utf-8", "surrogateescape")

    def read_if_present(self, path: str) -> Optional[str]:
        """Returns None for a file that does not exist. Unlike `get`, it raises for any other failure."""
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def get(self, path: str) -> Optional[str]:
        """Returns None for a file that is absent or cannot be read."""
        try:
            return self.read(path)
        except OSError:
            return None

    def start_of(self, path: str, size: int) -> str:
        """The first bytes of a file, or nothing if it cannot be read. The kernel then generates little more."""
        try:
            with os.fdopen(os.open(self.root + path, os.O_RDONLY), "rb", buffering=0) as stream:
                return stream.read(size).decode("utf-8", "replace")
        except OSError:
            return ""

    def exists(self, path: str) -> bool:
        return os.path.exists(self.root + path)

    def changed_at(self, path: str) -> int:
        """In nanoseconds since 1970, or 0 for a file that does not exist."""
        try:
            return os.stat(self.root + path).st_mtime_ns
        except OSError:
            return 0

    def names(self, folder: str) -> List[str]:
        """Lists a folder. An absent folder, such as that of a task that has just ended, counts as empty."""
        try:
            return sorted(os.listdir(self.root + folder))
        except OSError:
            return []

    def names_if_present(self, folder: str) -> List[str]:
        """Unlike `names`, this raises for a folder that exists but cannot be read."""
        try:
            return sorted(os.listdir(self.root + folder))
        except FileNotFoundError:
            return []

    def real_path(self, path: str) -> str:
        return os.path.realpath(self.root + path)[len(self.root) :]

    def glob(self, pattern: str) -> List[str]:
        return sorted(path[len(self.root) :] for path in glob.glob(glob.escape(self.root) + pattern))

    def cpus(self, name: str) -> CpuSet:
        """Reads one of the kernel's CPU lists, such as online or nohz_full. An unset list can read '(null)'."""
        return cpulist.parse((self.get(f"{CPU_FOLDER}/{name}") or "").replace("(null)", ""))

    def command_line(self) -> List[str]:
        """All the words, with any -- and what follows it. cmdline.for_kernel() gives the kernel's own."""
        return cmdline.split(self.read("/proc/cmdline"))

    def kernel_release(self) -> List[int]:
        """The first two numbers, such as [6, 12]. Empty if /proc does not give them."""
        return [int(part) for part in re.findall(r"\d+", self.get("/proc/sys/kernel/osrelease") or "")[:2]]

    def boot_id(self) -> str:
        return self.get("/proc/sys/kernel/random/boot_id") or "unknown"  # A chroot may have no /proc.

    def topology(self) -> Topology:
        return hwloc.load()

    def is_root(self) -> bool:
        return os.geteuid() == 0

    def uptime(self) -> float:
        return float(self.read("/proc/uptime").split()[0])

    def clock(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def run(self, *command: str, stdin: str = "") -> process.Result:
        return process.run(command, stdin=stdin)

    def write(self, path: str, value: str) -> None:
        """Writes to a file of the kernel's. It never creates the file."""
        descriptor = os.open(self.root + path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, (value + "\n").encode())
        finally:
            os.close(descriptor)

    def save(self, path: str, text: str, mode: int = 0o644) -> None:
        files.replace(self.root + path, text, mode)

    def provide(self, path: str, text: str, mode: int = 0o644) -> None:
        """Saves a file of our own unless it has this text already, so that a restart of TuneD writes nothing."""
        if not self.exists(path) or self.read_exactly(path) != text:
            self.save(path, text, mode)

    def replace(self, path: str, text: str) -> bool:
        """Replaces another program's file if its text differs, and returns whether it did. The file's mode and
        symbolic links to the file stay."""
        if text == self.read_exactly(path):
            return False
        real = self.real_path(path)
        self.save(real, text, os.stat(self.path(real)).st_mode & 0o7777)
        return True

    def edit(self, path: str, change: Callable[[str], str]) -> bool:
        return self.replace(path, change(self.read_exactly(path)))

    def backdate(self, path: str, nanoseconds: int) -> None:
        os.utime(self.root + path, ns=(nanoseconds, nanoseconds))

    def remove(self, path: str) -> None:
        if os.path.lexists(self.root + path):
            os.unlink(self.root + path)

    def remove_if_empty(self, folder: str) -> None:
        if not os.listdir(self.root + folder):
            os.rmdir(self.root + folder)

    def affinity(self, tid: int) -> CpuSet:
        """Much cheaper than /proc, and without the CPUs that are offline. Empty for a task that has ended."""
        try:
            return frozenset(os.sched_getaffinity(tid))
        except ProcessLookupError:
            return cpulist.NO_CPUS

    def set_affinity(self, tid: int, cpus: CpuSet) -> None:
        os.sched_setaffinity(tid, cpus)

    def ethtool(self, interface: str, words: Sequence[int]) -> List[int]:
        """Sends a request of 32-bit words to the interface's driver, and returns them as the driver left them."""
        data = array.array("I", words)
        with socket.socket(type=socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(interface), data.buffer_info()[0]))
        return list(data)

    def set_scheduler(self, tid: int, policy: int, priority: int) -> None:
        os.sched_setscheduler(tid, policy, os.sched_param(priority))


def output_of(host: Host, *command: str) -> str:
    result = host.run(*command)
    if result.status:
        raise OSError(f"`{' '.join(command)}` failed: {' '.join(result.err.split())}")
    return result.out
