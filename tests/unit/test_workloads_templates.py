"""`units = NAME@*.service` on a fake host."""

import pytest

from tuned_epyc.errors import UserError
from tuned_epyc.reconciler import lending, life_cycle
from tuned_epyc.reconciler.concerns import drop_ins
from tuned_epyc.workloads import file
from tuned_host import boot

GATEWAYS = "[gw]\nunits = gateway@*\n"
DROP_IN = "/etc/systemd/system/gateway@.service.d/zz-tuned-epyc-workload.conf"


@pytest.fixture
def host(tmp_path, monkeypatch):
    booted = boot(tmp_path, monkeypatch, settings="isolation = dynamic\n")
    booted.systemd.add("gateway@.service", active=False)
    return booted


def enact(host, text):
    """Returns the units that `apply` says must restart."""
    host.put(file.PATH, text)
    outcome = life_cycle.apply(host)
    assert outcome.failures == []
    return [unit for note in outcome.notes for unit in note.partition("systemctl restart ")[2].split()]


def start(host, instance, run="first", **properties):
    host.systemd.add(f"gateway@{instance}.service", InvocationID=run + instance, **properties)


def test_the_template_gets_one_drop_in_and_loses_it(host):
    assert enact(host, GATEWAYS) == []
    assert {"After=epyc-tune.service", "Environment=EPYC_WORKLOAD=gw"} <= set(host.read(DROP_IN).splitlines())
    start(host, "a")
    assert (life_cycle.apply(host).changes, drop_ins.installed(host)) == ([], ["gateway@*.service"])
    assert (enact(host, ""), host.exists(DROP_IN)) == (["gateway@a.service"], False)


def test_each_instance_is_named_until_it_restarts(host):
    start(host, "a")
    start(host, "b")
    assert enact(host, GATEWAYS) == enact(host, GATEWAYS) == ["gateway@a.service", "gateway@b.service"]
    start(host, "a", "second")
    start(host, "c")
    assert enact(host, GATEWAYS) == drop_ins.must_restart(host, ["gateway@*.service"]) == ["gateway@b.service"]


def test_an_instance_needs_no_restart_when_only_the_spelling_changes(host):
    enact(host, "[gw]\nunits = gateway@a")
    start(host, "a")
    assert enact(host, GATEWAYS) == enact(host, "[gw]\nunits = gateway@a") == []
    assert drop_ins.installed(host) == ["gateway@a.service"]


def test_one_instance_that_starts_before_tuned_keeps_all_unordered(host):
    start(host, "early", Before="tuned.service")
    enact(host, GATEWAYS)
    assert "After=epyc-tune.service" not in host.read(DROP_IN)


def test_an_alias_of_a_template_gets_no_drop_in(host):
    host.systemd.add("gateway@.service", active=False, Id="getty@epyc-tune.service")
    host.put(file.PATH, GATEWAYS)
    assert any("name getty@*.service" in note for note in life_cycle.apply(host).notes)
    assert not host.exists(DROP_IN)


def test_a_running_instance_stops_a_loan(host):
    enact(host, GATEWAYS)
    start(host, "a")
    with pytest.raises(UserError, match=r"Stop gateway@a\.service first"):
        lending.lend(host, ["gw"])
