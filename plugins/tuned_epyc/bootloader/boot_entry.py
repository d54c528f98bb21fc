"""The arguments that GRUB will give the kernel at the next boot."""

import re
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.host.system import RUN_FOLDER, Host

TUNED_FILE = "/etc/tuned/bootcmdline"
# TuneD's grub2_cfg_file option needs a path even on a host with no GRUB, and TuneD may create that file.
NO_GRUB = RUN_FOLDER + "/no-grub.cfg"

_CONFIGS = ("/etc/grub2.cfg", "/etc/grub2-efi.cfg", "/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
_LOADER_INFO = "/sys/firmware/efi/efivars/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
_ENVIRONMENTS = ("/boot/grub2/grubenv", "/boot/grub/grubenv")
_SETTING = re.compile(r'^(\s*set\s+tuned_params=)"(.*)"', re.MULTILINE)
# The files in which TuneD may keep a copy of the arguments, each with the pattern of its line there.
COPIES = {
    **dict.fromkeys(_CONFIGS, _SETTING),
    **dict.fromkeys(_ENVIRONMENTS, re.compile(r"^(tuned_params=)(.*)", re.MULTILINE)),
    TUNED_FILE: re.compile(r'^(TUNED_BOOT_CMDLINE=)"(.*)"', re.MULTILINE),
}


class Entry(NamedTuple):
    path: str
    arguments: List[str]


def grub_config(host: Host) -> Optional[str]:
    """Finds GRUB's configuration. Upstream TuneD looks only in /etc, and says nothing if the file is not there."""
    if "systemd-boot" in (host.get(_LOADER_INFO) or "").replace("\0", ""):
        return None
    order = _CONFIGS[1:2] + _CONFIGS if host.exists("/sys/firmware/efi") else _CONFIGS
    return next((path for path in order if _is_booted_from(host, path)), None)


def _is_booted_from(host: Host, path: str) -> bool:
    """On EFI a grub.cfg may be a stub that loads the real file. Proxmox on ZFS has a grub.cfg that no boot reads."""
    try:
        text = host.read(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return "00_header" in text and "booted via proxmox-boot-tool" not in text


def default_entry(host: Host) -> Optional[Entry]:
    """Returns None on a host with no GRUB. Raises PermissionError if only root may read GRUB's files."""
    path = grub_config(host)
    if path is None:
        return None
    config, variables = host.read(path), _environment(host)
    for _, value in _SETTING.findall(config):
        variables["tuned_params"] = value
    entries = host.glob("/boot/loader/entries/*.conf") if re.search(r"^\s*blscfg", config, re.MULTILINE) else []
    if entries:
        path = _default_bls_entry(entries, variables.get("saved_entry", ""))
        line = " ".join(re.findall(r"^options\s+(.*)", host.read(path), re.MULTILINE))
    else:
        line = _default_kernel_line(config, variables)
    return Entry(path, re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name.group(1), ""), line).split())


def _environment(host: Host) -> Dict[str, str]:
    text = next((host.read(path) for path in _ENVIRONMENTS if host.exists(path)), "")
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


def _default_bls_entry(entries: List[str], saved: str) -> str:
    """GRUB boots the saved entry, or the newest kernel's entry if none is saved."""
    kernels = [path for path in entries if "rescue" not in path] or entries
    newest = max(kernels, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path.partition("-")[2])])
    return next((path for path in entries if path.endswith(f"/{saved}.conf")), newest)


def _default_kernel_line(config: str, variables: Dict[str, str]) -> str:
    defaults = re.findall(r'^\s*set default="(?!\$\{next_entry)(.*)"', config, re.MULTILINE)
    path = (defaults or [""])[-1].replace("${saved_entry}", variables.get("saved_entry", "")).split(">")
    entry: Optional[str] = config
    for depth, name in enumerate(path):
        entry = entry and _menu_item(entry, depth, name)
    # If the default entry does not exist, GRUB boots the first.
    line = re.search(r"^\s*linux(?:16|efi)?\s+\S+(.*)", entry or config, re.MULTILINE)
    # A submenu sees only exported variables, and TuneD exports tuned_params only from version 2.25.
    hidden = entry and len(path) > 1 and "export tuned_params" not in config
    return line.group(1).replace("$tuned_params", "" if hidden else "$tuned_params") if line else ""


def _menu_item(menu: str, depth: int, name: str) -> Optional[str]:
    """The menu's text from the item with this number, title or id on. grub-mkconfig indents each level by a tab."""
    items = re.finditer(rf"^\t{{{depth}}}(?:menuentry|submenu) .*", menu, re.MULTILINE)
    found = (item for index, item in enumerate(items) if name == str(index) or f"'{name}'" in item.group())
    return next((menu[item.start() :] for item in found), None)


def tuned_arguments(host: Host) -> List[str]:
    """The arguments that TuneD last installed, including those that a child profile adds."""
    return arguments_in(host, TUNED_FILE)


def arguments_in(host: Host, path: str) -> List[str]:
    """The arguments that TuneD has put in one of the files of COPIES."""
    found = COPIES[path].findall(host.read_if_present(path) or "")
    return next((value.split() for _, value in found if value), [])


def clear(host: Host, path: str) -> None:
    """Empties TuneD's variable in one of the files of COPIES, as TuneD's own rollback would."""
    if path not in _ENVIRONMENTS:
        host.edit(path, COPIES[path], r'\1""')
        return
    editor = "grub2-editenv" if "/grub2/" in path else "grub-editenv"
    result = host.run(editor, "-", "set", "tuned_params=")
    if result.status:
        raise OSError(f"{editor} could not clear tuned_params in {path}: {result.err}")
