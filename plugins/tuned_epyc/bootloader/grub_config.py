"""Changes the text of grub.cfg as grub-mkconfig would, and reads the result back before anyone may write it."""

import contextlib
import re
from typing import Any, List, Sequence

from tuned_epyc import cmdline
from tuned_epyc.bootloader import grub_script
from tuned_epyc.bootloader.grub_script import Command
from tuned_epyc.errors import UserError

NAME = "tuned_params"
VARIABLE = "$" + NAME
EXPORT = "export " + NAME  # Without this, an entry in a submenu does not see the variable.
SCRIPT = "/etc/grub.d/01_tuned_epyc"  # The script from which grub-mkconfig makes our section.
MENU_COMMANDS = ("menuentry", "submenu", "blscfg")

# A value that uses the variable is the administrator's addition to it, and does not match.
ASSIGNMENT = re.compile(
    rf"""^([ \t]*set[ \t]+{NAME}=)(?!.*{NAME})("(?:[^"\\\n]|\\.)*"|[^\s;"'\\]*)(?![^\s;])""", re.MULTILINE
)

_SECTION = f'### BEGIN {SCRIPT} ###\nset {NAME}=""\n{EXPORT}\n### END {SCRIPT} ###\n'
_OUR_SECTION = re.compile(re.escape(_SECTION).replace(re.escape('""'), ".*"))
_HEADER_END = re.compile(r"^### END \S+/00_header ###\n", re.MULTILINE)
_GENERATED = re.compile(r"^### BEGIN \S+/10_linux\w* ###$.*?^### END ", re.MULTILINE | re.DOTALL)


def edited(path: str, arguments: Sequence[str], text: str) -> str:
    """The text with the variable set to the arguments. Entries that the administrator wrote stay as they are."""
    value = " ".join(arguments).replace("$", r"\$")
    new = _with_variable(text) if arguments else _OUR_SECTION.sub("", text)
    new = ASSIGNMENT.sub(lambda line: f'{line.group(1)}"{value}"', new)
    try:
        before = _without_ours(grub_script.parse(text))
    except ValueError:
        return new  # Only leaving gets here, which must also work on a file that we cannot parse.
    with contextlib.suppress(ValueError):
        if _without_ours(grub_script.parse(new)) == before and not (arguments and _lacking_variable(new)):
            return new
    raise refusal(path)


def refusal(path: str) -> UserError:
    problem = f"{path} would not read back with its own words and ours, so it stays as it is"
    return UserError(problem, "Make it anew with update-grub or grub2-mkconfig, which installs the arguments too.")


def _with_variable(text: str) -> str:
    for command in reversed(_lacking_variable(text)):
        end = command.spans[len(cmdline.for_kernel(command.words)) - 1][1]
        text = f"{text[:end]} {VARIABLE}{text[end:]}"
    if _OUR_SECTION.search(text):
        return text
    header = _HEADER_END.search(text)
    start = header.end() if header else _start_of_menu(text)
    return text[:start] + _SECTION + text[start:]


def _start_of_menu(text: str) -> int:
    """For a file without grub-mkconfig's marks, such as Image Builder's. blscfg reads the variable as it runs."""
    for command in grub_script.parse(text):
        if any(each.words[0] in MENU_COMMANDS for each in grub_script.walk([command])):
            return command.spans[0][0]
    return 0


def has_generated_entries(text: str) -> bool:
    return any(re.search(r"^\s*linux(16|efi)?\s", section, re.MULTILINE) for section in _GENERATED.findall(text))


def _lacking_variable(text: str) -> List[Command]:
    sections = [range(*section.span()) for section in _GENERATED.finditer(text)]
    return [
        command
        for command in grub_script.walk(grub_script.parse(text))
        if command.loads_kernel and any(command.spans[0][0] in section for section in sections)
        if not _is_for_recovery(command) and not any(NAME in word for word in command.words)
    ]


def _is_for_recovery(command: Command) -> bool:
    """Such an entry stays untuned, as it does when grub-mkconfig writes it."""
    words = grub_script.expand(command.words, lambda _: "")
    return "rescue" in "".join(words[1:2]) or "single" in words or "recovery" in words


def _without_ours(commands: Sequence[Command]) -> List[Any]:
    """Every word of every command, apart from those that set, export or use the variable."""
    return [
        ([word for word in command.words if word != VARIABLE], [_without_ours(block) for block in command.blocks])
        for command in commands
        if " ".join(command.words) != EXPORT and not ASSIGNMENT.fullmatch(" ".join(command.words))
    ]
