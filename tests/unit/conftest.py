"""Keeps unit tests off the machine that runs them."""

import os

import pytest

from tuned_epyc import process
from tuned_epyc.host.system import Host

# The captures are other people's files, so they are not in the repository.
collect_ignore = [] if os.environ.get("EPYC_TOPOLOGIES") else ["test_captures.py"]

# Every other method of Host is guarded, so a new one is guarded until it is listed here.
_HARMLESS = """path real_path read read_bytes read_exactly read_if_present get exists changed_at names names_if_present
glob cpus command_line kernel_release boot_id topology is_root sleep run"""
_CHANGING = [name for name in vars(Host) if not name.startswith("_") and name not in _HARMLESS.split()]
_FORBIDDEN = ("systemctl", "tuned-adm", "unshare", "proxmox-boot-tool", "rpm-ostree", "bootc")


@pytest.fixture(autouse=True)
def leave_this_machine_alone(monkeypatch):
    """pytest.fail raises no Exception, so no error handling in the code under test can swallow it."""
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
