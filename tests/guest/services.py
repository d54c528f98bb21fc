"""Services to make workloads of, and where their threads are."""

import contextlib
import json

import steps
from steps import out

FILE = "/etc/tuned/epyc-workloads.conf"
OWN_CPUS = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"

# Stands for a vendor's program: it names its threads, and pins nothing.
SERVICE = """#!/usr/bin/python3
import ctypes, sys, threading, time
def work(name):
    ctypes.CDLL(None).prctl(15, name.encode())
    time.sleep(1e6)
for name in sys.argv[1:]:
    threading.Thread(target=work, args=(name,), daemon=True).start()
time.sleep(1e6)
"""
UNIT = "[Service]\nExecStart={}\nRestart=always\n{}\n[Install]\nWantedBy=multi-user.target\n"


def planned(guest):
    return {
        w["name"]: w for w in json.loads(out(guest, "epyc-tune plan --profile lowlatency --format json"))["workloads"]
    }


def status(guest):
    return json.loads(out(guest, "epyc-tune status --format json"))


def enact(guest, text):
    guest.write(FILE, text)
    done = guest.run("epyc-tune apply")
    return done.stdout + done.stderr


def pid_of(guest, unit):
    return out(guest, f"systemctl show --value -p MainPID {unit}")


def threads(guest, unit):
    """Each thread's name, with its CPUs and its real-time priority."""
    show = "echo $(cat $t/comm) $(awk '/Cpus_allowed_list/ {print $2}' $t/status) $(cut -d' ' -f40 $t/stat)"
    rows = out(guest, f"for t in /proc/{pid_of(guest, unit)}/task/*; do {show}; done").splitlines()
    return {name: (cpus, int(priority)) for name, cpus, priority in map(str.split, rows)}


def boot_with_workload(guest, settings="", commit=None):
    """From the install to a verified reboot into epyc-lowlatency, with the workload feed. Returns verify's checks.
    With `commit`, it installs that earlier release."""
    if commit:
        steps.install_release(guest, commit)
    else:
        guest.install_ours()
    steps.configure_lowlatency(guest, settings)
    guest.write("/usr/local/bin/vendor", SERVICE)
    guest.write("/etc/systemd/system/feed.service", UNIT.format("/usr/local/bin/vendor hot log", ""))
    guest.write(FILE, "[feed]\nunits = feed\nthreads = hot:fifo50\n")
    guest.run("chmod 755 /usr/local/bin/vendor; systemctl daemon-reload; systemctl enable feed")
    assert "Reboot to finish" in steps.activate(guest, "epyc-lowlatency")
    steps.verify(guest, 3)
    guest.reboot()
    checks = steps.verify(guest, 0)
    assert threads(guest, "feed")["hot"] == (str(planned(guest)["feed"]["threads"]["hot"]), 50)
    offenders = steps.offenders(guest)
    assert {line.split()[1] for line in offenders} == {"hot"}, offenders
    return checks


@contextlib.contextmanager
def round_trip(guest):
    """The body runs after boot_with_workload, and gets its checks. Then we leave, and boot as before the install."""
    before = steps.running_arguments(guest)
    checks = boot_with_workload(guest)
    assert checks["boot.entry"]["status"] == "passed"
    assert out(guest, "cat /sys/devices/system/cpu/nohz_full") == steps.ISOLATED
    yield checks
    guest.run("epyc-tune reset", timeout=300)
    guest.reboot()
    assert steps.running_arguments(guest) == before
    assert threads(guest, "feed")["hot"] == ("0-15", 0)
