"""systemd-boot, unified kernel images, proxmox-boot-tool and ostree."""

import re
import shlex

import pytest

import fake_loaders
from fake_host import FakeHost, Killed
from fake_loaders import OK, SOURCE, kernel_install
from test_failures import full
from tuned_epyc.bootloader import additions, addon, boot_record, loaders, tuned_variable
from tuned_epyc.bridge import hooks
from tuned_epyc.process import Result
from tuned_epyc.reconciler import life_cycle
from tuned_host import GRUB, activate, install, load, next_boot, reboot, roll_back_for_off, verdict

ESP = "/boot/efi"
ENTRY = f"{ESP}/loader/entries/id-6.1.conf"
OWN = ["root=/dev/sda", "quiet"]
HPC = ["iommu=pt", "tsc=nowatchdog"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Its grub.cfg is left over, and no boot reads it."""
    found = install(FakeHost(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: found)
    found.put("/proc/cmdline", " ".join([r"initrd=\initrd", *OWN]))
    found.put(SOURCE, " ".join(OWN))
    found.systemd.add("tuned.service")
    found.tools["tuned-adm"] = lambda verb: (roll_back_for_off(), OK)[1]
    return found


def set_up(host, kind):
    """Returns a function that installs a kernel."""
    if kind != "proxmox-grub":
        fake_loaders.boot_with_systemd_boot(host)
    if kind.startswith("proxmox"):
        host.proxmox = fake_loaders.Proxmox(host, kind == "proxmox-grub")
        host.put("/etc/default/grub", f'GRUB_CMDLINE_LINUX="{host.get(SOURCE) or " ".join(OWN)}"')
        host.proxmox.refresh()
        return lambda version: host.proxmox.refresh()
    host.tools.update(bootctl=lambda *_: fake_loaders.bootctl_list(host, ESP), ukify=fake_loaders.ukify(host))
    kernel_install(host, ESP, "6.1", kind == "image")
    return lambda version: kernel_install(host, ESP, version, kind == "image")


def leave(host):
    messages = roll_back_for_off()
    load(host, "")
    return messages


def boot_files(host):
    return {path: text for path, text in host.state()[0].items() if path.startswith(("/boot", "/esp", "/etc/kernel"))}


KINDS = pytest.mark.parametrize("kind", ["entries", "image", "proxmox", "proxmox-grub"])


@KINDS
@pytest.mark.parametrize("has_source", [True, False])
def test_the_arguments_are_installed_outlast_a_kernel_upgrade_and_are_taken_out(host, kind, has_source):
    upgrade, source = set_up(host, kind), host.read(SOURCE) if has_source else None
    if not has_source:
        host.remove(SOURCE)
    assert activate(host, "epyc-hpc") == ("Reboot to finish, then run epyc-verify.",)
    assert (next_boot(host), verdict(host)[0]) == (OWN + HPC, 3)
    reboot(host)
    upgrade("6.2")
    assert (next_boot(host), verdict(host)[1]["boot.entry"].status, verdict(host)[0]) == (OWN + HPC, "passed", 0)
    assert leave(host) == ()
    upgrade("6.3")  # The running kernel still has the arguments.
    assert next_boot(host) == OWN
    assert "iommu" not in str(boot_files(host))
    host.put("/proc/cmdline", " ".join(OWN))
    life_cycle.apply(host)
    assert (host.get(SOURCE), host.exists(additions.PATH), host.exists(ESP + addon.FOLDER)) == (source, False, False)


@KINDS
def test_arguments_that_were_added_by_hand_are_named_and_never_doubled_or_removed(host, kind):
    host.put(SOURCE, "root=/dev/sda iommu=pt quiet")
    tuned_variable.save(host, HPC if kind != "proxmox-grub" else [])  # As TuneD did under release 1.3.0.
    set_up(host, kind)
    assert "already, and stay when you leave: iommu=pt" in activate(host, "epyc-hpc")[0]
    assert next_boot(host) == ["root=/dev/sda", "iommu=pt", "quiet", "tsc=nowatchdog"]
    assert "still has iommu=pt," in " ".join(life_cycle.reset(host).notes)
    assert next_boot(host) == ["root=/dev/sda", "iommu=pt", "quiet"]


@KINDS
def test_the_same_arguments_again_write_nothing(host, kind):
    set_up(host, kind)
    loaders.install(host, HPC)
    host.changes, host.tools["ukify"], host.tools["proxmox-boot-tool"] = [], None, None
    assert (loaders.install(host, HPC)[0].startswith("Reboot"), host.changes) == (True, [])


@KINDS
def test_after_a_kill_at_any_point_the_entry_is_whole_and_reset_takes_everything_out(host, kind):
    set_up(host, kind)
    for point in range(1, 100):
        loaders.install(host, ["a", "b"])
        host.changes, host.die_after = [], point
        try:
            loaders.install(host, ["b", "c"])
            break
        except Killed:
            assert next_boot(host) in ([*OWN, "a", "b"], [*OWN, "b", "c"])
        loaders.clear(host, False)
        assert (next_boot(host), host.read(SOURCE)) == (OWN, " ".join(OWN))
    assert point > 1


@pytest.mark.parametrize("kind", ["entries", "image"])
@pytest.mark.parametrize("folder", ["/boot", "/var/lib"])
def test_on_a_full_disk_the_entry_stays_and_no_reboot_is_promised(host, kind, folder):
    host.remove(SOURCE)
    set_up(host, kind)
    with full(host, folder):
        assert "were not installed" in activate(host, "epyc-hpc")[-1]
    assert (next_boot(host), verdict(host)[0]) == (OWN, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# iommu=pt\nroot=/dev/sda\n  quiet  \n\n", "# iommu=pt\nroot=/dev/sda\n  quiet a b  \n\n"),
        ("root=/dev/sda quiet\r\n", "root=/dev/sda quiet a b\r\n"),
        ('root=/dev/sda x="a b"', 'root=/dev/sda x="a b" a b'),
        ("root=/dev/sda -- single", "root=/dev/sda a b -- single"),
        ("root=/dev/sda -- a", "root=/dev/sda a b -- a"),
    ],
)
def test_the_administrators_file_keeps_every_byte(host, text, expected):
    set_up(host, "entries")
    host.save(SOURCE, text)
    loaders.install(host, ["a", "b"])
    assert host.read_bytes(SOURCE).decode() == expected
    loaders.clear(host, False)
    assert host.read_bytes(SOURCE).decode() == text


def test_an_argument_in_one_entry_alone_stays_there_and_other_systems_are_left_alone(host):
    set_up(host, "entries")
    host.put(ENTRY, host.read(ENTRY).replace("quiet", "quiet iommu=pt"))
    host.put(f"{ESP}/loader/entries/a-other.conf", "options root=/dev/sdb\nlinux /other")
    host.put(f"{ESP}/loader/entries/id-0-rescue.conf", "options root=/dev/sda\nlinux /rescue")
    before = boot_files(host)
    activate(host, "epyc-hpc")
    assert {path for path, text in boot_files(host).items() if text != before[path]} == {ENTRY, SOURCE}
    assert host.read(SOURCE).split() == OWN + HPC
    leave(host)
    assert boot_files(host) == before


def test_with_no_root_argument_another_systems_entry_is_left_alone(host):
    for path in (SOURCE, "/proc/cmdline"):
        host.put(path, "quiet")
    set_up(host, "entries")
    host.put(f"{ESP}/loader/entries/a-live.conf", "options boot=live\nlinux /live")
    activate(host, "epyc-hpc")
    assert (next_boot(host), "iommu" in host.read(f"{ESP}/loader/entries/a-live.conf")) == (["quiet", *HPC], False)


@KINDS
@pytest.mark.parametrize(
    ("own", "fault"), [("hugepagesz=2M hugepages=4", ""), ("hugepagesz=1G hugepages=2", "overrides")]
)
def test_a_count_of_huge_pages_stays_with_its_size(host, kind, own, fault):
    host.put(SOURCE, f"root=/dev/sda {own}")
    set_up(host, kind)
    activate(host, "epyc-hpc", "hugepages = 4\nhugepage_size = 1G")
    assert next_boot(host)[-2:] == ["hugepagesz=1G", "hugepages=4"]
    check = verdict(host)[1]["boot.entry"]
    assert (check.status, fault in check.actual) == ("failed" if fault else "passed", True)
    leave(host)
    assert next_boot(host) == ["root=/dev/sda", *own.split()]


@pytest.mark.parametrize("kind", ["entries", "image", "proxmox"])
def test_arguments_that_an_earlier_boot_only_recorded_are_installed(host, kind):
    set_up(host, kind)
    boot_record.note_installed(host, HPC, host.machine)
    host.put("/proc/sys/kernel/random/boot_id", "later")
    assert "Reboot to finish" in activate(host, "epyc-hpc")[-1]
    reboot(host)
    assert verdict(host)[0] == 0


def test_systemd_boots_own_default_is_judged(host):
    set_up(host, "entries")
    activate(host, "epyc-hpc")
    reboot(host)
    host.put(f"{ESP}/loader/entries/a-other.conf", "options root=/dev/sdb\nlinux /other")
    assert verdict(host)[0] == 0
    host.put(f"{ESP}/loader/loader.conf", "default a-*")
    assert "a-other.conf, iommu=pt is missing" in verdict(host)[1]["boot.entry"].actual


@pytest.mark.parametrize("text", ["", "linux /gone (No such file or directory)", None])
def test_a_damaged_entry_fails_with_the_command_that_repairs_it(host, text):
    set_up(host, "entries")
    activate(host, "epyc-hpc")
    reboot(host)
    host.remove(ENTRY) if text is None else host.put(ENTRY, text)
    check = verdict(host)[1]["boot.entry"]
    assert (check.status, "do not reboot" in check.actual, "`kernel-install add" in check.fix) == ("failed", True, True)


def test_with_the_partition_unmounted_nothing_is_forgotten(host):
    set_up(host, "entries")
    activate(host, "epyc-hpc")
    bootctl, host.tools["bootctl"] = host.tools["bootctl"], lambda *_: Result(1, "", "Couldn't find EFI partition.")
    assert "Couldn't find" in leave(host)[0]
    host.tools["bootctl"] = bootctl
    assert (life_cycle.apply(host).failures, next_boot(host)) == ([], OWN)


def test_from_a_rescue_system_reset_finds_the_entries(host):
    set_up(host, "entries")
    before = boot_files(host)
    activate(host, "epyc-hpc")
    host.remove(host.glob(fake_loaders.EFI_VARIABLES + "/*")[0])
    host.put("/proc/cmdline", "root=live")
    host.systemd.add("tuned.service", active=False)
    life_cycle.reset(host)
    assert boot_files(host) == before


def test_a_damaged_record_is_named_and_nothing_is_guessed(host):
    set_up(host, "entries")
    activate(host, "epyc-hpc")
    host.put(additions.PATH, "{")
    assert additions.PATH in life_cycle.reset(host).failures[0]
    assert host.read(SOURCE).split() == OWN + HPC


def test_a_record_of_format_1_opens(host):
    host.put(additions.PATH, '{"schema_version": 1, "files": [{"path": "/f", "words": ["a"], "created": "ro"}]}')
    assert additions.read(host) == {"/f": ("/f", ["a"], "ro")}


def test_another_addon_that_overrides_ours_fails(host):
    set_up(host, "image")
    activate(host, "epyc-hpc")
    reboot(host)
    fake_loaders.write_efi_file(host, f"{ESP}/EFI/Linux/id-6.1.efi.extra.d/z.addon.efi", "iommu=nopt")
    assert "iommu=nopt" in verdict(host)[1]["boot.entry"].actual


def test_without_ukify_the_user_is_told(host):
    set_up(host, "image")
    del host.tools["ukify"]
    assert "Install systemd-ukify" in activate(host, "epyc-hpc")[0]


def test_under_secure_boot_the_command_that_is_given_signs_the_addon_once(host):
    set_up(host, "image")
    fake_loaders.turn_on_secure_boot(host)
    fake_loaders.write_efi_file(host, ESP + addon.OURS, " ".join(HPC))  # The stub would skip it, as it is unsigned.
    (said,) = activate(host, "epyc-hpc")
    status, checks = verdict(host)
    assert (status, said.endswith(checks["boot.entry"].fix)) == (1, True)
    host.run(*shlex.split(re.search("`(ukify .*?)`", said).group(1)))
    for _ in range(2):
        assert activate(host, "epyc-hpc") == ("Reboot to finish, then run epyc-verify.",)
        assert verdict(host)[0] == 3
        leave(host)
        assert next_boot(host) == OWN


@pytest.mark.parametrize("kind", ["proxmox", "proxmox-grub"])
def test_an_esp_that_proxmoxs_tool_skips_fails_until_it_is_refreshed(host, kind):
    set_up(host, kind)
    host.proxmox.skipped = {"AAAA-0002"}
    assert "did not bring /dev/disk/by-uuid/AAAA-0002 up to date" in activate(host, "epyc-hpc")[0]
    assert "`proxmox-boot-tool refresh`" in verdict(host)[1]["boot.entry"].fix
    host.proxmox.skipped = set()
    activate(host, "epyc-hpc")
    assert verdict(host)[0] == 3


@pytest.mark.parametrize("kind", ["proxmox", "proxmox-grub"])
def test_proxmoxs_tool_is_not_run_for_an_edit_of_the_administrators(host, kind):
    set_up(host, kind)
    for command in (life_cycle.reset, lambda host: activate(host, "epyc-hpc")):
        command(host)
        refreshes = host.proxmox.refreshes
        host.put(SOURCE, "typo " + host.read(SOURCE))
        command(host)
        assert host.proxmox.refreshes == refreshes


@pytest.mark.parametrize("kind", ["proxmox", "proxmox-grub"])
def test_leaving_is_finished_later_on_an_esp_that_was_skipped(host, kind):
    set_up(host, kind)
    activate(host, "epyc-hpc")
    host.proxmox.skipped = {"AAAA-0002"}
    assert "AAAA-0002" in leave(host)[0]
    host.proxmox.skipped = set()
    assert (life_cycle.apply(host).failures, next_boot(host)) == ([], OWN)


def test_an_esp_that_cannot_be_mounted_does_not_hold_up_the_others(host):
    set_up(host, "proxmox")
    host.proxmox.skipped = host.proxmox.unmountable = {"AAAA-0001"}
    assert "AAAA-0001" in activate(host, "epyc-hpc")[0]
    assert "iommu=pt" in host.read("/esp/AAAA-0002/loader/entries/proxmox-6.8.conf")


@pytest.mark.parametrize("kind", ["proxmox", "proxmox-grub"])
def test_without_root_a_reboot_is_still_pending_on_proxmox(host, kind):
    host.put(SOURCE, "root=/dev/sda iommu=pt")
    set_up(host, kind)
    activate(host, "epyc-hpc")
    host.is_root = lambda: False
    status, checks = verdict(host)
    assert (status, checks["boot.entry"].status) == (3, "unavailable")


def test_proxmox_reads_only_the_first_line(host):
    host.put(SOURCE, "root=/dev/sda quiet\niommu=pt")
    set_up(host, "proxmox")
    activate(host, "epyc-hpc")
    assert next_boot(host) == OWN + HPC


@pytest.fixture
def ostree(host):
    """TuneD has installed the arguments of epyc-hpc, in place of the administrator's iommu=off."""
    host.put("/run/ostree-booted", "")
    host.put(tuned_variable.TUNED_FILE, f'TUNED_BOOT_CMDLINE="{" ".join(HPC)}"\nTUNED_BOOT_KARGS_DELETED="iommu=off"')
    return host


def test_with_rpm_ostree_tuned_installs_the_arguments_and_we_read_them(ostree):
    kargs, before = OWN + HPC, ostree.read(GRUB)
    fake_loaders.rpm_ostree(ostree, kargs)
    assert load(ostree, "epyc-hpc").options("bootloader")["grub2_cfg_file"] != "/dev/null"
    assert activate(ostree, "epyc-hpc") == ("Reboot to finish, then run epyc-verify.",)
    assert verdict(ostree)[0] == 3
    roll_back_for_off()
    assert (kargs, tuned_variable.arguments(ostree), ostree.read(GRUB)) == (OWN + HPC, HPC, before)
    activate(ostree, "epyc-hpc")
    kargs.pop()
    assert "tsc=nowatchdog is missing" in verdict(ostree)[1]["boot.entry"].actual


@pytest.mark.parametrize("bootc", [{}, {"bootc": lambda *_: OK}])
def test_with_rpm_ostree_and_tuned_down_reset_does_what_tuned_would(ostree, bootc):
    ostree.tools.update(bootc)
    kargs = OWN + HPC
    fake_loaders.rpm_ostree(ostree, kargs)
    activate(ostree, "epyc-hpc")
    ostree.systemd.add("tuned.service", active=False)
    assert (life_cycle.reset(ostree).failures, kargs) == ([], [*OWN, "iommu=off"])


def test_with_bootc_alone_a_staged_deployment_is_pending_and_then_its_entry_is_read(ostree):
    calls = []
    ostree.tools["bootc"] = lambda *words: (calls.append(words), ostree.put("/run/ostree/staged-deployment", ""), OK)[2]
    ostree.put("/boot/loader/entries/ostree-9.conf", "version 9\noptions ro")
    ostree.put("/run/ostree/staged-deployment", "")
    assert activate(ostree, "epyc-hpc") == ("Reboot to finish, then run epyc-verify.",)
    status, checks = verdict(ostree)
    assert (status, checks["boot.entry"].status) == (3, "unavailable")
    ostree.remove("/run/ostree/staged-deployment")
    ostree.put("/boot/loader/entries/ostree-10.conf", f"version 10\noptions ro {' '.join(HPC)}")
    reboot(ostree)
    assert verdict(ostree)[1]["boot.entry"].actual == "all in /boot/loader/entries/ostree-10.conf"
    ostree.systemd.add("tuned.service", active=False)
    assert life_cycle.reset(ostree).failures == []
    assert calls == [("loader-entries", "set-options-for-source", "--source", "tuned")]
