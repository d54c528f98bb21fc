"""Kills, upgrades, refusals, late devices and removal. The tests are steps, and run in order."""

import pytest

import steps
from steps import HOUSEKEEPING, activate, out, verify

PROFILE = "epyc-lowlatency"
SETTINGS = steps.settings_path(PROFILE)
EDITED = "# ours\nhugepages = 8\n"


def has_our_arguments(guest):
    return "isolcpus" in out(guest, "cat /boot/grub/grub.cfg /etc/tuned/bootcmdline")


def test_without_grub_activation_says_so_and_no_reboot_is_promised(guest):
    guest.install_ours()
    guest.run("tuned-adm off && mv /boot/grub /root/")
    assert "no known boot loader was found" in activate(guest, PROFILE)
    assert "plan --format cmdline" in verify(guest, 1)["boot.entry"]["fix"]
    guest.run("epyc-tune reset && mv /root/grub /boot/")


@pytest.mark.parametrize(("point", "then"), [(2, "reset"), (14, "apply"), (45, "reset")])
def test_a_killed_apply_can_be_finished_or_undone(guest, point, then):
    steps.configure_lowlatency(guest, EDITED)
    guest.run("systemctl stop irqbalance && systemctl mask --runtime epyc-tune")
    before = steps.snapshot(guest)
    activate(guest, PROFILE)
    assert guest.run(f"python3 - {point} apply; echo $?", input=steps.KILLED).stdout == "137\n"
    if then == "apply":
        guest.run("epyc-tune apply & epyc-tune apply && wait $!")  # Two at once.
        verify(guest, 3)
    guest.run("epyc-tune reset")
    assert steps.differences(before, steps.snapshot(guest)) == {}


@pytest.mark.parametrize("command", ["tuned-adm off", "epyc-tune reset"])
def test_leaving_restores_everything_with_var_read_only(guest, command):
    guest.run("systemctl unmask --runtime epyc-tune")
    before, folder = steps.snapshot(guest), "/var/lib/tuned-epyc"
    activate(guest, PROFILE)
    guest.run(f"mount --bind -o ro {folder} {folder}")
    done = guest.run(command, check=False)
    steps.wait_for_jobs(guest)
    guest.run(f"umount {folder}")
    assert steps.differences(before, steps.snapshot(guest)) == {}
    assert f"{folder}/boot.json" in done.stdout + done.stderr + out(guest, "cat /var/log/tuned/tuned.log")


def test_an_upgrade_moves_nothing_and_keeps_the_settings(guest):
    steps.configure_lowlatency(guest, EDITED)
    activate(guest, PROFILE)
    guest.reboot()
    guest.run("systemctl stop irqbalance")
    pid = steps.start(guest, "pinned", "taskset -c 5 sleep infinity")
    steps.wait_for_jobs(guest)
    before, tuned = steps.snapshot(guest), out(guest, "systemctl show -p MainPID tuned")
    steps.upgrade(guest)
    assert steps.differences(before, steps.snapshot(guest)) == {}
    assert (steps.affinity(guest, pid), out(guest, "systemctl show -p MainPID tuned")) == ("5", tuned)
    assert guest.run(f"cat {SETTINGS}").stdout.startswith(EDITED)
    verify(guest, 0)


def test_through_kvm_host_and_back_with_no_reboot_no_task_moves(guest):
    processes = [1, "$(pgrep -ox cron)", out(guest, "systemctl show --value -p MainPID pinned")]
    assert "Reboot to finish" in activate(guest, "epyc-kvm-host")
    activate(guest, PROFILE)
    assert [steps.affinity(guest, pid) for pid in processes] == [HOUSEKEEPING, HOUSEKEEPING, "5"]
    verify(guest, 0)


def test_at_shutdown_the_tuning_outlasts_a_workload(guest):
    drain = "ExecStop=/bin/sh -c 'sleep 8; cat /proc/sys/vm/stat_interval >/root/at-stop'"
    unit = f"[Unit]\nWants=epyc-tune.service\nAfter=epyc-tune.service\n[Service]\nRemainAfterExit=yes\n{drain}\n"
    guest.write("/run/systemd/system/draining.service", unit + "Type=oneshot\n")
    guest.run("systemctl start draining")
    # For the next test, which so needs no boot of its own. The last good settings do not fit the machine either.
    for path in (SETTINGS, f"/var/lib/tuned-epyc/{PROFILE}-last-good.conf"):
        guest.write(path, "isolated_cores = 4-99\n")
    guest.reboot()
    assert out(guest, "cat /root/at-stop") == "3600"


def test_a_broken_file_at_boot_leaves_the_machine_up_and_is_reported(guest):
    guest.checkpoint("refused")
    reason = "isolated_cores names CPU 16-99"
    assert out(guest, "systemctl is-failed epyc-tune") == "failed"
    assert reason in out(guest, "journalctl -b -u epyc-tune")
    assert reason in out(guest, "cat /run/tuned-epyc/refused")
    assert reason in verify(guest, 1)["profile.active"]["actual"]
    assert has_our_arguments(guest)


def test_mending_the_file_recovers_from_it(guest):
    steps.configure_lowlatency(guest, EDITED)
    assert "did not load when TuneD started" in verify(guest, 1)["profile.published"]["actual"]
    guest.run("systemctl restart tuned")
    verify(guest, 0)


@pytest.fixture(scope="module")
def late_nic(guest):
    """A hot-plugged NIC whose IRQs start on CPU 12, as if its driver had chosen that."""
    # Without the watch on networkd, only the udev rule can start the unit.
    guest.run("systemctl stop irqbalance epyc-tune-link.path && echo 1000 >/proc/irq/default_smp_affinity")
    name = guest.hotplug_nic()
    return name, out(guest, f"ls /sys/class/net/{name}/device/../msi_irqs").split()


def placed(guest, numbers):
    steps.wait_for_jobs(guest)
    return {out(guest, f"cat /proc/irq/{n}/smp_affinity_list") for n in numbers} <= {
        "0",
        "1",
        "2",
        "3",
        "8",
        "9",
        "10",
        "11",
        HOUSEKEEPING,
    }


def test_a_hot_plugged_nic_gets_its_irqs_placed(guest, late_nic):
    assert late_nic[1]
    assert placed(guest, late_nic[1])
    verify(guest, 0)


@pytest.mark.parametrize("manager", ["ifupdown", "networkd"])
def test_a_link_that_comes_up_late_gets_its_irqs_placed(guest, late_nic, manager):
    name, numbers = late_nic
    if manager == "ifupdown":
        guest.install_packages(["ifupdown"])
        guest.write("/etc/network/interfaces", f"iface {name} inet manual\n")
    else:
        guest.write(
            "/etc/systemd/network/00-late.network", f"[Match]\nName={name}\n[Network]\nLinkLocalAddressing=no\n"
        )
        guest.set_link(name, False)
        guest.run("networkctl reload && sleep 8")
    steps.wait_for_jobs(guest)
    guest.run(f"echo 12 >/proc/irq/{numbers[-1]}/smp_affinity_list")
    fault = verify(guest, 1)["irq.affinity"]["actual"]
    assert fault.startswith(f"IRQ {numbers[-1]} (") and fault.endswith(": 12")
    if manager == "ifupdown":
        guest.run(f"ifup {name}")
    else:
        guest.set_link(name, True)
    steps.wait_for(guest, f"! grep -qx 12 /proc/irq/{numbers[-1]}/smp_affinity_list")
    assert placed(guest, numbers)


def test_virtual_links_by_the_hundred_start_no_run(guest):
    invocation, hook = "systemctl show --value -p InvocationID epyc-tune", "/etc/network/if-up.d/tuned-epyc"
    steps.wait_for(guest, "! find /run/systemd/netif/links -newermt '12 seconds ago' | grep -q .")
    steps.wait_for_jobs(guest)
    before, looks = out(guest, invocation), out(guest, "journalctl -q -u epyc-tune-link.service | wc -l")
    add = "ip link add a$n up type veth peer name b$n && ip link set b$n up"
    guest.run(
        f"for n in $(seq 100); do {add} && IFACE=a$n {hook} && {hook} b$n up && ip link del a$n; done", timeout=600
    )
    steps.wait_for_jobs(guest)
    assert int(out(guest, "journalctl -q -u epyc-tune-link.service | wc -l")) > int(looks)
    assert out(guest, invocation) == before


def test_a_bridge_that_comes_up_over_a_device_starts_a_run(guest, late_nic):
    invocation = "systemctl show --value -p InvocationID epyc-tune"
    guest.run(
        f"systemctl stop epyc-tune-link.path && ip link add br0 type bridge && ip link set {late_nic[0]} master br0"
    )
    before = out(guest, invocation)
    guest.run("IFACE=br0 /etc/network/if-up.d/tuned-epyc && ip link del br0")
    steps.wait_for_jobs(guest)
    assert out(guest, invocation) != before


@pytest.mark.parametrize("manager", ["ifupdown", "networkd"])
def test_a_link_change_lets_a_run_that_is_making_changes_finish(guest, late_nic, manager):
    lock, invocation = "/run/tuned-epyc/lock", "systemctl show --value -p InvocationID epyc-tune"
    change = {
        "ifupdown": f"IFACE={late_nic[0]} /etc/network/if-up.d/tuned-epyc",
        "networkd": f"touch /run/systemd/netif/links/$(cat /sys/class/net/{late_nic[0]}/ifindex)",
    }[manager]
    steps.wait_for_jobs(guest)
    before = out(guest, invocation)
    assert out(guest, f"flock -o {lock} sh -c '{change} >/dev/null 2>&1 & sleep 6; {invocation}'") == before
    steps.wait_for(guest, f'[ "$({invocation})" != {before} ]')
    steps.wait_for_jobs(guest)
    guest.run(f"rm {lock} && {change}")
    steps.wait_for(guest, f"test -e {lock}")
    assert out(guest, f"stat -c %a {lock}") == "600"


def test_removal_while_active_leaves_no_argument_and_a_healthy_tuned(guest):
    activate(guest, "balanced")
    activate(guest, PROFILE)
    guest.run("systemctl restart tuned")
    steps.wait_for_jobs(guest)
    done = guest.run("DEBIAN_FRONTEND=noninteractive apt-get -qy remove tuned-profiles-epyc", timeout=600)
    assert "`tuned-adm profile balanced` brings back" in done.stdout + done.stderr
    assert not has_our_arguments(guest)
    guest.run("systemctl is-active avahi-daemon && test ! -e /run/tuned-epyc/irqbalance.env")
    guest.run("systemctl restart tuned && tuned-adm profile balanced")
    assert out(guest, "tuned-adm active").endswith("balanced")
    assert "epyc" not in out(
        guest, "tuned-adm list; systemctl list-units --all --no-legend | grep -v not-found.*inactive"
    )


def test_reset_recovers_from_the_broken_file_even_with_tuned_down(guest):
    guest.rollback("refused")
    guest.run("systemctl stop tuned && epyc-tune reset && systemctl start tuned")
    steps.wait_for_jobs(guest)
    assert not has_our_arguments(guest)
    assert out(guest, "systemctl is-failed epyc-tune || :") != "failed"
    assert "no active profile" in verify(guest, 1)["profile.active"]["actual"]
