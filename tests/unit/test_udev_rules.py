"""Which of the kernel's events run the unit. This reads the rules as udev does, for the keys that they use."""

import fnmatch
import re
import subprocess
from pathlib import Path

import pytest

from machines import ROOT

NEW_GUEST = {"ACTION": "change", "KERNEL": "kvm", "DEVPATH": "/devices/virtual/misc/kvm", "ENV{EVENT}": "create"}
RUNTIME = "SYSCTL{kernel/sched_rt_runtime_us}"


def runs_unit(root, event):
    def matches(key, value):
        if key == "PROGRAM":
            return subprocess.call(value.replace(" /run/", f" {root}/").split()) == 0
        if key == "TEST":
            return value.startswith("/run/") or (root / value[1:]).exists()
        return any(fnmatch.fnmatchcase(event.get(key, ""), each) for each in value.split("|"))

    label = None
    for line in Path(ROOT, "systemd/90-tuned-epyc.rules").read_text().replace("\\\n", "").splitlines():
        parts = [] if line.startswith("#") else re.findall(r'([^\s,=!+]+)([=!+]?=)"([^"]*)"', line)
        actions = {key: value for key, sign, value in parts if sign in ("=", "+=")}
        if label:
            label = None if actions.get("LABEL") == label else label
        elif all(matches(key, value) == (sign == "==") for key, sign, value in parts if sign in ("==", "!=")):
            if "RUN" in actions:
                return True
            label = actions.get("GOTO")
    return False


@pytest.mark.parametrize("parent", ["platform/amd_hsmp", "virtual"])
@pytest.mark.parametrize("name", ["hsmp_cdev", "fuse"])
def test_of_the_misc_devices_only_hsmp_runs_the_unit(tmp_path, parent, name):
    event = {"ACTION": "add", "SUBSYSTEM": "misc", "KERNEL": name, "DEVPATH": f"/devices/{parent}/misc/{name}"}
    assert runs_unit(tmp_path, event) == (name == "hsmp_cdev")


@pytest.mark.parametrize(
    ("scheduler", "differences", "runs"),
    [
        ("fifo", {}, True),
        ("rr", {}, True),
        ("batch", {}, False),
        ("fifo", {RUNTIME: "-1"}, False),
        ("fifo", {"ENV{EVENT}": "destroy"}, False),
        ("fifo", {"KERNEL": "sda", "SUBSYSTEM": "block", "ENV{DEVTYPE}": "disk", "DEVPATH": "/devices/pci0"}, False),
    ],
)
def test_a_new_guest_runs_the_unit_only_if_a_real_time_vcpu_would_be_throttled(tmp_path, scheduler, differences, runs):
    (tmp_path / "libvirt/qemu").mkdir(parents=True)
    (tmp_path / "libvirt/qemu/ran.xml").write_text(f"<vcpusched vcpus='0' scheduler='{scheduler}' priority='1'/>")
    assert runs_unit(tmp_path, {**NEW_GUEST, RUNTIME: "950000", **differences}) == runs


def test_on_a_proxmox_node_every_new_guest_runs_the_unit(tmp_path):
    (tmp_path / "usr/sbin/qm").mkdir(parents=True)
    assert runs_unit(tmp_path, {**NEW_GUEST, RUNTIME: "-1"})
    assert not runs_unit(tmp_path, {**NEW_GUEST, "ENV{EVENT}": "destroy"})
