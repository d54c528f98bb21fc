"""epyc-lowlatency under Debian's SELinux policy, permissive. The manual must list each of our denials."""

import re
from pathlib import Path

import services
from steps import out

RELEASE = "13"
EXTRA_PACKAGES = ["selinux-policy-default", "auditd"]

DOCUMENT = Path(__file__).resolve().parents[2] / "docs" / "selinux.md"


def denials(guest):
    """Each denial so far, as its domain, the target's type and class, and the permission."""
    pattern = r"denied +{ (.*?) } .* scontext=\w+:\w+:(\w+)\S* tcontext=\w+:\w+:(\w+)\S* tclass=(\w+)"
    found = re.findall(pattern, out(guest, "cat /var/log/audit/audit.log*"))
    return {(*rest, each) for permissions, *rest in found for each in permissions.split()}


def test_from_install_to_a_verified_reboot_with_only_the_listed_denials(guest):
    guest.run("setfiles -F /etc/selinux/default/contexts/files/file_contexts /", timeout=900)
    guest.write("/etc/default/grub.d/selinux.cfg", 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX security=selinux"\n')
    guest.run("update-grub", timeout=300)
    guest.reboot()
    assert out(guest, "getenforce") == "Permissive"
    assert ":tuned_t:" in out(guest, "cat /proc/$(systemctl show --value -p MainPID tuned)/attr/current")
    stock = denials(guest)
    services.boot_with_workload(guest)
    # Debian's policy also denies networkd things at some boots, with or without our package.
    ours = {denial for denial in denials(guest) - stock if denial[0] != "systemd_networkd_t"}
    print(*sorted(ours), sep="\n")
    listed = set(re.findall(r"(?m)^\| `(\w+_t)` \| `(\w+_t)` \|", DOCUMENT.read_text()))
    assert ("tuned_t", "boot_t") in {denial[:2] for denial in ours} <= listed
