"""boost_limit and power_limit, against a stand-in driver. They have not met hardware."""

import pytest

import fake_hsmp
import tuned_host
from fake_host import FakeHost
from machines import GUEST, M32, plan_for
from planner import refusal, warned
from tuned_epyc import process
from tuned_epyc.bridge import hooks
from tuned_epyc.host import hsmp
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.planning import settings, stored
from tuned_epyc.reconciler import life_cycle

# The second socket's ids start after a gap, as on Turin.
IDS = [cpu if cpu < 8 else cpu + 120 for cpu in range(16)]
FASTEST = [3900] * 16


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    return fake_hsmp.install(tmp_path_factory.mktemp("hsmp"), monkeypatch)


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = tuned_host.install(FakeHost(tmp_path, GUEST))
    monkeypatch.setattr(hooks, "Host", lambda: found)
    found.put(hsmp.DEVICE, "")
    found.put("/proc/cpuinfo", "".join(f"processor\t: {c}\napicid\t\t: {id_}\n\n" for c, id_ in enumerate(IDS)))
    for cpu in range(16):
        found.put(f"{CPU_FOLDER}/cpu{cpu}/topology/physical_package_id", str(cpu // 8))
    return found


def clocks(driver):
    return [driver.boost[apic_id] for apic_id in IDS]


def by_set(housekeeping, isolated):
    """CPUs 0-3 and 8-11 are for housekeeping."""
    return ([housekeeping] * 4 + [isolated] * 4) * 2


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("3000", by_set(3000, 3000)),
        ("3000 MHz", by_set(3000, 3000)),
        ("housekeeping:2000", by_set(2000, 3900)),
        ("Isolated = 3700MHz; housekeeping: 2000", by_set(2000, 3700)),
        ("off", FASTEST),
    ],
)
def test_each_set_gets_its_boost_limit_and_leaving_restores_it(host, driver, value, expected):
    plan = plan_for(GUEST, boost_limit=value)
    assert stored.from_json(stored.to_json(plan)) == plan
    assert host.apply(plan).failures == []
    assert clocks(driver) == expected
    assert host.apply(plan).changes == []
    host.apply()
    assert (clocks(driver), host.has_journal()) == (FASTEST, False)


def test_a_core_in_both_sets_gets_the_workloads_limit(host, driver):
    plan = plan_for(GUEST, isolated_cores="3-15", boost_limit="housekeeping:2000, isolated:3700")
    assert host.apply(plan).failures == []
    assert clocks(driver) == [2000] * 2 + [3700] * 14


@pytest.mark.parametrize(("value", "expected"), [("280", 280000), ("280 W", 280000), ("MAX", 400000)])
def test_each_socket_gets_the_power_limit_and_then_its_own_original(host, driver, value, expected):
    assert host.apply(plan_for(GUEST, "hpc", power_limit=value)).failures == []
    assert list(driver.power) == [expected] * 2
    host.apply(plan_for(GUEST, "hpc"))
    assert list(driver.power) == [400000, 360000]


def test_a_limit_that_someone_else_has_set_since_stays(host, driver):
    host.apply(plan_for(GUEST, power_limit=280))
    driver.power[1] = 200000
    host.apply()
    assert list(driver.power) == [400000, 200000]


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ({"boost_limit": 1000}, "reads back as 1500 MHz, and not as 1000 MHz"),
        ({"power_limit": 50}, "reads back as 100 W, and not as 50 W"),
        ({"power_limit": 500}, "over the 400 W that socket 0 allows. Write power_limit = max"),
    ],
)
def test_a_limit_that_the_processor_cannot_take_fails_and_is_undone(host, driver, chosen, words):
    (failure,) = host.apply(plan_for(GUEST, **chosen)).failures
    assert words in failure
    host.apply()
    assert (clocks(driver), list(driver.power)) == (FASTEST, [400000, 360000])


def test_a_power_limit_over_the_maximum_is_refused_by_its_line(host, driver):
    tuned_host.activate(host, "epyc-hpc", "idle = poll\npower_limit = 500")
    assert "epyc-hpc-variables.conf, line 2: power_limit = 500" in tuned_host.verdict(host)[1]["unit.limits"].actual


def test_verify_reads_both_limits_and_writes_nothing(host, driver):
    tuned_host.activate(host, "epyc-hpc", "boost_limit = 3000\npower_limit = 280")
    driver.writers.clear()
    checks = tuned_host.verdict(host)[1]
    assert [checks[name].status for name in ("cpu.boost_limit", "cpu.power_limit")] == ["passed"] * 2
    assert "firmware.power_limit" not in checks
    driver.boost[130], driver.power[0] = 3900, 400000
    checks = tuned_host.verdict(host)[1]
    assert (checks["cpu.boost_limit"].status, checks["cpu.power_limit"].status) == ("failed", "failed")
    assert checks["cpu.boost_limit"].actual == "the boost limit of APIC id 130: 3900 MHz"
    assert driver.writers == []


def test_without_the_driver_only_the_limits_are_refused(host):
    host.remove(hsmp.DEVICE)
    assert not warned(tuned_host.activate(host, "epyc-lowlatency", ""), "hsmp")
    said = tuned_host.activate(host, "epyc-lowlatency", "power_limit = max")
    words = ("lowlatency-variables.conf, line 1: power_limit cannot be set", "no /dev/hsmp", "power_limit = default")
    assert warned(said, *words) and warned(life_cycle.apply(host).failures, *words)
    checks = tuned_host.verdict(host)[1]
    assert (checks["unit.limits"].status, checks["workqueue.unbound"].status) == ("failed", "passed")


def install_module(host, error=""):
    """As after a boot: the driver is installed, and nothing has loaded it. Returns the list of what gets loaded."""
    loaded = []

    def modprobe(*words):
        if "--dry-run" in words:
            return process.Result(0, "", "")
        loaded.extend(words)
        if not error:
            host.put(hsmp.DEVICE, "")
        return process.Result(int(bool(error)), "", error)

    host.remove(hsmp.DEVICE)
    host.tools["/sbin/modprobe"] = modprobe
    return loaded


def test_the_unit_loads_the_driver_for_a_limit_and_nothing_else_does(host, driver):
    loaded = install_module(host)
    tuned_host.activate(host, "epyc-lowlatency", "")
    active = tuned_host.load(host, "epyc-lowlatency", "boost_limit = 3000")
    assert not warned(tuned_host.start_plugin(active.options("epyc")["plan"]), "hsmp")
    life_cycle.dry_run(host)
    assert (tuned_host.verdict(host)[1]["unit.limits"].status, loaded) == ("failed", [])
    assert life_cycle.apply(host).failures == life_cycle.apply(host).failures == []
    assert (loaded, clocks(driver)) == (["amd_hsmp"], [3000] * 16)


def test_a_driver_that_does_not_load_is_reported_with_the_reason(host):
    install_module(host, "could not insert 'amd_hsmp': No such device")
    failures = host.apply(plan_for(GUEST, power_limit="max")).failures
    assert warned(failures, "load the HSMP driver", "No such device") and warned(failures, "HSMP on in the firmware")


def test_the_originals_outlast_an_unloaded_driver(host, driver):
    host.apply(plan_for(GUEST, boost_limit=3000))
    host.remove(hsmp.DEVICE)
    assert warned(host.apply().failures, "no /dev/hsmp")
    host.put(hsmp.DEVICE, "")
    assert (host.apply().failures, clocks(driver)) == ([], FASTEST)


@pytest.mark.parametrize("value", ["3.7", "3700000", "isolated", "3000 2000", "hot:3000", "3000, isolated:3700", ","])
def test_a_boost_limit_in_another_form_is_refused(value):
    assert "such as 3700" in refusal(M32, boost_limit=value)


def test_neither_limit_is_set_by_default_and_a_set_needs_isolation():
    for profile in ("epyc-lowlatency", "epyc-hpc", "epyc-kvm-host", "epyc-eda"):
        texts = settings.to_text(settings.build(profile))
        assert (texts["boost_limit"], texts["power_limit"]) == ("default", "default")
    assert "Write boost_limit = 2000" in refusal(M32, "hpc", boost_limit="housekeeping:2000")
