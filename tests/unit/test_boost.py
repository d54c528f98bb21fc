"""Boost, against the switches of amd-pstate as cpufreq.c has them in Linux 6.12 and 7.3."""

import errno
import os

import pytest

from fake_host import FakeHost
from machines import M32, plan_for
from tuned_epyc.bridge import hooks
from tuned_epyc.host.boost import MACHINE
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.reconciler import life_cycle
from tuned_host import activate, install, reboot, verdict

POLICIES = [f"{CPU_FOLDER}/cpufreq/policy{number}/boost" for number in range(3)]
ON, OFF, DEFAULT = (plan_for(M32, "eda", boost=value) for value in ("on", "off", "default"))


def fail(number):
    raise OSError(number, os.strerror(number))


class Pstate(FakeHost):
    def __init__(self, root, release):
        super().__init__(root)
        self.release, self.firmware_allows, self.unreadable, self.tried = release, True, {}, []
        self.put("/proc/sys/kernel/osrelease", release + ".0-1-amd64")
        self.switch("1 111")

    def switch(self, values):
        """The machine's switch, and then each policy's."""
        for path, value in zip([MACHINE, *POLICIES], values.replace(" ", "")):
            self.put(path, value)

    def switches(self):
        return self.read(MACHINE) + " " + "".join(map(self.read, POLICIES))

    def read_bytes(self, path):
        return fail(self.unreadable[path]) if path in self.unreadable else super().read_bytes(path)

    def write(self, path, value):
        self.tried += [path] if path.endswith("/boost") else []
        is_old = self.release == "6.12"
        if path == MACHINE and not (is_old and value == self.read(path)):
            if not self.firmware_allows:
                fail(errno.EINVAL)
            self.switch(value * 4)
        elif path in POLICIES and self.read(MACHINE) == "0":
            fail(errno.EINVAL)
        elif path in POLICIES and not self.firmware_allows:
            fail(errno.EOPNOTSUPP if is_old else errno.EINVAL)
        super().write(path, value)


@pytest.fixture(params=["6.12", "7.3"])
def host(request, tmp_path, monkeypatch):
    made = Pstate(tmp_path, request.param)
    monkeypatch.setattr(hooks, "Host", lambda: made)
    return made


def boot(host, profile, settings=None):
    activate(install(host), profile, settings)
    reboot(host)


@pytest.mark.parametrize("switches", ["1 000", "0 000"])
def test_apply_says_at_each_run_that_the_firmware_has_boost_off_and_asks_once(host, switches):
    host.firmware_allows = False
    host.switch(switches)
    for _ in range(2):
        outcome = host.apply(ON)
        assert outcome.failures == []
        assert sum("off in the firmware" in note for note in outcome.notes) == 1
    assert len(host.tried) == len(set(host.tried))
    assert (host.apply(DEFAULT).failures, host.has_journal(), host.switches()) == ([], False, switches)


@pytest.mark.parametrize("profile", ["epyc-hpc", "epyc-eda"])
@pytest.mark.parametrize("switches", ["1 000", "0 000"])
def test_boost_that_is_off_in_the_firmware_neither_passes_nor_fails_verify(host, profile, switches):
    host.firmware_allows = False
    host.switch(switches)
    boot(host, profile)
    status, checks = verdict(host)
    assert (status, checks["cpu.boost"].status, checks["firmware.boost"].status) == (0, "unavailable", "advice")
    assert "off in the firmware" in checks["cpu.boost"].actual


def test_boost_off_is_met_by_the_firmware_with_no_write(host):
    host.firmware_allows = False
    host.switch("1 000")
    boot(host, "epyc-lowlatency", "boost = off")
    status, checks = verdict(host)
    assert (status, checks["cpu.boost"].status, checks["firmware.boost"].status) == (0, "passed", "passed")
    assert host.tried == []


@pytest.mark.parametrize("before", ["1 101", "1 000", "0 000"])
def test_what_an_administrator_turned_off_is_turned_on_and_put_back(host, before):
    host.switch(before)
    outcome = host.apply(ON)
    assert (outcome.failures, host.switches()) == ([], "1 111")
    assert not any("firmware" in note for note in outcome.notes)
    assert (host.apply(ON).changes, host.apply(DEFAULT).failures, host.switches()) == ([], [], before)


def test_one_policy_that_is_off_fails_verify_until_apply(host):
    boot(host, "epyc-hpc")
    host.switch("1 101")
    status, checks = verdict(host)
    assert (status, checks["cpu.boost"].actual) == (1, POLICIES[1] + ": 0")
    assert checks["firmware.boost"].actual == "boost is on in 2 of 3 cpufreq policies"
    life_cycle.apply(host)
    assert verdict(host)[1]["cpu.boost"].status == "passed"


def test_a_later_choice_of_the_administrator_is_the_one_put_back(host):
    for switches in ("1 101", "0 000"):
        host.switch(switches)
        assert (host.apply(ON).failures, host.switches()) == ([], "1 111")
    assert (host.apply(DEFAULT).failures, host.switches()) == ([], "0 000")


def test_from_on_to_off(host):
    host.switch("1 101")
    assert (host.apply(ON).failures, host.apply(OFF).failures, host.switches()) == ([], [], "0 000")


def test_a_policy_that_goes_offline_fails_no_run_and_is_put_back_later(host):
    host.switch("1 101")
    host.apply(ON)
    host.unreadable = dict.fromkeys(POLICIES[1:], errno.EBUSY)
    assert host.apply(ON).failures == []
    host.unreadable = {}
    assert (host.apply(DEFAULT).failures, host.switches()) == ([], "1 101")


def test_a_policy_that_cannot_be_read_does_not_pass(host):
    boot(host, "epyc-hpc")
    host.unreadable = {POLICIES[1]: errno.EIO}
    checks = verdict(host)[1]
    assert (checks["unit.boost"].status, checks["firmware.boost"].status) == ("failed", "unavailable")


@pytest.mark.parametrize(
    "release, driver, believed",
    [
        ("6.8", "acpi-cpufreq", False),
        ("6.8", "amd-pstate", False),
        ("5.14", "acpi-cpufreq", False),
        ("5.14", "amd-pstate-epp", True),
        ("6.10", "acpi-cpufreq", True),
    ],
)
def test_policies_that_read_0_while_they_boost_are_left_alone(tmp_path, release, driver, believed):
    host = Pstate(tmp_path, release)
    host.put(CPU_FOLDER + "/cpufreq/policy0/scaling_driver", driver)
    host.switch("1 000")
    host.apply(ON)
    assert host.tried == (POLICIES if believed else [])
    host.apply(OFF)
    assert host.read(MACHINE) == "0"
