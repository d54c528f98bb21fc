"""Firmware advice, on made-up trees."""

import builtins
import errno
import os
import re
import struct
import time

import pytest

import fake_hsmp
from machines import GENOA, ROOT, machine, plan_for, without
from planner import PROFILES
from tuned_epyc.host import apic
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.machine.model import Node, Processor
from tuned_epyc.units import GIB
from tuned_epyc.verify import firmware
from tuned_epyc.verify.check import ADVICE, PASSED, UNAVAILABLE
from tuned_epyc.verify.firmware import dmi, processor

MODALIAS = "cpu:type:x86,ven0002fam0019mod0011:feature:,0000,0001,00C2"
BOOST, IDLE, KVM = f"{CPU_FOLDER}/cpufreq/boost", f"{CPU_FOLDER}/cpu0/cpuidle", "/sys/module/kvm_amd/parameters"
TSME, ACPI = "/sys/bus/pci/drivers/ccp/0000:03:00.5/tsme_status", "/sys/firmware/acpi/tables"
NO_DEEP = {
    f"{CPU_FOLDER}/cpuidle/current_driver": "acpi_idle",
    f"{IDLE}/state0/name": "POLL",
    f"{IDLE}/state1/name": "C1",
}
DEEP = {**NO_DEEP, f"{IDLE}/state2/name": "C2"}


def genoa(**shape):
    return machine(**{"processor": GENOA, "ccxs": 12, "cores": 8, "threads": 1, **shape})


def dimm(gib, bank="Not Specified", speed=4800, kind=0x22, rank=2):
    """An SMBIOS 2.8 memory device, field by field."""
    size, extended = (0x7FFF, gib * 1024) if gib >= 32 else (gib * 1024, 0)
    fields = (
        17,
        0x28,
        0x40,
        0x3F,
        0xFFFE,
        80,
        64,
        size,
        9,
        0,
        1,
        2,
        kind,
        0x80,
        5600,
        3,
        4,
        0,
        0,
        rank,
        extended,
        speed,
    )
    return struct.pack("<BBHHHHHHBBBBBHHBBBBBIH6x", *fields) + f"DIMM 0\0{bank}\0Maker\0SERIAL42\0\0".encode()


def entries(dimms):
    return {f"/sys/firmware/dmi/entries/17-{number}/raw": raw for number, raw in enumerate(dimms)}


def madt(ids, disabled=()):
    """As on a server, an I/O APIC comes first, and ids from 255 have x2APIC entries."""
    body = struct.pack("<BBBxII", 1, 12, 240, 0xFEC00001, 0)
    for number, flags in [(each, 1) for each in ids] + [(each, 0) for each in disabled]:
        short = number < 255
        body += struct.pack("<BBxBI", 0, 8, number, flags) if short else struct.pack("<BB2xII4x", 9, 16, number, flags)
    return struct.pack("<4sI36x", b"APIC", 44 + len(body)) + body


def two_sockets(second, per_ccx, stride):
    """The ids of two sockets with 12 CCXs each. The second socket's ids start at `second`."""
    return [first + ccx * stride + n for first in (0, second) for ccx in range(12) for n in range(per_ccx)]


@pytest.fixture
def look(tmp_path):
    def run(tree=(), profile="lowlatency", topology=None, **chosen):
        for path, content in {f"{CPU_FOLDER}/modalias": MODALIAS, **dict(tree)}.items():
            file = tmp_path / path[1:]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        found = firmware.checks(Host(str(tmp_path)), plan_for(topology or genoa(), profile, **chosen))
        assert len({check.id for check in found}) == len(found)
        assert all(bool(check.fix) == (check.status == ADVICE) for check in found)
        return {check.id[len("firmware.") :]: check for check in found}

    return run


@pytest.mark.parametrize(
    "name, profile, tree, status, actual",
    [
        ("boost", "lowlatency", {BOOST: 1}, ADVICE, "boost is on"),
        ("boost", "lowlatency", {BOOST: 0}, PASSED, "boost is off"),
        ("boost", "hpc", {f"{CPU_FOLDER}/cpufreq/policy0/boost": 0}, ADVICE, "boost is off"),
        ("boost", "hpc", {}, UNAVAILABLE, "no cpufreq driver"),
        ("c_states", "lowlatency", DEEP, ADVICE, "offers C2"),
        ("c_states", "lowlatency", NO_DEEP, PASSED, "no C-state"),
        ("c_states", "hpc", DEEP, PASSED, "offers C2"),
        ("c_states", "hpc", NO_DEEP, ADVICE, "no C-state"),
        ("c_states", "lowlatency", {**NO_DEEP, "/proc/cmdline": "ro idle=poll"}, UNAVAILABLE, "idle=poll hides"),
        ("c_states", "lowlatency", {**DEEP, "/proc/cmdline": "ro idle=nomwait"}, ADVICE, "offers C2"),
        ("smt", "kvm-host", {f"{CPU_FOLDER}/smt/control": "off"}, ADVICE, "off in the kernel"),
        ("iommu", "lowlatency", {f"{ACPI}/IVRS": "", apic.MADT: madt(range(96))}, ADVICE, "is on"),
        ("iommu", "lowlatency", {apic.MADT: madt(range(96))}, PASSED, "is off"),
        ("iommu", "kvm-host", {f"{ACPI}/IVRS": ""}, PASSED, "is on"),
        ("iommu", "kvm-host", {f"{ACPI}/DSDT": ""}, ADVICE, "is off"),
        ("iommu", "kvm-host", {}, UNAVAILABLE, "ACPI"),
        ("memory_encryption", "hpc", {TSME: 1}, ADVICE, "TSME is on"),
        ("memory_encryption", "hpc", {TSME: 0}, PASSED, "TSME is off"),
        ("memory_encryption", "hpc", {TSME: 0, "/proc/cmdline": "mem_encrypt=on"}, ADVICE, "SME"),
        ("memory_encryption", "hpc", {}, UNAVAILABLE, "ccp"),
        ("svm", "kvm-host", {f"{KVM}/npt": "Y", "/dev/kvm": ""}, PASSED, "SVM is on"),
        ("svm", "kvm-host", {}, ADVICE, "kvm_amd is not loaded"),
        ("svm", "kvm-host", {f"{CPU_FOLDER}/modalias": MODALIAS[:-5]}, ADVICE, "SVM is off"),
        ("power_limit", "hpc", {}, UNAVAILABLE, "there is no /dev/hsmp"),
        ("power_limit", "hpc", {"/dev/hsmp": ""}, UNAVAILABLE, "Inappropriate ioctl"),
        ("dimm_ranks", "hpc", entries([dimm(64), dimm(0, rank=0)]), PASSED, "two ranks or more"),
        ("dimm_ranks", "hpc", entries([dimm(64), dimm(16, rank=0x11), dimm(0, rank=1)]), ADVICE, "1 of 2 DIMMs"),
        ("dimm_ranks", "hpc", entries([dimm(64), dimm(64, rank=0)]), UNAVAILABLE, "does not give the rank"),
        ("dimms", "eda", {}, UNAVAILABLE, "modprobe dmi_sysfs"),
        ("dimms", "eda", entries([b"", b"\x11\x04", b"\x11\xff\0"]), UNAVAILABLE, "lists no memory"),
        ("dimms", "eda", entries([dimm(64), dimm(0)] * 12), PASSED, "12 of 24 memory slots are filled, at 4800 MT/s"),
        ("dimms", "eda", entries([dimm(16)] * 8 + [dimm(1, kind=9)]), PASSED, "8 of 8"),
        ("dimms", "eda", entries([dimm(64)] * 8 + [dimm(0)] * 4), ADVICE, "8 DIMMs cannot fill 12 channels"),
        ("dimms", "eda", entries([dimm(64)] * 11 + [dimm(16)]), ADVICE, "16 GiB and 64 GiB are mixed"),
    ],
)
def test_what_the_kernel_shows(look, name, profile, tree, status, actual):
    check = look(tree, profile)[name]
    assert check.status == status
    assert actual in check.actual


@pytest.mark.parametrize(
    "name, profile, topology, status, actual",
    [
        ("smt", "lowlatency", genoa(threads=2), ADVICE, "SMT is on"),
        ("smt", "eda", genoa(), PASSED, "SMT is off"),
        ("smt", "hpc", genoa(threads=2), PASSED, "SMT is on"),
        ("nps", "lowlatency", genoa(sockets=2), PASSED, "1 NUMA node per"),
        ("nps", "hpc", genoa(), ADVICE, "1 NUMA node per"),
        ("nps", "hpc", genoa(nodes=4, ccxs=3), PASSED, "4 NUMA nodes"),
        ("nps", "hpc", machine(nodes=2, ccxs=6), PASSED, "2 NUMA nodes"),
        ("nps", "eda", genoa(nodes=4, ccxs=3), ADVICE, "4 NUMA nodes"),
        ("nps", "eda", genoa(sockets=2)._replace(nodes=(Node(0, frozenset(range(192)), GIB),)), ADVICE, "NPS0"),
        ("nps", "hpc", genoa(nodes=12, ccxs=1), UNAVAILABLE, "L3 as NUMA"),
        ("nps", "eda", machine(nodes=4, processor=Processor("AMD EPYC 7551", 0x17, 1)), UNAVAILABLE, "Naples"),
        ("l3_as_numa", "lowlatency", genoa(nodes=12, ccxs=1), ADVICE, "each L3"),
        ("l3_as_numa", "lowlatency", genoa(nodes=4, ccxs=1), UNAVAILABLE, "looks like NPS4"),
        ("l3_as_numa", "lowlatency", genoa(nodes=4, ccxs=3), PASSED, "is off"),
        ("l3_as_numa", "lowlatency", genoa(ccxs=1), PASSED, "is off"),
        ("symmetry", "hpc", genoa(sockets=2, nodes=4, ccxs=3), PASSED, "alike"),
        ("symmetry", "hpc", without(genoa(sockets=2), [191]), UNAVAILABLE, "offline cores"),
        (
            "symmetry",
            "hpc",
            without(genoa(sockets=2), range(184, 192))._replace(offline=frozenset()),
            ADVICE,
            "socket 1 has 88 cores, against 96",
        ),
    ],
)
def test_what_the_topology_shows(look, name, profile, topology, status, actual):
    check = look({}, profile, topology)[name]
    assert check.status == status
    assert actual in check.actual


@pytest.mark.parametrize("gib, status", [(381, PASSED), (352, ADVICE), (0, ADVICE)])
def test_a_node_short_of_a_dimm_but_not_one_short_of_reserved_memory(look, gib, status):
    whole = genoa(sockets=2, memory=384 * GIB)
    short = whole._replace(nodes=(whole.nodes[0]._replace(memory=gib * GIB), whole.nodes[1]))
    assert look({}, "hpc", short)["symmetry"].status == status


@pytest.mark.parametrize("bank", ["P0 CHANNEL {0}", "P0_Node0_Channel{1}_Dimm{2}"])
def test_named_channels_show_an_empty_one_although_the_count_is_right(look, bank):
    sizes = [64, 64, 0, 0] + [64, 0] * 10
    dimms = [dimm(size, bank.format(chr(65 + n // 2), n // 2, n % 2)) for n, size in enumerate(sizes)]
    check = look(entries(dimms))["dimms"]
    assert check.status == ADVICE
    assert sum("has 0 DIMMs" in line for line in check.details) == 1
    assert "SERIAL42" not in repr(check)


def test_siena_has_six_channels_and_an_unknown_part_is_not_guessed(look):
    tree = entries([dimm(64), dimm(0)] * 6)
    assert look(tree, topology=genoa(processor=Processor("AMD EPYC 8534P", 0x19, 0xA0)))["dimms"].status == PASSED
    assert look(tree, topology=genoa(processor=Processor("AMD EPYC 9754", 0x19, 0xA0)))["dimms"].status == ADVICE
    assert look(tree, topology=genoa(processor=Processor("AMD EPYC 9999", 0x20, 1)))["dimms"].status == UNAVAILABLE


def test_without_root_dmi_is_unavailable(look, monkeypatch):
    def denied(path, *_):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr(dmi, "open", denied, raising=False)
    check = look(entries([dimm(64)]))["dimms"]
    assert (check.status, check.actual) == (UNAVAILABLE, "only root can read DMI")


def test_a_choice_of_boost_and_a_need_for_the_iommu_are_respected(look):
    tree = {BOOST: 1, f"{ACPI}/IVRS": "", apic.MADT: madt(two_sockets(512, 16, 32))}
    found = look(tree, topology=genoa(sockets=2, threads=2), boost="on")
    assert (found["boost"].status, found["iommu"].status) == (PASSED, PASSED)


@pytest.mark.parametrize(
    "table, threads, status, expected",
    [
        (madt(two_sockets(256, 8, 16)), 1, PASSED, "IOMMU on"),
        (madt(two_sockets(512, 16, 32)), 2, PASSED, "IOMMU on"),
        (madt(two_sockets(128, 8, 8)), 1, ADVICE, "IOMMU off"),
        (madt(two_sockets(256, 16, 16)), 2, ADVICE, "IOMMU off, once SMT is off"),
        (madt([0, 254], disabled=[256]), 1, ADVICE, "IOMMU off"),
        (madt([0, 0xFFFFFFFF]), 1, ADVICE, "IOMMU off"),
        (madt([0, 255]), 1, PASSED, "IOMMU on"),
        (madt([0, 511]), 2, PASSED, "IOMMU on"),
    ],
    ids=["gaps", "gaps, SMT", "no gaps", "no gaps, SMT", "disabled", "unused", "255", "255 without SMT"],
)
def test_the_iommu_goes_by_the_apic_ids_with_smt_off(look, table, threads, status, expected):
    check = look({f"{ACPI}/IVRS": "", apic.MADT: table}, topology=genoa(sockets=2, threads=threads))["iommu"]
    assert (check.status, check.expected) == (status, expected)
    assert ("Disable the IOMMU" in check.fix) == (expected == "IOMMU off")


@pytest.mark.parametrize("tree", [{}, {f"{ACPI}/IVRS": "", "/proc/cmdline": "amd_iommu=off"}])
def test_a_socket_that_is_lost_for_want_of_the_iommu_is_noticed(look, tree):
    check = look({**tree, apic.MADT: madt(two_sockets(256, 16, 16))}, topology=genoa(threads=2))["iommu"]
    assert (check.status, check.expected) == (ADVICE, "IOMMU on")
    assert "APIC ids reach 447" in check.fix


@pytest.mark.parametrize(
    "table",
    [None, b"", madt([]), madt([0, 256])[:-16], madt([0, 256]).replace(b"\x09\x10", b"\x7f\x00")],
    ids=["absent", "empty", "no CPU", "cut off", "an entry of no length"],
)
def test_without_the_apic_ids_the_iommu_is_not_advised_off(look, table):
    check = look({f"{ACPI}/IVRS": "", **({} if table is None else {apic.MADT: table})})["iommu"]
    assert check.status == UNAVAILABLE
    assert "whether a CPU needs the IOMMU" in check.actual


@pytest.mark.parametrize(
    "profile, tree, status",
    [
        ("hpc", {apic.MADT: madt([0, 255])}, ADVICE),
        ("eda", {apic.MADT: madt([0, 254])}, PASSED),
        ("hpc", {f"{ACPI}/IVRS": ""}, PASSED),
        ("hpc", {f"{ACPI}/DSDT": ""}, UNAVAILABLE),
        ("lowlatency", {f"{ACPI}/IVRS": "", apic.MADT: madt([0, 1]), "/dev/vfio/3": ""}, PASSED),
    ],
)
def test_every_profile_keeps_the_iommu_for_a_cpu_or_a_device_that_needs_it(look, profile, tree, status):
    assert look(tree, profile)["iommu"].status == status


def test_each_online_cpu_has_its_apic_id(tmp_path):
    entry = "processor\t: {}\ncore id\t\t: 7\napicid\t\t: {}\ninitial apicid\t: 9\npower management:\n\n"
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(entry.format(0, 0) + "processor\t: 1\n\n" + entry.format(96, 256))
    assert apic.by_cpu(Host(str(tmp_path))) == {0: 0, 96: 256}


def test_sev(look):
    assert look({}, "kvm-host", sev="sev")["sev"].actual == "kvm_amd is not loaded"
    tree = {f"{KVM}/sev": 1, f"{KVM}/sev_es": "N", "/sys/fs/cgroup/misc.capacity": "sev_es 0\nsev 509"}
    assert look(tree, "kvm-host", sev="sev")["sev"].actual == "KVM has sev on, for up to 509 guests"
    assert look(tree, "kvm-host", sev="sev-es")["sev"].status == ADVICE
    assert look(tree, "kvm-host", sev="snp")["sev"].status == UNAVAILABLE
    assert "sev" not in look(tree, "kvm-host")


def test_the_checklist_names_links_only_between_sockets(look):
    assert "xGMI link width: forced to x16" in look(topology=genoa(sockets=2))["checklist"].details
    check = look()["checklist"]
    assert (check.status, len(check.details)) == (ADVICE, 21)
    assert {"Firmware-first error handling: off", "Legacy USB support: off"} <= set(check.details)
    assert check.details[0].startswith("Preset: custom")


@pytest.mark.parametrize(
    "words, profile, has, lacks",
    [
        ("2933 MT/s", "lowlatency", {"topology": machine()}, {"topology": genoa()}),
        ("7F32", "lowlatency", {}, {"boost": "off"}),
        ("9654", "hpc", {}, {"boost": "off"}),
    ],
)
def test_the_checklist_has_only_the_items_that_apply(look, words, profile, has, lacks):
    assert words in " ".join(look({}, profile, **has)["checklist"].details)
    assert words not in " ".join(look({}, profile, **lacks)["checklist"].details)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_guest_or_another_processor_gets_the_same_checks_and_no_advice(look, profile):
    names = list(look({}, profile))
    other = look({}, profile, genoa(processor=Processor("Intel(R) Xeon(R)")))
    guest = look({f"{CPU_FOLDER}/modalias": MODALIAS + ",009F"}, profile)
    assert list(guest) == list(other) == names
    assert {check.status for check in (*guest.values(), *other.values())} == {UNAVAILABLE}
    assert "virtual machine" in guest["smt"].actual


def test_feature_numbers_agree_with_this_kernels_names():
    flags = Host().read("/proc/cpuinfo").split()
    assert processor.has_feature(Host(), processor.HYPERVISOR) == ("hypervisor" in flags)
    assert processor.has_feature(Host(), processor.SVM) == ("svm" in flags)


@pytest.fixture
def hsmp_driver(tmp_path_factory, monkeypatch):
    driver = fake_hsmp.install(tmp_path_factory.mktemp("hsmp"), monkeypatch)
    yield
    assert driver.writers == []


def test_hsmp_messages_against_the_kernels_header(look, hsmp_driver):
    tree = {"/dev/hsmp": "", **entries([dimm(64)])}
    one, two = (look(tree, "hpc", genoa(sockets=sockets)) for sockets in (1, 2))
    assert [found[name].status for found in (one, two) for name in ("power_limit", "fabric_pstate")] == [
        *(PASSED, PASSED),
        *(ADVICE, ADVICE),
    ]
    assert two["power_limit"].actual == "socket 0 may draw 400 W of 400 W; socket 1 may draw 360 W of 400 W"
    assert two["fabric_pstate"].actual.endswith("fabric at 1200 MHz and its memory at 3200 of 4800 MT/s")


@pytest.mark.parametrize("profile", PROFILES)
def test_768_cpus_take_few_reads_none_of_which_calls_a_cpu(look, tmp_path, monkeypatch, profile):
    look({**DEEP, BOOST: 1, TSME: 0, **entries([dimm(64)] * 24)})
    plan, opened = plan_for(genoa(sockets=2, cores=16, threads=2), profile), []
    for module, reading in ((os, os.O_RDONLY), (builtins, "rb")):

        def spy(path, mode, real=module.open, reading=reading, **options):
            assert mode == reading
            opened.append(path)
            return real(path, mode, **options)

        monkeypatch.setattr(module, "open", spy)
    start = time.process_time()
    firmware.checks(Host(str(tmp_path)), plan)
    monkeypatch.undo()
    assert time.process_time() - start < 0.2
    assert 24 < len(opened) < 100
    assert not re.search("cpuinfo|cur_freq|cppc|msr|amd_pstate|energy_perf", " ".join(opened))


def test_every_check_is_documented(look):
    found = [look({}, profile) for profile in PROFILES] + [look({}, "kvm-host", sev="snp")]
    with open(os.path.join(ROOT, "docs", "firmware.md"), encoding="utf-8") as stream:
        documented = set(re.findall(r"`firmware\.(\w+)`", stream.read()))
    assert documented == set().union(*found)


def test_siblings_that_the_kernel_keeps_offline_still_need_the_iommu(look):
    nosmt = without(genoa(sockets=2, threads=2), range(192, 384))
    check = look({f"{ACPI}/IVRS": "", apic.MADT: madt(two_sockets(256, 16, 16))}, topology=nosmt)["iommu"]
    assert (check.status, check.expected) == (PASSED, "IOMMU on")


@pytest.mark.parametrize("sockets, status", [(1, PASSED), (2, ADVICE)])
def test_the_slots_of_a_socket_count_only_if_it_has_a_processor(look, sockets, status):
    dimms = [dimm(gib, f"P{socket} CHANNEL {name}") for socket, gib in enumerate((64, 0)) for name in "ABCDEFGHIJKL"]
    assert look(entries(dimms), topology=genoa(sockets=sockets))["dimms"].status == status


def test_empty_slots_with_no_name_are_not_taken_for_an_empty_socket(look):
    dimms = [dimm(64, f"P0 CHANNEL {name}") for name in "ABCD"] + [dimm(0)] * 8
    assert look(entries(dimms))["dimms"].status == ADVICE


@pytest.mark.parametrize(
    ("banks", "speed", "channels"),
    [
        ([f"P{socket} CHANNEL {letter}" for socket in "01" for letter in "ABCD"] * 2, 4800, 8),
        (["Not Specified"] * 48, 4800, 24),
        (["Not Specified"] * 16, 4800, 16),
        (["Not Specified"] * 16, 0, 0),
    ],
)
def test_the_peak_counts_each_channel_in_use_once(banks, speed, channels):
    slots = [dmi.Slot(bank, True, 64 * GIB, speed, 2) for bank in banks] + [dmi.Slot("P0 CHANNEL E", False, 0, 0, 0)]
    assert dmi.peak(slots, genoa(sockets=2)) == channels * 38.4e9
