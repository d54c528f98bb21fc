"""nic_queues on a fake host, whose NIC gets new IRQs at each change, as a real driver's does."""

import errno
import shutil

import pytest

from fake_host import FakeHost
from machines import M32, plan_for
from planner import refusal
from tuned_epyc import cpulist
from tuned_epyc.machine.model import Device
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.status import report, survey

ADDRESS = "0000:41:00.0"
MACHINE = M32._replace(devices=(Device(ADDRESS, "network", ("eth0",), M32.online),))


class NicHost(FakeHost):
    def __init__(self, root, most=(0, 0, 1, 16), now=(0, 0, 1, 16)):
        super().__init__(root, MACHINE)
        self.most, self.now, self.resets, self.refusal = list(most), list(now), 0, 0
        self.put("/sys/class/net/eth0/ifindex", "2")
        self.put(f"/sys/bus/pci/devices/{ADDRESS}/net/eth0/ifindex", "2")

    def ethtool(self, interface, words):
        if self.refusal:
            raise OSError(self.refusal, "Operation not supported")
        if words[0] == 0x3D:
            self.now, self.resets = list(words[5:]), self.resets + 1
            shutil.rmtree(self.path("/sys/kernel/irq"), ignore_errors=True)
            for queue in range(self.now[3]):
                self.add_irq(40 + queue, f"{interface}-TxRx-{queue}", str(16 + queue), device=ADDRESS)
        return [words[0], *self.most, *self.now]


def plan(queues, nic="eth0"):
    return plan_for(MACHINE, nic=nic, nic_queues=queues)


@pytest.mark.parametrize("nic", ["eth0", ADDRESS, "41:00.0"])
def test_the_queues_are_set_once_and_their_new_irqs_placed_in_the_same_run(tmp_path, nic):
    host = NicHost(tmp_path)
    outcome = host.apply(plan("housekeeping", nic))
    assert (outcome.failures, outcome.changes[0]) == ([], "eth0: queues combined 16 -> queues combined 8")
    assert cpulist.union(host.irq_cpus(40 + queue) for queue in range(8)) == cpulist.parse("0-7")
    assert (life_cycle.apply(host).changes, host.resets) == ([], 1)
    (shown,) = report.as_json(survey.take(plan("housekeeping", nic), [], [], host, []))["nics"]
    assert (shown["name"], shown["irqs"][1]) == (nic, {"number": 41, "name": "eth0-TxRx-1", "cpus": "1"})


def test_taking_the_setting_out_puts_the_count_back_and_keeps_the_irqs_on_housekeeping(tmp_path):
    host = NicHost(tmp_path)
    host.apply(plan("2"))
    assert host.apply(plan("default")).failures == []
    assert (host.now, max(host.irq_cpus(55)) < 8) == ([0, 0, 1, 16], True)


def test_a_count_above_the_limit_and_a_missing_nic_are_said(tmp_path):
    host = NicHost(tmp_path, most=(4, 4, 0, 0), now=(1, 1, 0, 0))
    notes = host.apply(plan("6", "eth0 eth7")).notes
    assert {"eth0 has at most 4 queues, and not 6", "eth7 has no interface, so its queues are not set"} <= set(notes)
    assert host.now == [4, 4, 0, 0]


@pytest.mark.parametrize("error", [0, errno.ENOMEM])
def test_a_count_that_the_driver_does_not_keep_resets_the_link_only_once(tmp_path, error):
    class Stubborn(NicHost):
        def ethtool(self, interface, words):
            answer = super().ethtool(interface, [*words[:8], 4])
            if error and words[8] == 6:
                raise OSError(error, "Cannot allocate memory")
            return answer

    host = Stubborn(tmp_path)
    assert host.apply(plan("6")).failures
    assert ("Choose another count" in life_cycle.apply(host).failures[0], host.resets) == (True, 1)
    assert host.apply(plan("4")).failures == []


def test_a_count_that_the_kernel_refuses_is_tried_again_since_the_link_was_not_reset(tmp_path):
    class WithFlowRule(NicHost):
        has_rule = True

        def ethtool(self, interface, words):
            if self.has_rule and words[0] == 0x3D:
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().ethtool(interface, words)

    host = WithFlowRule(tmp_path)
    assert "show no rule for a queue that would go" in host.apply(plan("6")).failures[0]
    host.has_rule = False
    assert (life_cycle.apply(host).failures, host.now, host.resets) == ([], [0, 0, 1, 6], 1)


def test_a_driver_without_channels_fails_the_run(tmp_path):
    host = NicHost(tmp_path)
    host.refusal = errno.EOPNOTSUPP
    assert "eth0 has no count of queues" in host.apply(plan("2")).failures[0]


@pytest.mark.parametrize("value", ["0", "-1", "2.5", "all", "100000"])
def test_a_bad_count_is_refused(value):
    assert "housekeeping, a count" in refusal(MACHINE, nic="eth0", nic_queues=value)


def test_queues_without_a_nic_are_refused():
    assert "Name the NICs in nic" in refusal(MACHINE, nic_queues="2")
