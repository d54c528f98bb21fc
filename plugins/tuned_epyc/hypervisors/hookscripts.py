"""The hookscript that we name in a Proxmox guest, and where it can be kept.

Proxmox does not start a guest whose hookscript is missing. So the script belongs to no package, does nothing without
ours, and in a cluster lies only on a storage that every node has.
"""

import os
import re
import shlex
from typing import Dict, Iterator, NamedTuple, Optional, Tuple

from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors.proxmox_conf import properties

# The file's name tells which script of the user's ours runs. The guest's notes must not, since anybody who may edit
# them could then run a script as root. No storage has a + in its name.
_OURS = re.compile(r"[^:]+:snippets/epyc-tune(?:\.sh|\+([^+]+)\+(.+))")
_NETWORK_TYPES = ("nfs", "cifs", "cephfs", "glusterfs")

_TEXT = """#!/bin/sh
# Written by `epyc-tune vm --apply`. Keep this file while any guest, snapshot or backup names it.
if [ "$2" = post-start ] && [ -x /usr/bin/epyc-tune ]; then
    /usr/bin/epyc-tune hook proxmox "$1" || true
fi
"""
_THEN = """theirs=$(pvesm path {}) || exit
exec "$theirs" "$@"
"""


class Script(NamedTuple):
    volume: str  # The value of `hookscript`.
    path: str
    text: str


def is_ours(volume: str) -> bool:
    return bool(_OURS.fullmatch(volume))


def theirs(volume: str) -> str:
    """The user's own script behind a guest's `hookscript`, or an empty string."""
    match = _OURS.fullmatch(volume)
    return volume if not match else f"{match[1]}:snippets/{match[2]}" if match[1] else ""


def wanted(host: Host, present: str) -> Optional[Script]:
    """Our script for a guest whose `hookscript` is `present`. None if no storage can keep it for every node."""
    folders, own = dict(_folders(host)), theirs(present)
    storage = present.partition(":")[0] if present.partition(":")[0] in folders else min(folders, default=None)
    if storage is None or (own and not re.fullmatch(r"[^:+]+:snippets/[^/]+", own)):
        return None
    name = "epyc-tune+" + own.replace(":snippets/", "+") if own else "epyc-tune.sh"
    text = _TEXT + (_THEN.format(shlex.quote(own)) if own else "")
    return Script(f"{storage}:snippets/{name}", f"{folders[storage]}/{name}", text)


def is_in_place(host: Host, script: Script) -> bool:
    return os.access(host.path(script.path), os.X_OK) and host.read_exactly(script.path) == script.text


def _folders(host: Host) -> Iterator[Tuple[str, str]]:
    """The storages that will do, each with its folder of snippets. Proxmox always has the storage `local`."""
    storages = dict(_storages(host.get("/etc/pve/storage.cfg") or ""))
    if not host.exists("/etc/pve/corosync.conf"):
        yield "local", _snippets(storages.get("local", {}), "/var/lib/vz")
        return
    for name, options in storages.items():
        is_shared = options["type"] in _NETWORK_TYPES or options.get("shared", "0") != "0"
        is_everywhere = is_shared and "nodes" not in options and options.get("disable", "0") == "0"
        folder = _snippets(options, f"/mnt/pve/{name}")
        if is_everywhere and "snippets" in options.get("content", "") and host.exists(folder):
            yield name, folder


def _snippets(options: Dict[str, str], usual_path: str) -> str:
    folder = properties(options.get("content-dirs", "")).get("snippets", "snippets")
    return f"{options.get('path', usual_path)}/{folder.strip('/')}"


def _storages(text: str) -> Iterator[Tuple[str, Dict[str, str]]]:
    for kind, name, body in re.findall(r"^(\w+):[ \t]*(\S+).*\n((?:[ \t#].*\n)*)", text + "\n", re.MULTILINE):
        yield name, {**dict(re.findall(r"^[ \t]+([\w-]+)[ \t]*(.*?)[ \t]*$", body, re.MULTILINE)), "type": kind}
