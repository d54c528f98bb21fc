"""A kill after any change, two runs at once, and journals that earlier releases wrote."""

import itertools
import threading

import pytest

from fake_host import RCU, UNBOUND, Killed, busy_host
from machines import M32, plan_for
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError
from tuned_epyc.reconciler import journal, life_cycle

PLANS = {"lowlatency": plan_for(M32, hugepages=16, boost="off"), "kvm-host": plan_for(M32, "kvm-host")}


def is_killed(host, plan, point):
    host.die_after = point
    try:
        host.apply(plan)
    except Killed:
        return True
    return False


@pytest.mark.parametrize("profile", PLANS)
@pytest.mark.parametrize("killed_in", ["apply", "restore"])
@pytest.mark.parametrize("then", ["apply", "restore"])
def test_a_kill_after_each_change_ends_in_the_right_state(tmp_path, profile, killed_in, then):
    host, plan = busy_host(tmp_path), PLANS[profile]
    original = host.state()
    host.apply(plan)
    tuned = host.comparable_state()
    for point in itertools.count(1):
        host.apply(None if killed_in == "apply" else plan)
        if not is_killed(host, plan if killed_in == "apply" else None, point):
            break
        if then == "apply":
            assert host.apply(plan).failures == []
            assert host.comparable_state() == tuned, point
        assert host.apply().failures == []
        assert host.state() == original, point
    assert point == len(host.changes) + 1 > 12


def test_runs_at_once_take_turns(tmp_path):
    host = busy_host(tmp_path)
    original, outcomes = host.state(), []
    published.publish(host, PLANS["lowlatency"])
    runs = [threading.Thread(target=lambda: outcomes.append(life_cycle.apply(host))) for _ in range(4)]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert sorted(bool(outcome.changes) for outcome in outcomes) == [False, False, False, True]
    host.apply()
    assert host.state() == original


def test_a_journal_of_format_1_is_undone(tmp_path):
    host = busy_host(tmp_path)
    original = host.state()
    host.apply(plan_for(M32, "kvm-host", trim_services="+cups", hugepages=4))
    host.set_scheduler(61, 1, 2)
    entries = [
        '["hugepages", "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"], "original": "0"',
        '["irqbalance"], "original": ""',
        '["irq", "30", "eth0-rx-0"], "original": "12"',
        '["irq", "31", "eth0-rx-1"], "original": "0-31"',
        '["mask", "/proc/irq/default_smp_affinity"], "original": "ffffffff"',
        '["file", "/sys/bus/workqueue/devices/writeback/cpumask"], "original": "ffffffff"',
        '["thread-affinity", "50", "7"], "original": "0-31"',
        f'["thread-affinity", "{RCU}", "7"], "original": "0-31"',
        '["thread-priority", "61", "7"], "original": "0 0"',
        *(f'["allowed-cpus", "{unit}"], "original": ""' for unit in ("init.scope", "system.slice", "user.slice")),
        *(f'["unit", "cups.{kind}", "cups.service"], "original": "unmasked running"' for kind in ("service", "socket")),
    ]
    text = "".join(f'{{"knob": {entry}, "written": null}}, ' for entry in entries)
    text += f'{{"knob": ["mask", "{UNBOUND}"], "original": "ffffffff", "written": "000000ff"}}'
    host.put(journal.PATH, f'{{"schema_version": 1, "entries": [{text}], "fixed": [["irq", "32", "nvme0q5"]]}}')
    host.apply()
    assert host.state() == original


@pytest.mark.parametrize(
    ("text", "cause"), [('{"schema_version": 1, "ent', "damaged"), ('{"schema_version": 2}', "newer")]
)
def test_a_journal_that_cannot_be_read_changes_nothing(tmp_path, text, cause):
    host = busy_host(tmp_path)
    host.put(journal.PATH, text)
    with pytest.raises(UserError, match=cause):
        host.apply(PLANS["lowlatency"])
    assert host.changes == []
