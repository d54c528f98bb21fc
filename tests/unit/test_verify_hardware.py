"""Advice on PCIe links and offline memory, on made-up trees, and what a report keeps of the hardware."""

import os

import pytest

from fake_host import FakeHost
from machines import M32
from test_firmware import dimm, entries
from tuned_epyc.host.pcie import Link
from tuned_epyc.machine.model import Device, DeviceKind
from tuned_epyc.units import GIB
from tuned_epyc.verify import hardware
from tuned_epyc.verify.check import ADVICE, FAILED, PASSED, UNAVAILABLE, made_strict
from tuned_epyc.verify.report import machine
from tuned_epyc.verify.report.scrub import Scrubber

CARD, MEMORY = "0000:43:00.0", "/sys/devices/system/memory"


def with_card(kind=DeviceKind.NETWORK):
    return M32._replace(devices=(Device(CARD, kind, (), M32.online),))


def plug(host, *ports):
    """Each port, from the root port down to the card, is its current and its greatest width."""
    folder = "/sys/devices/pci0000:40"
    for number, (current, most) in enumerate(ports, 1):
        folder += "/" + (CARD if number == len(ports) else f"0000:4{number}:01.1")
        host.put(f"{folder}/current_link_width", str(current))
        host.put(f"{folder}/max_link_width", str(most))
    os.makedirs(host.path("/sys/bus/pci/devices"))
    os.symlink("../../.." + folder[len("/sys") :], host.path(f"/sys/bus/pci/devices/{CARD}"))
    return folder


@pytest.mark.parametrize(
    ("ports", "status", "actual"),
    [
        ([(16, 16), (16, 16)], PASSED, ""),
        ([(2, 16), (2, 16)], ADVICE, f"the link to {CARD} has 2 of 16 lanes"),
        ([(8, 8), (8, 16)], PASSED, ""),
        ([(8, 16), (8, 8)], PASSED, ""),
        ([(4, 16), (4, 16), (16, 16), (16, 16)], ADVICE, "has 4 of 16 lanes"),
        ([(8, 8), (8, 16), (16, 16), (16, 16)], PASSED, ""),
        ([(16, 16), (0, 16)], UNAVAILABLE, "no NIC or GPU"),
        ([(63, 255), (63, 255)], UNAVAILABLE, ""),
        ([(1, 16)], UNAVAILABLE, ""),
    ],
)
def test_a_link_is_judged_by_what_both_of_its_ends_allow(tmp_path, ports, status, actual):
    host = FakeHost(tmp_path)
    plug(host, *ports)
    check = hardware.checks(host, with_card())[0]
    assert (check.id, check.status, actual in check.actual) == ("hardware.pcie_links", status, True)
    assert (made_strict(check).status == FAILED) == (status == ADVICE)


@pytest.mark.parametrize(
    ("kind", "file", "status"),
    [
        (DeviceKind.GPU, "other", ADVICE),
        (DeviceKind.STORAGE, "other", UNAVAILABLE),
        (DeviceKind.GPU, "power/runtime_status", UNAVAILABLE),
        (DeviceKind.NETWORK, "physfn", UNAVAILABLE),
    ],
)
def test_only_a_waking_physical_nic_or_gpu_is_read(tmp_path, kind, file, status):
    host = FakeHost(tmp_path)
    host.put(f"{plug(host, (1, 16), (1, 16))}/{file}", "suspended")
    assert hardware.checks(host, with_card(kind))[0].status == status


@pytest.mark.parametrize(
    ("pci_class", "speed", "status"), [("0300", "2.5", UNAVAILABLE), ("0300", "16.0", ADVICE), ("0380", "2.5", ADVICE)]
)
def test_an_idle_radeon_may_drop_lanes(tmp_path, pci_class, speed, status):
    host = FakeHost(tmp_path)
    host.put(f"{plug(host, (1, 16), (1, 16))}/current_link_speed", f"{speed} GT/s PCIe")
    card = Device(CARD, DeviceKind.GPU, (), M32.online, pci_class, "1002:73bf")
    assert hardware.checks(host, M32._replace(devices=(card,)))[0].status == status


def test_offline_memory_is_summed_for_each_node(tmp_path):
    host = FakeHost(tmp_path)
    assert hardware.checks(host, M32)[1].status == UNAVAILABLE
    host.put(f"{MEMORY}/block_size_bytes", "80000000")
    for block in range(12):
        host.put(f"{MEMORY}/memory{block}/online", "1")
        host.put(f"{MEMORY}/memory{block}/node{block // 6}", "")
    assert hardware.checks(host, M32)[1].status == PASSED
    for block in (5, 10, 11):
        host.put(f"{MEMORY}/memory{block}/online", "0")
    check = hardware.checks(host, M32)[1]
    assert (check.status, check.details) == (ADVICE, ("2 GiB is offline on node 0", "4 GiB is offline on node 1"))
    assert Scrubber([]).show(check.actual) == check.actual


def test_a_report_has_the_microcode_dimms_links_and_tuning_arguments(tmp_path):
    host = FakeHost(tmp_path)
    plug(host, (4, 16), (4, 16))
    for cpu, version in enumerate(["0xa101148", "0xa101148", "0xa101144"]):
        host.put(f"/sys/devices/system/cpu/cpu{cpu}/microcode/version", version)
    for path, raw in entries([dimm(64), dimm(0)]).items():
        host.put(path, "")
        (tmp_path / path[1:]).write_bytes(raw)
    assert machine.hardware(host, with_card()) == (
        ["0xa101144", "0xa101148"],
        [(64 * GIB, 2, 4800)],
        [Link(CARD, 4, 16)],
    )
    host.put("/proc/cmdline", "root=/dev/acme iommu=pt pci=acme nosmt -- audit=0")
    assert machine.arguments(host, Scrubber([])) == ["iommu=pt", "pci=removed", "nosmt"]
