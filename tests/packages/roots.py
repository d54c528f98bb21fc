"""Throw-away Debian roots. A command in one sees no /sys, no /run, no network and no process of the host."""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "guest"))

from harness import apt, host

RELEASE = host.DEFAULT_RELEASE
PACKAGES = "tuned,hwloc-nox,python3-linux-procfs,python3-configobj,python3-decorator,dnf,rpm"
SYSTEM_CALLS = "/var/log/system-calls"
_ENVIRONMENT = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL=C.UTF-8", "DEBIAN_FRONTEND=noninteractive"]
# The real lstopo, shown the emulated guest's shape. hwloc ignores HWLOC_SYNTHETIC while HWLOC_COMPONENTS is set.
_LSTOPO = """#!/bin/sh
unset HWLOC_COMPONENTS
HWLOC_SYNTHETIC='pack:2 [numa(memory=2147483648)] l3:2 core:2 pu:2' exec "$0.real" "$@"
"""
# The mounts end with the command.
_ENTER = """cd "$0"
mount -t overlay -o lowerdir=pristine,upperdir=changes,workdir=work overlay merged
mount -t proc -o ro proc merged/proc
exec chroot merged env -i "$@"
"""
_SUDO = ["sudo"] * (os.geteuid() != 0)


class Root:
    def __init__(self, path):
        self.path = path

    def attempt(self, script, stdin=""):
        isolation = ["unshare", "--mount", "--pid", "--net", "--ipc", "--uts", "--kill-child"]
        command = [*_SUDO, *isolation, "sh", "-ec", _ENTER, self.path, *_ENVIRONMENT, "sh", "-ec", script]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600, check=False)

    def run(self, script, stdin=""):
        done = self.attempt(script, stdin)
        assert done.returncode == 0, host.failure(script, f"exited {done.returncode}", done.stdout, done.stderr)
        return done.stdout

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; cat >{path}", text)

    def bring(self, source, name):
        """Copies a file or folder of the host to /srv/NAME."""
        host.run("cp", "-rT", source, self.path / "changes/srv" / str(name), root=True)

    def exists(self, path):
        return self.attempt(f"test -e {path}").returncode == 0

    def use_tuned_of(self, release):
        """TuneD is pure Python, so any release's runs here."""
        self.bring(apt.download(release, "tuned"), "tuned.deb")
        self.run("dpkg --force-depends --force-confnew -i /srv/tuned.deb")

    def record_system_calls(self):
        """Looks booted with systemd, and logs what is asked of it and of udev."""
        for program in ("systemctl", "udevadm"):
            self.write(f"/usr/bin/{program}", f'#!/bin/sh\necho {program} "$@" >>{SYSTEM_CALLS}\n')
        self.run("chmod +x /usr/bin/systemctl /usr/bin/udevadm; mkdir -p /run/systemd/system")

    def system_calls(self):
        """Those since the last look."""
        return self.run(f"touch {SYSTEM_CALLS}; cat {SYSTEM_CALLS}; rm {SYSTEM_CALLS}").splitlines()


def _pristine():
    name = f"{apt.codename(RELEASE)}-{hashlib.sha256(PACKAGES.encode()).hexdigest()[:8]}"
    folder = host.CACHE.parent / "packages" / name
    with host.locked(folder.with_suffix(".lock"), "another run to build the root"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            _remove(partial)
            options = ["--mode=root", "--variant=apt", "--skip=chroot/mount", f"--include={PACKAGES}"]
            options += ["--dpkgopt=force-unsafe-io", '--aptopt=Acquire::Check-Valid-Until "false"']
            host.run("mmdebstrap", *options, apt.codename(RELEASE), partial, apt.source_line(RELEASE), root=True)
            host.run("mv", partial, folder, root=True)
    return folder


def _remove(path):
    host.run("rm", "-rf", "--one-file-system", path, root=True)


@contextlib.contextmanager
def fresh():
    """An overlay on the cached root, which has TuneD and our other dependencies."""
    pristine = _pristine()
    # Beside it, since /tmp may forbid programs.
    root = Root(Path(tempfile.mkdtemp(dir=pristine.parent)))
    try:
        (root.path / "pristine").symlink_to(pristine)
        host.run("install", "-d", "changes", "changes/srv", "work", "merged", cwd=root.path, root=True)
        root.run("mv /usr/bin/lstopo-no-graphics /usr/bin/lstopo-no-graphics.real")
        root.run("cat >/usr/bin/lstopo-no-graphics; chmod +x /usr/bin/lstopo-no-graphics", _LSTOPO)
        yield root
    finally:
        _remove(root.path)
