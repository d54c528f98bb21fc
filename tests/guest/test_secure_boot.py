"""epyc-lowlatency under Secure Boot: Microsoft's keys, shim, Debian's signed GRUB and kernel, and so lockdown."""

import services
from harness import loaders
from steps import out

LOADER = loaders.SECURE_BOOT


def test_from_install_to_a_verified_reboot_and_back(guest):
    with services.round_trip(guest) as checks:
        assert out(guest, "mokutil --sb-state") == "SecureBoot enabled"
        assert "[integrity]" in out(guest, "cat /sys/kernel/security/lockdown")
        hidden = {name: check["status"] for name, check in checks.items() if "lockdown" in check["actual"]}
        assert hidden == {"sched.fair_server": "unavailable"}
