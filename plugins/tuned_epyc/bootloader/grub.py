"""GRUB, with its entries in grub.cfg or in files of the Boot Loader Specification (BLS).

We edit grub.cfg ourselves. TuneD writes it in place, and since GRUB 2.06 so does grub-mkconfig, so with either of them
a full disk would leave it empty or cut."""

import functools
import os
import re
from typing import List, Optional, Tuple

from tuned_epyc import process
from tuned_epyc.bootloader import grub_menu, grub_script, tuned_variable
from tuned_epyc.bootloader.interface import BY_HAND, Damaged, Entry, Loader, Unknown
from tuned_epyc.host.system import Host

HOW_TO_ADD = (
    "Run `systemctl restart tuned`. If that does not help, put $tuned_params on the entry's linux line, before any --. "
    "An entry in a submenu also needs the line `export tuned_params` in /etc/grub.d/40_custom."
)

_BLS_FOLDER = "/boot/loader/entries"
_HEADER_END = re.compile(r"^### END \S+/00_header ###\n", re.MULTILINE)
_GENERATED = re.compile(r"^### BEGIN \S+/10_linux\w* ###$.*?^### END ", re.MULTILINE | re.DOTALL)
# Entries for recovery stay untuned, as they do when grub-mkconfig writes them.
_LACKS_VARIABLE = r"^[ \t]*{}[ \t](?!.*(?:\$tuned_params|\s(?:single|recovery)(?!\S)|rescue)).*\S"
_KERNEL_LINE, _BLS_LINE = (re.compile(_LACKS_VARIABLE.format(key), re.M) for key in ("linux(?:16|efi)?", "options"))


def platform(host: Host) -> str:
    return "efi" if host.exists("/sys/firmware/efi") else "pc"


def find_config(host: Host) -> Optional[str]:
    """The configuration that GRUB boots from, even if that is damaged or has been deleted."""
    order = tuned_variable.CONFIGS[1:2] * (platform(host) == "efi") + tuned_variable.CONFIGS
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


def read_menu(host: Host, files: grub_menu.Files, path: str, repair: str) -> grub_menu.Menu:
    """Raises Damaged for a configuration that is missing, empty, cut or unparsable."""
    text, fix = files.read(path), f"Make room on the file system if it is full, and run `{repair}`."
    if not text:
        raise Damaged(f"{path} is {'missing' if text is None else 'empty'}", fix)
    if re.findall(r"^### (BEGIN|END) ", text, re.MULTILINE)[-1:] == ["BEGIN"]:
        raise Damaged(f"{path} is cut short", fix)
    checks = (host.run(name + "-script-check", stdin=text + "\n") for name in ("grub", "grub2"))
    check = next((each for each in checks if each.status != process.NOT_FOUND), None)
    if check and check.status == 1:
        raise Damaged(f"{path} has a syntax error", fix)
    try:
        menu = grub_menu.top_menu(files, grub_script.parse(text), path)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path}, or a file that it loads, cannot be parsed: {error}", fix) from None
    if not menu.items and re.search(r"^\s*(configfile|source|linux)\s", text, re.M) and "00_header" not in text:
        raise Unknown(f"GRUB's default entry cannot be told, as {path} has no menu", BY_HAND)
    if not menu.items:
        raise Damaged(f"{path} gives no menu entry", fix)
    return menu


class Grub(Loader):
    is_left_to_tuned = False
    where_to_edit = f"{tuned_variable.DEFAULTS} and the boot entry"

    def __init__(self, host: Host, path: str) -> None:
        super().__init__(host)
        # /etc/grub2.cfg is a link, and GRUB looks for its other files beside the real one.
        self.path = host.real_path(path)

    def default_entry(self) -> Entry:
        return grub_menu.default_entry(self._menu())

    def how_to_add(self, arguments: List[str]) -> str:
        return HOW_TO_ADD

    def _menu(self) -> grub_menu.Menu:
        host, folder = self.host, os.path.dirname(self.path)
        files = grub_menu.Files(folder, host.read_if_present, platform(host), self._bls_in_order)
        return read_menu(host, files, self.path, f"grub{'2' * (folder != '/boot/grub')}-mkconfig -o {self.path}")

    def _bls_entries(self) -> List[str]:
        names = self.host.names_if_present(_BLS_FOLDER)
        return [f"{_BLS_FOLDER}/{name}" for name in names if name.endswith(".conf")]

    def _bls_in_order(self) -> Tuple[List[str], bool]:
        """Only grubby knows the order of this GRUB's menu, which differs between releases."""
        paths = self._bls_entries()
        for path in paths:
            if not re.search(r"^(linux|efi)\s", self.host.read(path), re.MULTILINE):
                raise Damaged(f"{path} names no kernel", "Reinstall that kernel's package, or delete the file.")
        ids = re.findall(r'^id="(.*)"', self.host.run("grubby", "--info=ALL").out if paths[1:] else "", re.MULTILINE)
        ordered = [f"{_BLS_FOLDER}/{name}.conf" for name in ids]
        return (ordered, True) if sorted(ordered) == paths else (paths, len(paths) < 2)

    def install(self, arguments: List[str]) -> None:
        host = self.host
        # These two files come first, so that the command that repairs a damaged grub.cfg also installs the arguments.
        tuned_variable.save(host, arguments)
        has_bls = bool(re.search(r"^\s*blscfg", host.read_if_present(self.path) or "", re.MULTILINE))
        if arguments and not has_bls:
            tuned_variable.use_in_new_entries(host)
        self._menu()
        for path in self._bls_entries() if has_bls and arguments else []:
            if not path.endswith("-rescue.conf"):
                host.edit(path, lambda text: _BLS_LINE.sub(r"\g<0> $tuned_params", text))
        host.edit(self.path, functools.partial(_with_arguments, arguments))
        for path in filter(host.exists, tuned_variable.ENVIRONMENTS):
            host.edit(path, functools.partial(tuned_variable.in_environment, arguments if has_bls else []))


def _with_arguments(arguments: List[str], text: str) -> str:
    """Changes grub.cfg as grub-mkconfig would. Entries that the administrator wrote stay as they are."""
    if arguments and not tuned_variable.IN_CONFIG.search(text):
        text = _HEADER_END.sub(r'\g<0>set tuned_params=""\n', text)
    if arguments:
        text = _GENERATED.sub(lambda section: _KERNEL_LINE.sub(r"\g<0> $tuned_params", section.group()), text)
    return tuned_variable.in_config(arguments, text)
