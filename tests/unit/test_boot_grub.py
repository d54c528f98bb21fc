"""Reading the entry that GRUB will boot, in the layouts that distributions use."""

import os

import pytest

from fake_host import FakeHost
from tuned_epyc.bootloader import boot_entry, boot_record

HEADER = '### END /etc/grub.d/00_header ###\nset tuned_params="a=1 b"\n'
MENU = """menuentry 'Debian' $menuentry_id_option 'simple' {
\tlinux\t/vmlinuz-6.12 new $tuned_params
}
submenu 'Advanced' {
\tmenuentry 'Debian, with Linux 6.12' {
\t\tlinux\t/vmlinuz-6.12 new $tuned_params
\t}
\tmenuentry 'Debian, with Linux 6.1' $menuentry_id_option 'old' {
\t\tlinux\t/vmlinuz-6.1 old $tuned_params
\t}
}"""


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@pytest.mark.parametrize(
    ("default", "export", "expected"),
    [
        ("0", "", ["new", "a=1", "b"]),
        ("simple", "", ["new", "a=1", "b"]),
        ("no such entry", "", ["new", "a=1", "b"]),
        ("Advanced>Debian, with Linux 6.1", "", ["old"]),
        ("${saved_entry}", "", ["old"]),
        ("1>1", "", ["old"]),
        ("1>1", "export tuned_params", ["old", "a=1", "b"]),
    ],
)
def test_the_default_entry_is_the_one_read(host, default, export, expected):
    host.put("/boot/grub/grubenv", "saved_entry=Advanced>old")
    host.put("/boot/grub/grub.cfg", f'set default="${{next_entry}}"\nset default="{default}"\n{HEADER}{export}\n{MENU}')
    assert boot_entry.default_entry(host).arguments == expected


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/boot/grub/grub.cfg", f"# This system is booted via proxmox-boot-tool!\n{HEADER}{MENU}"),
        ("/sys/firmware/efi/efivars/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f", "\0".join("\6systemd-boot 252")),
    ],
)
def test_a_grub_cfg_that_no_boot_reads_does_not_count(host, path, text):
    host.put("/boot/grub/grub.cfg", HEADER + MENU)
    host.put(path, text)
    assert boot_entry.default_entry(host) is None


@pytest.mark.parametrize(("saved", "expected"), [("", ["ro", "a=1", "b"]), ("id-5.14.0-70", ["ro"])])
def test_bls_entries_behind_an_efi_stub(host, saved, expected):
    host.put("/sys/firmware/efi/systab", "")
    host.put("/etc/grub2-efi.cfg", "configfile $prefix/grub.cfg")
    host.put("/boot/grub2/grub.cfg", HEADER + "blscfg")
    host.put("/boot/grub2/grubenv", f"saved_entry={saved}\nkernelopts=ro")
    host.put("/boot/loader/entries/id-5.14.0-70.conf", "options $kernelopts")
    host.put("/boot/loader/entries/id-5.14.0-427.conf", "options $kernelopts $tuned_params")
    host.put("/boot/loader/entries/id-0-rescue.conf", "options rescue")
    assert boot_entry.grub_config(host) == "/boot/grub2/grub.cfg"
    assert boot_entry.default_entry(host).arguments == expected


def test_clearing_keeps_every_other_byte_the_mode_and_the_link(host):
    host.put("/boot/grub2/grub.cfg", "")
    real = host.path("/boot/grub2/grub.cfg")
    with open(real, "wb") as stream:
        stream.write(HEADER.encode() + b"menuentry 'caf\xe9' {\r\n")
    os.chmod(real, 0o600)
    os.makedirs(host.path("/etc"))
    os.symlink("../boot/grub2/grub.cfg", host.path("/etc/grub2.cfg"))
    assert boot_entry.arguments_in(host, "/etc/grub2.cfg") == ["a=1", "b"]
    boot_entry.clear(host, "/etc/grub2.cfg")
    with open(real, "rb") as stream:
        assert stream.read() == HEADER.replace("a=1 b", "").encode() + b"menuentry 'caf\xe9' {\r\n"
    assert (os.stat(real).st_mode & 0o777, os.path.islink(host.path("/etc/grub2.cfg"))) == (0o600, True)


def test_a_boot_record_of_format_1_opens(host):
    fields = '"changed_in": "b1", "withdrawn_in": "", "earlier": ["x"], "machine": "m", "earlier_machine": ""'
    host.put(boot_record.PATH, f'{{"schema_version": 1, "arguments": ["iommu=pt"], {fields}}}')
    assert boot_record.read(host) == (["iommu=pt"], "b1", "", ["x"], "m", "")
