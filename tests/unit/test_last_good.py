"""A settings file that is refused costs neither a running host nor its next boot the tuning."""

import os

import pytest

from machines import M32
from tuned_epyc import cpulist
from tuned_epyc.bridge import active_profile, hooks, published
from tuned_epyc.machine import hwloc
from tuned_epyc.reconciler import life_cycle
from tuned_host import SITE_PROFILES, activate, boot, during, load, next_boot, reboot, start_plugin, verdict

PROFILE = "epyc-lowlatency"
SETTINGS = f"/etc/tuned/{PROFILE}-variables.conf"
GOOD = "# A secret.\nisolated_cores = '16-N' ; the second socket\nidle = c1"
COPIES = "/var/lib/tuned-epyc/*last-good*"


@pytest.fixture
def host(tmp_path, monkeypatch):
    return boot(tmp_path, monkeypatch, PROFILE, GOOD)


def restart(host):
    during("stop", hooks.deactivate)
    return activate(host, PROFILE)


@pytest.mark.parametrize("typo", ["idel = poll", "isolated_cores = 4-999", "\0"])
def test_at_a_restart_and_a_boot_the_last_good_settings_stay_and_verify_fails_with_the_line(host, typo):
    plan, arguments = published.read_plan(host), next_boot(host)
    host.put(SETTINGS, "\n" + typo)
    place = SETTINGS + ("" if typo == "\0" else ", line 2")
    for _ in range(2):
        assert place in restart(host)[0]
        reboot(host)
        assert (published.read_plan(host), next_boot(host)) == (plan, arguments)
    status, checks = verdict(host)
    assert (status, [name for name, check in checks.items() if check.status == "failed"]) == (1, ["profile.active"])
    assert place in checks["profile.active"].actual and "last good settings" in checks["profile.active"].actual
    host.put(SETTINGS, GOOD)
    assert verdict(host)[0] == 0


def test_they_are_planned_for_the_present_hardware(host):
    host.put(SETTINGS, "typo")
    host.machine = hwloc.load("pack:2 [numa] l3:4 core:8 pu:1")
    assert cpulist.to_text(active_profile.load(host).plan.isolated) == "16-63"


def test_if_they_do_not_fit_either_the_files_own_refusal_is_recorded(host):
    host.put(SETTINGS, "idel = poll")
    host.machine = hwloc.load("pack:1 [numa] l3:2 core:4 pu:1")
    published.withdraw(host)
    assert "unknown setting 'idel'" in life_cycle.apply(host).failures[0]
    host.machine = M32
    assert active_profile.load(host).plan


def test_tuned_adm_refuses_the_file_and_the_profile_that_it_puts_back_keeps_the_copy(host):
    packed = active_profile.load(host).options("epyc")["plan"]
    host.put(SETTINGS, "idel = poll")
    assert "unknown setting 'idel'" in during("switch_profile", lambda: load(host, PROFILE), PROFILE).error.problem
    during("switch_profile", hooks.deactivate, PROFILE)
    start_plugin(packed)
    assert cpulist.to_text(active_profile.load(host).plan.isolated) == "16-31"


def test_only_an_activation_makes_settings_the_last_good_ones(host):
    host.put(SETTINGS, "isolated_cores = 24-31")
    verdict(host)
    host.put(SETTINGS, "typo")
    assert cpulist.to_text(active_profile.load(host).plan.isolated) == "16-31"


def test_one_profiles_settings_never_stand_in_for_anothers(host):
    assert "has no '='" in load(host, "epyc-kvm-host", "typo").error.problem


def test_the_copy_has_no_comment_and_a_damaged_one_is_not_used(host):
    (copy,) = host.glob(COPIES)
    assert host.read(copy) == "isolated_cores = 16-N\nidle = c1"
    host.put(copy, "isolated_co")
    assert "'idel'" in load(host, PROFILE, "idel = poll").error.problem


def test_a_settings_file_that_cannot_be_read_is_stood_in_for_too(host):
    os.unlink(host.path(SETTINGS))
    os.symlink("gone", host.path(SETTINGS))
    assert "cannot read the settings file" in restart(host)[0]


@pytest.mark.parametrize("way", ["tuned-adm", "reset", "an edit of TuneD's file"])
def test_leaving_forgets_the_copy(host, way):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    during("disable" if way == "tuned-adm" else "stop", hooks.deactivate)
    if way == "reset":
        host.systemd.add("tuned.service", active=False)
        life_cycle.reset(host)
    elif way != "tuned-adm":
        load(host, "other")
        life_cycle.apply(host)
    assert (host.glob(COPIES), next_boot(host)) == ([], ["ro", "quiet"])
