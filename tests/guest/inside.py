"""Runs in the guest, and reads the kernel's state without our library.

inside.py snapshot        everything that a profile may change, as JSON
inside.py offenders CPUS  whatever may run on those CPUs, as JSON
"""

import glob
import json
import os
import re
import subprocess
import sys

PF_KTHREAD, PF_NO_SETAFFINITY = 0x00200000, 0x04000000
# Counters, and values that follow the amount of free memory.
VOLATILE = re.compile(
    r"random|^fs/(dentry|inode|file-nr|aio-nr|quota|binfmt)|pty/nr|last_pid|perf_event_max|stat_refresh|sched_domain"
)
MASKS = ["/sys/devices/virtual/workqueue/cpumask", "/sys/bus/workqueue/devices/writeback/cpumask"]
FILES = [
    *MASKS,
    "/proc/irq/default_smp_affinity",
    "/sys/bus/workqueue/devices/writeback/numa",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/mm/ksm/run",
    "/sys/kernel/debug/sched/migration_cost_ns",
    "/sys/kernel/debug/sched/fair_server/cpu*/runtime",
    "/sys/devices/system/node/node*/hugepages/*/nr_hugepages",
    "/sys/block/vd*/queue/scheduler",
    "/sys/block/vd*/queue/read_ahead_kb",
    "/run/tuned-epyc/irqbalance.env",
]


def read(path):
    try:
        with open(path) as stream:
            return stream.read().strip()
    except OSError:
        return None


def cpus_of(text):
    bounds = [part.split("-") for part in text.split(",") if part]
    return {cpu for bound in bounds for cpu in range(int(bound[0]), int(bound[-1]) + 1)}


def threads():
    for path in glob.glob("/proc/[0-9]*/task/[0-9]*"):
        try:
            name, fields = re.match(r"\d+ \((.*)\) (.*)", read(path + "/stat") or "").groups()
            tid = int(os.path.basename(path))
            yield name, int(fields.split()[6]), os.sched_getaffinity(tid), fields.split()[37:39], tid
        except (AttributeError, ProcessLookupError):
            continue


def irqs():
    """The number and name of each that has a handler."""
    return re.findall(r"^ *(\d+):.* (\S+)$", read("/proc/interrupts"), re.MULTILINE)


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def boot_entry():
    config = read("/boot/grub/grub.cfg")
    tuned = "".join(re.findall(r'set tuned_params="(.*)"', config)[-1:])
    return re.search(r"^\s*linux\s+(.*)", config, re.MULTILINE).group(1).replace("$tuned_params", tuned).split()


def snapshot():
    found = {path: read(path) for pattern in FILES for path in glob.glob(pattern)}
    for folder, _, names in os.walk("/proc/sys"):
        paths = (os.path.join(folder, name) for name in names)
        found.update({path: read(path) for path in paths if not VOLATILE.search(path[len("/proc/sys/") :])})
    found.update({f"IRQ {number} {name}": read(f"/proc/irq/{number}/smp_affinity_list") for number, name in irqs()})
    for name, flags, mask, priority, tid in threads():
        if (flags & PF_KTHREAD and not name.startswith("kworker")) or name in ("systemd", "cron", "dbus-daemon"):
            # The kernel moves a workqueue's rescuer as it likes.
            found[f"thread {name} {tid}"] = [None if flags & PF_NO_SETAFFINITY else sorted(mask), priority]
    units = output("systemctl", "list-units", "--type=service,socket,path", "--state=active", "--plain", "--no-legend")
    for line in units.splitlines():
        if not re.match(r"epyc-tune|user|systemd-(hostnamed|timedated)|polkit|ssh@", line):
            found["unit " + line.split()[0]] = "active"
    found["masked"] = [path for path in sorted(glob.glob("/run/systemd/system/*")) if os.path.islink(path)]
    found["boot entry"] = boot_entry()
    return found


def is_managed(number):
    """Asks the kernel, by writing the mask that it already has."""
    path = f"/proc/irq/{number}/smp_affinity_list"
    try:
        with open(path, "w") as stream:
            stream.write(read(path))
    except OSError:
        return True
    return False


def serves_managed_irq(name):
    """A realtime kernel gives each IRQ a thread, which must run where its IRQ does."""
    return name.startswith("irq/") and is_managed(name[len("irq/") :].partition("-")[0])


def offenders(isolated):
    found = [
        f"thread {name} {tid}"
        for name, flags, mask, _, tid in threads()
        if mask & isolated and not flags & PF_NO_SETAFFINITY and not serves_managed_irq(name)
    ]
    for path in MASKS:
        if any(int(read(path).replace(",", ""), 16) >> cpu & 1 for cpu in isolated):
            found.append(path)
    for number, name in irqs():
        if cpus_of(read(f"/proc/irq/{number}/smp_affinity_list")) & isolated and not is_managed(number):
            found.append(f"IRQ {number} {name}")
    return found


if __name__ == "__main__":
    print(json.dumps(snapshot() if sys.argv[1] == "snapshot" else offenders(cpus_of(sys.argv[2]))))
