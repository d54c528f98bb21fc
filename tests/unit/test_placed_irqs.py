"""The command of epyc-tune-irqs.service, against the list that a run leaves on a made-up host."""

import re
import subprocess
from pathlib import Path

import pytest

from fake_host import busy_host
from machines import M32, ROOT, plan_for
from tuned_epyc.host import journal, placed_irqs

UNIT = Path(ROOT, "systemd/epyc-tune-irqs.service").read_text()


@pytest.fixture
def host(tmp_path):
    found = busy_host(tmp_path)
    found.add_irq(40, "")
    assert found.apply(plan_for(M32)).failures == []
    return found


def restarts(host):
    """With every path made relative to the made-up tree."""
    script = re.search(r"sh -c '(.*)'", UNIT.replace("\\\n", " ")).group(1)
    script = script.replace(" /", " ").replace("exec systemctl", "echo").replace("${PLACED}", "placed")
    Path(host.path("/placed")).write_text(re.sub(r"(?m)^/", "", host.get(placed_irqs.PATH) or ""))
    return b"restart" in subprocess.check_output(["sh", "-c", script], cwd=host.root)


def test_with_every_irq_as_it_was_left_nothing_runs(host):
    assert f"PLACED={placed_irqs.PATH}\n" in UNIT
    assert not restarts(host)


@pytest.mark.parametrize(
    ("number", "name", "mask"),
    [(30, "eth0-rx-0", "12"), (40, "eth1", None), (41, "eth1", "0")],
    ids=["moved", "requested", "new"],
)
def test_any_other_irq_asks_for_a_run(host, number, name, mask):
    host.add_irq(number, name, mask)
    assert restarts(host)


def test_an_irq_that_strays_at_the_end_of_a_run_is_not_taken_as_placed(host):
    host.add_irq(30, "eth0-rx-0", "12")
    placed_irqs.note(host, plan_for(M32), journal.Journal(host))
    assert restarts(host)


def test_a_run_that_failed_is_tried_again(host):
    host.put("/sys/devices/virtual/workqueue/cpumask", "ffffffff")
    host.write = lambda *_: open(host.path("/absent/file")).close()
    assert host.apply(plan_for(M32)).failures
    assert restarts(host)


def test_with_irqs_to_keep_every_change_runs(host):
    host.apply(plan_for(M32, irq_keep="late?"))
    assert restarts(host)


def test_leaving_the_profile_removes_the_list(host):
    assert host.exists(placed_irqs.PATH)
    host.apply()
    assert not host.exists(placed_irqs.PATH)
