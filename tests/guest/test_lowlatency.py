"""epyc-lowlatency from the package to a verified reboot, and back. The tests are steps, and run in order."""

import pytest

import steps
from steps import HOUSEKEEPING, ISOLATED, activate, out, verify

PROFILE = "epyc-lowlatency"
SETTINGS = steps.settings_path(PROFILE)


@pytest.fixture(scope="module")
def stock_arguments(guest):
    return steps.running_arguments(guest)


def test_installing_activates_nothing(guest, stock_arguments):
    activate(guest, "balanced")
    guest.install_ours()
    assert out(guest, "tuned-adm active").endswith("balanced")
    assert guest.run("test -e /run/tuned-epyc/plan.json", check=False).returncode == 1
    assert "balanced, is not one of ours" in verify(guest, 1)["profile.active"]["actual"]


def test_a_typo_is_refused_and_the_previous_profile_stays(guest):
    guest.write(SETTINGS, "housekeping = auto\n")
    done = guest.run(f"tuned-adm profile {PROFILE}", check=False)
    assert done.returncode == 1
    assert (
        f"{SETTINGS}, line 1: unknown setting 'housekeping'\nDid you mean 'housekeeping'?" in done.stdout + done.stderr
    )
    assert out(guest, "tuned-adm active").endswith("balanced")
    guest.write(SETTINGS, "hugepages = 8\n")


def test_switching_away_puts_back_every_value_and_service(guest):
    guest.run("systemctl stop irqbalance")  # It moves IRQs by itself.
    before = steps.snapshot(guest)
    activate(guest, PROFILE)
    changed = " ".join(steps.differences(before, steps.snapshot(guest)))
    for name in ("IRQ", "kswapd0", "ksoftirqd/4", "workqueue", "nr_hugepages", "avahi-daemon.socket", "boot entry"):
        assert name in changed
    if not steps.has_nohz_full(guest):
        assert verify(guest, 1)["kernel.nohz_full"]["actual"] == "this kernel lacks CONFIG_NO_HZ_FULL"
    activate(guest, "balanced")
    assert steps.differences(before, steps.snapshot(guest)) == {}
    guest.run("systemctl start irqbalance")


def test_a_socket_whose_service_was_idle_listens_again(guest):
    guest.run("systemctl stop avahi-daemon.service")
    activate(guest, PROFILE)
    activate(guest, "balanced")
    states = out(guest, "systemctl is-active avahi-daemon.socket avahi-daemon.service || :")
    guest.run("systemctl start avahi-daemon.service")
    assert states.split() == ["active", "inactive"]


def test_before_the_reboot_verify_exits_3(guest):
    steps.configure_lowlatency(guest, "hugepages = 8\n")
    assert "Reboot to finish" in activate(guest, PROFILE)
    checks = verify(guest, 3)
    assert checks["boot.entry"]["status"] == "passed"
    assert f"isolcpus=managed_irq,domain,{ISOLATED} is missing" in checks["boot.cmdline"]["actual"]
    assert steps.offenders(guest), "user tasks wait for the reboot, and the independent check must see them"


def test_after_the_reboot_whole_ccxs_are_isolated(guest):
    guest.reboot()
    checks = verify(guest, 0)
    assert checks["cpu.governor"]["status"] == "unavailable"
    guest.run("tuned-adm verify")
    assert steps.offenders(guest) == []
    assert out(guest, "cd /sys/devices/system/cpu && cat isolated nohz_full | uniq") == ISOLATED
    assert steps.affinity(guest, 1) == HOUSEKEEPING
    assert steps.affinity(guest, "$(pgrep -x kswapd1)") == "8-11"
    assert out(guest, "cat /sys/devices/system/node/node*/hugepages/hugepages-2048kB/nr_hugepages").split() == [
        "4",
        "4",
    ]


def test_a_second_apply_writes_nothing(guest):
    assert out(guest, steps.read_only("epyc-tune apply")) == "Nothing to change."


def test_a_pinned_task_keeps_its_cpu_through_a_restart_of_tuned(guest):
    pid = steps.start(guest, "pinned", "taskset -c 5 sleep infinity")
    journal, irqbalance = steps.journal(guest), out(guest, "pgrep -x irqbalance")
    guest.run("systemctl restart tuned")
    verify(guest, 0)
    assert steps.affinity(guest, pid) == "5"
    assert (steps.journal(guest), out(guest, "pgrep -x irqbalance")) == (journal, irqbalance)


def test_after_switching_away_and_a_reboot_no_argument_remains(guest, stock_arguments):
    originals = {tuple(e["knob"][:2]): e["original"] for e in steps.journal(guest)["entries"]}
    kswapd = out(guest, "pgrep -x kswapd1")
    activate(guest, "balanced")
    assert steps.affinity(guest, kswapd) == originals["thread-affinity", kswapd] != "8-11"
    guest.run("systemctl is-active avahi-daemon.service avahi-daemon.socket | uniq | grep -x active")
    guest.run("! test -e /run/tuned-epyc/journal.json")
    guest.reboot()
    assert steps.running_arguments(guest) == stock_arguments
