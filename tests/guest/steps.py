"""What the scenarios do in a guest again and again."""

import json
import subprocess
import tempfile
from pathlib import Path

HOUSEKEEPING, ISOLATED = "0-3,8-11", "4-7,12-15"
# For `python3 - N COMMAND`: the real command, killed just after its Nth change to the machine.
KILLED = """
import itertools, os, sys
from tuned_epyc.cli.main import main
from tuned_epyc.host.system import Host
count = itertools.count(1)
def fatal(method):
    def call(*arguments):
        method(*arguments)
        if next(count) == int(sys.argv[1]):
            os.kill(os.getpid(), 9)
    return call
for name in ("write", "save", "set_affinity", "set_scheduler"):
    setattr(Host, name, fatal(getattr(Host, name)))
sys.exit(main(sys.argv[2:]))
"""

_ROOT = Path(__file__).resolve().parents[2]
_INSIDE = (Path(__file__).parent / "inside.py").read_text()


def settings_path(profile):
    return f"/etc/tuned/{profile}-variables.conf"


def out(guest, command):
    return guest.run(command).stdout.strip()


def has_nohz_full(guest):
    """Debian 11's kernel is built without it."""
    return guest.run("test -e /sys/devices/system/cpu/nohz_full", check=False).returncode == 0


def configure_lowlatency(guest, settings):
    """Writes the settings and returns them. A kernel without nohz_full also gets the line that verify advises."""
    text = settings + ("" if has_nohz_full(guest) else "boot_args_drop = nohz_full rcu_nocbs\n")
    guest.write(settings_path("epyc-lowlatency"), text)
    return text


def wait_for(guest, condition, seconds=90):
    guest.run(f"until {condition}; do sleep 0.3; done", timeout=seconds)


def wait_for_jobs(guest):
    wait_for(guest, "systemctl list-jobs | grep -q 'No jobs'")


def activate(guest, profile):
    done = guest.run(f"tuned-adm profile {profile}")
    wait_for_jobs(guest)
    return done.stdout + done.stderr


def boot_isolated(guest):
    """Boots into epyc-lowlatency, and stops irqbalance, which would move IRQs during a test."""
    guest.install_ours()
    guest.run("tuned-adm profile epyc-lowlatency", timeout=300)
    guest.reboot()
    guest.run("systemctl stop irqbalance")


def verify(guest, status, prefix="", options=""):
    """The checks by id, after seeing that verify ended with this status."""
    done = guest.run(f"{prefix} epyc-verify {options} --format json", check=False)
    assert done.stdout, done.stderr
    checks = {check["id"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == status, [check for check in checks.values() if check["status"] in ("failed", "pending")]
    return checks


def failed(checks):
    return {name for name, check in checks.items() if check["status"] == "failed"}


def snapshot(guest):
    return json.loads(guest.run("python3 - snapshot", input=_INSIDE).stdout)


def differences(before, after):
    """Kernel threads come and go, so only those seen both times count."""
    keys = {key for key in {*before, *after} if not key.startswith("thread ") or (key in before and key in after)}
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def offenders(guest, cpus=ISOLATED):
    return json.loads(guest.run(f"python3 - offenders {cpus}", input=_INSIDE).stdout)


def start(guest, unit, command, options=""):
    """Starts a transient service, and returns its pid once it runs `sleep`."""
    guest.run(f"systemd-run -q --collect --unit={unit} {options} {command}")
    pid = out(guest, f"systemctl show --value -p MainPID {unit}")
    wait_for(guest, f"grep -qx sleep /proc/{pid}/comm")
    return pid


def affinity(guest, pid):
    return out(guest, f"awk '/Cpus_allowed_list/ {{print $2}}' /proc/{pid}/status")


def irq_number(guest, name):
    return out(guest, f"awk '$NF ~ /{name}/ {{print $1 + 0; exit}}' /proc/interrupts")


def journal(guest):
    return json.loads(out(guest, "cat /run/tuned-epyc/journal.json"))


def running_arguments(guest):
    return out(guest, "cat /proc/cmdline").split()


def read_only(command):
    """The command, in a mount namespace where nothing can be written."""
    remount = 'findmnt -rno TARGET | while read -r m; do mount -o remount,bind,ro "$m" 2>/dev/null; done'
    return f"unshare -m sh -c '{remount}; ! touch /run/x /tmp/x 2>/dev/null && {command}'"


def site_profiles(guest):
    """TuneD 2.23 moved the folder."""
    return out(guest, "if [ -d /usr/lib/tuned/balanced ]; then echo /etc/tuned; else echo /etc/tuned/profiles; fi")


def install_release(guest, commit):
    """Builds the package of an earlier release from the history, and installs it."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "-q", "--no-checkout", str(_ROOT), folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "-q", commit], check=True)
        subprocess.run(["make", "-s", "-C", folder, "deb", "JITTER=no", "MAN_PAGES=no", "DIST=dist"], check=True)
        guest.install_packages(list(Path(folder, "dist").glob("*.deb")))


def upgrade(guest):
    """Installs the same code as the next revision of the package."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["make", "-s", "-C", str(_ROOT), "deb", "REVISION=2", "JITTER=no", f"DIST={folder}"], check=True)
        guest.run("dpkg -r tuned-profiles-epyc-jitter")
        guest.install_packages(list(Path(folder).glob("*.deb")))
    assert out(guest, "dpkg-query -Wf '${Version}' tuned-profiles-epyc").endswith("-2")
