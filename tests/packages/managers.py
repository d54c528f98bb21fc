"""apt and dnf in a root, behind one interface. /srv/1 and /srv/2 hold the repositories of two revisions."""

import json
from pathlib import Path

from roots import host

NAME = "tuned-profiles-epyc"
PROFILES = {path.parent.name for path in host.REPOSITORY.glob("profiles/*/tuned.conf")}
# The names that the RPM needs, as a distribution would provide them. The files are Debian's.
_DISTRIBUTION = """\
Name: distribution
Version: 1
Release: 1
Summary: The names of the dependencies
License: GPL-2.0-or-later
Provides: tuned hwloc coreutils util-linux /bin/sh /bin/bash /usr/bin/python3 /usr/libexec/platform-python
Provides: python3 python(abi) = {python} rtld(GNU_HASH) {libc}
%description
%files
"""
# Up to the C library of RHEL 9, so that a sampler which needs more fails here.
_GLIBC = ["2.2.5", "2.3.2", "2.3.3", "2.3.4", *(f"2.{minor}" for minor in range(3, 35))]


class Apt:
    def __init__(self, root):
        self.root = root

    def serve(self, revision):
        self.root.write(
            "/etc/apt/sources.list", f"deb [signed-by=/srv/{revision}/key.asc] file:/srv/{revision}/apt ./\n"
        )
        self.root.run("apt-get update --error-on=any")

    def install(self):
        return self.root.run(f"apt-get -y install {NAME} 2>&1")

    upgrade = install

    def remove(self):
        return self.root.run(f"apt-get -y remove {NAME} 2>&1")

    def purge(self):
        return self.root.run(f"apt-get -y purge {NAME} 2>&1")

    def revision(self):
        return self.root.run(f"dpkg-query -Wf '${{Version}}' {NAME}").split("-")[1]


class Dnf:
    def __init__(self, root, target, python, scratch):
        self.root, self.target = root, target
        libc = " ".join(f"libc.so.6({version})(64bit)" for version in ["", *(f"GLIBC_{v}" for v in _GLIBC)])
        (scratch / "distribution.spec").write_text(_DISTRIBUTION.format(python=python, libc=libc))
        host.run("rpmbuild", "-bb", f"-D_topdir {scratch}", scratch / "distribution.spec")
        root.bring(next(scratch.glob("RPMS/*/*.rpm")), "distribution.rpm")
        root.run(
            f"mkdir -p /usr/lib/python{python} /usr/libexec; ln -s /usr/bin/python3 /usr/libexec/platform-python; "
            f"ln -s ../python3/dist-packages /usr/lib/python{python}/site-packages"
        )
        self._dnf("install /srv/distribution.rpm")

    def _dnf(self, arguments):
        return self.root.run(
            f"dnf -y --releasever=1 --noplugins --setopt=clean_requirements_on_remove=0 {arguments} 2>&1"
        )

    def serve(self, revision):
        lines = [f"[epyc-{revision}]", f"baseurl=file:///srv/{revision}/dnf/{self.target}", "gpgcheck=1"]
        lines += ["repo_gpgcheck=1", f"gpgkey=file:///srv/{revision}/key.asc", "skip_if_unavailable=0"]
        self.root.write("/etc/yum.repos.d/epyc.repo", "\n".join(lines) + "\n")

    def install(self):
        return self._dnf(f"install {NAME}")

    def upgrade(self):
        return self._dnf("upgrade")

    def remove(self):
        return self._dnf(f"remove {NAME}")

    purge = remove

    def revision(self):
        return self.root.run(f"rpm -q --qf '%{{RELEASE}}' {NAME}").split(".")[0]


def loaded(root):
    return json.loads(root.run("python3 -", (Path(__file__).parent / "load_profiles.py").read_text()))


def assert_profiles_load(root, expected=PROFILES):
    found = loaded(root)
    assert {name for name in found["names"] if "epyc" in name or name == "profiles"} == expected
    assert found["plugin"] == "tuned.plugins.plugin_epyc"
    assert "nohz_full=4-7,12-15" in found["boot_arguments"]["epyc-lowlatency"]
    assert "${" not in str(found["boot_arguments"])
