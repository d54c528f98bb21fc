"""Routine commands and mishaps cost no boot argument, and no tuning. The tests are steps, and run in order."""

import json

import pytest

import services
import steps
from steps import ISOLATED, failed, out, verify

PROFILE = "epyc-lowlatency"
SETTINGS = steps.settings_path(PROFILE)
COPY = f"/var/lib/tuned-epyc/{PROFILE}-last-good.conf"
GRUB = "/boot/grub/grub.cfg"
NOHZ = f"nohz_full={ISOLATED}"
CONTINUED = "GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX \"'site.first=1 \\\n  site.last=1'\n"
TIMED_OUT = "[Service]\nExecStartPost=/bin/sleep infinity\nTimeoutStartSec=45\n"


def kernel_lines(guest):
    """The words of each entry's `linux` command, which may go on over several lines."""
    lines = [line.split() for line in out(guest, f"cat {GRUB}").replace("\\\n", "").splitlines()]
    return [words for words in lines if words[:1] == ["linux"]]


def restart(guest):
    guest.run("systemctl restart tuned")
    steps.wait_for_jobs(guest)


def test_a_continued_line_keeps_its_words_through_a_restart_and_a_purge(guest):
    services.boot_with_workload(guest, "hugepages = 8\n")
    guest.checkpoint("tuned")
    guest.run("cat >>/etc/default/grub && update-grub", input=CONTINUED, timeout=300)
    assert "site.first=1 \\\n" in out(guest, f"cat {GRUB}")
    made = kernel_lines(guest)
    assert {"site.first=1", "site.last=1", "$tuned_params"} <= set(made[0])
    restart(guest)
    assert kernel_lines(guest) == made
    guest.checkpoint("continued")
    guest.run("apt-get -qy purge tuned-profiles-epyc", timeout=600)
    assert kernel_lines(guest) == made
    assert NOHZ not in out(guest, f"cat {GRUB}")
    assert out(guest, "find /etc/grub.d /etc/default -name '*epyc*'") == ""


def test_a_cloud_drop_in_and_a_default_in_a_submenu_boot_tuned(guest):
    guest.rollback("continued")
    cloud = 'GRUB_CMDLINE_LINUX_DEFAULT="cloud.opt=1"\nGRUB_DEFAULT="1>0"\n'
    guest.write("/etc/default/grub.d/50-cloudimg-settings.cfg", cloud)
    guest.run("update-grub", timeout=300)
    guest.reboot()
    running = steps.running_arguments(guest)
    assert [running.count(word) for word in ("site.first=1", "site.last=1", "cloud.opt=1", NOHZ)] == [1] * 4
    checks = verify(guest, 0)
    assert checks["boot.entry"]["status"] == "passed" and "boot.grub_defaults" not in checks


def test_a_start_that_times_out_leaves_the_next_boot_tuned(guest):
    guest.rollback("tuned")
    before = out(guest, f"cksum {GRUB} /etc/tuned/bootcmdline")
    guest.write("/run/systemd/system/tuned.service.d/slow.conf", TIMED_OUT)
    guest.run("systemctl daemon-reload && systemctl stop tuned && : >/var/log/tuned/tuned.log")
    guest.run("! systemctl start tuned", timeout=300)
    assert out(guest, "systemctl show --value -p Result tuned") == "timeout"
    assert "rolling back all changes" in out(guest, "cat /var/log/tuned/tuned.log")
    steps.wait_for_jobs(guest)
    assert out(guest, f"cksum {GRUB} /etc/tuned/bootcmdline") == before
    guest.run(f"test -e {COPY}")


def test_another_profile_that_is_chosen_while_tuned_is_down_takes_the_arguments_out(guest):
    guest.run("rm /run/systemd/system/tuned.service.d/slow.conf && systemctl daemon-reload")
    steps.activate(guest, "balanced")
    guest.run(f"test ! -e {COPY}")
    assert NOHZ not in out(guest, f"cat {GRUB} /etc/tuned/bootcmdline")


def assert_last_good_settings_are_in_force(guest):
    checks = verify(guest, 1)
    assert failed(checks) == {"profile.active"}
    assert "line 2" in checks["profile.active"]["actual"] and "last good" in checks["profile.active"]["actual"]
    assert json.loads(out(guest, "epyc-tune status --format json"))["profile"] == PROFILE
    assert out(guest, "cat /proc/sys/vm/stat_interval") == "3600"


def test_a_restart_with_a_typo_moves_no_thread(guest):
    guest.rollback("tuned")
    before = services.threads(guest, "feed")
    guest.run(f"echo idel = c1 >>{SETTINGS}")
    restart(guest)
    assert services.threads(guest, "feed") == before
    assert_last_good_settings_are_in_force(guest)


def test_a_boot_with_a_typo_is_tuned(guest):
    threads, arguments = services.threads(guest, "feed"), steps.running_arguments(guest)
    guest.reboot()
    assert (services.threads(guest, "feed"), steps.running_arguments(guest)) == (threads, arguments)
    assert_last_good_settings_are_in_force(guest)
    guest.checkpoint("typo")


def test_choosing_the_profile_still_refuses_the_typo_and_loses_nothing(guest):
    threads = services.threads(guest, "feed")
    done = guest.run(f"tuned-adm profile {PROFILE}", check=False)
    assert done.returncode and "idel" in done.stdout + done.stderr
    steps.wait_for_jobs(guest)
    assert services.threads(guest, "feed") == threads
    assert NOHZ in out(guest, f"cat {GRUB}")
    assert_last_good_settings_are_in_force(guest)


@pytest.mark.parametrize("command", ["tuned-adm off", "tuned-adm profile balanced", "epyc-tune reset"])
def test_leaving_forgets_the_copy_and_the_arguments(guest, command):
    guest.rollback("typo")
    guest.run(command, timeout=300)
    steps.wait_for_jobs(guest)
    guest.run(f"test ! -e {COPY}")
    assert NOHZ not in out(guest, f"cat {GRUB} /etc/tuned/bootcmdline")
