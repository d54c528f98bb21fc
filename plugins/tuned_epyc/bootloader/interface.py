"""What every boot loader offers. Each change replaces a whole file in one step, and is made only if it is needed."""

import re
from typing import List, NamedTuple

from tuned_epyc import cmdline
from tuned_epyc.bootloader import grub_mkconfig, tuned_variable
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.message import say

BY_HAND = say("Add the output of `epyc-tune plan --format cmdline` to your boot loader's entry, and reboot.")


class Entry(NamedTuple):
    path: str
    arguments: List[str]  # Every word of the command line.
    installed: List[str]  # The words that a profile put there.

    def theirs(self) -> List[str]:
        """The command line as it would be without the profile."""
        return cmdline.without(self.arguments, self.installed)


class Damaged(UserError):
    """The machine may not boot."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, f"Do not reboot. {fix}")


class Unknown(UserError):
    """The default entry cannot be told."""


class Hidden(Unknown):
    """The default entry cannot be read, but TuneD's file says which arguments were installed in it."""


class Loader:
    """By itself, this class stands for a boot loader that we do not know, or a boot from the network."""

    is_left_to_tuned = True  # Whether TuneD's own boot loader plugin stays on.
    where_to_edit = "your boot loader's entry"
    has_additions = False  # Whether the record of `additions` is about this boot loader's files.
    # A root shell and GRUB both read the arguments, so none may hold their syntax.
    syntax = re.compile(r"[\"'`\\]|\$\{")

    def __init__(self, host: Host) -> None:
        self.host = host

    def default_entry(self) -> Entry:
        """The entry that the next boot will use. Raises Damaged, Unknown, or an OSError."""
        raise Unknown("no known boot loader was found", BY_HAND)

    def asked_for(self) -> List[str]:
        """For when the entry cannot be read: the arguments that it should have, going by files that anyone can read."""
        return tuned_variable.arguments(self.host)

    def uses_grub_defaults(self) -> bool:
        """Whether new entries get our arguments through /etc/default/grub."""
        return False

    def install(self, arguments: List[str]) -> None:
        """Puts the arguments in place of those that we installed before."""

    def how_to_add(self, arguments: List[str]) -> str:
        """The fix for a default entry that lacks the arguments."""
        return BY_HAND

    def clear(self, keep: List[str]) -> bool:
        """Takes our arguments out, and returns whether there were any. `keep` is what another profile has installed."""
        cleared = tuned_variable.clear(self.host, keep)
        grub_mkconfig.remove_scripts(self.host)
        return cleared
