"""proxmox-boot-tool, which keeps systemd-boot or GRUB on EFI system partitions (ESPs) that are not mounted."""

import functools
from typing import List, Optional

from tuned_epyc import cmdline
from tuned_epyc.bootloader import additions, grub, grub_config, grub_menu, grub_mkconfig, systemd_boot, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Entry, Loader, Unknown
from tuned_epyc.host.system import Host, output_of
from tuned_epyc.process import Result

ESP_LIST = "/etc/kernel/proxmox-boot-uuids"

_REFRESH = "proxmox-boot-tool refresh"
_MOUNT = "/mnt"
_CONFIG = "/grub/grub.cfg"
_NOT_MOUNTED = 99
# The mount is read-only and in a namespace of its own, so that no kill can leave it behind.
_ON_ESP = f'mount -r "$0" {_MOUNT} || exit {_NOT_MOUNTED}; exec "$@"'


class Proxmox(Loader):
    is_left_to_tuned = False
    has_additions = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.has_grub = not systemd_boot.is_in_use(host)
        self.where_to_edit = f"{grub_mkconfig.DEFAULTS if self.has_grub else additions.SOURCE}, then run `{_REFRESH}`"

    def default_entry(self) -> Entry:
        """The firmware can start any of the ESPs, so all must agree."""
        if not self.host.is_root():
            raise PermissionError("only root can mount the EFI system partitions")
        entries = [self._entry(device) for device in self._devices()]
        for entry in entries:
            if entry.arguments != entries[0].arguments:
                raise Damaged(f"{entry.path} differs from {entries[0].path}", f"Run `{_REFRESH}`.")
        return entries[0]

    def how_to_add(self, arguments: List[str]) -> str:
        return grub.HOW_TO_ADD if self.has_grub else systemd_boot.HOW_TO_ADD

    def uses_grub_defaults(self) -> bool:
        return self.has_grub

    def _devices(self) -> List[str]:
        """Like the tool, this skips an ESP whose disk is gone."""
        devices = [f"/dev/disk/by-uuid/{uuid}" for uuid in self.host.read(ESP_LIST).split()]
        if not any(map(self.host.exists, devices)):
            raise Unknown(f"no partition in {ESP_LIST} is present", "See `proxmox-boot-tool status`.")
        return list(filter(self.host.exists, devices))

    def _entry(self, device: str) -> Entry:
        if self.has_grub:
            parse = functools.partial(grub.parse, self.host, _REFRESH)
            files = grub_menu.Files("/grub", lambda path: self._read(device, path), grub.platform(self.host), parse)
            entry = grub_menu.default_entry(grub.read_menu(self.host, files, _CONFIG, _REFRESH))
            return entry._replace(path=f"{entry.path} on {device}")
        listing = self._on_esp(device, *systemd_boot.LIST, f"--esp-path={_MOUNT}")
        listed = systemd_boot.default_of(systemd_boot.parse(listing), _REFRESH)
        ours = additions.words_in(additions.read(self.host), additions.SOURCE)
        path = f"{listed.path[len(_MOUNT) :]} on {device}"
        return Entry(path, listed.arguments, [word for word in ours if word in listed.arguments])

    def _read(self, device: str, path: str) -> Optional[str]:
        result = self._on_esp(device, "cat", _MOUNT + path)
        return None if result.status else result.out.strip()

    def _on_esp(self, device: str, *command: str) -> Result:
        result = self.host.run("unshare", "--mount", "sh", "-c", _ON_ESP, device, *command)
        if result.status == _NOT_MOUNTED or result.err.startswith("unshare"):
            raise Unknown(f"{device} cannot be mounted: {' '.join(result.err.split())}", "Unmount or repair it.")
        return result

    def install(self, arguments: List[str]) -> None:
        host = self.host
        tuned_variable.save(host, cmdline.lacking(arguments, self._in_grub_defaults()))
        if arguments and self.has_grub:
            grub_mkconfig.provide_script(host, grub_config.SCRIPT)
            grub_mkconfig.use_in_new_entries(host)
        elif arguments and not host.exists(additions.SOURCE):
            additions.provide_source(host, self.default_entry().theirs())
        self._update(arguments)

    def asked_for(self) -> List[str]:
        return self._in_grub_defaults() + super().asked_for()

    def _in_grub_defaults(self) -> List[str]:
        return grub_mkconfig.arguments(self.host) if self.has_grub else []

    def clear(self, keep: List[str]) -> bool:
        cleared = super().clear(keep)
        cleared |= self._update([])
        additions.remove_source_if_spare(self.host)
        return cleared

    def _update(self, arguments: List[str]) -> bool:
        files = {additions.SOURCE: additions.FIRST_LINE}
        return additions.update(self.host, files, [] if self.has_grub else arguments, lambda: self._refresh(arguments))

    def _refresh(self, arguments: List[str]) -> bool:
        """A refresh also makes live whatever the administrator has edited, so it is run only for our own words."""
        if not self._stale(arguments):
            return False
        output_of(self.host, *_REFRESH.split())
        stale = self._stale(arguments)  # The tool exits 0 after it has skipped an ESP.
        if stale:
            raise OSError(f"`{_REFRESH}` did not bring {stale[0]} up to date; run it to see why")
        return True

    def _stale(self, arguments: List[str]) -> List[str]:
        is_fresh, found = self._has_variable if self.has_grub else self._has_options, []
        for device in self._devices():
            try:
                found += [] if is_fresh(device, arguments) else [device]
            except Unknown:  # One ESP that cannot be mounted must not keep the others from a refresh that is due.
                is_due = arguments or self.host.exists(additions.PATH)
                found += [device] if is_due else []
        return found

    def _has_variable(self, device: str, arguments: List[str]) -> bool:
        text = self._read(device, _CONFIG) or ""
        value, saved = tuned_variable.value_in_config(text), tuned_variable.arguments(self.host)
        is_used = grub_config.VARIABLE in text and grub_config.EXPORT in text
        return value == saved and (not saved or is_used) if arguments else value in ([], saved)

    def _has_options(self, device: str, arguments: List[str]) -> bool:
        source = additions.arguments_in(self.host.read_if_present(additions.SOURCE) or "", additions.FIRST_LINE)
        gone = set(additions.words_in(additions.read(self.host), additions.SOURCE)) - set(cmdline.for_kernel(source))
        found = self._on_esp(device, "grep", "-rh", "--include=proxmox-*.conf", "^options", _MOUNT + "/loader/entries")
        lines = [cmdline.for_kernel(cmdline.split(line)) for line in additions.OPTIONS.lines.findall(found.out)] or [[]]
        return not any(cmdline.lacking(arguments, words) or gone & set(words) for words in lines)
