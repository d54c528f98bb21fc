"""Hosts with rpm-ostree or bootc. TuneD installs the arguments there, in a new deployment, which is always whole."""

import re
from typing import List

from tuned_epyc import cmdline, process
from tuned_epyc.bootloader import additions, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Entry, Hidden, Loader, Unknown
from tuned_epyc.host.system import output_of
from tuned_epyc.message import say

BOOTED = "/run/ostree-booted"

_STAGED = "/run/ostree/staged-deployment"  # Such a deployment gets its boot entry only at shutdown.
_KARGS = ("rpm-ostree", "kargs")
_BOOTC_CLEAR = ("bootc", "loader-entries", "set-options-for-source", "--source", "tuned")


class Ostree(Loader):
    where_to_edit = "the deployment, with `rpm-ostree kargs --delete`, or from the image"

    def default_entry(self) -> Entry:
        kargs = self.host.run(*_KARGS)
        if kargs.status == process.NOT_FOUND:
            path = self._newest_entry()
            words = additions.arguments_in(self.host.read(path), additions.OPTIONS)
        elif kargs.status:
            raise Unknown(f"`rpm-ostree kargs` failed: {' '.join(kargs.err.split())}", "Try again as root.")
        else:
            path, words = "the next deployment", cmdline.split(kargs.out)
        return Entry(path, words, [word for word in tuned_variable.arguments(self.host) if word in words])

    def how_to_add(self, arguments: List[str]) -> str:
        return say(
            "Run `systemctl restart tuned`. TuneD installs the arguments through rpm-ostree from version 2.16, and "
            "through bootc from 2.28. With neither, put those of `epyc-tune plan --format cmdline` in the image."
        )

    def _newest_entry(self) -> str:
        """ostree gives the default deployment's entry the highest version."""
        if self.host.exists(_STAGED):
            raise Hidden("the staged deployment has no boot entry yet", "Reboot.")
        folder = "/boot/loader/entries"
        names = self.host.names_if_present(folder)
        paths = [f"{folder}/{name}" for name in names if re.fullmatch(r"ostree-\d+.*\.conf", name)]
        if not paths:
            raise Damaged(f"{folder} has no entry of ostree's", "Mount /boot, or deploy the image again.")
        return max(paths, key=lambda path: int(re.findall(r"ostree-(\d+)", path)[0]))

    def clear(self, keep: List[str]) -> bool:
        """Does what TuneD's rollback does, for when TuneD is down or the profile no longer loads."""
        host = self.host
        if tuned_variable.arguments(host) in ([], keep):
            return False
        # bootc takes out only what TuneD installed through it, and succeeds if that is nothing.
        has_bootc = not host.run(*_BOOTC_CLEAR).status
        try:
            options = [f"--delete={word}" for word in self.default_entry().installed]
        except Hidden:
            if not has_bootc:
                raise
            options = []
        # Up to version 2.25, TuneD also deletes other values of the same arguments, and notes them in its file.
        deleted = re.findall(r'^TUNED_BOOT_KARGS_DELETED="(.*)"', host.read(tuned_variable.TUNED_FILE), re.M)
        if options:
            output_of(host, *_KARGS, *options, *(f"--append={word}" for word in "".join(deleted).split()))
        return super().clear(keep)
