"""The arguments that GRUB will give the kernel at the next boot."""

import re
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.host.system import RUN_FOLDER, Host

TUNED_FILE = "/etc/tuned/bootcmdline"
# TuneD's option needs a path even where there is no GRUB, and TuneD may create it.
NO_GRUB = RUN_FOLDER + "/no-grub.cfg"

_CONFIGS = ("/etc/grub2.cfg", "/etc/grub2-efi.cfg", "/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
_LOADER_INFO = "/sys/firmware/efi/efivars/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
_ENVIRONMENTS = ("/boot/grub2/grubenv", "/boot/grub/grubenv")
_SETTING = re.compile(r'^(\s*set\s+tuned_params=)"(.*)"', re.MULTILINE)
_TUNED_SETTING = re.compile(r'^(TUNED_BOOT_CMDLINE=)"(.*)"', re.MULTILINE)


class Entry(NamedTuple):
    path: str
    arguments: List[str]


def grub_config(host: Host) -> Optional[str]:
    """Upstream TuneD knows only the first two, and says nothing when it finds neither."""
    if "systemd-boot" in (host.get(_LOADER_INFO) or "").replace("\0", ""):
        return None
    order = _CONFIGS[1:2] + _CONFIGS if host.exists("/sys/firmware/efi") else _CONFIGS
    return next((path for path in order if _is_booted_from(host, path)), None)


def _is_booted_from(host: Host, path: str) -> bool:
    """On EFI one may be a stub that loads the real file. Proxmox on ZFS keeps one that no boot reads."""
    try:
        text = host.read(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return "00_header" in text and "booted via proxmox-boot-tool" not in text


def default_entry(host: Host) -> Optional[Entry]:
    """None without GRUB. Raises PermissionError where only root may read its files."""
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
    """The saved one, else that of the newest kernel."""
    kernels = [path for path in entries if "rescue" not in path] or entries
    newest = max(kernels, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path.partition("-")[2])])
    return next((path for path in entries if path.endswith(f"/{saved}.conf")), newest)


def _default_kernel_line(config: str, variables: Dict[str, str]) -> str:
    defaults = re.findall(r'^\s*set default="(?!\$\{next_entry)(.*)"', config, re.MULTILINE)
    path = (defaults or [""])[-1].replace("${saved_entry}", variables.get("saved_entry", "")).split(">")
    entry: Optional[str] = config
    for depth, name in enumerate(path):
        entry = entry and _menu_item(entry, depth, name)
    line = re.search(r"^\s*linux(?:16|efi)?\s+\S+(.*)", entry or config, re.MULTILINE)  # GRUB falls back on the first.
    # A submenu sees only exported variables, and TuneD exports its own only from 2.25.
    hidden = entry and len(path) > 1 and "export tuned_params" not in config
    return line.group(1).replace("$tuned_params", "" if hidden else "$tuned_params") if line else ""


def _menu_item(menu: str, depth: int, name: str) -> Optional[str]:
    """The text from the item that has this number, title or id. grub-mkconfig indents each level by a tab."""
    items = re.finditer(rf"^\t{{{depth}}}(?:menuentry|submenu) .*", menu, re.MULTILINE)
    found = (item for index, item in enumerate(items) if name == str(index) or f"'{name}'" in item.group())
    return next((menu[item.start() :] for item in found), None)


def tuned_arguments(host: Host) -> List[str]:
    """What TuneD last installed, a child profile's arguments included."""
    match = _TUNED_SETTING.search(host.get(TUNED_FILE) or "")
    return match.group(2).split() if match else []


def clear(host: Host) -> bool:
    """Empties TuneD's variable as its own rollback would, for when no loaded profile is left to do so."""
    changed = False
    for path, setting in [*((path, _SETTING) for path in _CONFIGS), (TUNED_FILE, _TUNED_SETTING)]:
        if any(value for _, value in setting.findall(host.get(path) or "")):
            host.edit(path, setting, r'\1""')
            changed = True
    if _environment(host).get("tuned_params"):
        editor = "grub2-editenv" if host.exists(_ENVIRONMENTS[0]) else "grub-editenv"
        result = host.run(editor, "-", "set", "tuned_params=")
        if result.status:
            raise OSError(f"{editor} could not clear tuned_params: {result.err}")
        changed = True
    return changed
