"""Our TuneD plugin, on TuneD's real base class and a fake host."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest

import tuned_host
from fake_host import UNBOUND, FakeHost
from machines import ROOT
from tuned_epyc import process
from tuned_epyc.bootloader import boot_record
from tuned_epyc.bridge import active_profile, hooks, published
from tuned_epyc.cli import apply, main
from tuned_epyc.reconciler import life_cycle

RATIO = "/proc/sys/vm/dirty_ratio"


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = tuned_host.install(FakeHost(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: found)
    return found


@pytest.fixture
def plugin(monkeypatch):
    from tuned.units.manager import Manager

    monkeypatch.setattr(Manager, "create", lambda self, units: self.seen())  # Loading the plugin wraps this.
    # TuneD's logging works only in a module that has a name inside TuneD's package.
    spec = importlib.util.spec_from_file_location("tuned.plugins.plugin_epyc", f"{ROOT}/plugins/plugin_epyc.py")
    plugin_epyc = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, plugin_epyc)
    spec.loader.exec_module(plugin_epyc)
    found = object.__new__(plugin_epyc.EpycPlugin)
    found.told = []
    monkeypatch.setattr(plugin_epyc, "log", SimpleNamespace(console=found.told.append))
    return found


def applied(host, plugin, plan=None):
    host.put(RATIO, "20")
    instance = SimpleNamespace(options={"plan": plan or tuned_host.load(host, "epyc-hpc").options("epyc")["plan"]})
    plugin._variables = tuned_host.daemon_variables(instance.options["plan"])
    plugin._instance_init(instance)
    host.put(RATIO, "0")
    plugin._instance_apply_static(instance)
    return instance


# TuneD passes a bool up to version 2.20. Later, 0 keeps the tuning, 1 is a shutdown, and 2 is a full rollback.
@pytest.mark.parametrize(("rollback", "is_full"), [(False, False), (True, True), (0, False), (1, False), (2, True)])
def test_only_a_full_rollback_withdraws_the_plan_and_a_shutdown_does_not(host, plugin, rollback, is_full):
    instance = applied(host, plugin)
    host.changes = []
    tuned_host.during("disable", lambda: plugin._instance_unapply_static(instance, rollback))
    plugin._instance_cleanup(instance)
    assert (host.exists(published.PLAN), boot_record.is_installed(host)) == (not is_full, not is_full)
    assert ("systemctl restart epyc-tune.service" in host.changes) == is_full
    assert host.read(RATIO) == ("20" if is_full else "0")


def test_a_failure_while_applying_reaches_the_terminal(host, plugin):
    applied(host, plugin, "no plan")
    (message,) = plugin.told
    assert message.startswith("The profile is not fully applied: the variable epyc_plan holds no plan")


@pytest.mark.parametrize("hook", ["activate", "deactivate", "finish_rollback", "hand_over", "read_originals", "verify"])
def test_a_library_that_lacks_a_hook_fails_the_import_before_the_daemon_is_changed(monkeypatch, request, hook):
    """TuneD skips a plugin that it cannot import."""
    from tuned.units.manager import Manager

    monkeypatch.delattr(hooks, hook)
    with pytest.raises(ImportError, match=hook):
        request.getfixturevalue("plugin")
    assert Manager.create.__module__ == __name__


@pytest.mark.parametrize("devices", [(), (set(),)], ids=["TuneD 2.10", "later"])
def test_tuned_adm_verify_runs_ours_on_every_version(host, plugin, devices):
    host.tools["epyc-verify"] = lambda: process.Result(0, "", "")
    assert plugin._instance_verify_static(None, False, *devices) is True


def switch(host, plugin, name):
    """TuneD makes the instances, saves the profile's name, and then applies."""
    instance = SimpleNamespace()
    plugin._instance_init(instance)
    instance.options = tuned_host.load(host, name).options("epyc")
    plugin._variables = tuned_host.daemon_variables(instance.options["plan"])
    plugin._instance_apply_static(instance)


@pytest.mark.parametrize(("before", "command"), [("site other", "profile site other"), ("", "auto_profile")])
def test_reset_names_the_profile_before_ours(host, plugin, before, command):
    for name, text in (("site", ""), ("other", ""), ("child", "include=epyc-hpc")):
        host.put(f"{tuned_host.SITE_PROFILES}/{name}/tuned.conf", f"[main]\n{text}")
    for earlier in ("other", before):
        host.put(active_profile.ACTIVE, earlier)
        for name in ("epyc-hpc", "epyc-hpc", "child", "epyc-eda"):
            switch(host, plugin, name)
    host.put(active_profile.ACTIVE, "deleted-child")
    switch(host, plugin, "epyc-eda")
    host.systemd.add("tuned.service", active=False)
    assert f"`tuned-adm {command}`" in " ".join(life_cycle.reset(host).notes)


@pytest.fixture
def roll_back(host, plugin, monkeypatch):
    """Applies epyc-lowlatency, and returns the function that rolls it back."""
    monkeypatch.setattr(apply, "Host", lambda: host)
    host.tools["epyc-tune"] = lambda *words: process.Result(main.main(list(words)), "", "the cause")
    host.put(f"{tuned_host.SITE_PROFILES}/other/tuned.conf", "[sysctl]\nvm.swappiness=1")
    instance = applied(host, plugin, tuned_host.load(host, "epyc-lowlatency").options("epyc")["plan"])
    life_cycle.apply(host)
    plugin.told.clear()
    return lambda: (plugin._instance_unapply_static(instance, True), plugin._instance_cleanup(instance))


def mask_seen_by(host, name):
    """The workqueues' mask at the moment when TuneD makes the plugins of a profile that it has loaded."""
    from tuned.units.manager import Manager

    variables = SimpleNamespace(expand=str, add_from_cfg=lambda _: None)
    units = active_profile._units(host, [name], active_profile._config(host), variables)
    return Manager.create(SimpleNamespace(seen=lambda: host.read(UNBOUND)), {unit.name: unit for unit in units})


def test_the_next_profile_finds_the_originals_and_keeps_even_the_value_that_we_had_written(host, plugin, roll_back):
    ours = host.read(UNBOUND)
    roll_back()
    assert mask_seen_by(host, "other") == "ffffffff" != ours
    host.put(UNBOUND, ours)
    tuned_host.load(host, "other")
    assert life_cycle.apply(host).failures == plugin.told == []
    assert host.read(UNBOUND) == ours


@pytest.mark.parametrize("name", ["epyc-lowlatency", "epyc-kvm-host"])
def test_nothing_is_put_back_before_a_profile_of_ours(host, roll_back, name):
    ours = host.read(UNBOUND)
    roll_back()
    assert mask_seen_by(host, name) == ours


@pytest.mark.parametrize(("name", "is_kept"), [("other", False), ("epyc-kvm-host", True), ("epyc-lowlatency", True)])
def test_a_restart_hands_over_only_to_a_profile_that_is_not_ours(host, roll_back, name, is_kept):
    host.put(active_profile.ACTIVE, name)
    roll_back()
    assert (host.has_journal(), host.read(UNBOUND) != "ffffffff") == (is_kept, is_kept)


def test_a_hand_over_that_fails_is_told_and_the_next_profile_is_still_applied(host, plugin, roll_back):
    ours = host.read(UNBOUND)
    assert mask_seen_by(host, "other") == ours  # The plan is still published, so the command refuses.
    assert plugin.told == ["Cannot put back all original values: `epyc-tune apply --hand-over` failed: the cause"]
