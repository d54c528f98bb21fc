"""Services to make workloads of, and where their threads are."""

import json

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
