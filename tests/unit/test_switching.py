"""From one plan to another with no reboot in between."""

import json
import os

import pytest

from fake_host import DEFAULT_IRQ, KERNEL, RCU, UNBOUND, WATCHDOG, busy_host
from machines import M32, plan_for
from tuned_epyc.bridge import hooks
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.reconciler import journal
from tuned_host import SITE_PROFILES, activate, install, reboot, verdict

SYSTEM_SLICE = "/sys/fs/cgroup/system.slice/cpuset.cpus"
NARROW, WIDE = "8-31", "16-31"


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = busy_host(tmp_path)
    monkeypatch.setattr(hooks, "Host", lambda: found)
    return found


def without_irqs(host):
    files, running = host.state()
    return {path: text for path, text in files.items() if not path.endswith("smp_affinity_list")}, running


@pytest.mark.parametrize("profile", ["lowlatency", "kvm-host"])
def test_when_housekeeping_grows_the_host_ends_as_a_fresh_start_would(host, tmp_path_factory, profile):
    fresh = busy_host(tmp_path_factory.mktemp("fresh"))
    for each in (host, fresh):
        each.add_task(70, "near_its_device", KERNEL, "4-11,20")
    before = host.state()
    host.apply(plan_for(M32, profile, isolated_cores=NARROW))
    for each in (host, fresh):
        assert each.apply(plan_for(M32, profile, isolated_cores=WIDE)).failures == []
    assert without_irqs(host) == without_irqs(fresh)
    assert (host.read(UNBOUND), host.mask_of(RCU), host.mask_of(70)) == ("0000ffff", "0-15", "4-11")
    assert host.apply(plan_for(M32, profile, isolated_cores=WIDE)).changes == []
    host.apply()
    assert host.state() == before


@pytest.mark.parametrize("default_mask", ["ffffffff", "000000ff"], ids=["before a reboot", "booted with irqaffinity"])
def test_when_housekeeping_grows_the_irqs_that_we_placed_spread_over_it(host, default_mask):
    host.put(DEFAULT_IRQ, default_mask)
    numbers = [30, 31, *range(100, 113)]
    for number in numbers[2:]:
        host.add_irq(number, f"queue{number}")
    host.add_irq(20, "placed by the administrator", "1")
    host.apply(plan_for(M32, isolated_cores=NARROW))
    host.apply(plan_for(M32, isolated_cores=WIDE))
    assert sorted(min(host.irq_cpus(number)) for number in [20, *numbers]) == list(range(16))
    assert host.irq_cpus(20) == {1}


def test_what_someone_else_narrowed_does_not_grow(host):
    host.apply(plan_for(M32, isolated_cores=NARROW))
    for path, value in {UNBOUND: "00000003", DEFAULT_IRQ: "00000003", WATCHDOG: "0-1"}.items():
        host.put(path, value)
    host.add_task(RCU, "rcu_preempt", KERNEL, "1")
    host.apply(plan_for(M32, isolated_cores=WIDE))
    assert {UNBOUND, DEFAULT_IRQ, WATCHDOG, f"task {RCU}"} & set(host.changes) == set()


def test_nothing_grows_onto_cpus_that_the_running_kernel_still_isolates(host):
    host.put(CPU_FOLDER + "/nohz_full", NARROW)
    host.apply(plan_for(M32, isolated_cores=NARROW))
    assert host.apply(plan_for(M32, isolated_cores=WIDE)).failures == []
    assert {UNBOUND, DEFAULT_IRQ, WATCHDOG, f"task {RCU}", "/proc/irq/30/smp_affinity_list"} & set(
        host.changes
    ) == set()


def test_from_lowlatency_kvm_host_sets_no_cpuset_until_the_reboot(host):
    activate(install(host), "epyc-lowlatency")
    reboot(host)
    assert "Reboot" in activate(host, "epyc-kvm-host")[-1]
    assert host.read(SYSTEM_SLICE) == "0-31"
    assert "reboot" in verdict(host)[1]["services.confined"].actual
    reboot(host)
    assert host.read(SYSTEM_SLICE) == "0-7"


def test_an_affinity_that_the_administrator_boots_with_does_not_keep_the_cpusets_off(host):
    child = "[main]\ninclude=epyc-kvm-host\n[bootloader]\ncmdline_site=systemd.cpu_affinity=0-7"
    install(host).put(f"{SITE_PROFILES}/site/tuned.conf", child)
    host.put("/proc/cmdline", "systemd.cpu_affinity=0-7")
    activate(host, "site")
    assert host.read(SYSTEM_SLICE) == "0-7"


def test_cpusets_that_an_earlier_release_set_after_lowlatency_stay(host):
    activate(install(host), "epyc-lowlatency")
    reboot(host)
    arguments = host.read("/proc/cmdline")
    host.put("/proc/cmdline", "ro")
    host.apply(plan_for(M32, "kvm-host"))
    host.put("/proc/cmdline", arguments)
    host.put("/etc/tuned/bootcmdline", 'TUNED_BOOT_CMDLINE="iommu=pt"')
    host.apply(plan_for(M32, "kvm-host"))
    assert host.read(SYSTEM_SLICE) == "0-7"


def test_units_that_version_1_3_masked_at_boot_come_back_as_the_boot_would_have_left_them(host):
    wanted_by = {"cups.service": "printer.target", "cups.socket": "sockets.target"}
    host.systemd.add("printer.target", active=False)
    host.systemd.add("sockets.target")
    for name, target in wanted_by.items():
        host.systemd.units[name].update(WantedBy=target, ActiveState="inactive")
        host.systemd("mask", name)
    entry = {"original": "unmasked unstarted", "written": "masked stopped"}
    entries = [{"knob": ["unit", name, "cups.service"], **entry} for name in wanted_by]
    host.put(journal.PATH, json.dumps({"schema_version": 1, "entries": entries, "fixed": []}))
    assert "cups" not in str(host.apply(plan_for(M32)).changes)
    assert host.apply().failures == []
    assert host.systemd.running() & set(wanted_by) == {"cups.socket"}
    assert os.listdir(host.path("/run/systemd/system")) == []
