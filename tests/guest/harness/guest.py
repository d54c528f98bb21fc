"""What a test does with a running guest."""

import io
import shlex
import tarfile
import time
import warnings
from pathlib import Path

from . import apt, emulator_faults, host, qemu
from .ssh import Ssh

SSH_READY = "guest-accepts-ssh"
BOOT_TIMEOUT = 600
# The tries are few, so that boot arguments that break the kernel still fail the test.
BOOT_TRIES = 3
# Where a test has edited a settings file that the new package changes, dpkg asks. We give its default answer: keep it.
KEEP_SETTINGS = "-o Dpkg::Options::=--force-confold"
APT_INSTALL = f"DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends {KEEP_SETTINGS}"
DEBS = "/var/tmp/debs"
NIC_MAC = "52:54:00:00:00:01"
FIND_NIC = f"grep -ls {NIC_MAC} /sys/class/net/*/address"
PLUG_TRIES = 4


class Guest:
    def __init__(self, release, disk, ssh_key, folder, uefi=False):
        self.release = str(release)
        self._qemu = qemu.Qemu(disk, folder, uefi)
        self.ssh_key = ssh_key
        self.ssh_port = self._qemu.ssh_port
        self._ssh = Ssh(self.ssh_port, ssh_key, folder)
        self._hotplugged = False

    def run(self, command, check=True, timeout=120, input=None):
        """Run a shell command as root. The result has returncode, stdout and stderr."""
        try:
            done = self._ssh.run(command, timeout, input)
        except host.GuestError as error:
            raise self._qemu.error(str(error)) from None
        if check and done.returncode:
            raise host.GuestError(host.failure(command, f"exited {done.returncode}", done.stdout, done.stderr))
        return done

    def write(self, remote, content):
        """Write text or bytes to a file, making its folder."""
        path = shlex.quote(str(remote))
        self.run(f"mkdir -p {shlex.quote(str(Path(remote).parent))} && cat >{path}", input=content)

    def put(self, local, remote):
        """Copy a file, with its mode, or a folder's content. `remote` is the copy's full name."""
        if Path(local).is_dir():
            folder = shlex.quote(str(remote))
            self.run(f"mkdir -p {folder} && tar -xmo -C {folder}", input=_tar(local))
        else:
            self.write(remote, Path(local).read_bytes())
            self.run(f"chmod {Path(local).stat().st_mode & 0o777:o} {shlex.quote(str(remote))}")

    def install_packages(self, packages):
        """Install Debian packages, given by name or as a Path to a .deb on the host, and what they depend on."""
        local = [package.resolve() for package in packages if isinstance(package, Path)]
        names = [package for package in packages if not isinstance(package, Path)]
        status = self.run("cat /var/lib/dpkg/status").stdout
        debs = local + apt.download_missing(self.release, local + names, status)
        for number, deb in enumerate(debs):
            self.write(f"{DEBS}/{number}.deb", deb.read_bytes())
        files = [f"{DEBS}/{number}.deb" for number in range(len(debs))]
        return self.run(f"{APT_INSTALL} {shlex.join(files)} && rm -rf {DEBS}", timeout=1800)

    def install_ours(self):
        return self.install_packages(host.our_packages())

    def reinstall_kernel(self):
        """Install the running kernel's package again, which runs Debian's kernel hooks as an upgrade does."""
        package = self.run("dpkg-query -W -f '${Package}=${Version}' linux-image-$(uname -r)").stdout
        self.write(f"{DEBS}/kernel.deb", apt.download(self.release, package).read_bytes())
        return self.run(f"DEBIAN_FRONTEND=noninteractive dpkg -i {DEBS}/kernel.deb && rm -rf {DEBS}", timeout=1800)

    def power_on(self):
        self._qemu.start()
        self._boot(BOOT_TIMEOUT)

    def reboot(self, timeout=BOOT_TIMEOUT):
        """Shut down cleanly, boot through the boot loader, and wait until systemd has started everything."""
        before = self.boot_id()
        with self._qemu.stopping_at_reset(timeout):
            # The shutdown can cut the connection before the command's status arrives.
            self.run("systemctl reboot", check=False)
        self._boot(timeout)
        if self.boot_id() == before:
            raise self._qemu.error("the guest did not reboot")

    def boot_id(self):
        return self.run("cat /proc/sys/kernel/random/boot_id").stdout.strip()

    def reconnect(self):
        """Log in afresh. Commands otherwise share one login, and inherit its CPU affinity and limits."""
        self._ssh.close()

    def checkpoint(self, name="checkpoint"):
        """Save memory, devices and disk."""
        if self._hotplugged:
            raise host.GuestError("a guest with a hot-plugged NIC cannot be restored: checkpoint before hotplug_nic()")
        self._ssh.close()
        self._qemu.save(name)

    def rollback(self, name="checkpoint"):
        """Return to a checkpoint, even from a hung guest. "booted" is the state in which every guest starts."""
        self.close()
        self._hotplugged = False
        self._qemu.start(name)
        self.run(f"date -s @{time.time()}")

    def qmp(self, command, **arguments):
        return self._qemu.qmp(command, **arguments)

    def hotplug_nic(self):
        """Plug in a virtio NIC that leads nowhere, and return its interface's name. The interface is down."""
        if self._hotplugged:
            raise host.GuestError("the guest already has a hot-plugged NIC")
        # QEMU can lose another CPU's write to its APIC while the NIC is mapped, which hangs the guest. Until that is
        # over udev starts nothing, so a second try cannot hide a fault in the code under test.
        self.run("udevadm control --stop-exec-queue")
        self.checkpoint("unplugged")
        for tries_left in reversed(range(PLUG_TRIES)):
            try:
                self._plug()
                break
            except host.GuestError:
                if not tries_left:
                    raise
                host.say("the emulator hung at the hot-plug: trying again")
                self.rollback("unplugged")
        return Path(self.run(f"udevadm control --start-exec-queue; udevadm settle; {FIND_NIC}").stdout).parent.name

    def _plug(self):
        self.qmp("netdev_add", type="user", id="net1", restrict=True)
        self.qmp("device_add", driver="virtio-net-pci", id="nic1", netdev="net1", bus="port1", mac=NIC_MAC)
        self._hotplugged = True
        every_cpu = "for cpu in $(seq 0 15); do taskset -c $cpu sleep 0.01; done"
        self.run(f"until {FIND_NIC}; do sleep 1; done; {every_cpu}", timeout=45)

    def add_igb(self):
        """Add an igb NIC that leads nowhere, by a reboot. It also installs the driver, which the image leaves out."""
        self.run("sed -i '/drivers.net.ethernet/d; /drivers.i2c/d' /etc/dpkg/dpkg.cfg.d/guest")
        self.reinstall_kernel()
        self.run("sync")
        self.close()
        self._qemu.devices += ["-netdev", "user,id=net2,restrict=on", "-device", "igb,netdev=net2,bus=port2,romfile="]
        self.power_on()

    def set_link(self, interface, up):
        """Plug or pull the cable of a NIC from hotplug_nic()."""
        if self.run(f"cat /sys/class/net/{shlex.quote(interface)}/address").stdout.strip() != NIC_MAC:
            raise host.GuestError(f"{interface} is not from hotplug_nic(), and ssh needs the first NIC")
        self.qmp("set_link", name="nic1", up=up)

    def console_tail(self):
        return self._qemu.log_tail()

    def close(self):
        self._ssh.close()
        self._qemu.stop()

    def _boot(self, timeout):
        """From the firmware on. The disk has no journal, so another try needs it as it was."""
        start = len(self._qemu.console_text())
        self._qemu.keep_disk()
        self.qmp("cont")
        try:
            fault = self._fault_in_boot(start, timeout)
            for _ in range(BOOT_TRIES - 1):
                # A new QEMU would lack the hot-plugged NIC.
                if not fault or self._hotplugged:
                    break
                warnings.warn(f"the emulator {fault}: booting again\n{self.console_tail()}", stacklevel=1)
                start = len(self._qemu.console_text())
                self._qemu.restart_from_kept_disk()
                fault = self._fault_in_boot(start, timeout)
            if fault:
                raise self._qemu.error(f"the emulator {fault}")
        finally:
            self._qemu.drop_kept_disk()

    def _fault_in_boot(self, start, timeout):
        """Wait for the boot, and return what the emulator did wrong, or None. Any other failure is raised."""
        try:
            self._wait_for_boot(start, timeout)
        except host.GuestError:
            fault = emulator_faults.find(self._qemu.console_text()[start:], self._qemu)
            if not fault:
                raise
            return fault
        # A boot can finish although an isolated CPU takes no interrupts. A job that is put there later hangs.
        return emulator_faults.find("", self._qemu)

    def _wait_for_boot(self, start, timeout):
        self._qemu.wait_for_console(SSH_READY, start, timeout)
        self._ssh.close()
        state = self.run("systemctl is-system-running --wait", check=False, timeout=timeout)
        if state.stdout.strip() not in ("running", "degraded"):
            raise self._qemu.error(f"systemd did not finish starting: {state.stdout}{state.stderr}")


def _tar(folder):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, arcname=".")
    return archive.getvalue()
