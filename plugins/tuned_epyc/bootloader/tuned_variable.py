"""The variable tuned_params, through which every TuneD profile hands its arguments to GRUB.

grub-mkconfig copies the value from /etc/tuned/bootcmdline into each new grub.cfg, so it outlasts a kernel upgrade."""

import functools
import re
from typing import Callable, List, Pattern, Sequence

from tuned_epyc.bootloader import grub_config, grub_mkconfig
from tuned_epyc.errors import FAULTS
from tuned_epyc.host.system import Host

TUNED_FILE = "/etc/tuned/bootcmdline"
EFI_CONFIG = "/etc/grub2-efi.cfg"
CONFIGS = ("/etc/grub2.cfg", EFI_CONFIG, "/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
ENVIRONMENTS = ("/boot/grub2/grubenv", "/boot/grub/grubenv")

_IN_ENVIRONMENT = re.compile(rf"^({grub_config.NAME}=)(.*)\n", re.MULTILINE)
_IN_TUNED_FILE = re.compile(r"^(TUNED_BOOT_CMDLINE=)(.*)", re.MULTILINE)


def arguments(host: Host) -> List[str]:
    """The arguments that a profile last installed, including those that a child profile adds."""
    return _value(_IN_TUNED_FILE, host.read_if_present(TUNED_FILE) or "")


def value_in_config(text: str) -> List[str]:
    return _value(grub_config.ASSIGNMENT, text)


def _value(line: Pattern[str], text: str) -> List[str]:
    values = (re.sub(r'["\\]', "", value).split() for _, value in line.findall(text))
    return next(filter(None, values), [])


def save(host: Host, words: Sequence[str]) -> None:
    if not host.exists(TUNED_FILE):
        host.save(TUNED_FILE, "")
    host.edit(TUNED_FILE, lambda text: _in_tuned_file(words, text))


def _in_tuned_file(words: Sequence[str], text: str) -> str:
    if _value(_IN_TUNED_FILE, text) == list(words):
        return text
    # A shell reads this file, and GRUB reads what the shell prints, so a dollar sign is escaped twice.
    line = 'TUNED_BOOT_CMDLINE="' + " ".join(words).replace("$", r"\\\$") + '"'
    if _IN_TUNED_FILE.search(text):
        return _IN_TUNED_FILE.sub(lambda _: line, text)
    return grub_mkconfig.with_line(text, line)


def not_in_environment(text: str) -> str:
    """TuneD keeps a copy in GRUB's environment block. We keep none, since other programs need that block's 1 KiB."""
    if not text.startswith("# GRUB Environment Block\n") or not _value(_IN_ENVIRONMENT, text):
        return text
    return _IN_ENVIRONMENT.sub("", text).ljust(len(text), "#")  # The block is padded to a fixed size.


def clear(host: Host, keep: List[str]) -> bool:
    """Empties each copy of the variable that does not hold `keep`. A copy that fails does not stop the others."""

    def empty(path: str, line: Pattern[str], change: Callable[[str], str]) -> bool:
        return _value(line, host.read_if_present(path) or "") not in ([], keep) and host.edit(path, change)

    copies = [(path, _IN_ENVIRONMENT, not_in_environment) for path in ENVIRONMENTS]
    copies += [(path, grub_config.ASSIGNMENT, functools.partial(grub_config.edited, path, [])) for path in CONFIGS]
    copies += [(TUNED_FILE, _IN_TUNED_FILE, functools.partial(_in_tuned_file, []))]
    cleared, errors = False, []
    for copy in copies:
        try:
            cleared |= empty(*copy)
        except FAULTS as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return cleared
