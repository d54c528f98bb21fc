"""Build a Debian disk that GRUB or systemd-boot boots, with no loop device and no mount."""

import os
import shutil
from pathlib import Path

from . import apt, host, qemu

ROOTFS_SCRIPT = Path(__file__).with_name("rootfs.sh")
KERNEL = "linux-image-amd64"
PACKAGES = (
    *(KERNEL, "initramfs-tools", "lz4", "grub-pc", "kmod", "udev", "e2fsprogs"),
    *("systemd-sysv", "dbus", "libpam-systemd", "openssh-server", "cron", "irqbalance", "avahi-daemon"),
    *("tuned", "linux-perf", "python3-linux-procfs", "hwloc-nox", "cpio", "hdparm"),
    *("procps", "iproute2", "ethtool", "pciutils", "dmidecode", "util-linux"),
)
SIZE = 12 << 30
ESP_SIZE = 512 << 20
PARTITION_START = 1 << 20


def recipe(extra_packages, loader):
    """All that decides the disk's content."""
    for_loader = [loader.script.read_text(), *_base_packages(loader), *loader.from_testing] if loader.script else []
    for_uefi = [str(ESP_SIZE)] if loader.variables else []
    return [ROOTFS_SCRIPT.read_text(), *PACKAGES, *sorted(set(extra_packages)), str(SIZE), *for_loader, *for_uefi]


def _base_packages(loader):
    has_own = loader.packages or loader.from_testing
    return [package for package in PACKAGES if not (has_own and package == "grub-pc")] + list(loader.packages)


def build(folder, release, extra_packages, loader):
    """Leave disk.raw, and the ssh key that opens it, in an empty folder."""
    root, disk = folder / "root", folder / "disk.raw"
    packages = [*_base_packages(loader), *extra_packages]
    # A module that names a kernel of its own gets that one alone.
    if any(package.startswith("linux-image-") for package in extra_packages):
        packages.remove(KERNEL)
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "guest", "-f", folder / "key")
    try:
        sources = apt.source_lines(release, packages)
        arguments = [root, apt.codename(release), sources, ",".join(packages), folder / "key.pub"]
        # In its own mount namespace, so that an interrupted build leaves nothing mounted.
        host.run("unshare", "--mount", ROOTFS_SCRIPT, *arguments, root=True)
        if loader.from_testing:
            _install_from_testing(root, loader.from_testing)
        if loader.script:
            host.run(loader.script, root, root=True)
        _partition(disk, uefi=bool(loader.variables))
        _format(disk, root)
        _install_loader(folder, root, loader.name)
    finally:
        host.run("rm", "-rf", "--one-file-system", root, root=True)


def _install_from_testing(root, packages):
    """Takes only what these packages need. Given that suite as a source, mmdebstrap would take everything from it."""
    debs = apt.download_missing(apt.TESTING, packages, (root / "var/lib/dpkg/status").read_text())
    host.run("cp", *debs, root / "tmp", root=True)
    host.run("chroot", root, "sh", "-c", "dpkg -i /tmp/*.deb && rm /tmp/*.deb", root=True)


def _partition(disk, uefi):
    """The root is the first partition on both kinds of disk. The ESP follows it and takes the rest."""
    root = f"start={PARTITION_START // 512}, size={(SIZE - PARTITION_START) // 512}, type=linux"
    table = f"label: gpt\n{root}\nstart={SIZE // 512}, type=uefi\n" if uefi else f"{root}, bootable\n"
    disk.touch()
    os.truncate(disk, SIZE + ESP_SIZE if uefi else SIZE)
    host.run("/sbin/sfdisk", "-q", disk, input=table)


def _format(disk, root):
    # Debian 11's GRUB cannot read the features that a newer mke2fs turns on.
    features = ["-O", "^has_journal,^metadata_csum,^metadata_csum_seed,^orphan_file"]
    layout = ["-E", f"offset={PARTITION_START},lazy_itable_init=0", disk, f"{(SIZE - PARTITION_START) >> 10}k"]
    host.run("/sbin/mke2fs", "-q", "-t", "ext4", "-N", "200000", *features, "-d", root, *layout, root=True)


def _install_loader(folder, root, loader):
    for name in ("vmlinuz", "initrd.img"):
        shutil.copyfile(next((root / "boot").glob(f"{name}-*")), folder / name)
    with qemu.only_guest():
        console = host.run(*qemu.loader_installer(folder, loader), input="", errors="replace", timeout=600)
    if f"guest-has-{loader}" not in console:
        raise host.GuestError(f"{loader} was not installed\n--- console\n{console}")
