"""The unit beside a real-time task that never leaves its CPU."""

import os

import pytest

from fake_host import KERNEL, PAGES, UNBOUND, WATCHDOG, busy_host
from machines import M32, plan_for

PLAN = plan_for(M32, hugepages=16)
COMPACT = "/sys/devices/system/node/node0/compact"


@pytest.fixture
def host(tmp_path):
    found = busy_host(tmp_path)
    found.put(COMPACT, "")
    return found


@pytest.mark.parametrize("policy", [os.SCHED_FIFO, os.SCHED_RR])
def test_writes_that_would_wait_for_it_are_skipped_reported_and_made_later(host, policy):
    host.add_task(90, "trader")
    host.add_spinner(90, "feed", 12, policy, tid=91)
    failures = host.apply(PLAN).failures
    assert [PAGES in failures[0], WATCHDOG in failures[1], len(failures)] == [True, True, 2]
    assert all("feed (pid 91)" in failure and "CPU 12" in failure for failure in failures)
    assert {PAGES, COMPACT, WATCHDOG, UNBOUND} & set(host.changes) == {UNBOUND}
    host.add_task(90, "feed", tid=91)
    assert host.apply(PLAN).failures == []
    assert {PAGES, COMPACT, WATCHDOG} <= set(host.changes)


def test_a_rollback_frees_the_pages_but_does_not_start_the_watchdog_on_its_cpu(host):
    before = host.state()[0]
    host.apply(PLAN)
    host.add_spinner(90, "trader", 12)
    (failure,) = host.apply().failures
    assert WATCHDOG in failure
    assert (host.read(PAGES), host.read(WATCHDOG)) == ("0", "0-7")
    host.add_task(90, "trader")
    assert host.apply().failures == []
    assert host.read(WATCHDOG) == before[WATCHDOG]


def test_the_watchdog_moves_between_other_cpus(host):
    host.apply(plan_for(M32))
    host.add_spinner(90, "trader", 20)
    assert host.apply(plan_for(M32, isolated_cores="16-31")).failures == []
    assert host.read(WATCHDOG) == "0-15"


@pytest.mark.parametrize("task", ["normal", "asleep", "of the kernel", "waking often"])
def test_a_task_that_lets_the_kernels_workers_run_stops_nothing(host, task):
    status = "/proc/90/task/90/status"
    if task == "asleep":
        host.add_task(90, "trader", mask="12", cpu=12, policy=os.SCHED_FIFO, priority=50)
    else:
        options = {"normal": {"policy": os.SCHED_OTHER, "priority": 0}, "of the kernel": {"flags": KERNEL}}
        host.add_spinner(90, "trader", 12, **options.get(task, {}))
    if task == "waking often":
        host.on_sleep = lambda: host.put(status, host.read(status) + "0")
    assert host.apply(PLAN).failures == []
    assert (host.read(PAGES), host.read(WATCHDOG)) == ("16", "0-7")
