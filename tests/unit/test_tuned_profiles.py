"""Our profiles and function, read by TuneD's real loader."""

import re
from pathlib import Path

import pytest

from fake_host import busy_host
from machines import M32, ROOT, plan_for
from tuned_epyc.bootloader import tuned_variable
from tuned_epyc.bridge import active_profile, hooks, published
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.reconciler import life_cycle
from tuned_host import GRUB, SITE_PROFILES, activate, install, load, next_boot, reboot, roll_back_for_off, write_entry

NAMES = ["epyc-lowlatency", "epyc-hpc", "epyc-kvm-host", "epyc-eda", "epyc-eda-base"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = install(busy_host(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: found)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_the_boot_arguments_and_the_published_plan_come_from_one_plan(host, name):
    active = load(host, name)
    assert active.plan == plan_for(M32, name)
    assert active.options("bootloader") == {
        "grub2_cfg_file": "/dev/null",
        "cmdline_epyc": " ".join(active.plan.boot_args),
    }
    assert active.sections[-1][0] == "epyc"
    assert not [value for _, _, options in active.sections for value in options.values() if "${" in value]
    activate(host, name)
    assert published.read_plan(host) == active.plan


@pytest.mark.parametrize(
    ("settings", "c1_latency", "expected"),
    [("", "2", "2"), ("", "0", "1"), ("idle = poll", "2", "0"), ("idle = default", "2", "None")],
)
def test_the_latency_limit_is_always_defined_and_zero_only_for_polling(host, settings, c1_latency, expected):
    host.put(CPU_FOLDER + "/cpu0/cpuidle/state1/latency", c1_latency)
    assert load(host, "epyc-kvm-host", settings).options("cpu")["force_latency"] == expected


@pytest.mark.parametrize(("settings", "expected"), [("", {}), ("hugepages = 8", {"transparent_hugepages": "never"})])
def test_kvm_host_turns_thp_off_only_with_huge_pages(host, settings, expected):
    assert load(host, "epyc-kvm-host", settings).options("vm") == expected


def test_the_profiles_use_only_fields_that_the_daemon_of_an_earlier_release_answers():
    """Such a daemon rolls back before it reloads the profile. A refusal would then leave the host untuned."""
    text = "".join(path.read_text() for path in Path(ROOT).glob("profiles/*/tuned.conf"))
    answered_since_1_3 = {"plan", "housekeeping", "isolated", "cmdline", "latency", "grub_config", "if_hugepages"}
    assert {"plan"} < set(re.findall(r"\$\{f:epyc:(\w+)", text)) <= answered_since_1_3


def test_a_refusal_carries_the_cause_and_the_fix(host):
    error = load(host, "epyc-lowlatency", "idel = poll").error
    assert error.problem.endswith("epyc-lowlatency-variables.conf, line 1: unknown setting 'idel'")
    assert error.fix == "Did you mean 'idle'?"


def test_a_bug_of_ours_is_a_refusal_and_does_not_kill_the_daemon(host):
    host.topology = lambda: 1 / 0
    assert "division by zero" in load(host, "epyc-hpc").error.problem


def test_the_common_part_alone_is_refused(host):
    assert "holds no plan" in load(host, "epyc-common").error.problem


def test_another_profiles_functions_are_not_run(host, tmp_path):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", f"[main]\n[variables]\nx=${{f:exec:touch:{tmp_path}/ran}}")
    active = load(host, "other")
    assert (active.is_ours, active.error, host.exists("/ran")) == (False, None, False)


def test_a_post_loaded_profile_counts(host):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    host.put("/etc/tuned/post_loaded_profile", "epyc-hpc")
    assert load(host, "other").plan.profile == "epyc-hpc"


def test_without_grub_the_user_is_told(host):
    host.remove(GRUB)
    assert load(host, "epyc-hpc").options("bootloader")["grub2_cfg_file"] == "/run/tuned-epyc/no-grub.cfg"
    assert "no known boot loader was found" in activate(host, "epyc-hpc")[-1]


def test_the_unit_records_a_refusal_until_a_plan_is_published(host):
    load(host, "epyc-lowlatency", "idel = poll")
    (failure,) = life_cycle.apply(host).failures
    assert "unknown setting 'idel'" in failure
    assert "unknown setting 'idel'" in host.read(published.REFUSED)
    activate(host, "epyc-lowlatency", "")
    assert not host.exists(published.REFUSED)


@pytest.mark.parametrize("afterwards", ["epyc-lowlatency", "lost-child", "other"])
def test_reset_takes_the_arguments_out_when_no_loaded_profile_will(host, afterwards):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    activate(host, "epyc-lowlatency")
    reboot(host)
    host.put("/etc/tuned/epyc-lowlatency-variables.conf", "typo")
    load(host, afterwards)
    host.systemd.add("tuned.service", active=False)
    assert life_cycle.reset(host).failures == []
    assert next_boot(host) == ["ro", "quiet"]
    assert tuned_variable.arguments(host) == []
    assert host.read("/etc/tuned/active_profile") == ("other" if afterwards == "other" else "")
    assert (published.read_plan(host), host.has_journal()) == (None, False)


def test_reset_leaves_another_profile_and_its_arguments_alone(host):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]\n[bootloader]\ncmdline=nohz_full=1-3")
    activate(host, "epyc-hpc")
    roll_back_for_off()
    host.apply(load(host, "other").plan)
    write_entry(host, "nohz_full=1-3")
    before = host.state()[0]
    assert life_cycle.reset(host).changes == []
    assert host.state()[0] == before


@pytest.mark.parametrize(("ratio", "size"), [("20", "0"), ("0", "1000000")])
def test_the_dirty_limit_that_was_in_force_comes_back(host, ratio, size):
    paths = ["/proc/sys/vm/dirty_ratio", "/proc/sys/vm/dirty_bytes"]
    for path, value in zip(paths, (ratio, size)):
        host.put(path, value)
    originals = hooks.read_originals()
    for path in paths:
        host.put(path, "0")
    hooks.finish_rollback(originals)
    assert [host.read(path) for path in paths] == [ratio, size]


def test_from_tuned_2_26_the_common_part_alone_is_still_refused(host, monkeypatch):
    """That version hands over the variables of every profile, even when there are none."""
    import tuned.profiles

    def load_profiles(loader, names, real=tuned.profiles.Loader.load):
        loader._variables.add_from_cfg({})
        return real(loader, names)

    monkeypatch.setattr(tuned.profiles.Loader, "load", load_profiles)
    assert "holds no plan" in load(host, "epyc-common").error.problem


@pytest.mark.parametrize(
    ("variables", "ignored"),
    [
        ("isolated_cores=8-15", ["isolated_cores in the profile's [variables]"]),
        ("hugepages=8\nsite=x", ["hugepages in the profile's [variables]"]),
        ("include=/etc/tuned/site.conf", ["isolated_cores in the profile's /etc/tuned/site.conf"]),
        ("isolated_cores=${f:epyc:isolated:${epyc_plan}}", []),
        ("include=/etc/tuned/epyc-lowlatency-variables.conf", []),
    ],
)
def test_a_setting_in_a_childs_variables_is_not_ignored_in_silence(host, variables, ignored):
    host.put("/etc/tuned/site.conf", "# housekeeping=0\nisolated_cores=8-15")
    host.put("/etc/tuned/epyc-lowlatency-variables.conf", "idle=poll")
    host.put(f"{SITE_PROFILES}/site/tuned.conf", f"[main]\ninclude=epyc-lowlatency\n[variables]\n{variables}")
    fix = " has no effect on the plan. Set it in /etc/tuned/epyc-lowlatency-variables.conf."
    expected = [start + fix for start in ignored]
    assert [message for message in activate(host, "site") if "no effect" in message] == expected
    assert active_profile.base_of(host, "site") == ("epyc-lowlatency", tuple(expected))
