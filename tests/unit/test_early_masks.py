"""The real generator, and the unit's side of it, across made-up boots."""

import os
import shutil

import pytest

from fake_host import Killed, busy_host
from fake_systemd import GENERATED
from machines import M32, plan_for
from tuned_epyc.host import early_masks, life_cycle, published
from tuned_epyc.planning import profiles
from tuned_host import install

PROFILE = profiles.LOWLATENCY
SETTINGS = profiles.settings_path(PROFILE)
ENABLED = {"cups.service", "cups.socket"}
SAFE = ENABLED | {"packagekit.service"}
LOCAL = "/etc/systemd/system/"
TUNED_LINK = LOCAL + "multi-user.target.wants/tuned.service"
PLAN = plan_for(M32)


@pytest.fixture
def host(tmp_path):
    """Tuned, and about to be rebooted."""
    found = install(busy_host(tmp_path))
    found.put(profiles.ACTIVE, PROFILE)
    edit(found, "", seconds=-60)
    found.link(TUNED_LINK, found.path("/usr/lib/systemd/system/tuned.service"))
    found.systemd.add("multi-user.target")
    found.systemd.add("cron.service")
    for name in ENABLED:
        found.systemd.units[name]["WantedBy"] = "multi-user.target"
    assert found.apply(plan_for(M32, trim_services="strict")).failures == []
    return found


def edit(host, text, seconds=60):
    host.put(SETTINGS, text)
    shift(host, SETTINGS, seconds)


def shift(host, path, seconds):
    then = os.stat(host.path(path)).st_mtime + seconds
    os.utime(host.path(path), (then, then))


def power_on(host):
    """Up to the start of TuneD. Gives what the generator masked."""
    shutil.rmtree(host.path("/run"))
    host.systemd.load()
    for name in ENABLED | {"cron.service"}:
        host.systemd.units[name]["ActiveState"] = "inactive" if name in host.systemd.seen_masked else "active"
    host.systemd.add("tuned.service", ActiveState="activating", Job="12")
    host.changes = []
    return set(host.systemd.seen_masked)


def run_unit(host, plan=PLAN):
    host.systemd.while_tuned_starts = lambda: plan and published.publish(host, plan)
    return life_cycle.apply_after_tuned(host)


def test_each_boot_masks_only_the_safe_services_and_needs_no_reload(host):
    for _ in range(2):
        assert power_on(host) == SAFE
        assert run_unit(host).failures == []
        assert "systemctl daemon-reload " not in host.changes
        assert life_cycle.dry_run(host).changes == []
    assert early_masks.RECORD not in host.changes


def test_the_masks_outlast_a_reload_before_the_unit_and_one_after(host):
    power_on(host)
    host.systemd.load()
    run_unit(host)
    host.systemd.load()
    assert (host.systemd.seen_masked, host.names(GENERATED)) == (SAFE, [])


def test_leaving_the_profile_starts_what_the_boot_would_have(host):
    host.systemd.units["cups.service"]["WantedBy"] = "printer.target"
    host.systemd.add("printer.target", active=False)
    power_on(host)
    run_unit(host)
    assert host.apply().failures == []
    assert (host.systemd.running() & SAFE, host.systemd.seen_masked) == ({"cups.socket"}, set())
    assert power_on(host) == set()


@pytest.mark.parametrize("plan", [None, plan_for(M32, trim_services="none")], ids=["no plan", "another plan"])
def test_what_tuned_does_not_confirm_is_started(host, plan):
    power_on(host)
    run_unit(host, plan)
    assert host.systemd.running() & SAFE == ENABLED
    assert power_on(host) == set()


def test_the_unit_runs_and_undoes_the_masks_though_tuned_never_starts(host):
    power_on(host)
    assert host.names(GENERATED + "/systemd-user-sessions.service.wants") == ["epyc-tune.service"]
    host.systemd.add("tuned.service", active=False)
    run_unit(host, None)
    assert host.systemd.running() & SAFE == ENABLED


@pytest.mark.parametrize("then", [None, PLAN], ids=["undone", "finished"])
@pytest.mark.parametrize("point", range(1, 9))
def test_a_kill_while_the_masks_are_taken_over_loses_nothing(host, point, then):
    power_on(host)
    host.die_after = point
    with pytest.raises(Killed):
        run_unit(host)
    host.systemd.load()
    if then:
        assert host.apply(then).failures == []
        assert (host.systemd.seen_masked, life_cycle.dry_run(host).changes) == (SAFE, [])
    assert host.apply().failures == []
    assert (host.systemd.running() & SAFE, host.systemd.seen_masked) == (ENABLED, set())


def linked_dependant(host):
    host.put("/opt/till.service", "[Unit]\nRequires=cups.service")
    host.link(LOCAL + "till.service", host.path("/opt/till.service"))


def dependant_by_alias(host):
    host.link(LOCAL + "printing.service", host.path("/usr/lib/systemd/system/cups.service"))
    host.put(LOCAL + "till.service", "[Unit]\nRequires=printing.service")


DOUBTS = {
    "another profile": lambda host: host.put(profiles.ACTIVE, "balanced"),
    "a second profile": lambda host: host.put(profiles.ACTIVE, PROFILE + " mine"),
    "no profile": lambda host: host.save(profiles.ACTIVE, ""),
    "edited settings": lambda host: edit(host, "trim_services = -cups"),
    "TuneD disabled": lambda host: host.remove(TUNED_LINK),
    "TuneD masked": lambda host: host.link(LOCAL + "tuned.service", os.devnull),
    "the unit masked": lambda host: host.link(LOCAL + "epyc-tune.service", os.devnull),
    "a mask at the boot menu": lambda host: host.put("/proc/cmdline", "ro systemd.mask=tuned.service"),
    "a service removed": lambda host: host.remove("/usr/lib/systemd/system/cups.socket"),
    "a service replaced": lambda host: host.put(LOCAL + "cups.service", "[Unit]"),
    "a service masked": lambda host: host.link(LOCAL + "cups.service", os.devnull),
    "a new dependant": lambda host: host.put(LOCAL + "till.service", "[Unit]\nRequires=a.service cups.service"),
    "a packaged one": lambda host: host.put("/lib/systemd/system/till.service", "[Unit]\n BindsTo = cups.socket"),
    "one by a drop-in": lambda host: host.put(LOCAL + "till.service.d/a.conf", "[Unit]\nRequisite=cups.service"),
    "one by a link": lambda host: host.link(LOCAL + "till.service.requires/cups.service", "../cups.service"),
    "one on a second line": lambda host: host.put(LOCAL + "till.service", "Requires=a.service \\\n  cups.service"),
    "one by an alias": dependant_by_alias,
    "the unit a dead link": lambda host: host.link(LOCAL + "epyc-tune.service", "/absent"),
    "the unit overridden": lambda host: host.put(LOCAL + "epyc-tune.service.d/off.conf", "[Unit]"),
    "one from /opt": linked_dependant,
    "one in fstab": lambda host: host.put("/etc/fstab", "a:/b /b nfs noatime,x-systemd.requires=cups.service 0 0"),
    "a container": lambda host: host.put("/etc/containers/systemd/a.container", "[Unit]\nRequires=cups.service"),
    "an offline update": lambda host: host.link("/system-update", "/var/lib/PackageKit/prepared-update"),
    "a path in the record": lambda host: host.put(early_masks.RECORD, f"{PROFILE}\n../system/cups.service x"),
    "an empty record": lambda host: host.save(early_masks.RECORD, ""),
}


@pytest.mark.parametrize("doubt", sorted(DOUBTS))
def test_in_any_doubt_the_generator_writes_nothing(host, doubt):
    DOUBTS[doubt](host)
    assert (power_on(host), host.names(GENERATED)) == (set(), [])


def test_a_reload_masks_nothing_that_the_boot_did_not(host):
    host.remove(TUNED_LINK)
    power_on(host)
    host.link(TUNED_LINK, "tuned.service")
    host.systemd.load()
    assert host.systemd.seen_masked == set()


def test_a_package_installed_after_the_boot_masks_nothing_by_an_old_record(host):
    shutil.rmtree(host.path("/run/systemd"))
    host.remove(early_masks.MASKED)
    host.systemd.load()
    assert host.systemd.seen_masked == set()


def test_an_edit_and_a_reload_before_the_unit_leave_no_service_unstarted(host):
    power_on(host)
    edit(host, "trim_services = none")
    host.systemd.load()
    run_unit(host, plan_for(M32, trim_services="none"))
    assert host.systemd.running() & SAFE == ENABLED


def test_needs_among_the_trimmed_and_mere_wishes_are_no_doubt(host):
    host.put("/usr/lib/systemd/system/cups.service", "[Unit]\nRequires=cups.socket")
    host.link(LOCAL + "alias.service", host.path("/usr/lib/systemd/system/cups.service"))
    host.put(LOCAL + "till.service", "[Unit]\nWants=cups.service\nAfter=cups.service\n#Requires=cups.service")
    assert power_on(host) == SAFE


def test_a_dependant_that_the_generator_missed_is_named_and_has_the_next_boot(host):
    host.systemd.add("mnt.mount", active=False)
    host.systemd.units["cups.service"]["RequiredBy"] = "mnt.mount"
    power_on(host)
    assert any(note.startswith("mnt.mount needs cups.service") for note in run_unit(host).notes)
    assert power_on(host) == set()


def test_a_record_that_cannot_be_dropped_is_named_and_blocks_no_tuning(host):
    host.systemd.add("mnt.mount", active=False)
    host.systemd.units["cups.service"]["RequiredBy"] = "mnt.mount"
    power_on(host)
    host.remove(early_masks.RECORD)
    host.put(early_masks.RECORD + "/file", "")
    outcome = run_unit(host)
    assert outcome.failures == []
    assert any(f"every boot will do that until you delete {early_masks.RECORD}" in note for note in outcome.notes)
    assert host.read(early_masks.MASKED) == ""


def test_an_edit_counts_once_tuned_has_loaded_it(host):
    shift(host, early_masks.RECORD, -30)
    shift(host, published.PLAN, -30)
    edit(host, "idle = poll", seconds=-10)
    life_cycle.apply(host)
    assert power_on(host) == set()
    run_unit(host, plan_for(M32, idle="poll"))
    assert power_on(host) == SAFE


def test_a_record_older_than_the_settings_is_renewed(host):
    shift(host, early_masks.RECORD, -120)
    assert power_on(host) == set()
    run_unit(host)
    assert power_on(host) == SAFE


def test_a_child_profile_leaves_no_record(host):
    host.put(profiles.ACTIVE, "mine")
    host.apply(PLAN)
    assert not host.exists(early_masks.RECORD)


def test_a_record_that_cannot_be_written_fails_nothing(host):
    shutil.rmtree(host.path("/var/lib/tuned-epyc"))
    host.put("/var/lib/tuned-epyc", "not a folder")
    outcome = host.apply(PLAN)
    assert outcome.failures == []
    assert any(early_masks.RECORD in note for note in outcome.notes)
