"""The emulated EPYC: QEMU's command line, process, monitor and serial console."""

import contextlib
import hashlib
import json
import socket
import subprocess
import threading
import time
from pathlib import Path

from . import emulator_faults, host, loaders

QEMU = "qemu-system-x86_64"
LOCK = Path("/run/lock/tuned-profiles-epyc-guest.lock")
PANIC_END = "end Kernel panic"
BEFORE_BOOT = "before-boot"
OVMF_CODE = loaders.OVMF / "OVMF_CODE_4M.fd"

# x-force-features lets topoext through, without which the kernel sees no L3 topology. It also lets through these,
# which the emulator cannot run. Without invtsc the TSC counts as unstable and the tick never stops.
NOT_EMULATED = (
    *("rdseed", "sha-ni", "rdpid", "xsavec", "xsaves", "3dnowprefetch", "misalignsse", "osvw", "perfctr-core"),
    *("fxsr-opt", "amd-stibp", "clzero", "ibpb", "wbnoinvd", "xsaveerptr", "nrip-save"),
)
BOARD = ("-nodefaults", "-display", "none", "-machine", "q35,sata=off,smbus=off,i8042=off,vmport=off,smm=off")
EPYC = (
    *BOARD,
    *("-accel", "tcg,thread=multi,tb-size=1024", "-smp", "16,sockets=2,dies=2,cores=2,threads=2", "-m", "4G"),
    *("-cpu", "EPYC-Rome,x-force-features=on,topoext=on,invtsc=on," + ",".join(f"-{f}" for f in NOT_EMULATED)),
    *("-object", "memory-backend-ram,id=m0,size=2G", "-numa", "node,nodeid=0,cpus=0-7,memdev=m0"),
    *("-object", "memory-backend-ram,id=m1,size=2G", "-numa", "node,nodeid=1,cpus=8-15,memdev=m1"),
    *("-numa", "dist,src=0,dst=1,val=32"),
    *("-device", "virtio-blk-pci,drive=disk,bootindex=0"),
    *("-device", "virtio-net-pci,netdev=ssh,id=nic0,mac=52:54:00:12:34:56,romfile="),
    *("-device", "pcie-root-port,id=port1,chassis=1", "-device", "pcie-root-port,id=port2,chassis=2"),
)

_in_this_process = threading.Lock()


@contextlib.contextmanager
def only_guest():
    """Wait until no other guest runs on this machine: one alone keeps two cores busy."""
    if _in_this_process.locked():
        raise host.GuestError("this process already runs a guest, and would wait for itself: close that one first")
    with _in_this_process, host.locked(LOCK, "the running guest to end"):
        yield


def recipe(uefi):
    """All that a saved state must share with the QEMU that loads it."""
    if uefi and not OVMF_CODE.exists():
        raise host.GuestError(f"{OVMF_CODE} is not installed: run tools/setup-guest")
    firmware = [hashlib.sha256(OVMF_CODE.read_bytes()).hexdigest()] if uefi else []
    return [host.run(QEMU, "--version"), *EPYC, *firmware]


def variables_of(disk):
    """The flash that holds a UEFI guest's variables. It is a qcow2 file, so that saved states include it."""
    return disk.with_suffix(".efivars")


def loader_installer(folder, loader):
    """The command for a new disk's first boot, which one CPU does fastest."""
    return [
        *(*host.DIE_WITH_PARENT, QEMU, *BOARD, "-accel", "tcg", "-m", "1G", "-no-reboot", "-serial", "stdio"),
        *("-drive", f"file={folder}/disk.raw,format=raw,if=virtio,cache=unsafe"),
        *("-kernel", folder / "vmlinuz", "-initrd", folder / "initrd.img"),
        *("-append", f"root=/dev/vda1 rw init=/install-{loader} console=ttyS0 quiet panic=-1 cryptomgr.notests"),
    ]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Qemu:
    """A QEMU that runs a qcow2 disk, with its log and monitor in `folder`."""

    def __init__(self, disk, folder, uefi):
        self._uefi = uefi
        self._drives = {"disk": disk, "variables": variables_of(disk)} if uefi else {"disk": disk}
        self.devices = []  # More arguments for each later start. A saved state must have had the same.
        self.ssh_port = _free_port()
        self.console = folder / "console.log"
        self._errors = folder / "qemu.log"
        self._process = None
        self.console.touch()

    def start(self, state=None):
        """Power on, or carry on from a state saved in the disk."""
        ours, theirs = socket.socketpair()
        command = [
            *(*host.DIE_WITH_PARENT, QEMU, *EPYC),
            # QEMU saves the memory in the first drive.
            *("-drive", f"id=disk,file={self._drives['disk']},format=qcow2,if=none,cache=unsafe"),
            *(self._flash() if self._uefi else ()),
            *("-netdev", f"user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:{self.ssh_port}-:22"),
            *("-chardev", f"file,id=console,path={self.console},append=on", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control"),
            *self.devices,
            *(("-loadvm", state) if state else ()),
        ]
        with ours, theirs, self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, pass_fds=[theirs.fileno()]
            )
            ours.settimeout(300)
            self._monitor = ours.makefile("rwb", buffering=0)
        self.qmp("qmp_capabilities")

    def _flash(self):
        return [
            *("-drive", f"file={OVMF_CODE},format=raw,if=pflash,readonly=on"),
            *("-drive", f"id=variables,file={self._drives['variables']},format=qcow2,if=pflash,cache=unsafe"),
        ]

    def stop(self):
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(30)
            finally:
                self._process.kill()
                self._monitor.close()

    def is_alive(self):
        return self._process.poll() is None

    def qmp(self, command, **arguments):
        with contextlib.suppress(ConnectionError):
            self._monitor.write(json.dumps({"execute": command, "arguments": arguments}).encode())
            for message in map(json.loads, self._monitor):
                if "return" in message:
                    return message["return"]
                if "error" in message:
                    raise host.GuestError(f"QMP {command}: {message['error']['desc']}")
        raise self.error(f"QEMU ended during {command}")

    def ask(self, line, cpu=0):
        return self.qmp("human-monitor-command", **{"command-line": line, "cpu-index": cpu})

    def save(self, state):
        complaint = self.ask(f"savevm {state}")
        if complaint:
            raise host.GuestError(f"savevm: {complaint}")

    @contextlib.contextmanager
    def stopping_at_reset(self, timeout):
        """The body asks the guest to reboot. Afterwards the machine is reset, and waits for `cont`."""
        start = len(self.console_text())
        self.qmp("set-action", reboot="shutdown", shutdown="pause")
        try:
            yield
            self._wait("shutdown", lambda _: self._status() == "shutdown", start, timeout)
        finally:
            if self.is_alive():
                self.qmp("set-action", reboot="reset", shutdown="poweroff")
        start = len(self.console_text())
        self.qmp("system_reset")
        self._wait("reset", lambda _: self._status() != "shutdown", start, timeout)

    def _status(self):
        return self.qmp("query-status")["status"]

    def keep_disk(self):
        for drive in self._drives:
            self.qmp("blockdev-snapshot-internal-sync", device=drive, name=BEFORE_BOOT)

    def drop_kept_disk(self):
        if self.is_alive():
            for drive in self._drives:
                self.qmp("blockdev-snapshot-delete-internal-sync", device=drive, name=BEFORE_BOOT)

    def restart_from_kept_disk(self):
        self.stop()
        for file in self._drives.values():
            host.run("qemu-img", "snapshot", "-a", BEFORE_BOOT, file)
        self.start()

    def console_text(self):
        return self.console.read_text(errors="replace")

    def wait_for_console(self, text, start, timeout):
        """Wait until the console shows `text` past its first `start` characters."""
        self._wait(f"{text!r} on the console", lambda shown: text in shown, start, timeout)

    def _wait(self, event, has_come, start, timeout):
        deadline = time.monotonic() + timeout
        while True:
            shown = self.console_text()[start:]
            if has_come(shown):
                return
            if not self.is_alive():
                raise self.error(f"QEMU exited {self._process.returncode}")
            if PANIC_END in shown:
                raise self.error("the kernel panicked")
            # RCU repeats its complaint after a minute. A CPU that is still stuck then does not come back.
            if shown.count(emulator_faults.LATE_TIMER) > 1:
                raise self.error("a CPU takes no timer interrupts")
            if time.monotonic() > deadline:
                raise self.error(f"no {event} after {timeout} s")
            time.sleep(0.2)

    def log_tail(self):
        errors = [line for line in self._errors.read_text().splitlines() if "TCG doesn't support" not in line]
        return "\n".join(self.console_text().splitlines()[-40:] + errors[-10:])

    def error(self, message):
        return host.GuestError(f"{message}\n--- console\n{self.log_tail()}")
