"""The arguments outlast grub-mkconfig and new kernels, and the administrator's words outlast our edits."""

import os
import re

import pytest

import fake_loaders
from fake_loaders import SOURCE, grub2_mkconfig, grub_mkconfig, kernel_install
from test_boot_grub import ENTRIES, GRUBENV, bls, boot_files, editenv, host, write  # noqa: F401
from tuned_epyc.bootloader import additions, grub_config, grub_script, loaders
from tuned_epyc.bootloader.interface import Damaged, Unknown
from tuned_epyc.reconciler import life_cycle
from tuned_host import GRUB, activate, load, next_boot, reboot, roll_back_for_off, verdict

# ruff: noqa: F811
DEFAULTS = "/etc/default/grub"
CLOUD = "/etc/default/grub.d/50-cloudimg-settings.cfg"
HPC = ["iommu=pt", "tsc=nowatchdog"]
REBOOT = ("Reboot to finish, then run epyc-verify.",)
NEW_ENTRY = "id-5.14.0-500"


@pytest.fixture(params=["Debian", "SUSE"])
def classic(host, request):
    if request.param == "Debian":
        fake_loaders.reads_drop_ins(host)
    regenerate(host)
    return host


def regenerate(host):
    host.put(GRUB, grub_mkconfig(host))


def leave(host):
    assert roll_back_for_off() == ()
    load(host, "")


def append(host, path, line):
    host.put(path, f"{host.read(path)}\n{line}")


@pytest.mark.parametrize("already_active", [False, True])
def test_a_continued_line_keeps_its_later_words(classic, already_active):
    if already_active:
        activate(classic, "epyc-hpc")
    append(classic, DEFAULTS, "GRUB_CMDLINE_LINUX='console=ttyS0 \\\n  root=/dev/vg/root'")
    regenerate(classic)
    own = ["console=ttyS0", "root=/dev/vg/root", "new"]
    assert (activate(classic, "epyc-hpc"), next_boot(classic)) == (REBOOT, own + HPC)
    leave(classic)
    assert next_boot(classic) == own


def test_a_line_that_was_cut_fails_with_the_command_that_repairs_it(classic):
    append(classic, DEFAULTS, "GRUB_CMDLINE_LINUX='console=ttyS0 \\\n  site.opt=1'")
    regenerate(classic)
    classic.put(GRUB, classic.read(GRUB).replace("\\\n", "\\ $tuned_params\n"))
    assert "update-grub" in activate(classic, "epyc-hpc")[0]
    assert "update-grub" in verdict(classic)[1]["boot.entry"].fix
    regenerate(classic)
    assert next_boot(classic) == ["console=ttyS0", "site.opt=1", "new", *HPC]


@pytest.mark.parametrize("path", [CLOUD, DEFAULTS])
@pytest.mark.parametrize("value", ['"console=ttyS0"', '"console=ttyS0 \\$tuned_params"'])
def test_on_debian_an_assignment_that_comes_later_drops_and_doubles_nothing(host, path, value):
    fake_loaders.reads_drop_ins(host)
    activate(host, "epyc-hpc")
    reboot(host)
    host.put(path, f"GRUB_CMDLINE_LINUX_DEFAULT={value}")
    regenerate(host)
    status, checks = verdict(host)
    assert (next_boot(host), status, "boot.grub_defaults" in checks) == (["console=ttyS0", *HPC], 0, False)


@pytest.mark.parametrize("value", ["quiet\n", "quiet ds=nocloud;s=x", "quiet #old", "quiet -- for-init"])
def test_on_debian_the_arguments_go_before_whatever_ends_the_kernels_line(host, value):
    fake_loaders.reads_drop_ins(host)
    activate(host, "epyc-hpc")
    host.put(CLOUD, f"GRUB_CMDLINE_LINUX_DEFAULT='{value}'")
    regenerate(host)
    assert next_boot(host)[:3] == [*HPC, "quiet"]


def test_a_file_that_sorts_after_ours_is_named(host):
    fake_loaders.reads_drop_ins(host)
    activate(host, "epyc-hpc")
    host.put("/etc/default/grub.d/zzzz.cfg", "export GRUB_CMDLINE_LINUX_DEFAULT=quiet")
    assert "zzzz.cfg will make update-grub drop" in verdict(host)[1]["boot.grub_defaults"].actual


def test_without_drop_ins_our_line_moves_after_a_later_assignment(host):
    activate(host, "epyc-hpc")
    append(host, DEFAULTS, "GRUB_CMDLINE_LINUX_DEFAULT=later\\")
    host.put(CLOUD, "GRUB_CMDLINE_LINUX_DEFAULT=unread")
    assert verdict(host)[1]["boot.grub_defaults"].actual.startswith(DEFAULTS + " ")
    activate(host, "epyc-hpc")
    regenerate(host)
    assert (next_boot(host), host.read(DEFAULTS).count("tuned_params")) == (["later", *HPC], 1)
    assert "boot.grub_defaults" not in verdict(host)[1]


def test_an_entry_in_a_submenu_has_the_arguments_before_and_after_grub_mkconfig(classic):
    editenv(classic, GRUBENV, "set", "saved_entry=Advanced>6.1")
    assert (activate(classic, "epyc-hpc"), next_boot(classic)) == (REBOOT, ["new", *HPC])
    regenerate(classic)
    assert next_boot(classic) == ["new", *HPC]
    classic.changes = []
    assert (loaders.install(classic, HPC), classic.changes) == (REBOOT, [])


def test_leaving_removes_our_files_and_debians_defaults_were_never_touched(host):
    fake_loaders.reads_drop_ins(host)
    before = host.read(DEFAULTS)
    activate(host, "epyc-hpc")
    assert len(host.glob("/etc/grub.d/*") + host.glob("/etc/default/grub.d/*")) == 2
    leave(host)
    assert (host.glob("/etc/grub.d/*"), host.glob("/etc/default/grub.d/*"), host.read(DEFAULTS)) == ([], [], before)
    assert "epyc" not in host.read(GRUB)


def test_the_administrators_own_addition_to_the_variable_stays(host):
    write(host, more='set tuned_params="$tuned_params mine"\nset tuned_params=x; set other=1')
    loaders.install(host, ["c"])
    assert host.read(GRUB).endswith('set tuned_params="$tuned_params mine"\nset tuned_params="c"; set other=1')


def test_an_edit_that_would_change_anything_else_is_not_written(host):
    write(host, more="echo 'Help:\nset tuned_params=example\n'")
    before = boot_files(host)
    (said,) = loaders.install(host, ["c"])
    assert f"not installed: {GRUB} would not read back" in said and "update-grub" in said
    assert boot_files(host) == before


def test_an_edit_that_grubs_checker_rejects_is_not_written(host, monkeypatch):
    before = boot_files(host)
    monkeypatch.setattr(grub_config, "edited", lambda path, arguments, text: text + "fi")
    assert "would not read back" in loaders.install(host, ["c"])[0]
    assert boot_files(host) == before


@pytest.mark.parametrize("path", [GRUB, "/boot/grub/custom.cfg"])
def test_a_file_that_only_our_parser_rejects_is_no_reason_not_to_reboot(host, path):
    activate(host, "epyc-hpc")
    reboot(host)
    nested = "if true; then\n" * 600 + "true\n" + "fi\n" * 600
    with pytest.raises(ValueError, match="nested"):
        grub_script.parse(nested)
    host.put(path, f"{host.get(path) or ''}\n{nested}")
    status, checks = verdict(host)
    assert (status, checks["boot.entry"].status) == (0, "unavailable")
    (said,) = activate(host, "epyc-hpc")
    assert "though GRUB can" in said and "not reboot" not in said
    leave(host)
    assert "iommu" not in host.read(GRUB)


def test_entries_that_a_function_adds_are_no_reason_not_to_reboot(host):
    host.put(GRUB, "### END /etc/grub.d/00_header ###\nfunction add { menuentry A { linux /a; }; }\nadd")
    with pytest.raises(Unknown):
        next_boot(host)


@pytest.fixture
def rhel(bls):
    """With the entry of a running kernel alone, and no /etc/kernel/cmdline."""
    for path in bls.glob(ENTRIES + "/*"):
        bls.remove(path)
    bls.put(f"{ENTRIES}/id-5.14.0-70.conf", "title RHEL\nlinux /vmlinuz\noptions ro new\ngrub_users $grub_users")
    bls.put("/proc/cmdline", "BOOT_IMAGE=(hd0,gpt2)/vmlinuz ro new")
    editenv(bls, "/boot/grub2/grubenv", "set", "saved_entry=id-5.14.0-70")
    return bls


def install_kernel(host):
    """Fedora's 20-grub.install first runs grub2-mkconfig if the defaults are the newer file."""
    if host.exists(SOURCE) and host.changed_at(SOURCE) < host.changed_at(DEFAULTS):
        grub2_mkconfig(host)
    kernel_install(host, "/boot", "5.14.0-500")
    editenv(host, "/boot/grub2/grubenv", "set", f"saved_entry={NEW_ENTRY}")


def test_bls_entries_keep_the_arguments_when_grub2_mkconfig_replaces_their_options(rhel):
    activate(rhel, "epyc-hpc")
    rhel.put(DEFAULTS, 'GRUB_CMDLINE_LINUX="audit=1"')
    grub2_mkconfig(rhel)
    assert next_boot(rhel) == ["ro", "audit=1", *HPC]
    install_kernel(rhel)
    assert next_boot(rhel) == ["ro", "audit=1", *HPC]
    leave(rhel)
    grub2_mkconfig(rhel)
    assert "tuned" not in str([rhel.read(path) for path in [SOURCE, *rhel.glob(ENTRIES + "/*")]])


@pytest.mark.parametrize("has_source", [False, True])
def test_an_edit_of_the_defaults_that_was_waiting_still_reaches_new_kernels(rhel, has_source):
    if has_source:
        rhel.put(SOURCE, "ro new")
        os.utime(rhel.path(SOURCE), (1000, 1000))
    rhel.put(DEFAULTS, 'GRUB_CMDLINE_LINUX="audit=1"')
    activate(rhel, "epyc-hpc")
    grub2_mkconfig(rhel)
    install_kernel(rhel)
    assert next_boot(rhel) == ["ro", "audit=1", *HPC]


def test_a_new_kernel_keeps_the_words_that_only_the_entries_have(rhel):
    rhel.put(f"{ENTRIES}/id-5.14.0-70.conf", "linux /vmlinuz\noptions ro new rd.luks.uuid=1")
    activate(rhel, "epyc-hpc")
    install_kernel(rhel)
    assert next_boot(rhel) == ["ro", "new", "rd.luks.uuid=1", *HPC]


def test_the_file_that_we_created_follows_the_entry_and_goes_after_leaving(rhel):
    entry = f"{ENTRIES}/id-5.14.0-70.conf"
    activate(rhel, "epyc-hpc")
    rhel.put(entry, rhel.read(entry).replace("ro new", "ro new nomodeset"))
    activate(rhel, "epyc-hpc")
    assert rhel.read(SOURCE) == "ro new nomodeset $tuned_params"
    reboot(rhel, " ".join(["ro new nomodeset", *HPC]))
    leave(rhel)
    assert rhel.read(SOURCE) == "ro new nomodeset"
    rhel.put("/proc/cmdline", "ro new nomodeset typed.at.the.menu")
    life_cycle.apply(rhel)
    assert not rhel.exists(SOURCE)


def test_with_kernelopts_grub2_mkconfig_doubles_nothing_even_after_a_repair(rhel):
    rhel.put(f"{ENTRIES}/id-5.14.0-70.conf", "linux /vmlinuz\noptions $kernelopts $tuned_params")
    append(rhel, DEFAULTS, "GRUB_ENABLE_BLSCFG=true")
    rhel.put("/boot/grub2/grub.cfg", "")
    assert "Do not reboot" in activate(rhel, "epyc-hpc")[0]
    grub2_mkconfig(rhel, replaces_options=False)
    assert next_boot(rhel) == ["ro", "new", *HPC]


@pytest.mark.parametrize("saved", ["id-5.14.0-70", "gone"])
def test_a_new_kernels_entry_has_the_arguments_once_and_loses_them(rhel, saved):
    editenv(rhel, "/boot/grub2/grubenv", "set", f"saved_entry={saved}")
    activate(rhel, "epyc-hpc")
    reboot(rhel, " ".join(["BOOT_IMAGE=/vmlinuz ro new", *HPC]))
    install_kernel(rhel)
    assert next_boot(rhel) == ["ro", "new", *HPC]
    leave(rhel)
    install_kernel(rhel)  # The running kernel still has the arguments.
    assert next_boot(rhel) == ["ro", "new"]
    rhel.put("/proc/cmdline", "BOOT_IMAGE=/vmlinuz ro new")
    life_cycle.apply(rhel)
    assert (rhel.exists(SOURCE), rhel.exists(additions.PATH), rhel.glob("/etc/grub.d/*")) == (False, False, [])


def test_a_rescue_entry_is_never_changed_and_a_new_kernel_never_gets_its_words(rhel):
    """Only the file's name shows that this is a rescue entry."""
    path, text = f"{ENTRIES}/id-0-rescue.conf", "linux /vmlinuz\noptions ro nomodeset"
    rhel.put(path, text)
    editenv(rhel, "/boot/grub2/grubenv", "set", "saved_entry=id-0-rescue")
    activate(rhel, "epyc-hpc")
    assert rhel.read(path) == text
    install_kernel(rhel)
    assert next_boot(rhel) == ["ro", "new", *HPC]


def test_entries_of_boom_and_those_that_grub_skips_are_never_changed(rhel):
    others = {
        f"{'7e' * 16}-a559d3a-5.14.0-70.el9.x86_64.conf": "#OsIdentifier: 4b\nlinux /vmlinuz\noptions root=/dev/snap",
        ".hidden.conf": "linux /vmlinuz\noptions ro",
        "memtest.conf": "title Memtest\nefi /memtest.efi\noptions fast",
        "no-options.conf": "linux /vmlinuz",
    }
    for name, text in others.items():
        rhel.put(f"{ENTRIES}/{name}", text)
    assert activate(rhel, "epyc-hpc") == REBOOT
    assert {name: rhel.read(f"{ENTRIES}/{name}") for name in others} == others


def test_the_next_profile_keeps_the_variable_in_the_entries(rhel):
    activate(rhel, "epyc-hpc")
    for path in ("/etc/tuned/bootcmdline", "/boot/grub2/grub.cfg"):
        rhel.put(path, rhel.read(path).replace(" ".join(HPC), "skew_tick=1"))
    loaders.clear(rhel, True)
    assert next_boot(rhel) == ["ro", "new", "skew_tick=1"]


@pytest.mark.parametrize("options", ["ro # a remark", "ro; reboot", "ro \\", "ro 'open", "ro 'a -- b'"])
def test_if_one_entry_would_not_read_back_none_is_written(rhel, options):
    rhel.put(f"{ENTRIES}/odd.conf", f"linux /vmlinuz\noptions {options}")
    before = boot_files(rhel)
    assert f"{ENTRIES}/odd.conf would not read back" in activate(rhel, "epyc-hpc")[0]
    assert (boot_files(rhel), rhel.exists(SOURCE)) == (before, False)


def test_only_the_default_entrys_syntax_error_stops_a_boot(rhel):
    rhel.put(f"{ENTRIES}/odd.conf", "linux /vmlinuz\noptions it's")
    assert next_boot(rhel) == ["ro", "new"]
    editenv(rhel, "/boot/grub2/grubenv", "set", "saved_entry=odd")
    with pytest.raises(Damaged, match=r"odd\.conf"):
        next_boot(rhel)


@pytest.mark.parametrize("word", ["memmap=4G$8G", "pci=a;b"])
def test_an_argument_that_blscfg_would_read_as_script_is_left_out_and_named(rhel, word):
    assert "is left out" in loaders.install(rhel, [word, "c"])[0]
    assert next_boot(rhel) == ["ro", "new", "c"]


def test_a_configuration_without_section_marks_takes_more_than_grubenv_could_hold(rhel):
    rhel.put("/boot/grub2/grub.cfg", 'load_env\nset default="${saved_entry}"\nif [ x = x ]; then\nblscfg\nfi')
    rhel.put(f"{ENTRIES}/id-5.14.0-70.conf", "linux /vmlinuz\noptions $kernelopts $tuned_params")
    before, arguments = boot_files(rhel), ["isolcpus=" + ",".join(map(str, range(0, 600, 2))), "c"]
    assert (loaders.install(rhel, arguments), next_boot(rhel)) == (REBOOT, ["ro", *arguments])
    assert not re.search(r"(?s)set tuned_params.*load_env", rhel.read("/boot/grub2/grub.cfg"))
    loaders.clear(rhel, False)
    assert boot_files(rhel) == before
