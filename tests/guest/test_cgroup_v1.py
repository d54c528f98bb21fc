"""epyc-lowlatency with nothing but cgroup v1, as RHEL 8 boots by default."""

import services
from steps import out

RELEASE = "12"
LEGACY = "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"


def test_from_install_to_a_verified_reboot_and_back(guest):
    guest.run(f"sed -i 's/^GRUB_CMDLINE_LINUX=\"/&{LEGACY} /' /etc/default/grub && update-grub", timeout=300)
    guest.reboot()
    with services.round_trip(guest):
        assert out(guest, "findmnt -no FSTYPE /sys/fs/cgroup/systemd") == "cgroup"
        assert "cgroup2" not in out(guest, "findmnt -no FSTYPE").split()
