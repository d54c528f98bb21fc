"""Fetch any Debian release's packages on the host, from the mirror that its apt already uses."""

import contextlib
import tempfile
import time
from pathlib import Path

from . import host

CODENAMES = {"11": "bullseye", "12": "bookworm", "13": "trixie", "14": "forky"}
TESTING = "14"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
INDEX_LIFETIME = 24 * 3600


def codename(release):
    if str(release) not in CODENAMES:
        raise host.GuestError(f"no guest for Debian release {release!r}: choose one of {', '.join(CODENAMES)}")
    return CODENAMES[str(release)]


def source_line(release, suite=""):
    mirrors = host.run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise host.GuestError("apt knows no Debian mirror: run `apt-get update` on a Debian host")
    return f"deb [signed-by={KEYRING}] {mirrors[0]} {suite or codename(release)} main"


def source_lines(release, packages):
    """The release, and each other suite that a package names as NAME/SUITE."""
    suites = {"", *(package.partition("/")[2] for package in packages)}
    return "\n".join(source_line(release, suite) for suite in sorted(suites))


def download(release, name):
    """The path of one package's .deb, without its dependencies."""
    with _private_apt(release) as apt_get:
        return _fetch(release, apt_get, [name])[0]


def download_missing(release, wanted, dpkg_status):
    """The .deb files that a system with this dpkg status lacks for `wanted` (names, or paths of .deb files)."""
    with _private_apt(release) as apt_get, tempfile.NamedTemporaryFile("w") as status:
        Path(status.name).write_text(dpkg_status)
        plan = apt_get("install", "-s", "--no-install-recommends", f"-oDir::State::status={status.name}", *wanted)
        steps = [line.split() for line in plan.splitlines() if line.startswith("Inst ")]
        names = [step[1] for step in steps if "local-deb" not in step]
        return _fetch(release, apt_get, names) if names else []


def _folder(release):
    return host.CACHE / "apt" / codename(release)


def _fetch(release, apt_get, names):
    apt_get("download", *names)
    # apt lists only the files that its working directory lacks.
    with tempfile.TemporaryDirectory() as empty:
        listing = apt_get("download", "--print-uris", *names, cwd=empty)
    return [_folder(release) / line.split()[1] for line in listing.splitlines()]


@contextlib.contextmanager
def _private_apt(release):
    """An apt-get with the host's network settings and its own sources and state."""
    folder = _folder(release)
    sources = folder / "sources.list"
    settings = {
        "Dir::Etc::SourceList": sources,
        "Dir::Etc::SourceParts": "-",
        "Dir::Etc::Preferences": "-",
        "Dir::Etc::PreferencesParts": "-",
        "Dir::State": folder,
        "Dir::State::status": "/dev/null",
        "Dir::Cache": folder,
        "APT::Architecture": "amd64",
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]

    def apt_get(*words, cwd=folder):
        return host.run("apt-get", "-q", *options, *words, cwd=cwd)

    with host.locked(folder / "harness.lock", "another download"):
        stamp = folder / "updated"
        if not stamp.exists() or time.time() - stamp.stat().st_mtime > INDEX_LIFETIME:
            sources.write_text(source_line(release) + "\n")
            (folder / "lists" / "partial").mkdir(parents=True, exist_ok=True)
            apt_get("update", "--error-on=any")
            stamp.touch()
        yield apt_get
