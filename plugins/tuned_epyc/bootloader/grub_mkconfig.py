"""Makes grub-mkconfig keep the arguments, which it must do at each kernel upgrade with nobody watching."""

import re
import shlex
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc import cmdline
from tuned_epyc.bootloader.grub_config import NAME, SCRIPT, VARIABLE
from tuned_epyc.host.system import Host

DEFAULTS = "/etc/default/grub"
BLS_SCRIPT = "/etc/grub.d/11_tuned_epyc"  # It runs just after 10_linux.

# Debian's grub-mkconfig reads this folder after DEFAULTS, in the order of the names. Cloud images put files there.
_FOLDER = "/etc/default/grub.d"
_DROP_IN = _FOLDER + "/zzz-tuned-epyc.cfg"
# TuneD looks for this very line, and adds it if it is not there.
_LINE = 'GRUB_CMDLINE_LINUX_DEFAULT="${GRUB_CMDLINE_LINUX_DEFAULT:+$GRUB_CMDLINE_LINUX_DEFAULT }\\$tuned_params"'
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(GRUB_CMDLINE_LINUX(?:_DEFAULT)?)=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;'"\\])*)""",
    re.MULTILINE | re.DOTALL,
)

_NOTICE = "# An epyc profile wrote this file, and leaving the profile removes it.\n"
_TEXTS = {
    SCRIPT: f"""#!/bin/sh
{_NOTICE}# Entries in a submenu see only exported variables, and TuneD exports this one only from version 2.25.
[ ! -r /etc/tuned/bootcmdline ] || . /etc/tuned/bootcmdline
printf 'set {NAME}="%s"\\nexport {NAME}\\n' "$TUNED_BOOT_CMDLINE"
""",
    BLS_SCRIPT: f"""#!/bin/sh
{_NOTICE}# 10_linux may have just replaced the options of every entry. A failure here must not stop grub-mkconfig.
epyc-tune apply --bls-entries >&2 || true
""",
    _DROP_IN: rf"""{_NOTICE}# It comes last, since an earlier file may assign the command line anew.
case "$GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT" in
*{NAME}*) ;;
*)
    # Our arguments go last, so that they win, unless something outside quotes would end the kernel's part of the line.
    case " ${{GRUB_CMDLINE_LINUX_DEFAULT%%[\"\']*}} " in
    *' -- '* | *' #'* | *[!\\]';'* | *[!\\]'
'*) GRUB_CMDLINE_LINUX_DEFAULT="\{VARIABLE} $GRUB_CMDLINE_LINUX_DEFAULT" ;;
    *) {_LINE} ;;
    esac
    ;;
esac
""",
}


class _Assignment(NamedTuple):
    path: str
    name: str
    value: str


def provide_script(host: Host, path: str) -> None:
    """SCRIPT sets the variable, and BLS_SCRIPT puts it in the BLS entries."""
    host.provide(path, _TEXTS[path], 0o755)


def use_in_new_entries(host: Host) -> None:
    """Has the variable put on the kernel's line, after every assignment of the administrator's."""
    if _reads_folder(host):
        host.provide(_DROP_IN, _TEXTS[_DROP_IN])
    elif dropping_file(host):
        host.edit(DEFAULTS, lambda text: with_line(re.sub(rf"(?m)^{re.escape(_LINE)}\n", "", text), _LINE))


def _reads_folder(host: Host) -> bool:
    return any("default/grub.d" in (host.get(f"/usr/sbin/{name}-mkconfig") or "") for name in ("grub", "grub2"))


def remove_scripts(host: Host) -> None:
    for path in _TEXTS:
        host.remove(path)


def with_line(text: str, line: str) -> str:
    """Appends to a shell script. After a backslash, an empty line keeps ours from continuing the last command."""
    text += "\n" if text[-1:] not in ("", "\n") else ""
    return text + ("\n" if text.endswith("\\\n") else "") + line + "\n"


def _assignments(host: Host) -> List[_Assignment]:
    """Each assignment of the command line, in the order in which they are read."""
    found = []
    for path in [DEFAULTS, *(host.glob(_FOLDER + "/*.cfg") if _reads_folder(host) else [])]:
        text = _LINE if path == _DROP_IN else host.get(path) or ""
        found += [_Assignment(path, name, value) for name, value in _ASSIGNMENT.findall(text)]
    return found


def arguments(host: Host) -> List[str]:
    """The words that the administrator gives to new entries. We do not run these files, so variables stay as text."""
    values: Dict[str, List[str]] = {}
    for _, name, value in _assignments(host):
        words = cmdline.split("".join(shlex.split(value.replace("\\\n", ""))))
        values[name] = (values.get(name, []) if name in value else []) + words
    return [word for words in values.values() for word in words]


def dropping_file(host: Host) -> Optional[str]:
    """The file that leaves the variable out of new entries, or None if they get it."""
    culprit, holders = DEFAULTS if host.exists(DEFAULTS) else None, set()
    for path, name, value in _assignments(host):
        if "\\" + VARIABLE in value or (value.startswith("'") and VARIABLE in value):
            holders.add(name)
        elif name in holders and not re.search(rf"\$\{{?{name}\b", value):
            holders.remove(name)
            culprit = path
    return None if holders else culprit
