"""GRUB: the entry that it will boot, and changes that leave its files whole."""

import errno
import os
import re

import pytest

import fake_loaders
from fake_host import GRUB_TOOLS, FakeHost, Killed
from test_failures import failing, full
from tuned_epyc import process
from tuned_epyc.bootloader import boot_record, loaders, tuned_variable
from tuned_epyc.bootloader.interface import Damaged, Unknown
from tuned_epyc.bridge import active_profile, hooks
from tuned_epyc.reconciler import life_cycle
from tuned_host import (
    GRUB,
    SITE_PROFILES,
    activate,
    during,
    install,
    load,
    next_boot,
    reboot,
    roll_back_for_off,
    start_plugin,
    verdict,
)

GRUBENV = "/boot/grub/grubenv"
HEADER = """### BEGIN /etc/grub.d/00_header ###
if [ -s $prefix/grubenv ]; then
  load_env
fi
if [ "${next_entry}" ] ; then
   set default="${next_entry}"
else
   set default="DEFAULT"
fi
if [ x"${feature_menuentry_id}" = xy ]; then menuentry_id_option="--id"; else menuentry_id_option=""; fi
export menuentry_id_option
function savedefault
{
  set default=never
}
### END /etc/grub.d/00_header ###
set tuned_params="a=1 b"
"""
MENU = """### BEGIN /etc/grub.d/10_linux ###
menuentry 'Debian' --class gnu $menuentry_id_option 'simple' {
\tif [ x$grub_platform = xxen ]; then insmod xzio; fi
\tlinux\t/vmlinuz-6.12 new $tuned_params
}
submenu 'Advanced' {
\tmenuentry 'Debian, with Linux 6.12 (recovery mode)' {
\t\tlinux\t/vmlinuz-6.12 single
\t}
\tmenuentry 'Debian, with Linux 6.1' $menuentry_id_option 'old' {
\t\tlinux\t/vmlinuz-6.1 old $tuned_params
\t}
}
### END /etc/grub.d/10_linux ###
### BEGIN /etc/grub.d/40_custom ###
# Don't count this menuentry "Comment" {
if [ "$grub_platform" = "efi" ]; then
\tmenuentry 'Firmware' { fwsetup; }
fi
  menuentry "Vendor kernel" --id=vendor {
    linux /vendor vendor \\
      "acpi_osi=Windows 2015" 'mem=$1'
  }
menuentry --class x 'It'\\''s > 1' { linux /odd odd; }
if search --file /efi/ms; then menuentry Maybe { linux /maybe maybe; }; fi
menuentry Windows { chainloader +1; }
if [ -f ${config_directory}/custom.cfg ]; then source ${config_directory}/custom.cfg; fi
### END /etc/grub.d/40_custom ###"""
SECTION = """### BEGIN /etc/grub.d/01_tuned_epyc ###
set tuned_params="{}"
export tuned_params
### END /etc/grub.d/01_tuned_epyc ###
"""
VENDOR = ["vendor", "acpi_osi=Windows 2015", "mem=$1"]
ENTRIES = "/boot/loader/entries"


@pytest.fixture
def host(tmp_path, monkeypatch):
    found = install(FakeHost(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: found)
    write(found)
    found.put("/etc/default/grub", 'GRUB_CMDLINE_LINUX_DEFAULT="new"')
    found.put(tuned_variable.TUNED_FILE, "# TUNED_BOOT_CMDLINE is set below.\nTUNED_BOOT_CMDLINE=")
    return found


def write(host, default="0", more=""):
    host.put(GRUB, f"{HEADER.replace('DEFAULT', default)}{MENU}\n{more}")


def editenv(host, path, *words):
    done = process.run([GRUB_TOOLS + "/grub-editenv", host.path(path), *words])
    assert done.status == 0, done.err
    return done.out


def boot_files(host):
    return {path: host.read_bytes(path) for path in host.glob("/boot/grub*/*") + host.glob(ENTRIES + "/*")}


@pytest.mark.parametrize(
    ("default", "more", "expected"),
    [
        ("0", "", ["new", "a=1", "b"]),
        ("simple", "", ["new", "a=1", "b"]),
        ("Advanced>Debian, with Linux 6.1", "", ["old"]),
        ("${saved_entry}", "", ["old"]),
        ("1", "", ["single"]),
        ("1>1", "", ["old"]),
        ("1>1", "export tuned_params", ["old", "a=1", "b"]),
        ("Vendor kernel", "", VENDOR),
        ("vendor", "", VENDOR),
        ("2", "", VENDOR),
        ("0", "set default=vendor", VENDOR),
        ("0", "default='Vendor kernel'", VENDOR),
        ("0", "if [ -n x -a a != b ]; then set default=2; fi", VENDOR),
        ("2", "if [ -z x -o a = b ]; then set default=0; fi", VENDOR),
        ("It's >> 1", "", ["odd"]),
        ("Mine", "", ["mine"]),
        ("0", 'if [ -f "/.snapshots/grub.cfg" ]; then source "/.snapshots/grub.cfg"; fi', ["new", "a=1", "b"]),
        ("0", "set tuned_params=later", ["new", "later"]),
    ],
)
def test_the_default_entry_is_the_one_read(host, default, more, expected):
    editenv(host, GRUBENV, "set", "saved_entry=Advanced>old")
    host.put("/boot/grub/custom.cfg", "menuentry Mine {\nlinux /mine mine\n}")
    write(host, default, more)
    assert next_boot(host) == expected


def test_an_entry_that_is_chosen_for_one_boot_is_the_one_read(host):
    editenv(host, GRUBENV, "set", "next_entry=vendor")
    assert next_boot(host) == VENDOR


def test_under_efi_the_firmwares_entry_takes_a_number(host):
    host.put("/sys/firmware/efi/systab", "")
    write(host, "3")
    assert next_boot(host) == VENDOR


@pytest.mark.parametrize(
    ("default", "more"),
    [
        ("no such entry", ""),
        ("Comment", ""),
        ("Advanced>gone", ""),
        ("99", ""),
        ("Maybe", ""),
        ("6", "menuentry Late { linux /late late; }"),
        ("Windows", ""),
        ("0", "if keystatus --shift; then set default=1; fi"),
        ("0", "if cpuid -l; then set tuned_params=c; fi"),
        ("0", "source ($root)/boot/grub/site.cfg"),
        ("0", "configfile $prefix/site.cfg"),
        ("0", "savedefault"),
    ],
)
def test_a_default_that_cannot_be_told_is_never_guessed(host, default, more):
    activate(host, "epyc-hpc")
    reboot(host)
    write(host, default, more)
    with pytest.raises(Unknown, match="cannot be told"):
        next_boot(host)
    assert verdict(host)[1]["boot.entry"].status == "unavailable"
    host.put("/proc/cmdline", "ro")
    assert verdict(host)[1]["boot.entry"].status == "failed"


def test_a_cut_is_noticed_unless_it_falls_between_two_sections_after_the_kernels(host):
    whole, loader = host.read(GRUB), loaders.find(host)
    for size in range(0, len(whole), 7):
        with open(host.path(GRUB), "w") as stream:
            stream.write(whole[:size])
        if size > len(HEADER) and re.search(r"### END .*\n?[# BEGIN]*$", whole[:size]):
            assert loader.default_entry().arguments == ["new", "a=1", "b"]
        else:
            with pytest.raises(Damaged):
                loader.default_entry()


@pytest.mark.parametrize("text", ["", HEADER[:200], HEADER, HEADER + MENU + "\nif true; then fi", None])
@pytest.mark.parametrize("profile", ["epyc-hpc", ""])
def test_a_damaged_configuration_fails_with_the_command_that_repairs_it(host, text, profile):
    activate(host, "epyc-hpc")
    reboot(host)
    host.put("/boot/grub/i386-pc/normal.mod", "")
    host.remove(GRUB) if text is None else host.put(GRUB, text)
    said = " ".join(activate(host, "epyc-hpc"))
    assert "Do not reboot" in said and "Reboot to finish" not in said
    load(host, profile)
    status, checks = verdict(host)
    assert (status, "do not reboot" in checks["boot.entry"].actual) == (1, True)
    assert f"`grub-mkconfig -o {GRUB}`" in checks["boot.entry"].fix


def test_a_configuration_that_cannot_be_read_fails(host):
    activate(host, "epyc-hpc")
    reboot(host)
    with failing(host, "read", GRUB, errno.EIO):
        assert "Do not reboot" in verdict(host)[1]["boot.entry"].fix


def test_installing_touches_only_generated_entries_and_outlasts_grub_mkconfig(host):
    host.put(GRUB, host.read(GRUB).replace(" $tuned_params", "").replace('set tuned_params="a=1 b"\n', ""))
    assert loaders.install(host, ["c=1", "memmap=4G$8G"]) == ("Reboot to finish, then run epyc-verify.",)
    ours = SECTION.format(r"c=1 memmap=4G\$8G")
    assert host.read(GRUB) == HEADER.replace("DEFAULT", "0").replace('set tuned_params="a=1 b"\n', ours) + MENU
    assert next_boot(host) == ["new", "c=1", "memmap=4G$8G"]
    host.put(GRUB, fake_loaders.grub_mkconfig(host))
    assert next_boot(host) == ["new", "c=1", "memmap=4G$8G"]


@pytest.mark.parametrize("word", ['a="b c"', "a=`reboot`", "a=${x}", "a='b'", "a=b\\"])
def test_a_childs_argument_with_shell_syntax_is_left_out_and_named(host, word):
    host.put(f"{SITE_PROFILES}/site/tuned.conf", f"[main]\ninclude=epyc-hpc\n[bootloader]\ncmdline_site=ok {word}")
    assert "is left out" in " ".join(activate(host, "site"))
    assert next_boot(host) == ["new", "iommu=pt", "tsc=nowatchdog", "ok"]


def child(host, lines):
    host.put(f"{SITE_PROFILES}/site/tuned.conf", f"[main]\ninclude=epyc-hpc\n[bootloader]\n{lines}")
    return " ".join(activate(host, "site"))


def test_a_quoted_argument_passes_once_it_is_added_by_hand(host):
    host.put(GRUB, host.read(GRUB).replace(" new ", ' "a=b c" '))
    child(host, 'cmdline_site=a="b c"')
    assert verdict(host)[1]["boot.entry"].status == "passed"


def test_a_child_can_keep_the_arguments_out(host):
    activate(host, "epyc-hpc")
    child(host, "skip_grub_config=True")
    assert next_boot(host) == ["new"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("initrd_add_img=/x.img", ["initrd_add_img"]),
        (f"initrd_add_dir=/x\ngrub2_cfg_file={GRUB}", ["grub2_cfg_file", "initrd_add_dir"]),
        (f"initrd_add_dir=/x\ngrub2_cfg_file={GRUB}\nuname_regex=.", []),
    ],
)
def test_a_childs_options_for_tuneds_own_plugin_are_not_dropped_in_silence(host, lines, expected):
    assert re.findall(r"(\w+) is not applied", child(host, lines)) == expected


def test_arguments_that_outlast_our_profile_are_not_taken_for_the_next_profiles(host):
    child(host, 'cmdline_site=a="b c"')
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    load(host, "other")
    host.apply()
    assert next_boot(host) == ["new"]


@pytest.mark.parametrize("method", ["stop", "reload"])
def test_a_stop_a_restart_and_a_reload_of_tuned_write_no_file(host, method):
    """systemd's stop, and its time-out, reach the controller's `stop` too."""
    activate(host, "epyc-hpc")
    host.changes = []
    during(method, hooks.deactivate)
    life_cycle.apply(host)
    start_plugin(load(host, "epyc-hpc").options("epyc")["plan"])
    assert [change for change in host.changes if change.startswith(("/boot", "/etc", "/var"))] == []


@pytest.mark.parametrize("call", [["disable"], ["switch_profile", "other"], ["auto_profile"]])
def test_each_way_of_leaving_with_tuned_adm_clears_before_it_returns(host, call):
    activate(host, "epyc-hpc")
    during(call[0], hooks.deactivate, *call[1:])
    assert next_boot(host) == ["new"]


@pytest.mark.parametrize("folder", ["/boot", "/etc"])
def test_on_a_full_disk_the_old_configuration_stays_and_no_reboot_is_promised(host, folder):
    before = boot_files(host)
    with full(host, folder):
        (said,) = activate(host, "epyc-hpc")
    assert "were not installed" in said and "No space" in said
    assert (boot_files(host), verdict(host)[0]) == (before, 1)


def test_if_tuned_lost_the_name_of_its_profile_the_entry_stays(host):
    plan, before = load(host, "epyc-hpc").options("epyc")["plan"], boot_files(host)
    host.put(active_profile.ACTIVE, "")
    with pytest.raises(Exception, match="could not write /etc/tuned/active_profile"):
        start_plugin(plan)
    assert (boot_files(host), host.changes[-1]) == (before, "systemctl restart epyc-tune.service")


def test_arguments_of_a_longer_plan_that_could_not_be_taken_out_fail(host):
    activate(host, "epyc-hpc")
    reboot(host)
    with full(host, "/boot"):
        activate(host, "epyc-eda")
    assert "iommu=pt is not in the plan" in verdict(host)[1]["boot.entry"].actual


@pytest.mark.parametrize("finish", [life_cycle.reset, life_cycle.apply])
def test_leaving_with_boot_unwritable_says_so_and_is_finished_later(host, finish):
    activate(host, "epyc-hpc")
    with full(host, "/boot"):
        (said,) = roll_back_for_off()
    assert GRUB in said and "`epyc-tune reset`" in said
    load(host, "")
    assert "took the arguments out of the boot entry" in finish(host).changes
    assert (next_boot(host), boot_record.is_installed(host)) == (["new"], False)


@pytest.mark.parametrize("profile", ["", "other"])
@pytest.mark.parametrize("forget", [boot_record.note_withdrawn, lambda host: host.remove(boot_record.PATH)])
def test_reset_goes_by_the_boot_entry_and_not_by_the_record(host, profile, forget):
    host.put(f"{SITE_PROFILES}/other/tuned.conf", "[main]")
    activate(host, "epyc-hpc")
    tuned_variable.save(host, [])
    forget(host)
    load(host, profile)
    life_cycle.reset(host)
    assert next_boot(host) == ["new"]


def test_clearing_keeps_every_other_byte_the_mode_and_the_link(host):
    host.put("/boot/grub2/grub.cfg", "")
    real = host.path("/boot/grub2/grub.cfg")
    with open(real, "wb") as stream:
        stream.write(HEADER.encode() + b"menuentry 'caf\xe9' {\r\n")
    os.chmod(real, 0o600)
    os.symlink("../boot/grub2/grub.cfg", host.path("/etc/grub2.cfg"))
    assert loaders.clear(host, False)
    with open(real, "rb") as stream:
        assert stream.read() == HEADER.replace("a=1 b", "").encode() + b"menuentry 'caf\xe9' {\r\n"
    assert (os.stat(real).st_mode & 0o777, os.path.islink(host.path("/etc/grub2.cfg"))) == (0o600, True)


@pytest.fixture
def bls(host):
    """RHEL's layout under EFI, where /etc/grub2-efi.cfg may be a stub."""
    host.remove(GRUB)
    host.put("/sys/firmware/efi/systab", "")
    host.put("/etc/grub2-efi.cfg", "search --set=dev UUID\nconfigfile $prefix/grub.cfg")
    host.put("/boot/grub2/grub.cfg", HEADER.replace("DEFAULT", "${saved_entry}") + "insmod blscfg\nblscfg")
    editenv(host, "/boot/grub2/grubenv", "set", "kernelopts=ro")
    options = {"5.14.0-427": "$kernelopts new $tuned_params", "5.14.0-70": "$kernelopts old", "0-rescue": "rescue"}
    for version, line in options.items():
        host.put(f"{ENTRIES}/7e-{version}.conf", f"title RHEL ({version})\nlinux /vmlinuz\noptions {line}")
    fake_loaders.grubby(host, [f"7e-{version}" for version in options])
    return host


@pytest.mark.parametrize(
    ("saved", "more", "expected"),
    [
        ("", "", ["ro", "new", "a=1", "b"]),
        ("7e-5.14.0-70", "", ["ro", "old"]),
        ("1", "", ["ro", "old"]),
        ("RHEL (5.14.0-70)", "", ["ro", "old"]),
        ("7e-5.14.0-427", "set default=2", ["rescue"]),
        ("Mine", "menuentry Mine { linux /mine mine; }", ["mine"]),
    ],
)
def test_the_default_bls_entry_is_the_one_read(bls, saved, more, expected):
    editenv(bls, "/boot/grub2/grubenv", "set", f"saved_entry={saved}")
    bls.put("/boot/grub2/grub.cfg", bls.read("/boot/grub2/grub.cfg") + "\n" + more)
    assert next_boot(bls) == expected


def test_without_grubby_a_bls_entry_is_found_by_name_but_not_by_number(bls):
    del bls.tools["grubby"]
    with pytest.raises(Unknown):
        next_boot(bls)
    editenv(bls, "/boot/grub2/grubenv", "set", "saved_entry=7e-5.14.0-70")
    assert next_boot(bls) == ["ro", "old"]


@pytest.mark.parametrize(("image", "error"), [("(hd0,gpt2)/vmlinuz", Damaged), ("(tftp)/vmlinuz", Unknown)])
def test_a_missing_configuration_is_damage_unless_the_host_boots_from_the_network(bls, image, error):
    bls.remove("/boot/grub2/grub.cfg")
    bls.put("/proc/cmdline", f"BOOT_IMAGE={image}")
    with pytest.raises(error):
        next_boot(bls)


def test_an_empty_bls_entry_is_damage(bls):
    bls.put(f"{ENTRIES}/7e-5.14.0-427.conf", "")
    with pytest.raises(Damaged, match="names no kernel"):
        next_boot(bls)


@pytest.mark.parametrize("arguments", [["c=1"], ["c" * 1000]])
def test_bls_entries_get_the_arguments_and_lose_them_and_grubenv_keeps_its_room(bls, arguments):
    editenv(bls, "/boot/grub2/grubenv", "set", "saved_entry=1")
    before = boot_files(bls)
    editenv(bls, "/boot/grub2/grubenv", "set", "tuned_params=stale")
    loaders.install(bls, arguments)
    assert next_boot(bls) == ["ro", "old", *arguments]
    assert bls.read_bytes("/boot/grub2/grubenv") == before["/boot/grub2/grubenv"]
    assert "tuned" not in bls.read(f"{ENTRIES}/7e-0-rescue.conf") + bls.read("/etc/default/grub")
    loaders.clear(bls, False)
    assert boot_files(bls) == {path: data.replace(b"a=1 b", b"") for path, data in before.items()}


@pytest.mark.parametrize("point", range(1, 10))
def test_a_kill_leaves_the_old_arguments_or_the_new(bls, point):
    bls.changes, bls.die_after = [], point
    with pytest.raises(Killed):
        loaders.install(bls, ["c=1"])
    assert next_boot(bls) in (["ro", "new", "a=1", "b"], ["ro", "new", "c=1"])


def test_a_boot_record_of_format_1_opens(host):
    fields = '"changed_in": "b1", "withdrawn_in": "", "earlier": ["x"], "machine": "m", "earlier_machine": ""'
    host.put(boot_record.PATH, f'{{"schema_version": 1, "arguments": ["iommu=pt"], {fields}}}')
    assert boot_record.read(host) == (["iommu=pt"], "b1", "", ["x"], "m", "")
