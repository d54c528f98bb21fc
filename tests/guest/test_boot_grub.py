"""GRUB's configuration stays whole, and verify judges the entry that GRUB really boots. The tests run in order."""

import re

import pytest

import steps
from steps import ISOLATED, activate, failed, out, verify

PROFILE = "epyc-lowlatency"
GRUB = "/boot/grub/grub.cfg"
FILES = f"{GRUB} /boot/grub/grubenv /etc/default/grub /etc/tuned/bootcmdline"
NOHZ = f"nohz_full={ISOLATED}"
# The second command takes each block that anyone frees, as a process that appends to a log does.
FILL = """
fallocate -l $(($(stat -fc %f /) * 4096 - 20000000)) /filler
systemd-run -q --unit=appender sh -c 'while :; do cat /dev/zero >>/appended; done 2>/dev/null'
until [ $(stat -fc %a /) = 0 ] && ! head -c 4096 /dev/zero >/probe 2>/dev/null; do sleep 1; done
"""


def test_activation_installs_each_argument_once_and_update_grub_keeps_it(guest):
    guest.install_ours()
    child = f"[main]\ninclude={PROFILE}\n[bootloader]\ncmdline_site=audit=0 site=4G\\$8G\n"
    guest.write(f"{steps.site_profiles(guest)}/site/tuned.conf", child)
    assert "Reboot to finish" in activate(guest, "site")
    assert verify(guest, 3)["boot.entry"]["status"] == "passed"
    entry = steps.snapshot(guest)["boot entry"]
    assert [entry.count(word) for word in (NOHZ, "audit=0", "site=4G\\$8G")] == [1, 1, 1]
    guest.run("update-grub", timeout=300)
    assert steps.snapshot(guest)["boot entry"] == entry


def test_a_restart_of_tuned_writes_no_boot_file(guest):
    before = out(guest, f"stat -c '%i %y' {FILES}")
    guest.run("systemctl restart tuned")
    steps.wait_for_jobs(guest)
    assert out(guest, f"stat -c '%i %y' {FILES}") == before


def test_on_a_full_disk_the_old_configuration_stays_and_boots(guest):
    before = out(guest, f"cksum {FILES}")
    guest.run(FILL, timeout=300)
    guest.run("systemctl restart tuned")
    said = guest.run("tuned-adm profile epyc-hpc 2>&1", check=False).stdout
    guest.run("systemctl stop appender && rm /filler /appended /probe")
    assert out(guest, f"cksum {FILES}") == before
    assert "No space left on device" in said and "Reboot to finish" not in said
    # TuneD writes this file in place, so the full disk may have emptied it.
    guest.write("/etc/tuned/active_profile", "site\n")
    guest.write("/etc/tuned/profile_mode", "manual\n")
    guest.reboot()
    assert {NOHZ, "audit=0", "site=4G$8G"} <= set(steps.running_arguments(guest))
    verify(guest, 0)


@pytest.mark.parametrize(
    "damage",
    [
        f": >{GRUB}",
        f"truncate -s $(grep -bom1 'root=UUID' {GRUB} | cut -d: -f1) {GRUB}",
        f"sed -i 's/^set tuned_initrd=.*/if true; then fi/' {GRUB}",
        f"rm {GRUB}",
    ],
)
def test_a_damaged_configuration_fails_and_the_fix_repairs_it(guest, damage):
    guest.run(damage)
    checks = verify(guest, 1)
    assert failed(checks) == {"boot.entry"} and "do not reboot" in checks["boot.entry"]["actual"]
    guest.run(re.search("`(.*)`", checks["boot.entry"]["fix"]).group(1), timeout=300)
    verify(guest, 0)


def test_activation_on_a_cut_configuration_promises_no_reboot(guest):
    guest.run(f"cp {GRUB} /root/whole && truncate -s 2000 {GRUB}")
    said = activate(guest, PROFILE)
    guest.run(f"cp /root/whole {GRUB}")
    assert "Do not reboot" in said and "Reboot to finish" not in said
    activate(guest, "site")
    verify(guest, 0)


def test_an_entry_in_a_submenu_fails_without_the_export_and_a_restart_mends_it(guest):
    guest.checkpoint("healthy")
    guest.run(f'sed -i \'s/set default="0"/set default="1>0"/\' {GRUB}')
    verify(guest, 0)
    guest.run(f"sed -i '/^export tuned_params/d' {GRUB}")
    assert "systemctl restart tuned" in verify(guest, 1)["boot.entry"]["fix"]
    guest.run("systemctl restart tuned")
    verify(guest, 0)


def test_a_default_that_is_not_in_the_menu_is_not_passed(guest):
    guest.run("grub-editenv - set next_entry=Gone")
    check = verify(guest, 0)["boot.entry"]
    guest.run("grub-editenv - unset next_entry")
    assert (check["status"], "'Gone'" in check["actual"]) == ("unavailable", True)


@pytest.mark.parametrize("default", ["vendor-id", "Vendor kernel"])
def test_a_custom_default_entry_without_the_arguments_fails(guest, default):
    if default == "vendor-id":
        body = out(guest, f"sed -n '/^menuentry/,/^}}/p' {GRUB} | sed '1d; s/.tuned_params/vendor=1/'")
        guest.run("cat >>/etc/grub.d/40_custom", input=f'menuentry "Vendor kernel" --id vendor-id {{\n{body}\n')
    guest.run(f"sed -i 's/^GRUB_DEFAULT=.*/GRUB_DEFAULT=\"{default}\"/' /etc/default/grub && update-grub", timeout=300)
    checks = verify(guest, 1)
    assert failed(checks) == {"boot.entry"} and f"{NOHZ} is missing" in checks["boot.entry"]["actual"]


def test_grub_boots_that_entry_too(guest):
    guest.reboot()
    assert {"vendor=1", NOHZ} & set(steps.running_arguments(guest)) == {"vendor=1"}


@pytest.mark.parametrize("then", ["epyc-tune reset", "apt-get -qy purge tuned-profiles-epyc"])
def test_leaving_with_boot_read_only_says_so_and_can_be_finished(guest, then):
    guest.rollback("healthy")
    said = out(guest, "mount --bind -o ro /boot /boot && tuned-adm off 2>&1")
    assert GRUB in said and "epyc-tune reset" in said
    steps.wait_for_jobs(guest)
    done = guest.run("epyc-tune reset", check=False)
    assert (done.returncode, GRUB in done.stderr) == (1, True)
    # Release 1.3.0 recorded the arguments as gone at this point.
    guest.run("""sed -i 's/"withdrawn_in": ""/"withdrawn_in": "earlier"/' /var/lib/tuned-epyc/boot.json""")
    guest.run(f"umount /boot && {then}", timeout=600)
    assert NOHZ not in out(guest, f"cat {FILES}")
