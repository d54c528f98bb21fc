"""Finds this host's boot loader, and installs and clears our arguments through it."""

from typing import List

from tuned_epyc import cmdline
from tuned_epyc.bootloader import additions, boot_record, grub, ostree, proxmox, systemd_boot, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Hidden, Loader, Unknown
from tuned_epyc.errors import FAULTS, NO_WARNINGS, UserError, Warnings, one_line, quoted
from tuned_epyc.host.system import Host

_REBOOT = "Reboot to finish, then run epyc-verify."


def find(host: Host) -> Loader:
    if host.exists(ostree.BOOTED):
        return ostree.Ostree(host)
    if host.get(proxmox.ESP_LIST):
        return proxmox.Proxmox(host)
    if systemd_boot.is_in_use(host):
        return systemd_boot.SystemdBoot(host)
    path = grub.find_config(host)
    return grub.Grub(host, path) if path else Loader(host)


def install(host: Host, arguments: List[str]) -> Warnings:
    """Returns what the user should be told. It promises a reboot only for arguments that it has read back."""
    loader = find(host)
    unsafe = [word for word in arguments if loader.syntax.search(word)]
    reason = "since the boot loader would take part of it for its own syntax. Add it to the boot entry yourself."
    left_out = Warnings(f"The boot argument {quoted(word)} is left out, {reason}" for word in unsafe)
    arguments = [word for word in arguments if word not in unsafe]
    try:
        loader.install(arguments)
    except FAULTS as error:
        fix = "" if isinstance(error, UserError) else ". Remove the cause, and run `systemctl restart tuned`."
        return Warnings(left_out, f"The boot arguments were not installed: {one_line(error)}{fix}")
    return Warnings(left_out, _read_back(host, loader, arguments) if arguments else None)


def _read_back(host: Host, loader: Loader, arguments: List[str]) -> Warnings:
    reboot = Warnings(_REBOOT if cmdline.lacking(arguments, host.command_line()) else None)
    try:
        entry = loader.default_entry()
    except Hidden:
        return reboot
    except (Damaged, Unknown, OSError) as error:
        return Warnings(f"The next boot may lack the boot arguments: {one_line(error)}")
    if cmdline.lacking(arguments, entry.arguments):
        return Warnings(f"The boot arguments are not all in {entry.path}. {loader.how_to_add(arguments)}")
    theirs = " ".join(word for word in arguments if word not in cmdline.lacking(arguments, entry.theirs()))
    named = f"These boot arguments were in {entry.path} already, and stay when you leave: {theirs}"
    return Warnings(named if theirs else None, reboot)


def clear(host: Host, has_other_profile: bool) -> bool:
    """Takes our arguments out, and returns whether there were any. It goes by the boot loader's files, even if the
    record says that the arguments are gone. Those of another profile that is active stay."""
    loader = find(host)
    if host.exists(additions.PATH) and not loader.has_additions:
        loader = systemd_boot.SystemdBoot(host)  # From a rescue system, nothing else shows that it is in use.
    try:
        keep = tuned_variable.arguments(host) if has_other_profile else []
        is_ours = boot_record.is_installed(host) and set(keep) <= set(boot_record.read(host).arguments)
        return loader.clear([] if is_ours else keep)
    except FAULTS as error:
        fix = "The next boot may still have them. Remove the cause and run `epyc-tune reset`, or delete them by hand."
        raise UserError(one_line(error).rstrip("."), fix) from None


def leftovers(host: Host) -> Warnings:
    """Names the arguments of our last plan that the default entry still has, though we did not put them there."""
    try:
        entry = find(host).default_entry()
    except FAULTS:
        return NO_WARNINGS
    words = " ".join(word for word in boot_record.read(host).arguments if word in entry.theirs())
    return Warnings(f"{entry.path} still has {words}, which we have no record of adding" if words else None)
