"""All four profiles, and a child of one. The tests are steps, and run in order."""

import steps
from steps import activate, out, verify

# A CCX is half a socket in the guest, so a hypervisor keeps only a core of each.
HOST_CPUS, GUEST_CPUS = "0-1,8-9", "2-7,10-15"
CHILD = """[main]
include=epyc-hpc
[sysctl]
vm.zone_reclaim_mode=0
vm.swappiness=7
[bootloader]
cmdline_site=audit=0
"""


def test_eda_takes_effect_at_once(guest):
    guest.install_ours()
    guest.run("tuned-adm off")
    ratios = out(guest, "sysctl vm.dirty_ratio vm.dirty_background_ratio")
    activate(guest, "epyc-eda")
    verify(guest, 0)
    guest.run("tuned-adm verify")
    assert out(guest, "sysctl -n vm.dirty_bytes") == "2147483648"
    assert (
        out(guest, "cat /proc/sys/kernel/sched_migration_cost_ns /sys/kernel/debug/sched/migration_cost_ns || :")
        == "10000"
    )
    guest.run("tuned-adm off")
    steps.wait_for_jobs(guest)
    assert out(guest, "sysctl vm.dirty_ratio vm.dirty_background_ratio") == ratios


def test_going_through_all_four_and_off_leaves_no_trace(guest):
    guest.run("systemctl stop irqbalance")  # It moves IRQs by itself.
    # Like a guest's scope, this keeps the cpuset controller on, and systemd then cannot simply drop our cpusets.
    steps.start(guest, "delegated", "sleep infinity", "-p Delegate=yes")
    before = steps.snapshot(guest)
    for profile in ("epyc-lowlatency", "epyc-hpc", "epyc-kvm-host", "epyc-eda"):
        activate(guest, profile)
        assert f'"profile": "{profile}"' in out(guest, "cat /run/tuned-epyc/plan.json && systemctl is-active epyc-tune")
    guest.run("tuned-adm off")
    steps.wait_for_jobs(guest)
    assert steps.differences(before, steps.snapshot(guest)) == {}
    assert "no active profile" in verify(guest, 1)["profile.active"]["actual"]
    guest.run("systemctl start irqbalance && systemctl stop delegated")


def test_hpc_waits_for_a_reboot_only_for_its_arguments(guest):
    activate(guest, "epyc-hpc")
    assert [name for name, check in verify(guest, 3).items() if check["status"] == "pending"] == ["boot.cmdline"]
    assert out(guest, "sysctl -n vm.zone_reclaim_mode kernel.numa_balancing").split() == ["1", "0"]
    guest.reboot()
    verify(guest, 0)
    assert steps.affinity(guest, 1) == "0-15"


def test_a_child_profiles_overrides_are_not_drift(guest):
    guest.write(f"{steps.site_profiles(guest)}/site/tuned.conf", CHILD)
    activate(guest, "site")
    checks = verify(guest, 3)
    assert checks["boot.cmdline"]["actual"] == "audit=0 is missing"
    assert (checks["sysctl.vm.zone_reclaim_mode"]["actual"], checks["sysctl.vm.swappiness"]["actual"]) == ("0", "7")
    guest.run("sysctl vm.zone_reclaim_mode=1")
    assert steps.failed(verify(guest, 1)) == {"sysctl.vm.zone_reclaim_mode"}


def test_kvm_host_keeps_a_pin_that_its_cgroup_allows_and_names_one_that_it_does_not(guest):
    kept = steps.start(guest, "kept", "taskset -c 12 sleep infinity", "--slice=machine.slice")
    inside = steps.start(guest, "inside", "taskset -c 8 sleep infinity")
    lost = steps.start(guest, "lost", "taskset -c 12 sleep infinity")
    guest.run("systemctl mask --runtime epyc-tune")
    activate(guest, "epyc-kvm-host")
    for command in ("epyc-tune apply --dry-run", "epyc-tune apply"):
        assert f"system.slice may not use their CPUs: sleep (pid {lost}, CPUs 12)\n" in guest.run(command).stderr
    assert [steps.affinity(guest, pid) for pid in (kept, inside, lost)] == ["12", "8", HOST_CPUS]


def test_kvm_host_confines_services_but_not_guests(guest):
    guest.reboot()
    verify(guest, 0)
    for process in (1, "$(pgrep -ox cron)", "$$"):
        assert steps.affinity(guest, process) == HOST_CPUS
    for name in ("machine", "qemu"):
        pid = steps.start(guest, f"in-{name}", "sleep infinity", f"--slice={name}.slice")
        assert steps.affinity(guest, pid) == "0-15"
        guest.run(f"taskset -pc {GUEST_CPUS} {pid} && taskset -pc 0-15 {pid}")
    verify(guest, 0)


def test_only_a_restart_of_tuned_replays_the_sysctl_files(guest):
    guest.write("/etc/sysctl.d/50-site.conf", "net.ipv4.ip_forward=0\nkernel.numa_balancing = 1\n")
    guest.run("sysctl net.ipv4.ip_forward=1 && epyc-tune apply")
    steps.upgrade(guest)
    assert out(guest, "sysctl -n net.ipv4.ip_forward") == "1"
    guest.run("systemctl restart tuned")
    assert verify(guest, 1)["sysctl.kernel.numa_balancing"]["actual"] == "1, set by /etc/sysctl.d/50-site.conf"
    assert out(guest, "sysctl -n net.ipv4.ip_forward") == "0"
    guest.run("rm /etc/sysctl.d/50-site.conf")
