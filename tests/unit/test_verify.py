"""Verify against a fake tree, with its expectations from TuneD's real loader."""

import errno
import functools
import itertools
import os
import shutil

import pytest

from fake_host import DEFAULT_IRQ, KERNEL, UNBOUND
from machines import EPYC_7F32, M32, machine, without
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.machine.model import Device
from tuned_epyc.reconciler import life_cycle
from tuned_epyc.verify import waivers
from tuned_host import (
    CLOCK,
    GRUB,
    SITE_PROFILES,
    THP,
    activate,
    boot,
    hold_latency,
    load,
    reboot,
    roll_back_for_off,
    verdict,
    write_entry,
)

LOWLATENCY = "epyc-lowlatency"
TUNED_FILE = "/etc/tuned/bootcmdline"


@pytest.fixture
def booted(tmp_path, monkeypatch):
    return functools.partial(boot, tmp_path, monkeypatch)


def failure(host, check_id):
    """Asserts that this check alone fails the run, and returns the check."""
    status, checks = verdict(host)
    assert (status, [c.id for c in checks.values() if c.status == "failed"]) == (1, [check_id])
    assert checks[check_id].fix
    return checks[check_id]


def refuse_reads(host, prefix, number):
    """Makes every read of a path with this prefix fail with the errno."""
    read = host.read

    def refusing(path):
        if path.startswith(prefix):
            raise OSError(number, os.strerror(number), path)
        return read(path)

    host.read = refusing


@pytest.mark.parametrize("profile", [LOWLATENCY, "epyc-hpc", "epyc-kvm-host", "epyc-eda"])
def test_a_healthy_host_passes(booted, profile):
    assert verdict(booted(profile))[0] == 0


@pytest.mark.parametrize(
    ("names", "reason"), [("", "no active profile"), ("other", "not one of ours"), ("gone", "did not load")]
)
def test_without_a_profile_of_ours_it_never_passes(booted, names, reason):
    host = booted()
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    load(host, names)
    assert reason in failure(host, "profile.active").actual
    with pytest.raises(UserError, match="cannot be waived"):
        verdict(host, "profile.active")


def test_edited_settings_fail_then_wait_for_a_reboot_then_pass(booted):
    host = booted()
    load(host, LOWLATENCY, "housekeeping = 0-15")
    assert failure(host, "plan.settings").actual == "housekeeping is '0-15', and was 'auto'"
    activate(host, LOWLATENCY)
    assert verdict(host)[0] == 3
    reboot(host)
    assert verdict(host)[0] == 0


def test_a_restart_of_tuned_does_not_turn_a_fault_into_a_pending_reboot(booted):
    host = booted()
    reboot(host, host.read("/proc/cmdline").replace("quiet skew_tick=1", "console=ttyS0,115200n8skew_tick=1"))
    roll_back_for_off()
    activate(host, LOWLATENCY)
    assert failure(host, "boot.cmdline").actual == "skew_tick=1 is missing"


def test_the_same_arguments_after_a_boot_without_them_are_pending(booted):
    host = booted("epyc-hpc")
    roll_back_for_off()
    host.put("/proc/cmdline", "ro quiet")
    host.put("/proc/sys/kernel/random/boot_id", "later")
    activate(host, "epyc-hpc")
    assert verdict(host)[0] == 3


def test_arguments_left_from_an_earlier_profile_are_pending(booted):
    host = booted("epyc-hpc")
    activate(host, "epyc-eda")
    status, checks = verdict(host)
    assert (status, checks["boot.cmdline"].actual) == (
        3,
        "iommu=pt is not in the plan; tsc=nowatchdog is not in the plan",
    )


def test_a_change_of_smt_takes_two_boots_and_verify_says_so(booted):
    host = booted()
    host.machine = machine(threads=1)
    assert "CPUs 0-15 in 16 cores" in failure(host, "plan.topology").actual
    host.put(CPU_FOLDER + "/online", "0-15")
    host.put("/proc/sys/kernel/random/boot_id", "later")
    activate(host, LOWLATENCY)
    status, checks = verdict(host)
    assert status == 3
    assert (
        "from 32 CPUs in 1 NUMA nodes to 16 CPUs in 1 NUMA nodes, which takes two boots" in checks["boot.cmdline"].fix
    )


def test_without_grub_no_reboot_would_help_until_the_arguments_are_added_by_hand(booted):
    host = booted("epyc-eda")
    host.remove(GRUB)
    activate(host, "epyc-hpc")
    status, checks = verdict(host)
    assert (status, "plan --format cmdline" in checks["boot.entry"].fix) == (1, True)
    reboot(host, "iommu=pt tsc=nowatchdog")
    assert verdict(host)[0] == 0


def test_the_administrators_iommu_pt_breaks_snp(booted):
    host = booted("epyc-kvm-host", "sev = snp")
    write_entry(host, host.read("/etc/tuned/bootcmdline").split('"')[1], own="ro iommu=pt")
    check = failure(host, "boot.entry")
    assert "iommu=pt disables SEV-SNP" in check.actual
    assert "by hand" in check.fix


@pytest.mark.parametrize("later", ["skew_tick=0", "skew-tick=0"])
def test_an_argument_overrides_ours_only_if_it_comes_later(booted, later):
    host = booted()
    healthy, entry = host.read("/proc/cmdline"), host.read(GRUB)
    host.put("/proc/cmdline", f"{later} {healthy}")
    assert verdict(host)[0] == 0
    host.put("/proc/cmdline", f"{healthy} {later}")
    assert failure(host, "boot.cmdline").actual == f"{later} overrides skew_tick=1"
    host.put("/proc/cmdline", healthy)
    host.put(GRUB, entry.replace("$tuned_params", f"$tuned_params {later}"))
    assert failure(host, "boot.entry").actual == f"in {GRUB}, {later} overrides skew_tick=1"


def test_a_second_console_overrides_nothing(booted):
    host = booted(settings="boot_args_add = console=tty0")
    host.put("/proc/cmdline", host.read("/proc/cmdline") + " console=ttyS0")
    assert verdict(host)[0] == 0


def test_an_argument_that_tuned_left_in_the_boot_entry_fails(booted):
    host = booted()
    write_entry(host, host.read(TUNED_FILE).split('"')[1] + " audit=0")
    assert failure(host, "boot.entry").actual.endswith("audit=0 is not in the plan")


def test_no_reboot_is_pending_while_the_boot_entry_is_wrong(booted):
    host = booted("epyc-eda")
    activate(host, "epyc-hpc")
    write_entry(host, "")
    check = verdict(host)[1]["boot.cmdline"]
    assert (check.status, check.fix) == ("failed", "Mend boot.entry, then reboot.")


def test_without_root_the_boot_entry_never_passes_but_can_fail(booted):
    host = booted()
    refuse_reads(host, GRUB, errno.EACCES)
    assert verdict(host)[1]["boot.entry"].status == "unavailable"
    host.put(TUNED_FILE, host.read(TUNED_FILE).replace("skew_tick=1", ""))
    assert failure(host, "boot.entry").actual == f"in {TUNED_FILE}, skew_tick=1 is missing"


@pytest.mark.parametrize(("paths", "expected"), [([TUNED_FILE], "passed"), ([TUNED_FILE, GRUB], "unavailable")])
def test_without_root_verify_finishes_although_tuneds_own_file_is_closed(booted, paths, expected):
    host = booted()
    for path in paths:
        refuse_reads(host, path, errno.EACCES)
    status, checks = verdict(host)
    assert (status, checks["boot.entry"].status) == (0, expected)


def test_a_failure_outranks_a_pending_reboot(booted):
    host = booted("epyc-eda")
    activate(host, LOWLATENCY)
    host.put("/proc/sys/vm/swappiness", "60")
    assert failure(host, "sysctl.vm.swappiness").actual == "60"


def test_a_published_plan_that_the_same_settings_no_longer_give_fails(booted):
    host = booted("epyc-hpc")
    plan = published.read_plan(host)
    published.publish(host, plan._replace(boot_args=plan.boot_args[1:]))
    check = verdict(host)[1]["plan.settings"]
    cpus = "housekeeping CPUs 0-31"
    actual = f"the same settings now give {cpus} with {plan.boot_args[0]}, and gave {cpus}"
    assert (check.status, check.actual) == ("failed", actual)


@pytest.mark.parametrize("state", [{"ActiveState": "inactive"}, {"UnitFileState": "disabled"}])
def test_a_tuned_that_is_stopped_or_disabled_fails(booted, state):
    host = booted()
    host.systemd.add("tuned.service", **state)
    failure(host, "services.tuned")


def test_a_cpu_that_the_kernel_isolates_against_the_plan_fails(booted):
    host = booted("epyc-hpc")
    host.put(CPU_FOLDER + "/isolated", "7")
    assert failure(host, "kernel.domains").actual == "not load-balanced: 7"


def test_rcuo_threads_do_not_prove_that_their_cpus_are_offloaded(booted):
    host = booted()
    host.put("/proc/cmdline", host.read("/proc/cmdline").replace("rcu_nocbs=8-31", "rcu_nocbs=8-15"))
    host.put(CPU_FOLDER + "/nohz_full", "8-15")
    check = verdict(host)[1]["kernel.rcu_nocbs"]
    assert (check.status, check.actual) == ("failed", "RCU offloaded: 8-15")


def test_huge_pages_that_the_boot_did_not_reserve_fail(booted):
    host = booted(settings="hugepages = 4\nhugepage_size = 1G")
    path = "/sys/devices/system/node/node0/hugepages/hugepages-1048576kB/nr_hugepages"
    host.put(path, "3")
    assert failure(host, "memory.hugepages").actual == "3 on node 0"
    host.put(path, "4")
    assert verdict(host)[0] == 0


@pytest.mark.parametrize(
    ("pattern", "check_id"),
    [
        (CLOCK, "kernel.clocksource"),
        (THP, "memory.thp"),
        ("/proc/sys/vm/swappiness", "sysctl.vm.swappiness"),
        ("/sys/kernel/mm/ksm/run", "sysfs.kernel.mm.ksm.run"),
        ("/dev/cpu_dma_latency", "cpu.idle"),
        (CPU_FOLDER + "/cpu*/cpufreq/scaling_governor", "cpu.governor"),
    ],
)
def test_a_check_whose_file_is_missing_is_unavailable_and_not_passed(booted, pattern, check_id):
    host = booted()
    for path in host.glob(pattern):
        host.remove(path)
    assert verdict(host)[1][check_id].status == "unavailable"


def test_with_hidepid_the_checks_of_tasks_are_unavailable_and_not_passed(booted):
    host = booted()
    for folder in host.glob("/proc/[0-9]*"):
        shutil.rmtree(host.path(folder))
    host.add_task(500, "bash", mask="0-7")
    checks = verdict(host)[1]
    assert (checks["tasks.strays"].status, checks["kernel.rcu_nocbs"].status) == ("unavailable", "unavailable")


def test_a_kernel_without_no_hz_full_fails_whatever_the_command_line_says(booted):
    host = booted()
    host.remove(CPU_FOLDER + "/nohz_full")
    assert failure(host, "kernel.nohz_full").actual == "this kernel lacks CONFIG_NO_HZ_FULL"


@pytest.mark.parametrize(
    ("path", "text", "check_id", "actual"),
    [
        (CPU_FOLDER + "/cpu9/cpufreq/scaling_governor", "schedutil", "cpu.governor", "schedutil on CPUs 9"),
        (CPU_FOLDER + "/cpufreq/boost", "1", "cpu.boost", "boost: 1"),
        (CPU_FOLDER + "/cpu9/cpuidle/state1/disable", "1", "cpu.idle", "C1 is off on CPUs 9"),
        (CPU_FOLDER + "/isolated", "8-15", "kernel.domains", "8-15"),
        (CPU_FOLDER + "/nohz_full", "8-30", "kernel.nohz_full", "8-30"),
        ("/proc/1012/task/1012/stat", "", "kernel.rcu_nocbs", "8-11,13-31"),
        ("/sys/kernel/debug/sched/fair_server/cpu9/runtime", "5", "sched.fair_server", "cpu9/runtime: 5"),
        (CLOCK, "hpet", "kernel.clocksource", "hpet"),
        (THP, "[always] never", "memory.thp", "always"),
        ("/proc/sys/vm/swappiness", "60", "sysctl.vm.swappiness", "60"),
        ("/sys/kernel/mm/ksm/run", "1", "sysfs.kernel.mm.ksm.run", "run is 1"),
    ],
)
def test_a_fault_is_named_and_its_repair_is_seen(booted, path, text, check_id, actual):
    host = booted(settings="boost = off")
    healthy = host.read(path)
    host.put(path, text)
    assert failure(host, check_id).actual.endswith(actual)
    host.put(path, healthy)
    assert verdict(host)[0] == 0


def test_deep_idle_states_fail(booted):
    host = booted()
    hold_latency(host, 2000000000)
    assert failure(host, "cpu.idle").actual == "the limit is 2000000000 us"


def test_another_clock_in_a_guest_is_only_advice(booted):
    host = booted()
    host.put(CLOCK, "hpet")
    host.put(CPU_FOLDER + "/modalias", "cpu:type:x86,ven0002fam0017mod0031:feature:,0000,009F,00C0")
    status, checks = verdict(host)
    assert (status, checks["kernel.clocksource"].status) == (0, "advice")


def test_under_lockdown_the_fair_server_is_unavailable_and_not_passed(booted):
    host = booted()
    refuse_reads(host, "/sys/kernel/debug", errno.EPERM)
    check = verdict(host)[1]["sched.fair_server"]
    assert (check.status, "lockdown" in check.actual) == ("unavailable", True)
    assert life_cycle.apply(host).failures == []


@pytest.mark.parametrize("refusal", [errno.EIO, errno.EPERM])
def test_a_managed_irq_is_listed_and_passes(booted, refusal):
    host = booted()
    host.add_irq(33, "nvme0q6", "17")
    host.managed[33] = refusal
    life_cycle.apply(host)
    status, checks = verdict(host)
    assert (status, checks["irq.managed"].details[1]) == (0, "IRQ 33 (nvme0q6) on CPU 17: managed by the kernel")


def test_a_read_only_affinity_shows_a_managed_irq_before_the_unit_has_run(booted):
    host = booted()
    host.add_irq(33, "nvme0q6", "17")
    os.chmod(host.path("/proc/irq/33/smp_affinity_list"), 0o444)
    assert verdict(host)[0] == 0


def test_an_irq_fails_by_its_effective_cpu_only_while_it_fires_there(booted):
    host, counter = booted(topology=EPYC_7F32), itertools.count()
    host.add_irq(77, "eth3-rx-9", "0,8", effective="5", device="0000:c1:00.0")
    assert verdict(host)[0] == 0
    host.on_sleep = lambda: host.put("/sys/kernel/irq/77/per_cpu_count", f"0,0,0,0,0,{100 + next(counter)},0")
    assert failure(host, "irq.effective").actual.startswith("IRQ 77 (eth3-rx-9 0000:c1:00.0) on CPU 5 fired")
    fire = host.on_sleep
    host.on_sleep = lambda: (fire(), host.put("/proc/irq/77/effective_affinity_list", "8"))
    assert verdict(host)[0] == 0, "a move that was pending completes with the next interrupt"


def test_a_late_irq_fails_until_apply_has_placed_it(booted):
    host = booted()
    host.add_irq(30, "eth0-rx-0", "12")
    host.full = set(range(8))
    life_cycle.apply(host)
    assert failure(host, "irq.affinity").actual == "IRQ 30 (eth0-rx-0): 12"
    host.full = set()
    life_cycle.apply(host)
    assert verdict(host)[0] == 0


def test_an_overridden_irqbalance_ban_names_the_file(booted):
    host = booted()
    host.systemd.later_drop_in = ["/etc/default/irqbalance"]
    host.systemd("try-restart", "irqbalance.service")
    assert failure(host, "irq.irqbalance").actual.endswith("from /etc/default/irqbalance")


def test_a_nic_whose_irqs_are_on_another_node_is_advice(booted):
    topology = machine(nodes=2)
    topology = topology._replace(devices=(Device("0000:41:00.0", "network", ("eth0",), topology.nodes[1].cpus),))
    host = booted(settings="nic = eth0", topology=topology)
    host.add_irq(30, "eth0-rx-0", "2", device="0000:41:00.0")
    check = verdict(host)[1]["irq.nic"]
    assert (check.status, check.actual) == ("advice", "eth0, on node 1, has 1 IRQ on CPUs 2")


def test_a_task_that_spans_both_sets_is_a_stray_and_a_pinned_one_is_not(booted):
    host = booted()
    host.add_task(500, "B", mask="21", cpu=21)
    assert verdict(host)[0] == 0
    host.add_task(501, "A) S (x", mask="0-7", cgroup="/kubepods/pod7")
    host.add_task(501, "A) S (x", cpu=20, cgroup="/kubepods/pod7", tid=502)
    check = failure(host, "tasks.strays")
    assert check.details == ("A) S (x (pid 501, 1 thread) in /kubepods/pod7 may use CPUs 0-31, and last ran on CPU 20",)
    assert "--cpuset-cpus=0-7" in check.fix


def test_under_lowlatency_a_guest_that_spans_both_sets_is_a_stray(booted):
    host = booted()
    host.add_task(500, "qemu", cgroup="/machine.slice/machine-qemu.scope")
    assert failure(host, "tasks.strays").actual.startswith("qemu (pid 500")


def test_on_a_shared_hypervisor_guests_and_new_kernel_threads_do_not_fail(booted):
    host = booted("epyc-kvm-host")
    host.add_task(500, "qemu", cgroup="/machine.slice/machine-qemu.scope")
    host.add_task(501, "kvm", cgroup="/qemu.slice/100.scope")
    host.add_task(502, "nfsd", KERNEL)
    status, checks = verdict(host)
    assert (status, checks["kthread.affinity"].status) == (0, "advice")
    host.put("/sys/fs/cgroup/user.slice/cpuset.cpus", "")
    assert failure(host, "services.confined").actual == "user.slice: all CPUs"


def test_bits_for_offline_cpus_do_not_count(booted):
    topology = without(machine(sockets=2, ccxs=13, cores=2), range(52, 104))
    host = booted(settings="housekeeping = 0-3", topology=topology)
    host.put(DEFAULT_IRQ, "ff,ffffffff,fff00000,0000000f")
    status, checks = verdict(host)
    assert (status, checks["irq.default"].status) == (0, "passed")
    host.put(DEFAULT_IRQ, "ff,ffffffff,fff80000,0000000f")  # Adds CPU 51, which is online and isolated.
    assert failure(host, "irq.default").actual.endswith("(CPUs 0-3,51-103)")


@pytest.mark.parametrize(("path", "check_id"), [(DEFAULT_IRQ, "unit.irqs"), (UNBOUND, "unit.workqueues")])
def test_a_mask_that_cannot_be_read_fails(booted, path, check_id):
    host = booted()
    refuse_reads(host, path, errno.EIO)
    assert os.strerror(errno.EIO) in failure(host, check_id).actual


def test_a_mask_that_only_root_can_read_is_unavailable(booted):
    host = booted()
    refuse_reads(host, DEFAULT_IRQ, errno.EACCES)
    assert os.strerror(errno.EACCES) in failure(host, "unit.irqs").actual
    host.is_root = lambda: False
    status, checks = verdict(host)
    assert (status, checks["unit.irqs"].status, "irq.default" in checks) == (0, "unavailable", False)


def test_a_mask_that_only_root_can_read_hides_no_fault_beside_it(booted):
    host = booted()
    host.is_root = lambda: False
    host.add_irq(99, "late", "12")
    refuse_reads(host, DEFAULT_IRQ, errno.EACCES)
    assert failure(host, "irq.affinity").actual == "IRQ 99 (late): 12"


def test_the_file_that_overrides_a_sysctl_is_named(booted):
    host = booted("epyc-kvm-host")
    host.put("/etc/sysctl.d/10-site.conf", "kernel.numa_balancing = 0")
    host.put("/usr/lib/sysctl.d/zz-not-replayed.conf", "kernel.numa_balancing = 1")
    host.put("/etc/sysctl.d/99-site.conf", "# kernel.numa_balancing=0\nkernel/numa_balancing=1")
    host.put("/proc/sys/kernel/numa_balancing", "1")
    assert failure(host, "sysctl.kernel.numa_balancing").actual == "1, set by /etc/sysctl.d/99-site.conf"


@pytest.mark.parametrize(("bound", "good", "bad"), [(">20", "21", "19"), ("<20", "19", "21")])
def test_a_sysctl_with_a_bound_fails_only_beyond_the_bound(booted, bound, good, bad):
    host = booted()
    host.put(f"{SITE_PROFILES}/site/tuned.conf", f"[main]\ninclude=epyc-lowlatency\n[sysctl]\nvm.swappiness={bound}")
    activate(host, "site")
    for value in (good, "20"):
        host.put("/proc/sys/vm/swappiness", value)
        assert verdict(host)[0] == 0
    host.put("/proc/sys/vm/swappiness", bad)
    assert failure(host, "sysctl.vm.swappiness").actual == bad


def test_a_child_profiles_overrides_are_expected(booted):
    host = booted(topology=M32)
    child = "[main]\ninclude=epyc-lowlatency\n[sysctl]\nvm.swappiness=1\nvm.dirty_bytes=9000000\n"
    child += "[cpu]\ngovernor=ondemand|schedutil\nforce_latency=cstate.name:C9|400\n[bootloader]\ncmdline_site=audit=0"
    host.put(f"{SITE_PROFILES}/site/tuned.conf", child)
    activate(host, "site")
    reboot(host)
    host.put("/proc/sys/vm/dirty_ratio", "0")
    hold_latency(host, 400)
    assert failure(host, "cpu.governor").actual == "performance on CPUs 0-31"
    assert verdict(host)[1]["boot.cmdline"].expected.endswith(" audit=0")


@pytest.mark.parametrize("line", ["sysctl.vm.swappiness = our DB", "\ufeff# note\r\n Sysctl.vm.swappiness: our DB\r\n"])
def test_a_waived_check_still_shows_but_does_not_fail(booted, line):
    host = booted()
    host.put("/proc/sys/vm/swappiness", "60")
    host.put(waivers.PATH, line)
    status, checks = verdict(host, "irq.afinity")
    assert (status, checks["sysctl.vm.swappiness"].status, checks["sysctl.vm.swappiness"].waiver) == (
        0,
        "failed",
        "our DB",
    )
    assert checks["waivers.unused"].fix == "Did you mean 'irq.affinity'?"


def test_a_waiver_covers_no_other_check(booted):
    host = booted()
    host.put("/proc/sys/vm/swappiness", "60")
    assert verdict(host, "sysctl.vm.stat_interval")[0] == 1


def test_a_kernel_thread_that_starts_before_the_reboot_is_no_failure(booted):
    host = booted("epyc-eda")
    activate(host, LOWLATENCY)
    host.add_task(502, "jbd2/sdb1-8", KERNEL)
    assert verdict(host)[0] == 3
    reboot(host)
    host.add_task(502, "jbd2/sdb1-8", KERNEL)
    assert failure(host, "kthread.affinity").actual == "jbd2/sdb1-8 (pid 502): 0-31"


@pytest.mark.parametrize(
    ("profile", "settings", "release", "status"),
    [
        ("lowlatency", "", "7.0.1", "failed"),
        ("lowlatency", "load_balance = true", "6.12.0-55.el10", "failed"),
        ("lowlatency", "load_balance = true", "7.0.1", "advice"),
        ("kvm-host", "guests = dedicated", "6.18.2", "failed"),
        ("kvm-host", "guests = dedicated", "7.3.8+deb13-amd64", "advice"),
    ],
)
def test_from_linux_7_only_domain_isolation_rules_out_a_late_kernel_thread(booted, profile, settings, release, status):
    host = booted(f"epyc-{profile}", settings)
    host.put("/proc/sys/kernel/osrelease", release)
    host.add_task(502, "jbd2/sdb1-8", KERNEL)
    check = verdict(host)[1]["kthread.affinity"]
    assert (check.status, "from Linux 7" in check.details[-1]) == (status, status == "advice")


@pytest.mark.parametrize(("argument", "rcu"), [("rcu_nocbs=2-N", "unavailable"), ("rcu_nocbs=0-15:2/4", "passed")])
def test_a_list_in_the_kernels_own_syntax_is_named_and_does_not_end_the_run(booted, argument, rcu):
    host = booted()
    host.put("/proc/cmdline", f"{argument} {host.read('/proc/cmdline')}")
    assert failure(host, "boot.cmdline").actual == f"{argument} is not in the plan"
    assert verdict(host)[1]["kernel.rcu_nocbs"].status == rcu


@pytest.mark.parametrize(("uptime", "status"), [(31, 0), (900, 1)])
def test_verify_waits_for_the_plan_of_a_tuned_that_has_just_started(booted, uptime, status):
    host = booted()
    plan = host.read(published.PLAN)
    host.remove(published.PLAN)
    host.systemd.add("tuned.service", ActiveEnterTimestampMonotonic="30000000")
    host.put("/proc/uptime", f"{uptime}.00 1.00")
    host.on_sleep = lambda: host.put(published.PLAN, plan)
    assert verdict(host)[0] == status


@pytest.mark.parametrize("published_after", [0, 60, 120])
@pytest.mark.parametrize("answer_seconds", [0, 2])
def test_all_the_waiting_ends_after_90_seconds_however_slowly_systemd_answers(booted, answer_seconds, published_after):
    host = booted()
    plan = host.read(published.PLAN)
    host.remove(published.PLAN)
    host.systemd.add("tuned.service", ActiveEnterTimestampMonotonic="30000000")
    host.systemd.add("epyc-tune.service", Job="13")
    host.put("/proc/uptime", "31.00 1.00")

    def slow_systemctl(*words):
        host.slept += answer_seconds if "--property=Id,Job" in words else 0
        return host.systemd(*words)

    host.slept, host.tools["systemctl"] = 0, slow_systemctl
    host.on_sleep = lambda: host.slept > published_after and host.put(published.PLAN, plan)
    verdict(host)
    assert 60 < host.slept < 94
