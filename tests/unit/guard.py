"""Keeps tests off the machine that runs them.

Each guard calls pytest.fail, which raises no Exception, so no error handling in the code under test can swallow it."""

import os
import sys
import tempfile

import pytest

from tuned_epyc import process
from tuned_epyc.host.system import Host

# Every other method of Host is guarded, so a new one is guarded until it is listed here.
_HARMLESS = """path real_path read read_bytes read_exactly read_if_present get exists changed_at names names_if_present
affinity start_of glob cpus command_line kernel_release boot_id topology is_root uptime clock sleep run"""
_CHANGING = [name for name in vars(Host) if not name.startswith("_") and name not in _HARMLESS.split()]
_FORBIDDEN = ("systemctl", "tuned-adm", "unshare", "proxmox-boot-tool", "rpm-ostree", "bootc")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the positions among its arguments of each path that it changes and of that path's dir_fd.
# These events follow a symbolic link at the end of the path.
_CHANGES_TO_FILES = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.setxattr": [(0, None)],
    "os.removexattr": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
}
# These events act on the link itself.
_CHANGES_TO_NAMES = {
    "os.mkdir": [(0, 2)],
    "os.rmdir": [(0, 1)],
    "os.remove": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
    "os.rename": [(0, 2), (1, 3)],
}
_CHANGES = {**_CHANGES_TO_FILES, **_CHANGES_TO_NAMES}

own_tree = None  # The only folder in which files may change. An audit hook cannot be removed, so None turns it off.


@pytest.fixture(autouse=True)
def leave_this_machine_alone(monkeypatch):
    for name in _CHANGING:
        monkeypatch.setattr(Host, name, _guarded(name, getattr(Host, name)))
    real_run = process.run

    def run(command, *arguments, **options):
        if os.path.basename(command[0]) in _FORBIDDEN:
            pytest.fail(f"a unit test ran {' '.join(command)}")
        return real_run(command, *arguments, **options)

    monkeypatch.setattr(process, "run", run)


def _guarded(name, method):
    def call(host, target, *arguments, **options):
        # A task id or an interface is the real kernel's whatever the root is.
        if os.path.realpath(host.root or "/") == "/" or name.startswith(("set_", "ethtool")):
            pytest.fail(f"a unit test called Host.{name}({target!r}) on the real machine")
        return method(host, target, *arguments, **options)

    return call


@pytest.fixture(autouse=True, scope="module")
def write_only_in_own_tree(tmp_path_factory):
    """The scope is the module, so that this also guards the module's own fixtures."""
    folder = os.path.realpath(tmp_path_factory.getbasetemp())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "own_tree", folder)
        patch.setattr(tempfile, "tempdir", folder)
        # No file in that folder has to outlast a power cut, and each wait for the disk would leave a CPU idle.
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def _audit(event, arguments):
    if event not in _CHANGES or own_tree is None or (event == "open" and not arguments[2] & _WRITING):
        return
    for path_at, dir_fd_at in _CHANGES[event]:
        if isinstance(arguments[path_at], int):
            continue  # A descriptor was checked when it was opened.
        path = os.fsdecode(arguments[path_at])
        if dir_fd_at and arguments[dir_fd_at] >= 0:
            path = os.path.join(f"/proc/self/fd/{arguments[dir_fd_at]}", path)
        if not _may_change(path, follows_link=event in _CHANGES_TO_FILES) and (event, path) != ("open", os.devnull):
            pytest.fail(f"a unit test called {event} on {path}, which is outside its own tree")


def _may_change(path, follows_link):
    if follows_link:
        real = os.path.realpath(path)
    else:
        folder, name = os.path.split(path)
        real = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    is_bytecode = "__pycache__" in real.split("/") or (sys.pycache_prefix and real.startswith(sys.pycache_prefix))
    return is_bytecode or (real + "/").startswith(own_tree + "/")


if sys.version_info >= (3, 8):
    sys.addaudithook(_audit)
