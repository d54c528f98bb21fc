"""systemd-boot, with entry files or with unified kernel images (UKIs). bootctl says which entry is the default.

We edit the entries ourselves, because kernel-install would also copy each kernel over itself, in place."""

import os
import re
from typing import List, NamedTuple

from tuned_epyc import cmdline
from tuned_epyc.bootloader import additions, addon, bls, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Entry, Loader, Unknown
from tuned_epyc.host.system import Host
from tuned_epyc.message import say
from tuned_epyc.process import Result

LIST = ("bootctl", "list", "--no-pager")
HOW_TO_ADD = say("Run `systemctl restart tuned`. If that does not help, /var/log/tuned/tuned.log says why.")

_LOADER_INFO = "/sys/firmware/efi/efivars/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"


class Listed(NamedTuple):
    path: str
    arguments: List[str]
    is_default: bool
    fault: str  # Why the entry would not boot, or empty.

    @property
    def is_image(self) -> bool:
        return self.path.lower().endswith(".efi")

    @property
    def token(self) -> str:
        return os.path.basename(self.path).partition("-")[0]

    @property
    def partition(self) -> str:
        """Both kinds of file lie two folders down, in loader/entries or in EFI/Linux."""
        return self.path.rsplit("/", 3)[0]


def is_in_use(host: Host) -> bool:
    return "systemd-boot" in (host.get(_LOADER_INFO) or "").replace("\0", "")


def parse(listing: Result) -> List[Listed]:
    """Reads the text of `bootctl list`, since its JSON does not name the default entry before systemd 253."""
    if listing.status:
        problem = f"systemd-boot's default entry cannot be told: {' '.join(listing.err.split())}"
        raise Unknown(problem, "Install bootctl, and mount the EFI system partition.")
    return [_listed(block) for block in listing.out.split("\n\n") if re.search(r"^ *title: ", block, re.MULTILINE)]


def _listed(block: str) -> Listed:
    # A value can go on in lines that are indented past the names. The addons that follow have options of their own.
    own = re.split(r"^ *\w+-addon: ", re.sub(r"\n {14,}", " ", block), flags=re.MULTILINE)[0]
    fields = dict(re.findall(r"^ *([a-z-]+): (.*)", own, re.MULTILINE))
    path = os.path.normpath(re.sub(r" \(on the .*\)$", "", fields.get("source", "")))
    found = Listed(path, cmdline.split(fields.get("options", "")), "(default)" in fields["title"], "")
    if any("(No such file" in fields.get(name, "") for name in ("linux", "initrd", "efi", "uki")):
        return found._replace(fault="names a file that is missing")
    return found if found.is_image or {"linux", "efi", "uki"} & set(fields) else found._replace(fault="has no kernel")


def default_of(entries: List[Listed], repair: str) -> Listed:
    found = next((entry for entry in entries if entry.is_default), None)
    if found is None or found.fault:
        problem = f"the default entry {found.path} {found.fault}" if found else "systemd-boot has no entry"
        raise Damaged(problem, f"Make room on the EFI system partition if it is full, and run `{repair}`.")
    return found


def _root(arguments: List[str]) -> List[str]:
    return [word for word in arguments if word.startswith("root=")]


class SystemdBoot(Loader):
    is_left_to_tuned = False
    has_additions = True
    where_to_edit = f"{additions.SOURCE} and the boot entry"

    def _entries(self) -> List[Listed]:
        listing = self.host.run(*LIST)
        if not self.host.is_root() and (listing.status or "Permission denied" in listing.err):
            raise PermissionError(listing.err)
        return parse(listing)

    def _default(self, entries: List[Listed]) -> Listed:
        release = os.uname().release
        return default_of(entries, f"kernel-install add {release} /boot/vmlinuz-{release}")

    def default_entry(self) -> Entry:
        return self._entry(self._default(self._entries()))

    def _entry(self, listed: Listed) -> Entry:
        host = self.host
        if not listed.is_image:
            ours = additions.words_in(additions.read(host), listed.path)
            return Entry(listed.path, listed.arguments, [word for word in ours if word in listed.arguments])
        folders = (listed.partition + addon.FOLDER, listed.path + ".extra.d")
        paths = [f"{folder}/{name}" for folder in folders for name in host.names_if_present(folder)]
        added = [word for path in paths if path.endswith(".addon.efi") for word in addon.arguments_in(host, path)]
        return Entry(listed.path, listed.arguments + added, addon.arguments_in(host, listed.partition + addon.OURS))

    def install(self, arguments: List[str]) -> None:
        entries = self._entries()
        default = self._default(entries)
        tuned_variable.save(self.host, arguments)
        if arguments:
            theirs = default.arguments if default.is_image else self._entry(default).theirs()
            additions.provide_source(self.host, theirs)
        self._update(entries, [] if default.is_image else arguments)
        addon.install(self.host, default.partition, self._for_addon(default, arguments))

    def _for_addon(self, default: Listed, arguments: List[str]) -> List[str]:
        return cmdline.lacking(arguments, self._entry(default).theirs()) if default.is_image else []

    def how_to_add(self, arguments: List[str]) -> str:
        lacking = self._for_addon(self._default(self._entries()), arguments)
        return addon.how_to_sign(lacking) if lacking and addon.has_secure_boot(self.host) else HOW_TO_ADD

    def _update(self, entries: List[Listed], arguments: List[str]) -> bool:
        """Never touches boom's entries, or those of other systems on the same partition."""
        root, recorded = _root(cmdline.split(self.host.get("/proc/cmdline") or "")), additions.read(self.host)
        # With no root=, only the start of an entry's name, which is the machine id as a rule, tells systems apart.
        tokens = [each.token for each in entries if each.is_default]
        alike = [each for each in entries if _root(each.arguments) == root and (root or each.token in tokens)]
        own = (each.path for each in entries if each in alike or each.path in recorded)
        paths = [path for path in own if path.endswith(".conf") and not bls.is_snapshot(path)]
        files = dict.fromkeys(paths, additions.OPTIONS)
        return additions.update(self.host, {**files, additions.SOURCE: additions.ALL_LINES}, arguments)

    def clear(self, keep: List[str]) -> bool:
        entries = self._entries()
        removed = [addon.remove(self.host, partition) for partition in {each.partition for each in entries}]
        cleared = self._update(entries, [])
        additions.remove_source_if_spare(self.host)
        return super().clear(keep) or cleared or any(removed)
