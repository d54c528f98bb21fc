"""Verify judges what really runs: the kernel's own arguments, their effect, and only what it has seen."""

import builtins
import functools

import pytest

from fake_host import TIMER_LIST, FakeHost
from machines import M32, machine
from tuned_epyc import cmdline
from tuned_epyc.bridge import published
from tuned_epyc.host import apic, ppd
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.machine.model import Device
from tuned_epyc.process import Result
from tuned_epyc.verify import arguments, output, run
from tuned_epyc.verify.firmware import advice
from tuned_epyc.verify.firmware.rule import Unseen
from tuned_host import CLOCK, SITE_PROFILES, THP, activate, boot, load, verdict

LOWLATENCY = "epyc-lowlatency"
CLOCKS = CLOCK.replace("current", "available")
NIC = "0000:41:00.0"
RPS = "/sys/class/net/eth0/queues/rx-0/rps_cpus"
PPD = "tuned-ppd.service"


@pytest.fixture
def booted(tmp_path, monkeypatch):
    return functools.partial(boot, tmp_path, monkeypatch)


def check(host, check_id):
    return verdict(host)[1][check_id]


def add_child(host, lines, parent=LOWLATENCY):
    host.put(f"{SITE_PROFILES}/site/tuned.conf", f"[main]\ninclude={parent}\n{lines}")
    activate(host, "site")


def faults(host, planned, line):
    return arguments.faults(published.read_plan(host)._replace(boot_args=tuple(planned.split())), cmdline.split(line))


@pytest.mark.parametrize(
    ("line", "words", "for_kernel"),
    [
        ("ro\tquiet \n", ["ro", "quiet"], 2),
        ('a="b -- c" "d=e f" g', ["a=b -- c", "d=e f", "g"], 3),
        ("a='b c'", ["a='b", "c'"], 2),
        ('a="b c=1 d', ["a=b c=1 d"], 1),
        ("a -- b -- c", ["a", "--", "b", "--", "c"], 1),
        ("a --b --=c", ["a", "--b", "--=c"], 3),
    ],
)
def test_a_command_line_is_split_as_the_kernel_splits_it(tmp_path, line, words, for_kernel):
    host = FakeHost(tmp_path)
    host.put("/proc/cmdline", line)
    assert (host.command_line(), cmdline.for_kernel(words)) == (words, words[:for_kernel])


@pytest.mark.parametrize(
    ("planned", "line", "fault"),
    [
        ("skew_tick=1", 'a="b skew_tick=1 c"', "skew_tick=1 is missing"),
        ("skew_tick=1", "ro -- skew_tick=1", "skew_tick=1 comes after --, so the kernel leaves it to init"),
        ("", "-- systemd.cpu-affinity=3", "systemd.cpu-affinity=3 is not in the plan"),
        ("nohz_full=8", "nohz=off nohz_full=8", "nohz=off undoes nohz_full=8"),
        ("nohz_full=8", "nohz=on nohz_full=8 nohz=N", "nohz=N undoes nohz_full=8"),
        ("nohz_full=8 tsc=nowatchdog", "notsc nohz_full=8 tsc=nowatchdog", "notsc undoes nohz_full=8"),
        ("tsc=nowatchdog", "tsc=unstable tsc=nowatchdog", "tsc=unstable undoes tsc=nowatchdog"),
        ("iommu=pt", "iommu=pt iommu.passthrough=0", "iommu.passthrough=0 undoes iommu=pt"),
        ("iommu=pt", "iommu=pt iommu=force,nopt", "iommu=force,nopt undoes iommu=pt"),
        ("nmi_watchdog=0", "nmi_watchdog=0 nmi-watchdog=1", "nmi-watchdog=1 undoes nmi_watchdog=0"),
        ("pcie_aspm.policy=x", "pcie_aspm=off pcie_aspm.policy=x", "pcie_aspm=off undoes pcie_aspm.policy=x"),
        ("kvm_amd.sev=1", "kvm-amd.npt=0 kvm_amd.sev=1", "kvm-amd.npt=0 undoes kvm_amd.sev=1"),
        ("kvm_amd.sev=1", "kvm_amd.sev=1 kvm-amd.sev=N", "kvm-amd.sev=N overrides kvm_amd.sev=1"),
        (
            "default_hugepagesz=1G",
            "default_hugepagesz=2M default_hugepagesz=1G",
            "default_hugepagesz=2M overrides default_hugepagesz=1G",
        ),
    ],
)
def test_an_argument_that_has_no_effect_is_a_fault(booted, planned, line, fault):
    assert faults(booted("epyc-eda"), planned, line) == [fault]


def test_arguments_that_leave_ours_in_force_are_no_fault(booted):
    host = booted("epyc-eda")
    harmless = [
        ("skew_tick=1", "skew-tick=1"),
        ("skew_tick=1", "skew_tick=1 -- skew_tick=0 isolcpus=3"),
        ("systemd.cpu_affinity=0", "-- systemd.cpu_affinity=0"),
        ("audit=0 -- single", "audit=0 -- single"),
        ("nohz_full=8", "nohz=off nohz_full=8 nohz=on highres=off -- nohz=off"),
        ("iommu=pt", "nohz=off notsc pcie_aspm=off iommu.passthrough=0 iommu=pt iommu=noforce amd_iommu=off"),
        ("tsc=nowatchdog", "tsc=nowatchdog tsc=reliable tsc=watchdog"),
        ("nmi_watchdog=0", "nmi_watchdog=1 nmi_watchdog=0 nmi_watchdog=panic"),
        ("idle=poll", "idle=poll idle=nomwait"),
        ("kvm_amd.sev=1", "kvm_amd.sev=1 kvm-amd.sev=Y"),
        ("default_hugepagesz=1G", "default_hugepagesz=1GB default_hugepagesz=1G default_hugepagesz=2M"),
        ("pcie_aspm.policy=x pcie_aspm=off", "pcie_aspm.policy=x pcie_aspm=off"),
    ]
    assert [(line, faults(host, planned, line)) for planned, line in harmless if faults(host, planned, line)] == []


def test_no_check_takes_an_argument_of_init_for_the_kernels(booted):
    host = booted()
    host.put("/proc/cmdline", host.read("/proc/cmdline").replace("quiet", "-- transparent_hugepage=always"))
    host.put(CPU_FOLDER + "/nohz_full", "")
    host.put(THP, "[always] never")
    assert check(host, "kernel.rcu_nocbs").actual == "RCU offloaded: no CPU"
    assert "boot argument" not in check(host, "memory.thp").fix


@pytest.mark.parametrize(
    ("line", "rule_id", "actual"),
    [
        ("-- idle=poll", "firmware.c_states", "the firmware offers no C-state below C1"),
        ("-- mem_encrypt=on", "firmware.memory_encryption", "TSME is off, and SME is not asked for"),
        ("-- amd_iommu=off", "firmware.iommu", "the IOMMU is on"),
        ("amd_iommu=off", "firmware.iommu", "amd_iommu=off turns the IOMMU off"),
    ],
)
def test_firmware_advice_goes_by_the_kernels_own_arguments(booted, monkeypatch, line, rule_id, actual):
    host = booted()
    host.put("/proc/cmdline", line)
    host.put(CPU_FOLDER + "/cpuidle/current_driver", "acpi_idle")
    host.put("/sys/bus/pci/drivers/ccp/0000:02:00.1/tsme_status", "0")
    host.put("/sys/firmware/acpi/tables/IVRS", "")
    monkeypatch.setattr(apic, "highest", lambda _: 31)
    rules = advice.rules(host, published.read_plan(host))
    assert [rule.look().actual for rule in rules if rule.id == rule_id] == [actual]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (".nohz_mode      : 2", "passed"),  # Linux 6.1.
        (".nohz_mode      : 1", "passed"),  # The same, with highres=off.
        (".nohz_mode      : 0", "failed"),
        (".nohz           : 1", "passed"),  # Linux 6.12.
        (".nohz           : 0", "failed"),
        (".hres_active    : 1", "unavailable"),
    ],
)
def test_cpus_are_tickless_only_if_the_kernel_can_stop_the_tick(booted, line, status):
    host = booted()
    host.put(TIMER_LIST, f"cpu: 0\n #0: <0>, tick_nohz_handler, S:01\n  {line}\njiffies: 7\n\ncpu: 1\n  .nohz : 1")
    assert check(host, "kernel.nohz_full").status == status


def test_without_root_the_tick_is_unavailable(booted, monkeypatch):
    host, real_open = booted(), open

    def refusing(path, *others, **options):
        if str(path).endswith(TIMER_LIST):
            raise PermissionError(path)
        return real_open(path, *others, **options)

    monkeypatch.setattr(builtins, "open", refusing)
    found = check(host, "kernel.nohz_full")
    assert (found.status, "root" in found.actual) == ("unavailable", True)


@pytest.mark.parametrize(
    ("clocks", "status"), [("hpet acpi_pm", "failed"), ("tsc hpet", "passed"), ("kvm-clock acpi_pm", "passed")]
)
def test_an_unstable_tsc_keeps_the_tick_running(booted, clocks, status):
    host = booted()
    host.put(CLOCKS, clocks)
    assert check(host, "kernel.nohz_full").status == status


@pytest.mark.parametrize(
    ("pid", "name", "cgroup", "status"),
    [
        (1, "systemd", "/init.scope", "failed"),
        (500, "systemd-journal", "/system.slice/systemd-journald.service", "failed"),
        (500, "systemd-udevd", "/system.slice/systemd-udevd.service/udev", "failed"),
        (500, "sshd", "/system.slice/ssh.service", "failed"),
        (500, "feed", "/system.slice/feed.service", "passed"),
        (500, "feed", "/system.slice/cron.service", "passed"),
        (500, "systemd-journal", "/system.slice/docker-1f.scope/system.slice/systemd-journald.service", "passed"),
    ],
)
def test_the_systems_own_daemons_are_no_workload(booted, pid, name, cgroup, status):
    host = booted()
    host.add_task(pid, name, mask="12-13", cgroup=cgroup)
    found = check(host, "tasks.strays")
    assert found.status == status
    if status == "failed":
        assert found.actual == f"{name} (pid {pid}) in {cgroup} is pinned to isolated CPUs 12-13"
        assert "taskset -apc 0-7" in found.fix


@pytest.mark.parametrize("unit", ["system.slice", "user.slice", "init.scope"])
def test_a_whole_slice_on_isolated_cpus_fails_even_while_a_reboot_is_pending(booted, unit):
    host = booted("epyc-eda")
    activate(host, LOWLATENCY)
    host.put(f"/sys/fs/cgroup/{unit}/cpuset.cpus", "8-31")
    found = check(host, "tasks.strays")
    assert (found.status, found.actual) == ("failed", f"all of {unit} is confined to isolated CPUs 8-31")
    assert "AllowedCPUs=0-7" in found.fix


def with_nics(booted, names):
    devices = (Device(NIC, "network", ("eth0",), M32.online), Device("0000:42:00.0", "network", ("eth1",), M32.online))
    return booted(settings=f"nic = {names}", topology=M32._replace(devices=devices))


def test_a_legacy_interrupt_of_a_nic_is_found(booted):
    host = with_nics(booted, "eth0")
    host.add_irq(11, "ehci_hcd,eth0", "2")
    host.put(f"/sys/bus/pci/devices/{NIC}/irq", "11")
    assert check(host, "irq.nic").details == ("eth0, on node 0, has 1 IRQ on CPUs 2",)
    host.add_irq(30, "eth0-rx-0", "3", device=NIC)
    assert check(host, "irq.nic").details == ("eth0, on node 0, has 1 IRQ on CPUs 3",), "MSI-X replaces the line"


@pytest.mark.parametrize("line", ["0", "11"])
def test_a_nic_without_an_irq_is_unavailable_even_beside_a_good_nic(booted, line):
    host = with_nics(booted, "eth0 eth1")
    host.add_irq(0, "timer", "0")
    host.add_irq(30, "eth1-rx-0", "3", device="0000:42:00.0")
    host.put(f"/sys/bus/pci/devices/{NIC}/irq", line)
    found = check(host, "irq.nic")
    assert (found.status, found.actual.startswith("eth0 has no IRQ")) == ("unavailable", True)


@pytest.mark.parametrize(
    ("profile", "pattern", "ids"),
    [
        (LOWLATENCY, "/sys/kernel/irq/*/actions", "irq.affinity irq.effective irq.managed"),
        (LOWLATENCY, "/proc/irq/*/effective_affinity_list", "irq.effective irq.managed"),
        (LOWLATENCY, "/proc/61/task/61/stat", "kthread.priority"),
        ("epyc-kvm-host", "/proc/5[01]/task/*/stat", "kthread.affinity"),
        ("epyc-hpc", CPU_FOLDER + "/isolated", "kernel.domains"),
    ],
)
def test_a_check_that_found_nothing_to_look_at_is_unavailable(booted, profile, pattern, ids):
    host = booted(profile)
    assert {check(host, check_id).status for check_id in ids.split()} == {"passed"}
    for path in host.glob(pattern):
        host.remove(path)
    assert {check(host, check_id).status for check_id in ids.split()} == {"unavailable"}
    assert len(output.to_text(run.verify(host), False, False).splitlines()) <= 24


def test_an_irq_on_an_isolated_cpu_whose_counts_are_hidden_is_unavailable(booted):
    host = booted()
    host.add_irq(77, "eth3", "0", effective="12")
    assert check(host, "irq.effective").status == "unavailable"


def test_without_counters_or_a_governor_to_expect_nothing_passes(booted):
    host = booted("epyc-hpc")
    host.put("/proc/vmstat", "nr_free_pages 7")
    add_child(host, "[cpu]\ngovernor=", "epyc-hpc")
    assert (check(host, "memory.pressure").status, check(host, "cpu.governor").status) == ("unavailable",) * 2


def test_one_socket_with_one_node_is_not_called_symmetric(booted):
    host = booted()
    rules = {rule.id: rule for rule in advice.rules(host, published.read_plan(host))}
    with pytest.raises(Unseen, match="nothing to be compared"):
        rules["firmware.symmetry"].look()


def test_a_host_with_no_service_to_trim_passes_and_says_so(booted):
    found = check(booted(topology=machine()), "services.trimmed")
    assert (found.status, found.actual) == ("passed", "no installed service needs trimming")


@pytest.mark.parametrize(
    ("path", "expected", "same", "different"),
    [
        (RPS, "${f:cpulist2hex:${f:epyc:housekeeping:${epyc_plan}}}", "00ff", "0ff0"),
        (RPS, "10", "00000000,00000010", "0000000a"),
        (RPS, "1,F", "01,0000000f", "0000001f"),
        ("/sys/devices/virtual/workqueue/cpumask", "00000001", "1", "10"),
        ("/sys/fs/cgroup/a/cpuset.cpus", "3,0,1,2", "0-3", "0-4"),
        ("/sys/module/a/parameters/b", "1", "Y", "N"),
        ("/sys/module/a/parameters/b", "off", "0", "1"),
        ("/sys/a", "0x10", "16", "10"),
        ("/sys/a", "10", "10", "010"),
        ("/sys/a", "16", "0x0010", "0x16"),
        ("/sys/a", "2", "2", "Y"),
        ("/proc/sys/net/core/flow_limit_cpu_bitmap", "f", "0000000f", "000000f0"),
        ("/proc/sys/net/ipv4/ip_local_reserved_ports", "50001,50000", "50000-50001", "50000"),
        ("/proc/sys/net/ipv4/tcp_rmem", '"4096  8192 16384"', "4096\t8192\t16384", "4096\t8192"),
        ("/proc/sys/kernel/printk", "3", "3\t4\t1\t7", "4\t3\t1\t7"),
    ],
)
def test_a_value_passes_in_the_form_that_the_kernel_prints(booted, path, expected, same, different):
    host = booted()
    sysctl = path[len("/proc/sys/") :].replace("/", ".") if path.startswith("/proc") else ""
    add_child(host, f"[sysctl]\n{sysctl}={expected}" if sysctl else f"[sysfs]\n{path}={expected}")
    check_id = f"sysctl.{sysctl}" if sysctl else "sysfs" + path[len("/sys") :].replace("/", ".")
    for value, status in ((same, "passed"), (different, "failed")):
        host.put(path, value)
        assert check(host, check_id).status == status


def test_a_pending_reboot_takes_a_few_lines_and_verbose_shows_all(booted):
    host = booted("epyc-eda")
    activate(host, LOWLATENCY)
    result = run.verify(host)
    text = output.to_text(result, False, False)
    assert len(text[text.index("\npending ") :].strip().splitlines()) <= 4
    assert all(each.id in text for each in result.checks if each.status == "pending")
    assert "Reboot." in text
    assert "skew_tick=1 is missing" in output.to_text(result, True, False)


@pytest.mark.parametrize(
    ("state", "warns"),
    [
        ({}, True),
        ({"ActiveState": "inactive", "UnitFileState": "disabled"}, False),
        ({"ActiveState": "inactive", "Job": "42"}, False),
        ({"LoadState": "masked"}, True),
        ({"LoadState": "masked", "ActiveState": "inactive"}, False),
        ({"LoadState": "not-found", "ActiveState": "inactive"}, False),
    ],
)
def test_tuned_ppd_is_advice_until_it_is_stopped(booted, state, warns):
    host = booted()
    host.systemd.add(PPD, **state)
    status, checks = verdict(host)
    assert (status, "services.ppd" in checks, bool(ppd.warning(host))) == (0, warns, warns)
    if warns:
        assert checks["services.ppd"].status == "advice"
        assert "systemctl stop tuned-ppd" in checks["services.ppd"].fix
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    load(host, "other")
    assert ("stop tuned-ppd" in check(host, "profile.active").fix) == warns


def test_without_systemd_there_is_no_warning_about_tuned_ppd(tmp_path):
    host = FakeHost(tmp_path)
    host.run = lambda *_: Result(1, "", "Failed to connect to bus")
    assert ppd.warning(host) == []
