"""What the planner's tests share."""

import json
import subprocess

import pytest

from machines import M32_TEXT, epyc_tune, plan_for
from tuned_epyc.cpulist import to_text
from tuned_epyc.errors import UserError

PROFILES = ("lowlatency", "hpc", "kvm-host", "eda")


def split(plan):
    return to_text(plan.housekeeping), to_text(plan.isolated)


def refusal(topology, profile="lowlatency", **chosen):
    with pytest.raises(UserError) as caught:
        plan_for(topology, profile, **chosen)
    return str(caught.value)


def warned(warnings, *words):
    return any(all(word in warning for word in words) for warning in warnings)


def planned(*arguments, topology=M32_TEXT, profile="lowlatency"):
    """The real command's JSON."""
    done = epyc_tune("plan", "--format", "json", "--topology", topology, "--profile", profile, *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*arguments, topology=M32_TEXT, profile="lowlatency", **options):
    """The real command's error message, which must be exactly two lines: the cause and the fix."""
    done = epyc_tune("plan", "--topology", topology, "--profile", profile, *arguments, **options)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 2), done.stderr
    return done.stderr


def lstopo(description, *options):
    command = ["lstopo-no-graphics", "--input", description, "--of", "xml", *options]
    return subprocess.check_output(command, encoding="utf-8")


def snapshot(root, topology):
    """The machine as Linux shows it under /sys, for hwloc to read."""

    def write(path, text):
        file = root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def mask(cpus):
        digits = f"{sum(1 << cpu for cpu in cpus):x}".zfill(8 * (max(present) // 32 + 1))
        return ",".join(digits[start : start + 8] for start in range(0, len(digits), 8))

    present = topology.online | topology.offline
    write("proc/cpuinfo", "")
    write("sys/devices/system/cpu/online", to_text(topology.online))
    for cpu in present:
        write(f"sys/devices/system/cpu/cpu{cpu}/online", int(cpu in topology.online))
    for level, number, members in (
        (topology.sockets, "topology/physical_package_id", "topology/core_siblings"),
        (topology.cores, "topology/core_id", "topology/thread_siblings"),
        (topology.ccxs, "cache/index0/id", "cache/index0/shared_cpu_map"),
    ):
        for index, cpus in enumerate(level):
            for cpu in cpus:
                write(f"sys/devices/system/cpu/cpu{cpu}/{number}", index)
                write(f"sys/devices/system/cpu/cpu{cpu}/{members}", mask(cpus))
    for cpu in topology.online:
        for name, value in (("level", 3), ("type", "Unified"), ("size", "16384K")):
            write(f"sys/devices/system/cpu/cpu{cpu}/cache/index0/{name}", value)
    for node in topology.nodes:
        write(f"sys/devices/system/node/node{node.id}/cpumap", mask(node.cpus))
        write(f"sys/devices/system/node/node{node.id}/meminfo", f"Node {node.id} MemTotal: {node.memory >> 10} kB")
    return root
