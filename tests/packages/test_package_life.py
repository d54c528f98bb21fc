"""Install, upgrade and removal with real apt and dnf, from the signed repositories."""

import re

import pytest

from managers import NAME, PROFILES, Apt, Dnf, assert_profiles_load
from roots import host

SETTINGS = "/etc/tuned/epyc-lowlatency-variables.conf"
ACTIVE = "/etc/tuned/active_profile"
BOOT = "/etc/tuned/bootcmdline"
SITE = "/usr/lib/python3/dist-packages"
SAMPLER = f"/usr/libexec/{NAME}/epyc-sampler"
RELOADS = ["systemctl daemon-reload", "udevadm control --reload"]
CLAIMS = "/run/tuned-epyc-claims"
# try-restart starts nothing, and only gives a running recorder the new code.
AT_INSTALL = [*RELOADS, f"systemctl start {CLAIMS}", "systemctl --no-block try-restart epyc-record.service"]


@pytest.fixture(params=["apt", "dnf"])
def manager(request, root, tmp_path):
    chosen = Apt(root) if request.param == "apt" else Dnf(root, "el9", "3.9", tmp_path)
    chosen.serve(1)
    return chosen


def activate(root):
    """The files that TuneD leaves."""
    root.write(ACTIVE, "epyc-lowlatency\n")
    root.write(BOOT, 'TUNED_BOOT_CMDLINE="nohz_full=4-7,12-15"\nTUNED_BOOT_INITRD_ADD=\n')
    root.write("/var/lib/tuned-epyc/state", "")
    root.write("/run/tuned-epyc/state", "")


def leftovers(root):
    return root.run(
        "find /etc /run /usr /var/lib -name '*epyc*' -not -path '/var/lib/dnf/*' -not -name '*.repo'"
    ).split()


def test_whole_life_in_a_chroot_without_dbus(root, manager):
    manager.install()
    assert root.run(f"cat {ACTIVE}").strip() == ""
    assert root.exists(f"{SITE}/tuned_epyc/planning/__pycache__/plan.*.pyc")
    assert root.exists(f"{SITE}/tuned/plugins/__pycache__/plugin_epyc.*.pyc")
    assert root.exists("/usr/lib/systemd/system/tuned.service.wants/epyc-tune.service")
    assert root.exists("/usr/lib/systemd/system/irqbalance.service.d/zz-tuned-epyc.conf")
    assert root.run("find /etc/systemd /usr/lib/systemd -path '*.wants/epyc*.timer'") == ""
    assert f"Where={CLAIMS}\n" in root.run("cat /usr/lib/systemd/system/local-fs.target.wants/run-tuned*.mount")
    assert not root.exists(CLAIMS), "only the mount may open a folder in /run to every user"
    assert "nohz_full=4-7,12-15" in root.run("epyc-tune plan --format cmdline")
    assert root.run("epyc-verify --help").startswith("usage:")
    assert_profiles_load(root)

    activate(root)
    root.write(SETTINGS, "idle = poll\n")
    manager.serve(2)
    manager.upgrade()
    assert manager.revision() == "2"
    assert root.run(f"cat {SETTINGS} {ACTIVE}") == "idle = poll\nepyc-lowlatency\n"
    assert "nohz_full" in root.run(f"cat {BOOT}")
    assert root.exists("/var/lib/tuned-epyc/state")
    assert_profiles_load(root)

    assert "turned off the profile epyc-lowlatency" in manager.purge()
    assert root.run(f"cat {ACTIVE}").strip() == ""
    assert "nohz_full" not in root.run(f"cat {BOOT}")
    assert leftovers(root) == ([f"{SETTINGS}.rpmsave"] if isinstance(manager, Dnf) else [])


def test_scripts_only_reload_and_mount_and_a_failed_reset_does_not_stop_removal(root, manager):
    root.record_system_calls()
    manager.install()
    assert root.system_calls() == AT_INSTALL
    activate(root)
    manager.serve(2)
    manager.upgrade()
    assert root.system_calls() == AT_INSTALL

    root.write("/usr/bin/epyc-tune", "#!/bin/sh\nexit 2\n")
    manager.remove()
    assert not root.exists("/usr/bin/epyc-tune")
    *triggers, recorder, unmount, daemon_reload, rules_reload = root.system_calls()
    assert recorder == "systemctl --quiet --now disable epyc-record.service"
    assert [unmount, daemon_reload, rules_reload] == [f"systemctl --quiet stop {CLAIMS}", *RELOADS]
    assert all(re.fullmatch(r"systemctl --quiet --now disable epyc-\S+\.(timer|path)", call) for call in triggers)
    shipped = {unit.name for unit in host.REPOSITORY.glob("systemd/*") if unit.suffix in (".timer", ".path")}
    assert shipped <= {call.split()[-1] for call in triggers}


def test_a_purge_after_a_failed_reset_keeps_the_record_of_our_boot_arguments(root, manager):
    def update(words):
        call = f"a.update(Host(), {{a.SOURCE: a.ALL_LINES}}, {words})"
        imports = "from tuned_epyc.bootloader import additions as a; from tuned_epyc.host.system import Host"
        root.run(f'python3 -c "{imports}; {call}"')
        return root.run("cat /etc/kernel/cmdline")

    manager.install()
    activate(root)
    root.write("/etc/kernel/cmdline", "ro quiet\n")
    assert update(["skew_tick=1"]) == "ro quiet skew_tick=1\n"
    root.write("/usr/bin/epyc-tune", "#!/bin/sh\nexit 2\n")
    manager.purge()
    assert root.run("ls /var/lib/tuned-epyc") == "additions.json\n"
    manager.install()
    assert update([]) == "ro quiet\n"


def test_removal_leaves_another_profile_alone(root, manager):
    manager.install()
    assert "usage" in root.attempt(SAMPLER).stderr.lower(), "the sampler is recommended, so it comes along"
    root.write(ACTIVE, "balanced\n")
    root.write(BOOT, 'TUNED_BOOT_CMDLINE="quiet"\n')
    manager.remove()
    assert root.run(f"cat {ACTIVE} {BOOT}") == 'balanced\nTUNED_BOOT_CMDLINE="quiet"\n'


def test_one_deb_serves_every_tuned_without_a_reinstall(root):
    apt = Apt(root)
    apt.serve(1)
    apt.install()
    for release in ("11", "12", "13"):
        root.use_tuned_of(release)
        assert_profiles_load(root)


@pytest.mark.parametrize(
    ("target", "python", "tuned_of", "profiles"),
    [
        ("el8", "3.6", "12", PROFILES - {"epyc-eda"}),
        ("el10", "3.12", "13", PROFILES),
        ("fc43", "3.14", "13", PROFILES),
        ("sles15", "3.6", "11", PROFILES),
    ],
)
def test_each_other_rpm_works_with_a_tuned_that_has_its_folders(root, tmp_path, target, python, tuned_of, profiles):
    root.use_tuned_of(tuned_of)
    dnf = Dnf(root, target, python, tmp_path)
    dnf.serve(1)
    dnf.install()
    assert_profiles_load(root, profiles)
    assert "nohz_full=4-7,12-15" in root.run("epyc-tune plan --format cmdline")
    dnf.remove()
    assert leftovers(root) == []
