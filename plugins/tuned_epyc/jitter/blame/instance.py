"""A tracing instance of our own, which leaves the system's trace and other tools' instances alone."""

import contextlib
import errno
import fcntl
import os
import subprocess
from typing import Iterator

from tuned_epyc import cpulist
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError, Warnings
from tuned_epyc.host.system import Host
from tuned_epyc.jitter.blame.records import EVENTS, Event

INSTANCES = "/sys/kernel/tracing/instances"
_PREFIX = "epyc-jitter-"
# This script removes the instance when its input closes, which happens even if we are killed. It tries several
# times, because the kernel refuses while our files are still open.
_REMOVER = "trap '' HUP INT TERM; read -r _; for _ in 1 2 3 4 5; do rmdir \"$1\" 2>&- && exit; sleep 0.2; done"


class Instance:
    """The buffers keep their default size. Resizing queues work on every CPU, and so hangs beside a FIFO task."""

    def __init__(self, host: Host, folder: str, pipe: int) -> None:
        self._host, self._folder, self._pipe = host, folder, pipe
        self._events = [event for event in EVENTS if host.exists(f"{folder}/events/{event.path}/enable")]
        self.enabled = {event.name for event in self._events}

    @property
    def is_recording(self) -> bool:
        return self._host.get(f"{self._folder}/tracing_on") == self._host.get(self._path(self._events[-1])) == "1"

    def _path(self, event: Event, name: str = "enable") -> str:
        return f"{self._folder}/events/{event.path}/{name}"

    def set_up(self, cpus: CpuSet) -> None:
        self.record(False)
        self._write("trace_clock", "mono_raw")
        # A new instance copies the options of the system's trace, and these would change the format.
        for option in ("latency-format", "record-tgid", "raw", "hex", "bin", "fields", "stacktrace", "userstacktrace"):
            with contextlib.suppress(FileNotFoundError):
                self._write(f"options/{option}", "0")
        for option in ("context-info", "irq-info"):
            self._write(f"options/{option}", "1")
        self.follow(cpus)
        for event in self._events:
            self._host.write(self._path(event), "1")

    def follow(self, cpus: CpuSet) -> None:
        """Sets the measured CPUs. That patches no code in the kernel, and so interrupts no CPU."""
        for event in self._events:
            condition = self._set_filter(event, cpus)
            if event.with_stack:
                trigger = self._path(event, "trigger")
                if self._host.read(trigger).startswith("stacktrace"):
                    self._host.write(trigger, "!stacktrace")
                self._host.write(trigger, f"stacktrace if {condition}" if condition else "stacktrace")

    def _set_filter(self, event: Event, cpus: CpuSet) -> str:
        """Sets the first of the event's filters that this kernel accepts, and returns it."""
        for template in event.filters:
            condition = _filter_text(template, cpus)
            try:
                self._host.write(self._path(event, "filter"), condition or "0")
                return condition
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        raise UserError(f"the kernel refuses our filter for {event.name}", "Name fewer ranges of CPUs.")

    def record(self, on: bool) -> None:
        """Pauses or resumes, which interrupts no CPU."""
        self._write("tracing_on", str(int(on)))

    def read(self, most: int) -> bytes:
        """Stops after `most` bytes, or when the buffers are empty."""
        data = bytearray()
        with contextlib.suppress(BlockingIOError):
            for chunk in iter(lambda: os.read(self._pipe, 65536), b""):
                data += chunk
                if len(data) >= most:
                    break
        return bytes(data)

    def _write(self, name: str, value: str) -> None:
        self._host.write(f"{self._folder}/{name}", value)


def _filter_text(template: str, cpus: CpuSet) -> str:
    def among(field: str) -> str:
        ranges = [f"({field}>={first}&&{field}<={last})" for first, last in cpulist.ranges(cpus)]
        return f"({'||'.join(ranges) or field + '==99999'})"

    fields = {field: among(field) for field in ("CPU", "cpu", "target_cpu", "dest_cpu", "orig_cpu")}
    return template.format(list=cpulist.to_text(cpus), **fields)


def check(host: Host, what: str) -> None:
    if not host.is_root():
        raise UserError(f"{what} needs root, to trace the kernel", "Use sudo.")
    if not host.exists(INSTANCES):
        fix = "Run `mount -t tracefs tracefs /sys/kernel/tracing`. Lockdown in confidentiality mode forbids tracing."
        raise UserError(f"{what} needs the kernel's tracing, and {INSTANCES} is missing", fix)


@contextlib.contextmanager
def opened(host: Host) -> Iterator[Instance]:
    folder = f"{INSTANCES}/{_PREFIX}{os.getpid()}"
    command = ["sh", "-c", _REMOVER, "epyc-jitter-remover", host.path(folder)]
    remover = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    with remover, attached(host, folder) as trace:
        yield trace


@contextlib.contextmanager
def attached(host: Host, folder: str) -> Iterator[Instance]:
    """Makes the instance if there is none, and leaves it in place."""
    os.makedirs(host.path(folder), exist_ok=True)
    # The kernel wakes a waiting reader by interrupting the CPU that wrote the record, so we never wait.
    pipe = os.open(host.path(f"{folder}/trace_pipe"), os.O_RDONLY | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(pipe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is reading {folder}", "Stop that one first.") from None
        yield Instance(host, folder, pipe)
    finally:
        os.close(pipe)


def remove_abandoned(host: Host) -> Warnings:
    """Removes the instances of earlier runs that were killed together with their remover process.

    The kernel refuses to remove an instance that a live run is reading.
    """
    warnings = []
    for name in host.names(INSTANCES):
        if name.startswith(_PREFIX):
            with contextlib.suppress(OSError):
                os.rmdir(host.path(f"{INSTANCES}/{name}"))
                warnings.append(f"An earlier --blame had left tracing on. Removing {name} interrupted every CPU.")
    return Warnings(warnings)
