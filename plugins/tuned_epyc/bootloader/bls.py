"""GRUB's entries in files of the Boot Loader Specification (BLS), as on RHEL. Each gets the word $tuned_params."""

import contextlib
import os
import re
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from tuned_epyc.bootloader import additions, grub_config, grub_mkconfig, grub_script
from tuned_epyc.bootloader.interface import Damaged
from tuned_epyc.host.system import Host

FOLDER = "/boot/loader/entries"
# blscfg pastes the variable's value into a script, where all these characters have a meaning.
SYNTAX = re.compile(r"""["'`\\$;&|<>{}]|^#""")


def _split(options: str) -> List[str]:
    return grub_script.parse("linux " + options)[0].words[1:]


# GRUB reads only the first line of options.
_OPTIONS = additions.Syntax(re.compile(r"\A(?:.*\n)*?[ \t]*options([ \t].*\S)"), _split)


def is_in_use(host: Host, config: str) -> bool:
    """The defaults tell it even if grub.cfg is damaged."""
    is_enabled = re.search(r"""^GRUB_ENABLE_BLSCFG=["']?true""", host.get(grub_mkconfig.DEFAULTS) or "", re.MULTILINE)
    return bool(is_enabled or re.search(r"^\s*blscfg\b", host.get(config) or "", re.MULTILINE))


def is_snapshot(path: str) -> bool:
    """The name of an entry of boom's holds a hash of its content, and boom disowns an entry that was changed."""
    return bool(re.match(r"[0-9a-f]{32}-[0-9a-f]{7,}-", os.path.basename(path)))


def is_ordinary(path: str) -> bool:
    return os.path.dirname(path) == FOLDER and not is_snapshot(path) and "rescue" not in path


def _entries(host: Host) -> List[str]:
    """blscfg skips hidden files, and those that name no kernel."""
    names = (name for name in host.names_if_present(FOLDER) if name.endswith(".conf") and not name.startswith("."))
    texts = {path: host.read(path) for path in (f"{FOLDER}/{name}" for name in names)}
    return [path for path, text in texts.items() if not text or re.search(r"^\s*linux\s", text, re.MULTILINE)]


def in_order(host: Host) -> Tuple[List[str], bool]:
    """The entries, and whether they are in the menu's order. Only grubby knows that, as it differs between releases."""
    paths = _entries(host)
    for path in paths:
        if not host.read(path):  # A full disk leaves such a file, and GRUB would quietly boot another kernel.
            raise Damaged(f"{path} names no kernel", "Reinstall that kernel's package, or delete the file.")
    ids = re.findall(r'^id="(.*)"', host.run("grubby", "--info=ALL").out if paths[1:] else "", re.MULTILINE)
    ordered = [path for path in (f"{FOLDER}/{name}.conf" for name in ids) if path in paths]
    return (ordered, True) if sorted(ordered) == paths else (paths, len(paths) < 2)


def add_variable(host: Host, for_new_kernels: Optional[Sequence[str]]) -> bool:
    """Returns whether an entry lacked the variable. If there is no file with the command line for new kernels, one is
    made from `for_new_kernels`."""
    with _source_keeping_its_age(host):
        changed = additions.update(host, _files(host), [grub_config.VARIABLE])
        if for_new_kernels is not None:
            additions.refresh_source(host, for_new_kernels)
            additions.provide_source(host, for_new_kernels)
            additions.update(host, _files(host), [grub_config.VARIABLE])
        return changed


def remove_variable(host: Host, is_in_use: bool) -> None:
    """While another profile's arguments are in the variable, the entries keep it."""
    if not is_in_use:
        with _source_keeping_its_age(host):
            additions.update(host, _files(host), [])
    additions.remove_source_if_spare(host)


def _files(host: Host) -> Dict[str, additions.Syntax]:
    entries = {path: _OPTIONS for path in _entries(host) if not is_snapshot(path)}
    return {**entries, additions.SOURCE: additions.ALL_LINES}


@contextlib.contextmanager
def _source_keeping_its_age(host: Host) -> Iterator[None]:
    """grub2-mkconfig copies the defaults into /etc/kernel/cmdline only if that file is missing or is the older one.
    If our edit made it the newer one, later kernels would lack an argument that the administrator has just added.
    A file that we create keeps today's date: beside an older one, Fedora's next kernel would rewrite every entry."""
    before = host.changed_at(additions.SOURCE)
    yield
    if before and host.changed_at(additions.SOURCE) != before:
        host.backdate(additions.SOURCE, before)
