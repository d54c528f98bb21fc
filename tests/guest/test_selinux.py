"""epyc-lowlatency under Debian's SELinux policy, permissive. The tests are steps, and run in order."""

import re
from pathlib import Path

import services
from steps import out

RELEASE = "13"
EXTRA_PACKAGES = ["selinux-policy-default", "auditd"]

_DENIAL = re.compile(
    r"denied +{ (.*?) } for .*comm=(\S+).* scontext=\w+:\w+:(\w+)\S* tcontext=\w+:\w+:(\w+)\S* tclass=(\w+)"
)


def denials(guest):
    """Each denial so far, as its command, domain, target type, class and permission."""
    found = _DENIAL.findall(out(guest, "cat /var/log/audit/audit.log*"))
    return {(name.strip('"'), *rest, each) for permissions, name, *rest in found for each in permissions.split()}


def test_from_install_to_a_verified_reboot(guest):
    guest.run("setfiles -F /etc/selinux/default/contexts/files/file_contexts /", timeout=900)
    guest.write("/etc/default/grub.d/selinux.cfg", 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX security=selinux"\n')
    guest.run("update-grub", timeout=300)
    guest.reboot()
    assert out(guest, "getenforce") == "Permissive"
    assert ":tuned_t:" in out(guest, "cat /proc/$(systemctl show --value -p MainPID tuned)/attr/current")
    stock = denials(guest)
    services.boot_with_workload(guest)
    Path("/tmp/audit.log").write_text(out(guest, "cat /var/log/audit/audit.log*"))
    print(*sorted(stock), "=========", *sorted(denials(guest) - stock), sep="\n")
