"""GRUB, with its entries in grub.cfg or in files of the Boot Loader Specification (BLS).

We edit grub.cfg ourselves. TuneD writes it in place, and since GRUB 2.06 so does grub-mkconfig, so with either of them
a full disk would leave it empty or cut."""

import contextlib
import functools
import os
import re
from typing import List, Optional

from tuned_epyc import cmdline, process
from tuned_epyc.bootloader import additions, bls, grub_config, grub_menu, grub_mkconfig, grub_script, tuned_variable
from tuned_epyc.bootloader.interface import BY_HAND, Damaged, Entry, Loader, Unknown
from tuned_epyc.host.system import Host
from tuned_epyc.message import say

HOW_TO_ADD = say(
    "Run `systemctl restart tuned`. If that does not help, make grub.cfg anew with update-grub or grub2-mkconfig. "
    "In an entry of your own, put $tuned_params on the linux line, before any --."
)


def platform(host: Host) -> str:
    return "efi" if host.exists("/sys/firmware/efi") else "pc"


def find_config(host: Host) -> Optional[str]:
    """The configuration that GRUB boots from, even if that is damaged or has been deleted."""
    order = (tuned_variable.EFI_CONFIG, *tuned_variable.CONFIGS) if platform(host) == "efi" else tuned_variable.CONFIGS
    signs = [os.path.dirname(path) for path in host.glob("/boot/grub*/*/normal.mod")]  # grub-install makes these.
    # RHEL's signed GRUB has no modules on the disk, but tells the kernel from which disk it was read.
    if "BOOT_IMAGE=(hd" in (host.get("/proc/cmdline") or ""):
        signs += host.glob("/boot/grub*/grubenv")
    lost = (os.path.dirname(path) + "/grub.cfg" for path in signs)
    return next((path for path in order if _holds_menu(host, path)), next(lost, None))


def _holds_menu(host: Host, path: str) -> bool:
    """On EFI a grub.cfg may be a stub that only loads the real file."""
    try:
        text = host.read(path)
    except OSError as error:
        return not isinstance(error, (FileNotFoundError, NotADirectoryError))
    return "00_header" in text or not re.search(r"^\s*configfile\s", text, re.MULTILINE)


def _damaged(problem: str, repair: str) -> Damaged:
    return Damaged(problem, f"Make room on the file system if it is full, and run `{repair}`.")


def _checker_accepts(host: Host, text: str) -> Optional[bool]:
    """The verdict of GRUB's own checker, or None if it gave none."""
    checks = (host.run(name + "-script-check", stdin=text + "\n").status for name in ("grub", "grub2"))
    return {0: True, 1: False}.get(next((status for status in checks if status != process.NOT_FOUND), -1))


def parse(host: Host, repair: str, text: str, path: str) -> List[grub_script.Command]:
    """A text that only our parser rejects is no danger to the boot."""
    try:
        return grub_script.parse(text)
    except ValueError as error:
        if not _checker_accepts(host, text):
            raise _damaged(f"{path} cannot be parsed: {error}", repair) from None
        problem = f"GRUB's default entry cannot be told, as we cannot parse {path}, though GRUB can: {error}"
        raise Unknown(problem, f"Run `{repair}`, which installs the arguments too.") from None


def read_menu(host: Host, files: grub_menu.Files, path: str, repair: str) -> grub_menu.Menu:
    """Raises Damaged for a configuration that is missing, empty, cut or has a syntax error."""
    text = files.read(path)
    if not text:
        raise _damaged(f"{path} is {'missing' if text is None else 'empty'}", repair)
    if re.findall(r"^### (BEGIN|END) ", text, re.MULTILINE)[-1:] == ["BEGIN"]:
        raise _damaged(f"{path} is cut short", repair)
    if _checker_accepts(host, text) is False:
        raise _damaged(f"{path} has a syntax error", repair)
    try:
        menu = grub_menu.top_menu(files, files.parse(text, path), path)
    except RecursionError:
        raise Unknown(f"GRUB's default entry cannot be told, as {path} loads files too deeply", BY_HAND) from None
    if menu.items:
        return menu
    if menu.kernel is not None or not menu.is_seen_whole:
        raise Unknown(f"GRUB's default entry cannot be told, as {path} has no menu that we can follow", BY_HAND)
    raise _damaged(f"{path} gives no menu entry", repair)


class Grub(Loader):
    is_left_to_tuned = False
    where_to_edit = f"{grub_mkconfig.DEFAULTS} and the boot entry"

    def __init__(self, host: Host, path: str) -> None:
        super().__init__(host)
        # /etc/grub2.cfg is a link, and GRUB looks for its other files beside the real one.
        self.path = host.real_path(path)
        self.has_bls = bls.is_in_use(host, self.path)
        self.has_additions = self.has_bls or host.exists(grub_mkconfig.BLS_SCRIPT)
        if self.has_bls:
            self.syntax = bls.SYNTAX

    def default_entry(self) -> Entry:
        return grub_menu.default_entry(self._menu())

    def how_to_add(self, arguments: List[str]) -> str:
        return HOW_TO_ADD

    def uses_grub_defaults(self) -> bool:
        """RHEL 8 copies the defaults into $kernelopts, so with BLS entries alone they would double the arguments."""
        return not self.has_bls or grub_config.has_generated_entries(self.host.get(self.path) or "")

    def _menu(self) -> grub_menu.Menu:
        host, folder = self.host, os.path.dirname(self.path)
        repair = f"{'grub' if folder == '/boot/grub' else 'grub2'}-mkconfig -o {self.path}"
        parser, entries = functools.partial(parse, host, repair), functools.partial(bls.in_order, host)
        files = grub_menu.Files(folder, host.read_if_present, platform(host), parser, entries)
        return read_menu(host, files, self.path, repair)

    def install(self, arguments: List[str]) -> None:
        host = self.host
        # These files come first, so that the command that repairs a damaged grub.cfg also installs the arguments.
        tuned_variable.save(host, arguments)
        if arguments:
            self._prepare_mkconfig()
        self._menu()
        config = grub_config.edited(self.path, arguments, host.read_exactly(self.path))
        if _checker_accepts(host, config) is False:
            raise grub_config.refusal(self.path)
        if self.has_bls and arguments:
            bls.add_variable(host, self._for_new_kernels())
        host.replace(self.path, config)
        for path in filter(host.exists, tuned_variable.ENVIRONMENTS):
            host.edit(path, tuned_variable.not_in_environment)

    def _prepare_mkconfig(self) -> None:
        grub_mkconfig.provide_script(self.host, grub_config.SCRIPT)
        if self.has_bls:
            grub_mkconfig.provide_script(self.host, grub_mkconfig.BLS_SCRIPT)
        if self.uses_grub_defaults():
            grub_mkconfig.use_in_new_entries(self.host)

    def mend_bls_entries(self) -> bool:
        """Runs inside grub2-mkconfig, which is often repairing grub.cfg, so it must work without that file."""
        for_new_kernels = None
        with contextlib.suppress(Damaged):
            for_new_kernels = self._for_new_kernels()
        return bls.add_variable(self.host, for_new_kernels)

    def _for_new_kernels(self) -> List[str]:
        """The command line that a new kernel would get if we had never been here."""
        with contextlib.suppress(Unknown):
            entry = self.default_entry()
            if bls.is_ordinary(entry.path):
                return entry.theirs()
        return cmdline.without(additions.running_arguments(self.host), tuned_variable.arguments(self.host))

    def clear(self, keep: List[str]) -> bool:
        cleared = super().clear(keep)
        if self.has_additions:
            bls.remove_variable(self.host, is_in_use=bool(keep))
        return cleared
