"""systemd-boot, from the package to a verified reboot and back: first with entry files, then with a unified image.

The tests are steps, and run in order."""

import pytest

import steps
from harness import loaders
from steps import ISOLATED, activate, out, verify

LOADER = loaders.SYSTEMD_BOOT
PROFILE = "epyc-lowlatency"
NOHZ = f"nohz_full={ISOLATED}"
BY_HAND = "skew_tick=1"
TO_IMAGE = """set -e
kernel-install remove $(uname -r)
printf 'layout=uki\\nuki_generator=ukify\\n' >/etc/kernel/install.conf
kernel-install add $(uname -r) /boot/vmlinuz-$(uname -r)
rm /etc/kernel/cmdline
"""
STATE = """
find /boot/efi /etc/kernel | sort
cat /etc/kernel/cmdline /boot/efi/loader/entries/*
bootctl list | grep options:
"""


def state(guest):
    return guest.run(STATE).stdout


@pytest.fixture(scope="module", params=["entries", "image"])
def first_state(guest, request):
    """One of our arguments was added by hand. With the image there is no /etc/kernel/cmdline either."""
    if request.param == "entries":
        guest.install_ours()
        guest.run(f"sed -i 's/ quiet/ quiet {BY_HAND}/' /etc/kernel/cmdline /boot/efi/loader/entries/*")
    else:
        guest.run(TO_IMAGE, timeout=600)
    return state(guest)


def test_activation_installs_the_arguments_and_names_the_one_that_was_there(guest, first_state):
    said = activate(guest, PROFILE)
    assert "Reboot to finish" in said and f"already, and stay when you leave: {BY_HAND}\n" in said
    assert verify(guest, 3)["boot.entry"]["status"] == "passed"
    assert verify(guest, 3, "runuser -u nobody --")["boot.entry"]["status"] == "unavailable"


def test_after_the_reboot_it_verifies(guest, first_state):
    guest.reboot()
    assert verify(guest, 0)["boot.entry"]["status"] == "passed"
    assert [steps.running_arguments(guest).count(word) for word in (NOHZ, BY_HAND)] == [1, 1]


def test_the_arguments_outlast_a_reinstall_of_the_kernel(guest, first_state):
    guest.reinstall_kernel()
    assert verify(guest, 0)["boot.entry"]["status"] == "passed"
    assert out(guest, "bootctl list | grep options:").count(NOHZ) == 1


def test_leaving_restores_the_first_state(guest, first_state):
    guest.run("tuned-adm off")
    guest.reboot()
    steps.wait_for_jobs(guest)
    assert {NOHZ, BY_HAND} & set(steps.running_arguments(guest)) == {BY_HAND}
    assert state(guest) == first_state
