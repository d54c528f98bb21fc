"""Cached images, each a disk and a state saved just after its boot, and guests started from them."""

import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path

from . import apt, disk, host, loaders, qemu
from .guest import Guest

BOOTED = "booted"


@contextlib.contextmanager
def boot(release=host.DEFAULT_RELEASE, extra_packages=(), loader=loaders.GRUB):
    """A freshly booted guest, on a copy of the image that is thrown away afterwards."""
    with _guest_on_copy(ensure(release, extra_packages, loader), release, bool(loader.variables)) as (guest, _):
        guest.rollback(BOOTED)
        yield guest


def ensure(release=host.DEFAULT_RELEASE, extra_packages=(), loader=loaders.GRUB):
    """The path of an image, which is built if the cache has none from the same recipe."""
    if loader.release not in (None, str(release)):
        raise host.GuestError(f"this boot loader is not for Debian release {release!r}: choose {loader.release}")
    uefi = bool(loader.variables)
    folder = host.CACHE / f"{apt.codename(release)}-{_digest(disk.recipe(extra_packages, loader))}"
    image = folder / f"booted-{_digest(qemu.recipe(uefi))}.qcow2"
    with host.locked(folder.with_suffix(".lock"), "another build of this image"):
        if not folder.exists():
            host.say(f"building {folder}")
            _build_disk(folder, release, extra_packages, loader)
        if not image.exists():
            host.say(f"booting {folder} to save its state")
            _save_booted(image, release, loader.variables)
    return image


@contextlib.contextmanager
def _guest_on_copy(image, release, uefi):
    with qemu.only_guest(), tempfile.TemporaryDirectory(prefix="epyc-guest-") as scratch:
        overlay = Path(shutil.copy(image, scratch))
        if uefi:
            shutil.copy(qemu.variables_of(image), scratch)
        with contextlib.closing(Guest(release, overlay, image.with_name("key"), Path(scratch), uefi)) as guest:
            yield guest, overlay


def _digest(recipe):
    return hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:12]


def _build_disk(folder, release, extra_packages, loader):
    partial = folder.with_suffix(".partial")
    host.run("rm", "-rf", "--one-file-system", partial, root=True)
    partial.mkdir()
    disk.build(partial, release, extra_packages, loader)
    partial.rename(folder)


def _save_booted(image, release, variables):
    uefi = bool(variables)
    partial = image.with_suffix(".partial")
    host.run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image.with_name("disk.raw"), partial)
    if uefi:
        host.run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", variables, qemu.variables_of(partial))
    with _guest_on_copy(partial, release, uefi) as (guest, overlay):
        guest.power_on()
        guest.checkpoint(BOOTED)
        guest.close()
        shutil.copyfile(overlay, partial)
        if uefi:
            shutil.copyfile(qemu.variables_of(overlay), qemu.variables_of(image))
    partial.rename(image)
