"""The unit against a fake tree: what it moves, what it leaves, and what it puts back."""

import errno
import fcntl
import os
import shutil
import signal
import threading
from unittest import mock

import pytest

from fake_host import DEFAULT_IRQ, KERNEL, KSWAPD, RCU, UNBOUND, WATCHDOG, WRITEBACK, FakeHost, busy_host
from machines import EPYC_7702, M32, machine, plan_for, without
from tuned_epyc import cpulist
from tuned_epyc.bridge import published
from tuned_epyc.cli import apply
from tuned_epyc.cli.main import main
from tuned_epyc.host import tasks
from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.process import Result
from tuned_epyc.reconciler import journal, life_cycle

HOUSEKEEPING = frozenset(range(8))
PLAN = plan_for(M32)


@pytest.fixture
def host(tmp_path):
    return busy_host(tmp_path)


def test_everything_movable_ends_on_housekeeping(host):
    assert host.apply(plan_for(M32, hugepages=16, boost="off")).failures == []
    assert host.irq_cpus(30) | host.irq_cpus(31) <= HOUSEKEEPING
    assert [host.read(path) for path in (UNBOUND, WRITEBACK, DEFAULT_IRQ)] == ["000000ff"] * 3
    assert [host.mask_of(pid) for pid in (KSWAPD, RCU, 61, 1)] == ["0-7", "0-7", "9", "0-31"]
    assert [tasks.read(host, pid, pid).priority for pid in (60, 61)] == [0, 2]
    assert [host.read(path) for path in host.glob("/sys/kernel/debug/sched/fair_server/*/*")] == ["50000000", "0", "0"]
    assert host.read("/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages") == "16"
    assert host.read(CPU_FOLDER + "/cpufreq/boost") == "0"
    assert host.read(WATCHDOG) == "0-7"
    assert not {"cups.service", "cups.socket"} & host.systemd.running()


@pytest.mark.parametrize("profile", ["lowlatency", "hpc", "kvm-host", "eda"])
def test_a_second_run_writes_nothing_and_a_rollback_leaves_no_trace(host, profile):
    before, plan = host.state(), plan_for(M32, profile, hugepages=16)
    assert host.apply(plan).changes
    assert (host.apply(plan).changes, host.changes) == ([], [])
    assert host.apply().failures == []
    assert host.state() == before
    assert not host.has_journal()


def test_a_switch_of_profile_ends_as_a_fresh_start_would(host, tmp_path_factory):
    host.apply(PLAN)
    fresh = busy_host(tmp_path_factory.mktemp("fresh"))
    for each in (host, fresh):
        each.apply(plan_for(M32, "hpc"))
    assert host.state() == fresh.state()


def test_a_dry_run_changes_nothing_and_shows_masks_with_commas(tmp_path):
    host, plan = FakeHost(tmp_path, EPYC_7702), plan_for(EPYC_7702)
    published.publish(host, plan)
    before, mask = host.state(), "0000000f,00000000,0000000f,00000000,0000000f,00000000,0000000f"
    lines = [line for line in life_cycle.dry_run(host).changes if line.startswith((UNBOUND, DEFAULT_IRQ))]
    assert [line.partition(" -> ")[2] for line in lines] == [f"{mask} (CPUs 0-3,64-67,128-131,192-195)"] * 2
    assert host.state() == before
    assert not host.has_journal()
    host.apply(plan)
    assert host.read(UNBOUND) == mask
    assert host.apply(plan).changes == []


def test_irqs_are_spread_near_their_device_and_one_that_complies_stays(tmp_path):
    host = FakeHost(tmp_path, EPYC_7702)
    for number in range(100, 116):
        host.add_irq(number, f"mlx5_comp{number}", node=1)
    host.add_irq(20, "placed", "1-2")
    host.apply(plan_for(EPYC_7702))
    assert sorted(min(host.irq_cpus(n)) for n in range(100, 116)) == sorted([*range(64, 68), *range(192, 196)] * 2)
    assert host.irq_cpus(20) == {1, 2}


def test_kswapd_goes_to_the_nearest_node_that_has_housekeeping(tmp_path):
    topology = machine(sockets=2, nodes=2, ccxs=2, threads=1)
    host = FakeHost(tmp_path, topology)
    host.add_task(70, "kcompactd3", KERNEL, "24-31")
    host.apply(plan_for(topology))
    assert (host.mask_of(KSWAPD), host.mask_of(70)) == ("0-3", "16-19")


def test_a_guests_threads_and_kept_irqs_are_left_alone(host):
    host.add_task(80, "vhost-4242", KERNEL, "20", cgroup="/machine.slice/machine-qemu.scope")
    host.add_irq(40, "vfio-msix[0](0000:01:00.0)", "21")
    host.add_task(81, "irq/40-vfio-msi", KERNEL, "21")
    host.add_irq(41, "sfc-0", "22", device="0000:02:00.0", driver="onload")
    host.put("/etc/default/irqbalance", 'IRQBALANCE_ARGS="--hintpolicy=ignore"')
    host.apply(plan_for(M32, "kvm-host", irq_keep="vfio-* onload"))
    assert (host.mask_of(80), host.mask_of(81), host.irq_cpus(40), host.irq_cpus(41)) == ("20", "21", {21}, {22})
    assert "IRQBALANCE_ARGS=--hintpolicy=ignore --banmod=vfio- --banmod=onload --banirq=41" in host.read(
        "/proc/700/environ"
    )


@pytest.mark.parametrize("kernel_list", ["nohz_full", "isolated"])
def test_nothing_moves_onto_a_cpu_that_the_running_kernel_isolates(host, kernel_list):
    host.put(f"{CPU_FOLDER}/{kernel_list}", "2-31")
    host.apply(PLAN)
    assert (host.read(UNBOUND), host.mask_of(RCU)) == ("00000003", "0-1")
    assert host.irq_cpus(30) | host.irq_cpus(31) == {0, 1}


@pytest.mark.parametrize("refusal", [errno.EIO, errno.EPERM])
def test_a_managed_irq_is_no_fault_and_is_tried_once(host, refusal):
    host.managed[32] = refusal
    assert host.apply(PLAN).failures == []
    assert "refused IRQ 32" in host.changes
    host.apply(PLAN)
    assert host.changes == []


def test_a_full_cpu_makes_way_for_another(host):
    host.full = {0, 1, 2}
    assert host.apply(PLAN).failures == []
    assert host.irq_cpus(30) | host.irq_cpus(31) <= HOUSEKEEPING - host.full


def test_vector_exhaustion_is_one_summary_and_stops_nothing_else(host):
    host.full = set(HOUSEKEEPING)
    for _ in range(2):  # It is not taken for a managed IRQ, so it is tried and reported again.
        (failure,) = host.apply(PLAN).failures
        assert "IRQ 30 (eth0-rx-0) and 1 other: vector exhaustion" in failure
    assert host.mask_of(RCU) == "0-7"


def test_a_driver_that_moves_or_reloads_its_irq_is_corrected(host):
    host.apply(PLAN)
    host.add_irq(30, "eth0-rx-0", "13")
    host.add_irq(31, "other-driver", "14")
    host.apply(PLAN)
    assert host.irq_cpus(30) | host.irq_cpus(31) <= HOUSEKEEPING
    host.apply()
    assert (host.irq_cpus(30), host.irq_cpus(31)) == ({13}, {14})


def test_irqbalance_gets_our_ban_over_the_administrators_file(host):
    host.apply(PLAN)
    assert "IRQBALANCE_BANNED_CPUS=ffffff00\0" in host.read("/proc/700/environ")
    host.apply()
    assert host.read("/proc/700/environ") == host.read("/etc/default/irqbalance") == "IRQBALANCE_BANNED_CPUS=00000010"


def test_a_value_that_is_no_longer_ours_stays(host):
    host.apply(PLAN)
    host.put(UNBOUND, "00000003")
    host.add_task(RCU, "a user's task with the same pid", mask="0-7", started=99)
    shutil.rmtree(host.path("/proc/irq/30"))
    assert host.apply().failures == []
    assert (host.read(UNBOUND), host.mask_of(RCU), host.read(WRITEBACK)) == ("00000003", "0-7", "ffffffff")


def test_a_mask_with_bits_for_offline_cpus_is_put_back_whole(tmp_path):
    topology = without(machine(sockets=2, ccxs=13, cores=2), range(52, 104))
    host, original = FakeHost(tmp_path, topology), "ff,ffffffff,ffffffff,ffffffff"
    host.put(DEFAULT_IRQ, original)
    host.put(WRITEBACK, "ff,ffffffff,fff00000,00000003")
    host.apply(plan_for(topology))
    assert cpulist.from_mask(host.read(DEFAULT_IRQ)) == {0, 1, 26, 27}
    assert WRITEBACK not in host.changes
    host.apply()
    assert host.read(DEFAULT_IRQ) == original


def test_too_few_huge_pages_fail_and_are_given_back(host):
    host.most_pages, before = 5, host.state()
    (failure,) = host.apply(plan_for(M32, hugepages=16)).failures
    assert "found 5 of 16 pages" in failure
    host.apply()
    assert host.state() == before


def test_a_plan_that_returns_in_time_moves_nothing(host):
    host.apply(PLAN)
    plan_file = host.read(published.PLAN)
    host.on_sleep = lambda: host.put(published.PLAN, plan_file)
    assert (host.apply().changes, host.changes) == ([], [])


@pytest.mark.parametrize(
    ("unit", "path", "text", "reason"),
    [
        ("rpcbind.service", "/etc/fstab", "filer:/home /home nfs4 defaults 0 0", "NFS"),
        ("mdmonitor.service", "/proc/mdstat", "md0 : active raid1 sda1[0]", "md array"),
        ("libvirtd.service", "/etc/libvirt/qemu/autostart/db.xml", "", "guest"),
        ("rpcbind.service", "/etc/auto.master", "/home auto.home", "autofs"),
        ("nfs-client.target", "/proc/self/mounts", "filer:/home /home nfs rw 0 0", "NFS"),
        ("lvm2-monitor.service", "/sys/block/dm-3/dm/name", "vg-pool-tpool", "thin pool"),
        ("virtlogd.service", "/run/libvirt/qemu/db.pid", "4242", "guest"),
        ("wpa_supplicant.service", "/sys/class/net/wlan0/wireless/status", "", "wireless"),
        ("wpa_supplicant.service", "/etc/NetworkManager/system-connections/office", "[802-1x]", "802.1X"),
        ("wpa_supplicant.service", "/etc/sysconfig/network-scripts/ifcfg-eth0", "KEY_MGMT=IEEE8021X", "802.1X"),
        ("dnsmasq.service", "/etc/resolv.conf", "nameserver 127.0.0.1", "resolved"),
    ],
)
def test_strict_spares_a_service_while_it_is_in_use(host, unit, path, text, reason):
    host.systemd.add(unit)
    plan = plan_for(M32, trim_services="strict")
    host.apply(plan)
    assert unit not in host.systemd.running()
    host.put(path, text)
    assert any(unit in note and reason in note for note in host.apply(plan).notes)
    assert unit in host.systemd.running()


def test_a_service_that_another_needs_or_that_is_protected_under_an_alias_stays(host):
    host.systemd.add("avahi-daemon.service", RequiredBy="site.service")
    host.systemd.add("site.service")
    host.systemd.add("bus.service", Id="dbus.service")
    host.systemd.add("dbus.service")
    notes = host.apply(plan_for(M32, trim_services="safe +bus")).notes
    assert "avahi-daemon.service is not trimmed: site.service needs it" in notes
    assert {"avahi-daemon.service", "dbus.service"} <= host.systemd.running()


def test_a_spared_service_keeps_what_it_needs_running(host):
    host.systemd.add("avahi-daemon.service", RequiredBy="bluetooth.service")
    host.systemd.add("bluetooth.service", BoundBy="ModemManager.service")
    host.systemd.add("ModemManager.service", RequiredBy="site.service")
    host.systemd.add("site.service")
    assert "avahi-daemon.service is not trimmed: bluetooth.service needs it" in host.apply(PLAN).notes
    assert {"avahi-daemon.service", "bluetooth.service", "ModemManager.service"} <= host.systemd.running()


def test_rcu_boosters_get_a_priority_above_ksoftirqd(host):
    host.add_task(70, "rcub/1", KERNEL, policy=os.SCHED_FIFO, priority=1)
    host.add_task(71, "rcub/1")  # A user's task can have any name.
    host.apply(PLAN)
    assert [tasks.read(host, pid, pid)[-4:-2] for pid in (70, 71)] == [(4, os.SCHED_FIFO), (0, os.SCHED_OTHER)]


@pytest.mark.parametrize("pid", [RCU, 61], ids=["affinity", "priority"])
def test_a_task_that_gets_a_kernel_threads_pid_during_the_run_is_left_alone(host, pid):
    write = host.write

    def reuse_the_pid(path, value):
        if path == UNBOUND:  # All concerns have been read by now, and the threads come later.
            host.add_task(pid, "trader", mask="12", started=99)
        write(path, value)

    host.write = reuse_the_pid
    assert host.apply(PLAN).failures == []
    assert (host.mask_of(pid), tasks.read(host, pid, pid).priority) == ("12", 0)


def test_a_rollback_undoes_the_newest_change_first(host):
    """irqbalance, for one, may only be free again when the IRQs are back."""
    applied, restored = ([line.partition(": ")[0] for line in host.apply(plan).changes] for plan in (PLAN, None))
    applied.remove("epyc-keeper.service")  # It outlasts a stop of TuneD.
    assert [name.rpartition("(")[2] for name in restored] == [name.rpartition("(")[2] for name in reversed(applied)]


@pytest.mark.parametrize("name", ["a) R 1 (b", "job (1)", "two\nlines"])
def test_a_tasks_name_cannot_pass_for_its_other_fields(host, name):
    host.add_task(90, name, cpu=5)
    assert tasks.read(host, 90, 90) == (90, 90, name, "S", 0, 0, "7", 5, 0, 0, 0, 0)


def test_after_tuned_waits_until_tuned_has_started(host, monkeypatch):
    def finish_starting():
        host.systemd.add("tuned.service")
        published.publish(host, PLAN)

    host.systemd.add("tuned.service", ActiveState="activating", Job="12")
    host.systemd.add("epyc-tune.service", ActiveState="activating", Job="13")
    host.on_sleep = mock.Mock(side_effect=finish_starting)
    monkeypatch.setattr(apply, "Host", lambda: host)
    assert main(["apply", "--after-tuned"]) == 0
    assert (host.on_sleep.call_count, host.mask_of(RCU)) == (1, "0-7")


def test_a_service_that_was_only_queued_starts_after_the_rollback(host):
    host.systemd.add("bluetooth.service", active=False, Job="41")
    host.apply(PLAN)
    host.apply()
    assert host.systemd.running() & {"bluetooth.service", "packagekit.service"} == {"bluetooth.service"}


def test_kvm_host_names_the_task_that_loses_its_pin(host):
    host.add_task(90, "trader", mask="12", cgroup="/system.slice/trader.service")
    host.add_task(91, "qemu", mask="12", cgroup="/machine.slice/vm.scope")
    published.publish(host, plan_for(M32, "kvm-host"))
    for outcome in (life_cycle.dry_run(host), life_cycle.apply(host)):
        assert [note.rpartition(": ")[2] for note in outcome.notes if "pinning" in note] == ["trader (pid 90, CPUs 12)"]
    assert host.read("/sys/fs/cgroup/system.slice/cpuset.cpus") == "0-7"


@pytest.mark.parametrize(("started", "mask"), [(7, "3"), (99, "0-7")], ids=["the same task", "a reused pid"])
def test_a_restart_of_the_unit_waits_until_the_pins_are_back(host, started, mask):
    host.add_task(90, "trader", mask="3", cgroup="/system.slice/trader.service")
    systemctl, seen = host.run, []

    def reset_pin_and_terminate(*command):
        if "set-property" in command and "system.slice" in command:
            host.add_task(90, "trader", mask="0-7", cgroup="/system.slice/trader.service", started=started)
            host.put("/sys/fs/cgroup/system.slice/cpuset.cpus.effective", "0-7")
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        return systemctl(*command)

    host.run = reset_pin_and_terminate
    usual = signal.signal(signal.SIGTERM, lambda *_: seen.append(host.mask_of(90)))
    try:
        host.apply(plan_for(M32, "kvm-host"))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == [mask]


def test_a_run_holds_a_lock_that_only_root_can_open(host):
    lock = host.path("/run/tuned-epyc/lock")
    with journal.locked(host), open(lock) as second, pytest.raises(BlockingIOError):
        fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
    assert os.stat(lock).st_mode & 0o777 == 0o600


def test_a_managed_irqs_thread_stays_with_it_from_the_first_run(host):
    host.add_task(82, "irq/32-nvme0q5", KERNEL, "17")
    host.apply(PLAN)
    assert host.mask_of(82) == "17"


def test_a_boot_reloads_systemd_once_however_many_services_it_trims(host):
    host.apply(PLAN)
    assert len(host.systemd.seen_masked) == 3
    assert host.changes.count("systemctl daemon-reload ") == 1


def test_a_service_that_its_socket_starts_again_before_the_reload_is_stopped_again(host):
    host.systemd._daemon_reload = lambda: host.systemd.units["cups.service"].update(ActiveState="active")
    assert host.apply(PLAN).failures == []
    assert "cups.service" not in host.systemd.running()


def test_a_trimmed_service_is_reported_once(host):
    reported = [line for line in host.apply(PLAN).changes if line.startswith("cups.service")]
    assert reported == ["cups.service: running -> masked and stopped"]


def test_a_service_that_is_unmasked_before_the_reload_is_masked_again(host):
    lost = ["cups.service"]
    host.systemd._daemon_reload = lambda: lost and host.systemd._unmask(lost.pop())
    assert host.apply(PLAN).failures == []
    assert not lost
    assert "cups.service" in host.systemd.seen_masked


@pytest.mark.parametrize("verb", ["mask", "stop"])
def test_a_service_that_cannot_be_trimmed_does_not_keep_the_others_running(host, verb):
    host.systemd.add("packagekit.service")
    systemctl = host.run
    host.run = lambda *words: Result(1, "", "no") if {verb, "packagekit.service"} <= set(words) else systemctl(*words)
    (failure,) = host.apply(PLAN).failures
    assert "cannot set packagekit.service:" in failure
    assert not {"cups.service", "cups.socket"} & host.systemd.running()


def test_leaving_removes_the_drop_in_of_version_1_0(host):
    host.apply(PLAN)
    host.put("/run/systemd/system/irqbalance.service.d/zz-tuned-epyc.conf", "[Service]")
    host.apply()
    assert host.glob("/run/systemd/system/irqbalance.service.d/*") == []


def test_a_trimmed_service_runs_its_own_stop_command(host):
    host.systemd.add("nftables.service")
    host.apply(plan_for(M32, trim_services="+nftables"))
    assert "nftables.service" in host.systemd.stopped_cleanly & host.systemd.seen_masked


def test_boost_uses_each_policys_switch_only_where_the_machine_has_none(host):
    policy = CPU_FOLDER + "/cpufreq/policy0/boost"
    host.put(policy, "1")
    host.apply(plan_for(M32, boost="off"))
    assert policy not in host.changes
    host.remove(CPU_FOLDER + "/cpufreq/boost")
    host.apply(plan_for(M32, boost="off"))
    assert host.read(policy) == "0"


def test_huge_pages_shrink_with_the_plan_but_those_of_others_stay(host):
    pages = "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"
    for count in (100, 50):
        host.apply(plan_for(M32, hugepages=count))
        assert host.read(pages) == str(count)
    host.put(pages, "500")
    assert host.apply(plan_for(M32, hugepages=50)).changes == []


def test_memory_is_compacted_once_however_often_a_shortfall_is_tried_again(host):
    compact = "/sys/devices/system/node/node0/compact"
    host.put(compact, "")
    host.most_pages = 5
    for expected in (True, False):
        assert host.apply(plan_for(M32, hugepages=16)).failures
        assert (compact in host.changes) == expected


def test_a_cpuset_that_the_kernel_does_not_take_is_a_failure(host):
    host.systemd._set_property = lambda *_: None
    (failure,) = host.apply(plan_for(M32, "kvm-host")).failures
    assert "init.scope and 2 others: the kernel did not take the cpuset" in failure


def test_an_irq_that_irqbalance_moves_just_before_its_ban_is_still_placed(host):
    host.add_irq(4, "ttyS0", "0-7")
    restart = host.systemd._try_restart
    host.systemd._try_restart = lambda name: (host.add_irq(4, "ttyS0", "8-15"), restart(name))
    host.apply(PLAN)
    assert host.irq_cpus(4) <= HOUSEKEEPING


@pytest.mark.parametrize(("profile", "trim"), [("kvm-host", ""), ("kvm-host", "+cups"), ("lowlatency", "none")])
def test_a_profile_that_turns_ksm_off_stops_the_service_that_would_turn_it_on(host, profile, trim):
    host.systemd.add("ksmtuned.service")
    assert (
        "ksmtuned.service: running -> masked and stopped"
        in host.apply(plan_for(M32, profile, trim_services=trim)).changes
    )
    for spared in (plan_for(M32, "hpc"), plan_for(M32, profile, trim_services="-ksmtuned")):
        host.apply(plan_for(M32, profile, trim_services=trim))
        assert "ksmtuned.service: masked and stopped -> running" in host.apply(spared).changes
