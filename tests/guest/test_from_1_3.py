"""An upgrade from release 1.3.0, whose generator masked services at boot. The tests are steps, and run in order."""

import pytest

import steps
from steps import activate, out, verify

COMMIT = "eb84d1b"
AVAHI = "avahi-daemon.service avahi-daemon.socket"
# What TuneD and the unit put back, unlike the values that follow the boot arguments.
RESTORED = ("masked", "boot entry", "unit ", "/proc/sys/vm/", "/sys/devices/system/node/", "/run/tuned-epyc/")
# No profile sets these. The kernel works them out at each boot, from its free memory and from transparent_hugepage=.
SET_AT_BOOT = {"/proc/sys/vm/min_free_kbytes", "/proc/sys/vm/user_reserve_kbytes", "/proc/sys/vm/admin_reserve_kbytes"}
# The old profile lacks these, so they wait for the restart of TuneD that the changelog asks for.
NEW_SYSCTLS = {"sysctl.vm.compaction_proactiveness", "sysctl.vm.compact_unevictable_allowed"}


@pytest.fixture(scope="module")
def untuned(guest):
    guest.run("tuned-adm off")
    return steps.snapshot(guest)


def test_the_old_release_boots_with_a_service_that_its_generator_masked(guest, untuned):
    steps.install_release(guest, COMMIT)
    assert out(guest, "epyc-tune --version") == "epyc-tune 1.3.0"
    steps.configure_lowlatency(guest, "hugepages = 8\n")
    activate(guest, "epyc-lowlatency")
    guest.reboot()
    verify(guest, 0)
    originals = {entry["knob"][1]: entry["original"] for entry in steps.journal(guest)["entries"] if entry["knob"][1:]}
    assert {originals[name] for name in AVAHI.split()} == {"unmasked unstarted"}


def test_the_upgrade_moves_nothing_and_removes_the_generator(guest):
    guest.run("systemctl stop irqbalance")  # It moves IRQs by itself.
    pid, before = steps.start(guest, "pinned", "taskset -c 5 sleep infinity"), steps.snapshot(guest)
    guest.install_ours()
    assert out(guest, "epyc-tune --version") != "epyc-tune 1.3.0"
    assert out(guest, "epyc-tune apply --after-tuned") == "Nothing to change."
    assert (steps.differences(before, steps.snapshot(guest)), steps.affinity(guest, pid)) == ({}, "5")
    assert steps.failed(verify(guest, 1)) == NEW_SYSCTLS
    assert out(guest, "ls /usr/lib/systemd/*/tuned-epyc-* || :") == ""
    guest.run("systemctl stop pinned && systemctl start irqbalance")
    guest.checkpoint("upgraded")


@pytest.mark.parametrize(
    "command",
    [
        "tuned-adm off",  # The daemon still has the old release's modules.
        "systemctl restart tuned && epyc-verify && tuned-adm off",
        "systemctl stop tuned && epyc-tune reset && systemctl start tuned",
    ],
)
def test_leaving_undoes_everything(guest, untuned, command):
    guest.rollback("upgraded")
    guest.run(command)
    steps.wait_for_jobs(guest)
    changed = steps.differences(untuned, steps.snapshot(guest))
    assert {key: changed[key] for key in set(changed) - SET_AT_BOOT if key.startswith(RESTORED)} == {}
    assert out(guest, f"systemctl is-active {AVAHI}").split() == ["active", "active"]
    guest.run("test ! -e /run/tuned-epyc/journal.json && ! systemctl is-failed epyc-tune")


def test_no_argument_is_doubled_or_lost(guest):
    guest.rollback("upgraded")
    entry = steps.snapshot(guest)["boot entry"]
    # The first command meets a daemon that has the old release's modules, and the new profiles.
    for command in ("tuned-adm profile epyc-lowlatency", "systemctl restart tuned", "update-grub"):
        assert "boot arguments" not in guest.run(f"{command} 2>&1", timeout=300).stdout
        steps.wait_for_jobs(guest)
        assert steps.snapshot(guest)["boot entry"] == entry


def test_the_next_boot_is_tuned(guest):
    guest.rollback("upgraded")
    arguments = steps.running_arguments(guest)
    guest.reboot()
    assert steps.running_arguments(guest) == arguments
    verify(guest, 0)
    assert out(guest, "systemctl is-enabled avahi-daemon || :") == "masked-runtime"
