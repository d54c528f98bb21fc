"""The variable tuned_params, through which every TuneD profile hands its arguments to GRUB.

TuneD's 00_tuned script copies the value from /etc/tuned/bootcmdline into each new grub.cfg, so it outlasts a kernel
upgrade."""

import functools
import re
from typing import List, Pattern, Sequence

from tuned_epyc.host.system import Host

NAME = "tuned_params"
TUNED_FILE = "/etc/tuned/bootcmdline"
DEFAULTS = "/etc/default/grub"
CONFIGS = ("/etc/grub2.cfg", "/etc/grub2-efi.cfg", "/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
ENVIRONMENTS = ("/boot/grub2/grubenv", "/boot/grub/grubenv")

IN_CONFIG = re.compile(rf"^([ \t]*set[ \t]+{NAME}=)(.*)", re.MULTILINE)
_IN_ENVIRONMENT = re.compile(rf"^({NAME}=)(.*)\n", re.MULTILINE)
_IN_TUNED_FILE = re.compile(r"^(TUNED_BOOT_CMDLINE=)(.*)", re.MULTILINE)
# TuneD looks for this very line, and adds it if it is not there.
_DEFAULTS_LINE = (
    'GRUB_CMDLINE_LINUX_DEFAULT="${GRUB_CMDLINE_LINUX_DEFAULT:+$GRUB_CMDLINE_LINUX_DEFAULT }\\$tuned_params"'
)


def arguments(host: Host) -> List[str]:
    """The arguments that a profile last installed, including those that a child profile adds."""
    return _value(_IN_TUNED_FILE, host.read_if_present(TUNED_FILE) or "")


def value_in_config(text: str) -> List[str]:
    return _value(IN_CONFIG, text)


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
    return _IN_TUNED_FILE.sub(lambda _: line, text) if _IN_TUNED_FILE.search(text) else _with_line(text, line)


def _with_line(text: str, line: str) -> str:
    return text + ("\n" if text[-1:] not in ("", "\n") else "") + line + "\n"


def in_config(words: Sequence[str], text: str) -> str:
    value = " ".join(words).replace("$", r"\$")
    return IN_CONFIG.sub(lambda line: f'{line.group(1)}"{value}"', text)


def in_environment(words: Sequence[str], text: str) -> str:
    """GRUB's environment block is padded with # to a fixed size. A value that does not fit is left to grub.cfg."""
    if not text.startswith("# GRUB Environment Block\n") or _value(_IN_ENVIRONMENT, text) == list(words):
        return text
    others, line = _IN_ENVIRONMENT.sub("", text).rstrip("#"), f"{NAME}={' '.join(words)}\n"
    room = len(text) - len(others)
    return others + (line if words and len(line) <= room else "").ljust(room, "#")


def use_in_new_entries(host: Host) -> None:
    """Makes grub-mkconfig put the variable on the kernel's line."""
    if host.exists(DEFAULTS) and not re.search(rf"^[^#\n]*\\\${NAME}\b", host.read(DEFAULTS), re.MULTILINE):
        host.edit(DEFAULTS, lambda text: _with_line(text, _DEFAULTS_LINE))


def clear(host: Host, keep: List[str]) -> bool:
    """Empties each copy of the variable that does not hold `keep`. A copy that fails does not stop the others."""
    copies = [(path, IN_CONFIG, in_config) for path in CONFIGS]
    copies += [(path, _IN_ENVIRONMENT, in_environment) for path in ENVIRONMENTS]
    copies += [(TUNED_FILE, _IN_TUNED_FILE, _in_tuned_file)]
    cleared, errors = False, []
    for path, line, change in copies:
        try:
            if _value(line, host.read_if_present(path) or "") not in ([], keep):
                cleared |= host.edit(path, functools.partial(change, []))
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return cleared
