"""The unit, when it starts at the same time as TuneD."""

import os
import subprocess
import sys
import time

import pytest

from fake_host import KSWAPD, Killed, busy_host
from machines import M32, ROOT, plan_for
from tuned_epyc import process
from tuned_epyc.host import life_cycle, published, systemd, tuned_bridge
from tuned_epyc.planning import profiles
from tuned_epyc.process import Result
from tuned_host import install, load

PROFILE = profiles.LOWLATENCY
SETTINGS = profiles.settings_path(PROFILE)
SAFE = {"cups.service", "cups.socket"}
RESTART = "systemctl restart epyc-tune.service"


def booting(root):
    host = install(busy_host(root))
    host.put(profiles.ACTIVE, PROFILE)
    host.systemd.add("tuned.service", ActiveState="activating", Job="12")
    host.systemd.add("cron.service")
    host.systemd.add("polkit.service")
    return host


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = booting(tmp_path)
    monkeypatch.setattr(tuned_bridge, "Host", lambda: found)
    return found


def boot(host, plan=None):
    """Gives the outcome, and the services that had been stopped before TuneD published."""
    before, stopped = host.systemd.running(), set()

    def tuned():
        stopped.update(before - host.systemd.running())
        assert (host.mask_of(KSWAPD), host.irq_cpus(30)) == (host.everywhere, {12})
        if plan:
            tuned_bridge.activate(tuned_bridge.pack(plan))

    host.systemd.while_tuned_starts = tuned
    return life_cycle.apply_after_tuned(host), stopped


def test_only_safe_services_go_before_tuned_has_published(host):
    host.put(SETTINGS, "trim_services = strict +polkit")
    outcome, stopped = boot(host, plan_for(M32, trim_services="strict +polkit"))
    assert (stopped, outcome.failures) == (SAFE, [])
    assert not {"cron.service", "polkit.service"} & host.systemd.running()
    assert host.mask_of(KSWAPD) == "0-7"


def test_it_ends_as_a_plain_run_would_with_one_reload(host, tmp_path_factory):
    plain = booting(tmp_path_factory.mktemp("plain"))
    expected = plain.apply(plan_for(M32))
    outcome, _ = boot(host, plan_for(M32))
    assert (sorted(outcome.changes), outcome.notes) == (sorted(expected.changes), expected.notes)
    assert host.changes.count("systemctl daemon-reload ") == 1


def test_after_tuned_nothing_waits_on_systemd(host):
    systemctl, calls = host.run, []
    host.run = lambda *words: calls.append(words) or systemctl(*words)
    boot(host, plan_for(M32))
    late = calls[[systemd.AFTER_TUNED in words for words in calls].index(True) + 1 :]
    # The one call is for the record that the next boot uses.
    assert [words[1] for words in late] == ["show"]
    assert "IRQBALANCE_BANNED_CPULIST=8-31" in host.read("/proc/700/environ")


def test_an_early_trim_gives_way_to_the_published_plan(host):
    boot(host, plan_for(M32, trim_services="-cups"))
    assert host.systemd.running() >= SAFE


def test_an_early_ban_gives_way_to_the_published_plan(host):
    boot(host, plan_for(M32, isolated_cores="12-15"))
    assert "IRQBALANCE_BANNED_CPULIST=12-15" in host.read("/proc/700/environ").split("\0")


def test_what_another_run_undid_meanwhile_is_done_again(host):
    def tuned():
        host.apply()
        published.publish(host, plan_for(M32))

    host.systemd.while_tuned_starts = tuned
    life_cycle.apply_after_tuned(host)
    assert life_cycle.dry_run(host).changes == []


def test_an_early_step_that_failed_is_tried_again(host):
    systemctl, failures = host.run, [Result(1, "", "no")]
    host.run = lambda *words: failures.pop() if failures and "try-restart" in words else systemctl(*words)
    outcome, _ = boot(host, plan_for(M32))
    assert (failures, outcome.failures, life_cycle.dry_run(host).changes) == ([], [], [])


def test_an_irq_to_keep_that_appears_while_tuned_starts_is_banned(host):
    host.put(SETTINGS, "irq_keep = late?")

    def tuned():
        host.add_irq(40, "late1")
        published.publish(host, plan_for(M32, irq_keep="late?"))

    host.systemd.while_tuned_starts = tuned
    life_cycle.apply_after_tuned(host)
    assert "--banirq=40" in host.read("/proc/700/environ")


@pytest.mark.parametrize(
    ("profile", "settings"),
    [
        (PROFILE, "trim_services = none"),
        (PROFILE, "trim_services = none +cups"),
        (PROFILE, "trim_services = -cups"),
        (PROFILE, "trim_servces = safe"),
        (profiles.HPC, ""),
        ("balanced", ""),
        ("", ""),
    ],
)
def test_nothing_stops_early_that_the_profile_does_not_clearly_trim(host, profile, settings):
    host.put(profiles.ACTIVE, profile)
    host.put(SETTINGS, settings)
    assert boot(host, plan_for(M32))[1] == set()


@pytest.mark.parametrize(("state", "job"), [("inactive", ""), ("failed", ""), ("active", ""), ("deactivating", "7")])
def test_nothing_stops_early_unless_tuned_is_starting(host, state, job):
    host.systemd.add("tuned.service", ActiveState=state, Job=job)
    assert boot(host, plan_for(M32))[1] == set()


def test_a_restart_of_tuned_trims_nothing_ahead_of_its_plan(host):
    host.apply(plan_for(M32, trim_services="none"))
    published.withdraw(host)
    host.systemd.while_tuned_starts = lambda: published.publish(host, plan_for(M32, trim_services="none"))
    assert life_cycle.apply_after_tuned(host).changes == []


@pytest.mark.parametrize("plan", [None, plan_for(M32, trim_services="none")], ids=["no plan", "another plan"])
def test_what_tuned_does_not_confirm_is_put_back(host, plan):
    assert boot(host, plan)[1] == SAFE
    assert host.systemd.running() >= SAFE
    assert host.glob("/run/systemd/system/*") == []


def test_a_refused_plan_changes_nothing_early_and_is_reported(host):
    load(host, PROFILE, "isolated_cores = 4-99")
    outcome, stopped = boot(host)
    assert (stopped, outcome.changes) == (set(), [])
    assert "isolated_cores names CPU" in outcome.failures[0]
    assert host.exists(published.REFUSED)


@pytest.mark.parametrize("point", range(1, 14))
def test_a_kill_during_the_head_start_can_be_undone(host, point):
    before = host.state()
    host.changes, host.die_after = [], point
    with pytest.raises(Killed):
        boot(host)
    assert host.apply().failures == []
    assert host.state() == before
    assert not published.is_awaited(host)


def test_the_plugin_restarts_the_unit_unless_it_is_waiting(host):
    boot(host, plan_for(M32))
    assert RESTART not in host.changes
    tuned_bridge.deactivate()
    assert RESTART in host.changes


def test_a_plan_that_comes_after_the_wait_restarts_the_unit(host):
    """Some versions of TuneD count as started before they apply the profile."""
    host.on_sleep = lambda: tuned_bridge.activate(tuned_bridge.pack(plan_for(M32)))
    boot(host)
    assert RESTART in host.changes


@pytest.mark.parametrize("status", [1, process.TIMED_OUT])
def test_a_wait_that_is_cut_short_is_taken_up_again(host, status):
    systemctl, cut = host.run, [Result(status, "", "cut short")] * 100
    host.run = lambda *words: cut.pop() if cut and "start" in words else systemctl(*words)
    boot(host, plan_for(M32))
    assert (cut, host.mask_of(KSWAPD)) == ([], "0-7")


def test_the_wait_outlasts_a_systemd_that_refuses_every_call_for_a_while(host):
    host.put(SETTINGS, "trim_services = none")
    systemctl, refused = host.run, [Result(1, "", "Connection refused")] * 20
    host.run = lambda *words: refused.pop() if refused else systemctl(*words)
    outcome, _ = boot(host, plan_for(M32, trim_services="none"))
    assert (refused, host.mask_of(KSWAPD)) == ([], "0-7")
    assert not any("cannot wait" in note for note in outcome.notes)


def test_the_target_is_started_though_tuned_finished_while_systemd_was_away(host):
    host.systemd.add("tuned.service")
    systemctl, starts = host.run, [Result(0, "", ""), Result(1, "", "Connection refused")]
    host.run = lambda *words: starts.pop() if systemd.AFTER_TUNED in words else systemctl(*words)
    systemd.wait_for_tuned(host)
    assert starts == []


def test_a_hung_systemd_does_not_use_up_the_units_time(host, monkeypatch):
    calls = []
    monkeypatch.setattr(time, "monotonic", lambda: 120 * len(calls))
    host.run = lambda *words: calls.append(words[1]) or Result(process.TIMED_OUT, "", "no answer")
    with pytest.raises(OSError, match="no answer"):
        systemd.wait_for_tuned(host)
    assert calls == ["start", "show"]


@pytest.mark.parametrize(("failing", "noted"), [({"start"}, False), ({"start", "tuned.service"}, True)])
def test_without_the_target_the_plan_is_still_applied(host, failing, noted):
    host.systemd.add("tuned.service")
    published.publish(host, plan_for(M32))
    systemctl = host.run
    host.run = lambda *words: Result(1, "", "no") if failing & set(words) else systemctl(*words)
    assert any("cannot wait for TuneD" in note for note in life_cycle.apply_after_tuned(host).notes) == noted
    assert host.mask_of(KSWAPD) == "0-7"


@pytest.mark.parametrize(("module", "has_hwloc"), [("cli.apply", False), ("host.tuned_bridge", True)])
def test_the_daemon_loads_hwloc_at_once_and_the_unit_does_not(module, has_hwloc):
    code = f"import sys, tuned_epyc.{module}; print('tuned_epyc.machine.hwloc' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=os.path.join(ROOT, "plugins"))
    assert printed.decode().strip() == str(has_hwloc)
