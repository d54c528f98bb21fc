"""Which runs enact an edit of the workloads file, and what verify makes of an edit that is only saved."""

import itertools
import os
import shlex

import pytest

from fake_host import Killed
from machines import M32, ROOT
from tuned_epyc import cpulist
from tuned_epyc.bridge import hooks, last_good, published
from tuned_epyc.cli import apply
from tuned_epyc.cli.main import main
from tuned_epyc.machine.model import Device, DeviceKind
from tuned_epyc.reconciler import edits, life_cycle
from tuned_epyc.verify.report.scrub import Scrubber
from tuned_epyc.workloads import file, record
from tuned_host import activate, boot, during, reboot, start_plugin, verdict

FEED = "[feed]\nunits = feed\ncores = 1\n"
EDIT = FEED.replace("1", "2")
DROP_IN = "/etc/systemd/system/feed.service.d/zz-tuned-epyc-workload.conf"


@pytest.fixture
def host(tmp_path, monkeypatch):
    booted = boot(tmp_path, monkeypatch)
    booted.systemd.add("feed.service", active=False)
    booted.put(file.PATH, FEED)
    assert life_cycle.apply(booted).failures == []
    return booted


def device_event(host):
    return life_cycle.apply(host, is_unattended=True)


def choose_again(host):
    start_plugin(last_good.Loaded(published.read_plan(host), "", None, is_chosen=True).packed())


def placed(host):
    return {each.name: cpulist.to_text(each.cpus) for each in record.read(host)}


def failed(host):
    return {name: check for name, check in verdict(host)[1].items() if check.status == "failed"}


@pytest.mark.parametrize("draft", [EDIT, FEED + "[new]", FEED + "cors = 2", "", None])
def test_a_device_event_does_all_else_but_enacts_no_edit(host, draft):
    drop_in = host.read(DROP_IN)
    host.remove(DROP_IN)
    host.add_irq(40, "eth1-rx-0", "12")
    host.remove(file.PATH) if draft is None else host.put(file.PATH, draft)
    outcome = device_event(host)
    assert (outcome.failures, edits.NOT_APPLIED in outcome.notes) == ([], True)
    assert (placed(host), host.read(DROP_IN), max(host.irq_cpus(40)) < 8) == ({"feed": "8"}, drop_in, True)


def test_the_unit_enacts_no_edit_and_the_command_does(host, monkeypatch):
    with open(os.path.join(ROOT, "systemd/epyc-tune.service"), encoding="utf-8") as stream:
        words = shlex.split(stream.read().partition("ExecStart=")[2].splitlines()[0])
    monkeypatch.setattr(apply, "Host", lambda: host)
    host.put(file.PATH, EDIT)
    assert (main(words[1:]), placed(host)) == (0, {"feed": "8"})
    assert (main(["apply"]), placed(host)) == (0, {"feed": "8,10"})
    assert device_event(host).changes == []


@pytest.mark.parametrize("enact", [lambda host: activate(host, "epyc-lowlatency"), reboot])
def test_an_activation_and_a_boot_enact_an_edit(host, enact):
    host.put(file.PATH, EDIT)
    enact(host)
    assert placed(host) == {"feed": "8,10"}


@pytest.mark.parametrize(("method", "cpus"), [(None, "8"), ("switch_profile", "8,10")])
def test_a_start_of_tuned_enacts_no_edit_and_a_users_choice_does(host, method, cpus):
    host.put(file.PATH, EDIT)
    host.apply(None)

    def load():
        return hooks.call(["plan", "lowlatency"])

    start_plugin(during(method, load, "epyc-lowlatency") if method else load())
    device_event(host)
    assert placed(host) == {"feed": cpus}


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_device_event_finishes_an_enactment_that_was_cut_short_at_any_point(host, by_hand):
    for step in itertools.count(1):
        host.put(file.PATH, EDIT if step % 2 else FEED)
        if not by_hand:
            choose_again(host)
        host.changes, host.die_after = [], step
        try:
            life_cycle.apply(host, is_unattended=not by_hand)
            break
        except Killed:
            assert device_event(host).failures == []
        cpus = "8,10" if step % 2 else "8"
        assert (placed(host), f"CPUAffinity={cpus}\n" in host.read(DROP_IN)) == ({"feed": cpus}, True)
    assert step > 5


def test_a_refused_file_is_tried_again_until_it_is_edited(host):
    host.put(file.PATH, FEED + "[big]\nccxs = 9")
    assert life_cycle.apply(host).failures == device_event(host).failures != []
    host.put(file.PATH, FEED)
    assert (device_event(host).failures, edits.NOT_APPLIED in device_event(host).notes) == ([], False)


def test_a_device_that_came_after_the_plan_gets_its_workload_when_tuned_plans_again(host):
    host.put(file.PATH, FEED + "[late]\nnear = eth9")
    reboot(host)
    host.machine = M32._replace(devices=(Device("0000:41:00.0", DeviceKind.NETWORK, ("eth9",), M32.online),))
    assert "eth9" in life_cycle.apply(host).failures[0]
    activate(host, "epyc-lowlatency")
    assert list(placed(host)) == ["feed", "late"]


def test_after_an_upgrade_a_draft_waits_for_the_next_activation(host):
    host.remove(edits.PATH)
    host.remove(published.CHOSEN)
    host.put(file.PATH, EDIT)
    device_event(host)
    assert placed(host) == {"feed": "8"}
    choose_again(host)
    device_event(host)
    assert placed(host) == {"feed": "8,10"}


def test_a_boot_enacts_a_file_that_is_newer_than_the_clock(host):
    host.apply(None)
    host.put(file.PATH, EDIT)
    host.backdate(file.PATH, 2**62)
    reboot(host)
    assert placed(host) == {"feed": "8,10"}


def test_with_a_damaged_record_a_device_event_goes_by_the_file(host):
    host.put(record.PATH, "{")
    host.put(file.PATH, EDIT)
    assert any("placed afresh" in note for note in device_event(host).notes)
    assert placed(host) == {"feed": "8,10"}


@pytest.mark.parametrize(
    ("draft", "differences"),
    [
        (FEED + "[new]", ["new is not placed; expected on CPUs 16,18,20,22"]),
        ("", ["feed is on CPUs 8; expected no such workload"]),
        (EDIT, ["feed has cores = 1; expected cores = 2", "feed has CPUs 8; expected CPUs 8,10"]),
        (FEED + "hugepages = 8M", ["feed has no hugepages; expected hugepages = 8M"]),
    ],
)
def test_verify_fails_only_one_check_for_a_saved_edit(host, draft, differences):
    host.systemd.add("feed.service", InvocationID="run1")
    host.add_task(500, "feed", mask="8", cgroup="/system.slice/feed.service")
    host.put(file.PATH, draft)
    (check,) = failed(host).values()
    assert (check.id, list(check.details)) == ("workloads.applied", differences)
    assert check.fix.startswith("Run `epyc-tune apply`")


def test_verify_judges_a_running_workload_by_the_placement_in_force(host):
    host.systemd.add("feed.service", InvocationID="run1")
    host.add_task(500, "feed", mask="10", cgroup="/system.slice/feed.service")
    host.put(file.PATH, EDIT)
    assert set(failed(host)) == {"workloads.applied", "workloads.placement"}


def test_a_mark_that_cannot_be_saved_is_named_and_stops_no_enactment(host):
    os.mkdir(host.path("/run/tuned-epyc/.enacted.new"))
    host.put(file.PATH, EDIT)
    assert any(edits.PATH in note for note in life_cycle.apply(host).notes)
    assert (device_event(host).changes, placed(host)) == ([], {"feed": "8,10"})


def test_a_report_hides_the_names_and_values_of_a_saved_edit(host):
    host.put(file.PATH, FEED + "irqs = globex-rx\n[initech]")
    shown = " ".join(map(Scrubber([]).show, failed(host)["workloads.applied"].details))
    assert "expected irqs = " in shown and "globex" not in shown and "initech" not in shown
