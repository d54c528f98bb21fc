"""Build a Debian disk that GRUB or systemd-boot boots, with no loop device and no mount."""

import os
import shutil
from pathlib import Path

from . import apt, host, qemu

ROOTFS_SCRIPT = Path(__file__).with_name("rootfs.sh")
UEFI_SCRIPT = Path(__file__).with_name("rootfs-uefi.sh")
KERNEL = "linux-image-amd64"
PACKAGES = (
    *(KERNEL, "initramfs-tools", "lz4", "grub-pc", "kmod", "udev", "e2fsprogs"),
    *("systemd-sysv", "dbus", "libpam-systemd", "openssh-server", "cron", "irqbalance", "avahi-daemon"),
    *("tuned", "linux-perf", "python3-linux-procfs", "hwloc-nox", "cpio", "hdparm"),
    *("procps", "iproute2", "ethtool", "pciutils", "dmidecode", "util-linux"),
)
UEFI_PACKAGES = (
    *(package for package in PACKAGES if package != "grub-pc"),
    # Left to itself apt takes only the signed loader, without the stubs that ukify needs from systemd-boot-efi.
    *("systemd-boot", "systemd-boot-efi", "systemd-ukify", "sbsigntool", "dosfstools"),
)
SIZE = 12 << 30
ESP_SIZE = 512 << 20
PARTITION_START = 1 << 20


def recipe(extra_packages, uefi):
    """All that decides the disk's content."""
    for_uefi = [UEFI_SCRIPT.read_text(), *UEFI_PACKAGES, str(ESP_SIZE)] if uefi else []
    return [ROOTFS_SCRIPT.read_text(), *PACKAGES, *sorted(set(extra_packages)), str(SIZE), *for_uefi]


def build(folder, release, extra_packages, uefi):
    """Leave disk.raw, and the ssh key that opens it, in an empty folder."""
    root, disk = folder / "root", folder / "disk.raw"
    packages = [*(UEFI_PACKAGES if uefi else PACKAGES), *extra_packages]
    # A module that names a kernel of its own gets that one alone.
    if any(package.startswith("linux-image-") for package in extra_packages):
        packages.remove(KERNEL)
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "guest", "-f", folder / "key")
    try:
        sources = apt.source_lines(release, packages)
        arguments = [root, apt.codename(release), sources, ",".join(packages), folder / "key.pub"]
        # In its own mount namespace, so that an interrupted build leaves nothing mounted.
        host.run("unshare", "--mount", ROOTFS_SCRIPT, *arguments, root=True)
        if uefi:
            host.run(UEFI_SCRIPT, root, root=True)
        _partition(disk, uefi)
        _format(disk, root)
        _install_loader(folder, root, "systemd-boot" if uefi else "grub")
    finally:
        host.run("rm", "-rf", "--one-file-system", root, root=True)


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
