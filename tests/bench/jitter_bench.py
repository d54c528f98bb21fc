"""Counts what reaches a spinning isolated CPU in the guest: untuned, stock cpu-partitioning, and epyc-lowlatency
with each kind of isolation.

Each configuration is saved on its own, so one can be run again alone. Exits 1 if the results miss the goal.
"""

import argparse
import json
import re
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests" / "guest"), str(ROOT / "plugins")]

import harness  # noqa: E402
from tuned_epyc.jitter import counters  # noqa: E402

RESULTS = ROOT / "build" / "bench"
# Isolated under both profiles.
CPU = 5
KERNELS = {"12": "6.1", "13": "6.12"}
UNTUNED, STOCK, OURS, DYNAMIC = CONFIGURATIONS = ("untuned", "cpu-partitioning", "epyc-lowlatency", "dynamic")
# With isolation = dynamic the spinner is this workload, which has CPU 5, and the other isolated CCX is lent.
WORKLOAD = "[spin]\nnode = 0\nsiblings = use\n"
# It starts processes, maps memory and writes files without a pause.
BATCH = "while :; do head -c 1M /dev/urandom | gzip >/var/tmp/batch; sync /var/tmp/batch; done"
MEASURES = ("interrupts", "preemptions")
RESTART = "TuneD restart"
# The restart comes last: under the stock profile it unpins the spinner.
ROWS = {
    "idle": "sleep 2",
    "disk writes": "dd if=/dev/zero of=/var/tmp/bench bs=1M count=16 conv=fsync status=none; rm /var/tmp/bench; sync",
    "network traffic": "cat >/dev/null",
    "new service": "systemd-run --quiet --wait --collect sleep 0.1",
    "daemon reload": "systemctl daemon-reload",
    "monitoring": "top -bn1; ps -eL; cat /proc/cpuinfo /proc/meminfo /proc/vmstat /proc/stat",
    "irqbalance restart": "systemctl restart irqbalance",
    "verify": "if test -e /usr/bin/epyc-verify; then epyc-verify; else tuned-adm verify; fi || test $? = 1",
    RESTART: "systemctl restart tuned; while systemctl list-jobs --no-legend | grep -q .; do sleep 1; done",
}
# Well over ssh's window of 2 MB, so that most of it arrives while we count.
TRAFFIC = bytes(6 << 20)
NAMESPACE = "ip netns add n; ip link add name v0 type veth peer name v1 netns n; ip netns del n"
SERVICE = "systemd-run --quiet --wait --collect"
EXPORTER = "prometheus-node-exporter"
PACKAGES = ["curl", "ethtool", "iptables", "lvm2", "nftables", "podman", "crun", EXPORTER]
# Root does these to the whole kernel on purpose, and they interrupt every CPU under any profile.
ON_PURPOSE = {
    "a module": "modprobe dummy; rmmod dummy",
    "perf stat": "perf stat true 2>&1",
    "drop caches, compact": "sysctl vm.drop_caches=3 vm.compact_memory=1",
}
# The first of these loads modules that change how packets are handled, which no default of ours may do.
FIRST_BRIDGE, ON_A_BRIDGE = "the first container on a bridge", "podman run --rm local/shell /bin/true"
# Many of these load a module the first time. So each run starts from the state just after the boot.
HARDER_ROWS = {
    "sockets, without root": "runuser -u nobody -- ss -ap",
    "network commands": "ip -s link; ip address; ip route; ip neigh; tc qdisc; ethtool -k lo; networkctl",
    "disk commands": "df -h; lsblk -f; blkid; findmnt; lvs; du -sh /etc",
    "firewall commands": "nft list ruleset; iptables -S",
    "log commands": "journalctl -b -n 200; dmesg; systemctl status cron",
    "package commands": "dpkg -l; apt-cache policy tuned; dpkg -i /root/hello.deb; dpkg -r hello",
    "a scrape": f"systemctl start {EXPORTER}; curl -sf --retry 9 --retry-connrefused localhost:9100/metrics",
    "a container": "podman run --rm --network none local/shell /bin/true",
    "a namespace": NAMESPACE,
    "sandboxed service": f"{SERVICE} -p PrivateNetwork=yes -p PrivateTmp=yes -p SystemCallFilter=@system-service true",
    "timestamps": "python3 -c 'import socket; socket.socket().setsockopt(socket.SOL_SOCKET, 29, 1)'",
    "sysctl -a": "sysctl -a 2>&1",
    "memory pressure": f"{SERVICE} -p MemoryMax=16M dd if=/dev/vda of=/dev/null bs=1M count=64",
    FIRST_BRIDGE: ON_A_BRIDGE,
    "the next container on a bridge": ON_A_BRIDGE,
    **ON_PURPOSE,
}
IN_THE_GOAL = [row for row in HARDER_ROWS if row not in (FIRST_BRIDGE, *ON_PURPOSE)]
EVERYDAY, HARDER = "everyday", "harder"
GROUPS = {EVERYDAY: (ROWS, CONFIGURATIONS), HARDER: (HARDER_ROWS, (STOCK, OURS))}
BLAME = f"epyc-tune jitter --watch --blame --cpus {CPU} --duration 3000 --output /run/blame"


def prepare(guest, configuration):
    guest.put(harness.download(guest.release, "hello"), "/root/hello.deb")
    shell = "/bin/true $(ldd /bin/true | grep -o '/[^ ]*')"
    guest.run(f"systemctl disable --now {EXPORTER}; tar -ch {shell} | podman import - local/shell")
    if configuration == UNTUNED:
        guest.run("tuned-adm off", timeout=300)
        return
    profile = STOCK if configuration == STOCK else OURS
    if profile == OURS:
        guest.install_ours()
    if configuration == DYNAMIC:
        guest.write(f"/etc/tuned/{OURS}-variables.conf", "isolation = dynamic\n")
        guest.write("/etc/tuned/epyc-workloads.conf", WORKLOAD)
    guest.run(f"tuned-adm profile {profile}", timeout=300)
    guest.reboot()
    tickless = guest.run("cat /sys/devices/system/cpu/nohz_full").stdout.strip()
    if tickless != {STOCK: "1-7,9-15", OURS: "4-7,12-15"}[profile]:
        raise harness.GuestError(f"{configuration} did not take effect: nohz_full is {tickless!r}")
    if configuration == DYNAMIC:
        guest.run(f"epyc-tune lend && systemd-run --unit=batch --slice=epyc_batch.slice sh -c '{BATCH}'")


def one_run(guest, configuration, rows):
    """Starts a new spinner for each run, since the previous spinner may have lost its affinity."""
    inside = "epyc-tune run --workload spin --" if configuration == DYNAMIC else ""
    loop = f"taskset -c {CPU} sh -c 'while :; do :; done'"
    guest.run(f"systemd-run --quiet --collect --unit=spinner {inside} {loop}")
    pid = guest.run("systemctl show --value -p MainPID spinner").stdout.strip()
    guest.run(f"until grep -qx sh /proc/{pid}/comm; do sleep 1; done; sleep 3")
    counts = {row: one_row(guest, pid, row, command) for row, command in rows.items()}
    guest.run(f"kill {pid}; while test -e /proc/{pid}; do sleep 1; done")
    if configuration == DYNAMIC:
        guest.run("systemctl is-active batch && grep -qx 12-15 /sys/fs/cgroup/epyc_batch.slice/cpuset.cpus.effective")
    return counts


def one_row(guest, pid, row, command):
    """Counts until one second after the command, to catch work that the kernel defers."""
    look = f"cat /proc/{pid}/status; echo ===; cat /proc/interrupts"
    script = f"set -e; {look}; echo ===; {{ {command}; }} >/dev/null; sleep 1; {look}"
    began = time.monotonic()
    output = guest.run(script, timeout=300, input=TRAFFIC if row == "network traffic" else None).stdout
    status_before, before, status_after, after = output.split("===\n")
    if field(status_before, "Cpus_allowed_list") != str(CPU):
        raise harness.GuestError(f"the spinner was not pinned to CPU {CPU} before the row {row!r}")
    sources = counters.risen(counters.parse(before), counters.parse(after), CPU)
    switches = [int(field(status, "nonvoluntary_ctxt_switches")) for status in (status_before, status_after)]
    return {
        "interrupts": counters.total(sources),
        "preemptions": switches[1] - switches[0],
        "sources": sources,
        "unpinned": field(status_after, "Cpus_allowed_list") != str(CPU),
        "seconds": round(time.monotonic() - began, 1),
    }


def field(status, name):
    return re.search(rf"^{name}:\s*(\S+)", status, re.MULTILINE).group(1)


def measure(release, configuration, groups, runs, blame):
    with harness.boot(release, PACKAGES) as guest:
        prepare(guest, configuration)
        guest.checkpoint()
        RESULTS.mkdir(parents=True, exist_ok=True)
        for group in groups:
            rows, path = GROUPS[group][0], result_path(release, configuration, group)
            result = {"kernel": guest.run("uname -r").stdout.strip(), "runs": []}
            for number in range(runs):
                guest.rollback()
                result["runs"].append(one_run(guest, configuration, rows))
                print(f"Debian {release}, {configuration}, run {number + 1}:", result["runs"][-1], file=sys.stderr)
            path.write_text(json.dumps(result, indent=1) + "\n")
            if blame and configuration in (OURS, DYNAMIC):
                guest.rollback()
                guest.run(f"systemd-run --quiet --collect --unit=blame {BLAME}; sleep 20")
                one_run(guest, configuration, rows)
                path.with_suffix(".txt").write_text(guest.run("systemctl stop blame; cat /run/blame").stdout)


def result_path(release, configuration, group):
    return RESULTS / f"{release}-{configuration}-{group}.json"


def saved(release, group):
    paths = {name: result_path(release, name, group) for name in CONFIGURATIONS}
    return {name: json.loads(path.read_text())["runs"] for name, path in paths.items() if path.exists()}


def values(runs, row, what):
    return [run[row][what] for run in runs]


def total(runs, what, rows):
    return sum(statistics.median(values(runs, row, what)) for row in rows)


def cell(numbers):
    spread = f" ({min(numbers):,} to {max(numbers):,})" if min(numbers) != max(numbers) else ""
    return f"{statistics.median(numbers):,g}{spread}"


def table(results, rows):
    """In Markdown: the median and range of each row."""
    columns = [(name, what) for what in MEASURES for name in results]
    lines = [["During", *(f"{what.capitalize()}: {name}" for name, what in columns)], ["---", *["---:"] * len(columns)]]
    lines += [[row, *(cell(values(results[name], row, what)) for name, what in columns)] for row in rows]
    sums = {"Sum of the medians": rows, **({"Sum for the goal": IN_THE_GOAL} if rows is HARDER_ROWS else {})}
    lines += [[label, *(f"{total(results[name], what, sums[label]):,g}" for name, what in columns)] for label in sums]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shortfalls(release, results, group):
    """The goals missed: no row above stock's range; in all, at most 1/3 of its interrupts, 1/10 of its preemptions."""
    if STOCK not in results or OURS not in results:
        return [f"the goal needs results for both {STOCK} and {OURS}"]
    stock, ours = results[STOCK], results[OURS]
    if group == HARDER:
        goals = [("all rows", HARDER_ROWS, what, 1) for what in MEASURES]
        return _missed(ours, stock, [("the rows of the goal", IN_THE_GOAL, "interrupts", 10), *goals])
    missed = [
        f"{row}: {cell(values(ours, row, what))} {what}, against {cell(values(stock, row, what))}"
        for row in ROWS
        for what in MEASURES
        if statistics.median(values(ours, row, what)) > max(values(stock, row, what))
    ]
    goals = [("all rows", ROWS, "interrupts", 3), ("all rows", ROWS, "preemptions", 10)]
    if KERNELS[release] == "6.12":
        goals.append(("without the restart", [row for row in ROWS if row != RESTART], "interrupts", 3))
    return missed + _missed(ours, stock, goals)


def _missed(ours, stock, goals):
    return [
        f"{label}: {total(ours, what, rows):g} {what}, over 1/{factor} of {total(stock, what, rows):g}"
        for label, rows, what, factor in goals
        if total(ours, what, rows) * factor > total(stock, what, rows)
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", nargs="+", choices=KERNELS, default=list(KERNELS), help="of Debian")
    parser.add_argument("--only", nargs="*", choices=CONFIGURATIONS, default=CONFIGURATIONS, help="none: just report")
    parser.add_argument("--runs", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS), help="of rows")
    parser.add_argument(
        "--blame", action="store_true", help="one more run, uncounted, with its culprits in a .txt file"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    missed = []
    for release in args.release:
        for configuration in args.only:
            groups = [group for group in args.group if configuration in GROUPS[group][1]]
            if groups:
                measure(release, configuration, groups, args.runs, args.blame)
        for group in args.group:
            results, kernel = saved(release, group), KERNELS[release]
            print(f"\nLinux {kernel} (Debian {release}), emulated\n\n{table(results, GROUPS[group][0])}", flush=True)
            missed += [f"Short on Linux {kernel}: {line}" for line in shortfalls(release, results, group)]
    print("\n" + ("\n".join(missed) or "The goal is met."))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
