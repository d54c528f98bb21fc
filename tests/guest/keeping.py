"""What the tests of the keeper share: program.c as a service, and a look at every thread of a process."""

import subprocess
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import steps
from services import enact, pid_of, planned
from steps import out
from tuned_epyc import cpulist

Seen = namedtuple("Seen", "name cpus priority state cpu")
UNIT = "[Service]\nEnvironment=ORDERS=/run/%N.orders\nExecStart={}\n{}\n"
_SHOW = """awk 'FILENAME ~ /stat$/ { task = $2 " " $40 " " $3 " " $39 } /^Cpus_allowed_list/ { print task, $2 }'"""


def install_program(guest):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("program.c")
        subprocess.run(["cc", "-static", "-pthread", "-O2", "-o", f"{folder}/program", source], check=True)
        guest.put(Path(folder, "program"), "/usr/local/bin/program")
    guest.run("chmod 755 /usr/local/bin/program")


def boot(guest, isolation):
    guest.install_ours()
    install_program(guest)
    guest.run("useradd -m trader")
    steps.configure_lowlatency(guest, f"isolation = {isolation}\n")
    steps.activate(guest, "epyc-lowlatency")
    guest.reboot()


def write_unit(guest, name, command, more=""):
    guest.write(f"/etc/systemd/system/{name}.service", UNIT.format(command, more))
    guest.run("systemctl daemon-reload")


def serve(guest, section, orders="", command="/usr/local/bin/program", more=""):
    """Starts the service `feed` afresh as the workload `feed`. Returns the workload, as `plan` gives it."""
    guest.run("systemctl stop feed; systemctl reset-failed", check=False)
    write_unit(guest, "feed", f"{command} {orders}", more)
    enact(guest, f"[feed]\nunits = feed\n{section}\n")
    guest.run("systemctl start feed")
    return planned(guest)["feed"]


def order(guest, words, unit="feed"):
    guest.run(f"until [ -p /run/{unit}.orders ]; do sleep 0.1; done; echo '{words}' >/run/{unit}.orders")


def look(guest, pid):
    """The process's threads, oldest first. No name in these tests has a space."""
    files = f"$(ls -v /proc/{pid}/task | sed 's#.*#/proc/{pid}/task/&/stat /proc/{pid}/task/&/status#')"
    rows = map(str.split, guest.run(f"{_SHOW} {files}", check=False).stdout.splitlines())
    return [Seen(name[1:-1], cpus, int(priority), state, int(cpu)) for name, priority, state, cpu, cpus in rows]


def places(guest, pid):
    return [thread[:3] for thread in look(guest, pid)]


def eventually(read, expected, seconds=15):
    """The benchmark times the keeper. An emulated CPU is too slow for that."""
    deadline = time.monotonic() + seconds
    found = read()
    while found != expected and time.monotonic() < deadline:
        time.sleep(0.3)
        found = read()
    assert found == expected


def settles(guest, expected, pid=None):
    pid = pid or pid_of(guest, "feed")
    eventually(lambda: places(guest, pid), expected)


def home(workload):
    """Where the threads run that `threads` does not name."""
    return str(max(cpulist.parse(workload["cpus"]))) if "slice" in workload else steps.HOUSEKEEPING


def log(guest):
    return out(guest, "journalctl -b -o cat -u epyc-keeper")
