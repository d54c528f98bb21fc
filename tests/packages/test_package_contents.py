"""What is in the packages, without installing them."""

import os
import subprocess

import pytest

from managers import NAME, PROFILES
from roots import host

SOURCE = host.REPOSITORY
MANAGER_HOOK = "/usr/lib/NetworkManager/dispatcher.d/90-tuned-epyc"
WICKED_HOOK = "/etc/sysconfig/network/if-up.d/tuned-epyc"
SETTINGS = {f"/etc/tuned/epyc-{name}-variables.conf" for name in ("lowlatency", "hpc", "kvm-host", "eda")}


def only(folder, pattern):
    (found,) = folder.glob(pattern)
    return found


def files_under(folder):
    """Each file's name, and whether it is executable."""
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): os.access(path, os.X_OK) for path in files}


def make(*arguments):
    environment = {**os.environ, "MAKEFLAGS": ""}
    return subprocess.run(
        ["make", *arguments], cwd=SOURCE, env=environment, capture_output=True, text=True, check=False
    )


def test_lintian_is_silent(built):
    options = ["--allow-root", "--display-info", "--fail-on=error,warning,info"]
    assert host.run("lintian", *options, *built[1].glob("*.deb")) == ""


def test_rpmlint_is_silent(built):
    report = host.run("rpmlint", "--config", SOURCE / "packaging/rpm/rpmlint.toml", *built[1].glob("*.rpm"))
    assert " 9 packages " in report
    assert " 0 errors, 0 warnings" in report, report


def test_deb_holds_the_source_tree(built, tmp_path):
    deb = only(built[1], "*_all.deb")
    host.run("dpkg-deb", "--raw-extract", deb, tmp_path)
    assert files_under(tmp_path / "usr/lib/python3/dist-packages/tuned_epyc") == files_under(
        SOURCE / "plugins/tuned_epyc"
    )
    assert files_under(tmp_path / "usr/share" / NAME) == files_under(SOURCE / "contrib")
    assert files_under(tmp_path / "usr/share/doc" / NAME / "docs") == files_under(SOURCE / "docs")
    assert set((tmp_path / "DEBIAN/conffiles").read_text().split()) == SETTINGS | {"/etc/network/if-up.d/tuned-epyc"}
    installed = files_under(tmp_path)
    units = {path.name for path in SOURCE.glob("systemd/epyc-*")}
    assert {path.name for path in tmp_path.glob("usr/lib/systemd/system/epyc-*")} == units
    assert installed[MANAGER_HOOK[1:]]
    assert {
        "usr/lib/systemd/system/run-tuned\\x2depyc\\x2dclaims.mount",
        "usr/lib/udev/rules.d/90-tuned-epyc.rules",
        "usr/share/man/man5/epyc-variables.conf.5.gz",
        f"usr/share/man/man7/{NAME}-lowlatency.7.gz",
        "usr/share/bash-completion/completions/epyc-tune",
        "usr/share/zsh/vendor-completions/_epyc-tune",
        f"usr/share/doc/{NAME}/README.md",
        f"usr/share/doc/{NAME}/CHANGELOG.md",
    } - set(installed) == set()
    assert host.run("ar", "t", deb).split()[1:] == ["control.tar.xz", "data.tar.xz"], "Debian 11 reads no zstd"


@pytest.mark.parametrize(
    ("target", "folder", "python", "interpreter"),
    [
        ("el8", "/usr/lib/tuned", "3.6", "/usr/libexec/platform-python"),
        ("el9", "/usr/lib/tuned", "3.9", "/usr/bin/python3"),
        ("el10", "/usr/lib/tuned/profiles", "3.12", "/usr/bin/python3"),
        ("fc43", "/usr/lib/tuned/profiles", "3.14", "/usr/bin/python3"),
        ("sles15", "/usr/lib/tuned", "3.6", "/usr/bin/python3"),
    ],
)
def test_each_branch_of_the_spec(built, target, folder, python, interpreter):
    def query(*options):
        return set(host.run("rpm", "-qp", *options, only(built[1], f"*.{target}.noarch.rpm")).splitlines())

    files, suse = query("--list"), target == "sles15"
    profiles = PROFILES - {"epyc-eda"} if target == "el8" else PROFILES
    assert {name for name in files if name.endswith("/tuned.conf")} == {f"{folder}/{p}/tuned.conf" for p in profiles}
    assert {f"/usr/lib/python{python}/site-packages/tuned/plugins/plugin_epyc.py", MANAGER_HOOK} <= files
    assert {"/usr/share/man/man8/epyc-tune.8.gz", "/usr/share/man/man8/epyc-verify.8.gz"} <= files
    assert (WICKED_HOOK in files) == suse
    assert {f"{name} cn" for name in SETTINGS} <= query("--qf", "[%{FILENAMES} %{FILEFLAGS:fflags}\n]")
    needs = query("--requires")
    assert {"tuned", "hwloc", "util-linux", f"python(abi) = {python}", *["python3"] * suse} <= needs
    assert {name for name in needs if name.startswith("/") and "python" in name} == {interpreter}
    assert query("--recommends") == {f"{NAME}-jitter", "python3-perf", *["python3-schedutils"] * suse}


def test_make_install_stays_under_destdir(tmp_path):
    folder = tmp_path / "a folder"
    assert make("install", f"DESTDIR={folder}").returncode == 0
    installed = files_under(folder)
    assert installed["usr/bin/epyc-tune"]
    assert installed[f"usr/libexec/{NAME}/epyc-sampler"]
    assert installed[f"usr/libexec/{NAME}/epyc-meter"]
    assert "usr/share/man/man8/epyc-tune.8" in installed
    assert (folder / "usr/lib/tuned/epyc-hpc").resolve() == folder / "usr/lib/tuned/profiles/epyc-hpc"


def test_a_build_replaces_older_packages_and_nothing_else(tmp_path):
    for name in (f"{NAME}_0.1-1_all.deb", "other_1_all.deb"):
        (tmp_path / name).touch()
    assert make("deb", f"DIST={tmp_path}", "REVISION=7", "JITTER=no").returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {only(tmp_path, "*-7_all.deb").name, "other_1_all.deb"}


def test_an_unknown_rpm_target_is_refused(tmp_path):
    done = make("rpm", f"DIST={tmp_path}", "RPM_TARGETS=el7")
    assert done.returncode == 2
    assert "There is no RPM target 'el7'.\nChoose from: native el8 " in done.stderr
    assert not list(tmp_path.iterdir())
