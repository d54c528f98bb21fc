"""Finds GRUB's default entry by following its configuration as GRUB does. GRUB has no tool that would tell us.

Some conditions can be decided only at boot. Whatever depends on one counts as unknown, and is never guessed."""

import re
from typing import Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from tuned_epyc.bootloader import grub_config, grub_script
from tuned_epyc.bootloader.grub_script import Command
from tuned_epyc.bootloader.interface import Entry, Unknown
from tuned_epyc.errors import quoted

_UNKNOWN = "\0"  # The value of a variable that only the boot can tell.
_FIX = "Name an entry of the menu in GRUB_DEFAULT, or with grub-set-default or grubby --set-default."
_OPTIONS_WITH_VALUES = ("--class", "--users", "--hotkey", "--id")


class Files(NamedTuple):
    folder: str  # Where grub.cfg and grubenv are.
    read: Callable[[str], Optional[str]]
    platform: str  # efi or pc.
    parse: Callable[[str, str], List[Command]]  # Takes a text and its path, and raises Damaged or Unknown.
    # The paths of the Boot Loader Specification entries, and whether they are in the menu's order.
    bls_entries: Callable[[], Tuple[List[str], bool]] = lambda: ([], True)


class Item(NamedTuple):
    names: List[str]  # The title and the id.
    command: Command
    path: str
    is_sure: bool  # Whether the item is surely in the menu.
    has_place: bool  # Whether its place among the others is sure too.
    script: str = ""  # The body of a BLS entry. GRUB parses that only when it boots the entry, and so do we.


class Menu:
    """Runs commands, and keeps the variables, the items and the kernel line that they make."""

    def __init__(self, files: Files, variables: Dict[str, str]) -> None:
        self.files, self.variables = files, variables
        self.exported: Set[str] = set(variables)
        self.choosing: Set[str] = set()  # Functions are not run, but those that choose or add an entry are noted.
        self.items: List[Item] = []
        self.kernel: Optional[List[str]] = None

    def expand(self, words: List[str]) -> List[str]:
        # Every feature_ variable that a configuration asks about has been set since GRUB 2.02.
        return grub_script.expand(words, lambda n: self.variables.get(n, "y" if n.startswith("feature_") else ""))

    def run(self, commands: List[Command], path: str, is_sure: bool = True) -> None:
        for command in commands:
            name, *words = self.expand(command.words) or [""]
            if name == "if":
                self._run_if(command.blocks, path, is_sure)
            elif name in ("for", "while", "until"):
                self.run(command.blocks[-1], path, False)
            elif name in ("menuentry", "submenu"):
                self.items.append(Item(_names(words), command, path, is_sure, is_sure))
            elif name == "function" and any(map(_chooses_entry, grub_script.walk([command]))):
                self.choosing.update(words)
            elif command.loads_kernel:
                self.kernel = words[1:] if is_sure else [_UNKNOWN]
            else:
                self._run_simple(name, words, is_sure)

    @property
    def is_seen_whole(self) -> bool:
        """False if something that we do not follow may have added or chosen an entry."""
        return self.variables.get("default") != _UNKNOWN

    def _run_simple(self, name: str, words: List[str], is_sure: bool) -> None:
        """Runs a command that has no block."""
        if name in self.choosing or self._is_beyond_sight(name, words):
            self.variables["default"] = _UNKNOWN
        elif name in ("source", ".") and words:
            self.run(self.files.parse(self._read(words[0]) or "", words[0]), words[0], is_sure)
        elif name == "blscfg":
            paths, is_ordered = self.files.bls_entries()
            self.items += [self._bls_item(each, is_sure, is_sure and is_ordered) for each in paths]
        elif name == "export":
            self.exported.update(words)
        else:
            for key, value in self._assignments(name, words):
                self.variables[key] = value if is_sure or value == self.variables.get(key, "") else _UNKNOWN

    def _is_beyond_sight(self, name: str, words: List[str]) -> bool:
        """Whether the command runs a file that we do not follow. SUSE's list of snapshots only adds a submenu."""
        known = (self.files.folder + "/", "/.snapshots/")
        return name == "configfile" or (name in ("source", ".") and not "".join(words).startswith(known))

    def _assignments(self, name: str, words: List[str]) -> List[Tuple[str, str]]:
        if name == "load_env":
            path = words[words.index("-f") + 1] if "-f" in words[:-1] else self.files.folder + "/grubenv"
            return re.findall(r"^(\w+)=(.*)", self._read(path) or "", re.MULTILINE)
        if name == "unset":
            return [(word, "") for word in words]
        return [found for word in (words if name == "set" else [name]) for found in re.findall(r"^(\w+)=(.*)", word)]

    def _read(self, path: str) -> Optional[str]:
        """Any other path is on a device of GRUB's, which we cannot map to a mounted one."""
        return self.files.read(path) if path.startswith(self.files.folder + "/") else None

    def _run_if(self, blocks: List[List[Command]], path: str, is_sure: bool) -> None:
        for condition, branch in zip(blocks[::2], blocks[1::2]):
            answer = self._test(self.expand(condition[-1].words) if condition else [])
            is_sure = is_sure and answer is not None
            if answer is not False:
                self.run(branch, path, is_sure)
            if answer:
                return
        self.run(blocks[-1] if len(blocks) % 2 else [], path, is_sure)

    def _test(self, words: List[str]) -> Optional[bool]:
        """None for a condition that only the boot can decide."""
        if words[:1] + words[-1:] != ["[", "]"] or _UNKNOWN in "".join(words):
            return None
        words = words[1:-1]
        for joint, decides in (("-o", True), ("-a", False)):
            if joint in words:
                at = words.index(joint)
                answers = [self._test(["[", *part, "]"]) for part in (words[:at], words[at + 1 :])]
                return decides if decides in answers else None if None in answers else not decides
        if len(words) == 3 and words[1] in ("=", "==", "!="):
            return (words[0] == words[2]) == (words[1] != "!=")
        if len(words) == 2 and words[0] in ("-n", "-z"):
            return bool(words[1]) == (words[0] == "-n")
        if len(words) == 2 and words[0] in ("-e", "-f", "-s") and words[1].startswith(self.files.folder + "/"):
            return self._read(words[1]) not in (None, "" if words[0] == "-s" else None)
        return any(words) if len(words) < 2 else None

    def _bls_item(self, path: str, is_sure: bool, has_place: bool) -> Item:
        """blscfg puts in the variables' values at once, as text, which GRUB later reads as part of a script."""
        fields = dict(re.findall(r"^[ \t]*(\w+)[ \t]+(.*)", self.files.read(path) or "", re.MULTILINE)[::-1])
        options = fields.get("options") or "$default_kernelopts"
        options = re.sub(r"(?<!\\)\$(\w+)", lambda name: self.variables.get(name.group(1), "") + " ", options)
        names = [fields.get("title", "").strip(), path.rpartition("/")[2][: -len(".conf")]]
        return Item(names, Command(["menuentry"], [], []), path, is_sure, has_place, f"linux kernel {options}")

    def find(self, name: str) -> Item:
        """GRUB takes an id, a title or a number."""
        item = next((item for item in self.items if name in item.names), None)
        is_sure = item and item.is_sure
        if item is None and name.isdecimal() and int(name) < len(self.items):
            item, is_sure = self.items[int(name)], all(each.has_place for each in self.items[: int(name) + 1])
        if _UNKNOWN in name or (item and not is_sure):
            raise Unknown("GRUB's default entry cannot be told before the boot", _FIX)
        if item is None:
            raise Unknown(f"GRUB's default entry cannot be told, as its menu has no {quoted(name)}", _FIX)
        return item


def _chooses_entry(command: Command) -> bool:
    return command.words[0] in grub_config.MENU_COMMANDS or any(word.startswith("default=") for word in command.words)


def _names(words: List[str]) -> List[str]:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    pairs = list(zip(["", *words], words))
    titles = [word for before, word in pairs if before not in _OPTIONS_WITH_VALUES and not word.startswith("--")]
    return titles[:1] + [word for before, word in pairs if before == "--id"]


def top_menu(files: Files, commands: List[Command], path: str) -> Menu:
    folders = dict.fromkeys(("prefix", "config_directory"), files.folder)
    menu = Menu(files, {**folders, "grub_platform": files.platform, "grub_cpu": _UNKNOWN, "?": _UNKNOWN})
    menu.run(commands, path)
    return menu


def default_entry(menu: Menu) -> Entry:
    """On SUSE's Btrfs, GRUB keeps an entry that was chosen for one boot outside any file, so this cannot see it."""
    installed = menu.variables.get(grub_config.NAME, "").split()
    # A > leads into a submenu, and >> is a > in a title.
    names = re.split("(?<!>)>(?!>)", menu.variables.get("default", ""))
    while True:
        item = menu.find((names.pop(0) if names else "").replace(">>", ">") or "0")
        is_submenu = item.command.words[0] == "submenu"
        if is_submenu:  # A submenu sees only exported variables.
            menu = Menu(menu.files, {key: value for key, value in menu.variables.items() if key in menu.exported})
        menu.kernel = None
        menu.run(item.command.blocks[0] if item.command.blocks else menu.files.parse(item.script, item.path), item.path)
        if not is_submenu:
            break
    if menu.kernel is None or _UNKNOWN in "".join(menu.kernel):
        title = quoted("".join(item.names[:1]))
        raise Unknown(f"the kernel line of GRUB's default entry, {title}, cannot be told", _FIX)
    return Entry(item.path, menu.kernel, [word for word in installed if word in menu.kernel])
