"""epyc-lowlatency where GRUB reads its menu from BLS entries, laid out as on RHEL by harness/rootfs-bls.sh."""

import services
import steps
from harness import loaders
from steps import out, verify

LOADER = loaders.GRUB_BLS
ENTRIES = "/boot/loader/entries"


def entries(guest):
    return [line.split() for line in out(guest, f"grep -H . {ENTRIES}/*").splitlines()]


def test_from_install_to_a_verified_reboot_and_back(guest):
    guest.run("grep -qx blscfg /boot/grub/grub.cfg && ! grep vmlinuz /boot/grub/grub.cfg && ! ls /etc/kernel/cmdline")
    before = entries(guest)
    with services.round_trip(guest):
        running = steps.running_arguments(guest)
        assert "entry=saved" in running
        assert len(set(running)) == len(running), running
        guest.run("grub-mkconfig -o /boot/grub/grub.cfg", timeout=300)
        assert verify(guest, 0)["boot.entry"]["status"] == "passed"

        # The other kernel's entry has the arguments too, and verify follows saved_entry to the rescue entry.
        saved = out(guest, "grub-editenv - list | sed -n 's/^saved_entry=//p'")
        guest.run("grub-set-default $(cat /etc/machine-id)-99.0.0-1-amd64")
        assert verify(guest, 0)["boot.entry"]["status"] == "passed"
        guest.run("grub-set-default $(cat /etc/machine-id)-0-rescue")
        assert steps.failed(verify(guest, 1)) == {"boot.entry"}
        guest.run(f"grub-set-default {saved}")
    assert entries(guest) == before
    guest.run("! ls /etc/kernel/cmdline")
