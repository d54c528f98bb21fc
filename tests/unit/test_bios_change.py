"""`epyc-tune firmware`: each item's status, and what goes into the body."""

import json
import random
from functools import partial
from pathlib import Path

import pytest

from bios_files import (
    NODES,
    POWEREDGE,
    SUPERMICRO,
    Judged,
    dependency,
    patched,
    proliant,
    proliant_registry,
    registry_of,
    report,
)
from machines import GENOA, ROOT, machine, without
from planner import PROFILES
from test_firmware import ACPI, BOOST, DEEP, MODALIAS, madt
from tuned_epyc.bios import wants
from tuned_epyc.cli import firmware, options
from tuned_epyc.host import apic
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.verify.firmware import seen

EVERYTHING = ("--give-up", ",".join(wants.COSTS))
IOMMU, DMI = "ProcAmdIoVt", "/sys/class/dmi/id"
SMALL = {f"{ACPI}/IVRS": "", apic.MADT: madt(range(96))}
TUNED = proliant(WorkloadProfile="Custom", ProcSMT="Disabled", ProcAmdIoVt="Enabled", NumaMemoryDomainsPerSocket="Auto")


@pytest.fixture
def live(tmp_path, monkeypatch):
    """Puts the command on a made-up host. Until a test describes one, that host is a virtual machine."""
    host = Host(str(tmp_path / "root"))

    def become(tree, topology=None):
        for path, content in {f"{CPU_FOLDER}/modalias": MODALIAS, **tree}.items():
            file = tmp_path / "root" / path[1:]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        found = topology or machine(processor=GENOA, threads=1)
        monkeypatch.setattr(options, "load", lambda args: load(args) if args.topology else (found, None))
        return host, found

    load = options.load
    monkeypatch.setattr(firmware, "Host", lambda: host)
    become({f"{CPU_FOLDER}/modalias": MODALIAS + ",009F"})
    return become


@pytest.fixture
def judge(tmp_path, capsys, live):
    return partial(Judged, tmp_path, capsys)


@pytest.fixture
def hpe(judge):
    return partial(judge, registry=proliant_registry())


def test_a_preset_that_is_in_the_way_is_freed_first(hpe):
    found = hpe(proliant(), profile="hpc")
    assert found.status == 1
    assert list(found.body.items()) == [
        ("WorkloadProfile", "Custom"),
        ("ProcAMDBoost", "Enabled"),
        ("MinProcIdlePower", "C6"),
        ("DeterminismControl", "DeterminismCtrlManual"),
        (IOMMU, "Enabled"),
    ]
    assert "needs two rounds" in found.warnings
    assert hpe(proliant(WorkloadProfile="MissionCritical"), profile="hpc").of("WorkloadProfile") == ("right", "none")


@pytest.mark.parametrize("profile", PROFILES)
def test_any_bios_is_mended_by_its_body_but_for_what_is_listed(hpe, profile):
    registry, rng = proliant_registry(), random.Random(profile)
    for _ in range(12):
        entries = registry["RegistryEntries"]["Attributes"]
        before = {each["AttributeName"]: rng.choice(each["Value"])["ValueName"] for each in entries}
        given_up = rng.choice([(), EVERYTHING])
        first = hpe(proliant(**before), *given_up, profile=profile)
        again = hpe(proliant(**patched(before, first.data["body"], registry)), *given_up, profile=profile)
        assert again.body == {}
        assert again.left_wrong() <= {"by_hand", *([] if given_up else ["give_up"])}
        assert again.status == bool(again.left_wrong())


def test_a_lock_that_is_no_preset_is_named_and_left(hpe):
    found = hpe(
        proliant(MicrosoftSecuredCoreSupport="Enabled", TransparentSecureMemoryEncryption="Enabled"), *EVERYTHING
    )
    assert found.of("TransparentSecureMemoryEncryption") == ("wrong", "by_hand")
    assert found.items["TransparentSecureMemoryEncryption"]["note"] == "MicrosoftSecuredCoreSupport locks it."


def test_a_preset_that_only_sets_a_value_is_freed_too(judge):
    registry = proliant_registry(dependency("WorkloadProfile", "MissionCritical", "ProcSMT", "CurrentValue", "Enabled"))
    dump = proliant(WorkloadProfile="MissionCritical")
    assert judge(dump, registry=registry).body["WorkloadProfile"] == "Custom"
    assert "WorkloadProfile" not in judge(dump, registry=registry, profile="kvm-host").body


def test_a_switch_is_not_turned_on_without_the_value_behind_it(judge):
    registry = proliant_registry(dependency("Sriov", "Enabled", "PerformanceDeterminism", "GrayOut", "true"))
    found = judge(proliant(), registry=registry)
    assert found.of("DeterminismControl") == found.of("PerformanceDeterminism") == ("auto", "by_hand")


def test_without_a_registry_a_preset_takes_two_rounds(judge):
    first = judge(POWEREDGE)
    assert first.body == {"SysProfile": "Custom", "LogicalProc": "Disabled"}
    assert first.of("DeterminismSlider") == ("wrong", "second_round")
    assert "This takes two rounds" in first.warnings and "CPU lists go stale" in first.warnings
    second = judge({**POWEREDGE, **first.body})
    assert second.body == {"DeterminismSlider": "PerfDeterminism"} and second.warnings == ""


def test_a_registry_that_marks_what_a_preset_locks_takes_two_rounds(judge):
    allowed = {key: [value] for key, value in POWEREDGE.items()}
    registry = registry_of(
        {**allowed, "SysProfile": ["Custom"], "DeterminismSlider": ["PerfDeterminism"], "LogicalProc": ["Disabled"]}
    )
    for each in registry["RegistryEntries"]["Attributes"]:
        each["ReadOnly"] = each["AttributeName"] != "SysProfile"
    found = judge(POWEREDGE, registry=registry)
    assert found.body == {"SysProfile": "Custom"}
    assert (found.of("DeterminismSlider"), found.of("LogicalProc")) == (("wrong", "second_round"), ("wrong", "by_hand"))


def test_no_value_is_guessed(judge):
    for form in ("json", "text", "redfish"):
        found = judge({**POWEREDGE, "SystemModelName": "PowerEdge R7725"}, *EVERYTHING, form=form)
        assert not any(guess in found.out + found.err for guess in ("Disabled", "Custom", "PerfDeterminism"))
    assert judge(POWEREDGE, profile="hpc").items["NumaNodesPerSocket"]["wanted"] is None
    lacking = registry_of({key: [value] for key, value in POWEREDGE.items()})
    assert judge(POWEREDGE, registry=lacking).body == {}


def test_a_value_that_is_not_in_the_table_is_wrong_only_if_the_right_one_is_known(judge):
    odd = {**POWEREDGE, "DeterminismSlider": "Fastest", "NumaNodesPerSocket": "Four"}
    found = judge(odd, profile="hpc")
    assert (found.items["DeterminismSlider"]["status"], found.items["NumaNodesPerSocket"]["status"]) == (
        "wrong",
        "auto",
    )


def test_the_body_has_the_dumps_own_keys_and_names_a_hidden_attribute(judge):
    assert judge(SUPERMICRO).body == {"SMTControl#0037": "Disabled"}
    registry = registry_of({**{key: ["Auto"] for key in SUPERMICRO}, "DeterminismControl_00A3": ["Manual"]})
    found = judge(SUPERMICRO, registry=registry)
    assert found.body == {"DeterminismControl_00A3": "Manual"} and "may take two rounds" in found.warnings
    after = judge({**SUPERMICRO, **found.body}, registry=registry)
    assert after.of("DeterminismControl_00A3") == ("auto", "by_hand")


def test_a_registry_gives_numbered_keys_their_meaning(judge):
    dump = {"Attributes": {"Milan0007": "Auto", "Milan0008": "Enabled", "Milan0009": "Enabled"}}
    assert "mean nothing without" in judge(dump).err
    labels = {"Milan0007": "SMT Control", "Milan0008": "DF Cstates", "Milan0009": "DF Cstates"}
    found = judge(dump, registry=registry_of({key: ["Disable", "Disabled"] for key in labels}, labels=labels))
    assert found.body == {"Milan0007": "Disabled"}
    assert found.items["Milan0008"]["note"] == "Several attributes have this name."


def test_a_cray_lists_its_own_values(judge):
    values = {"SMT Control": ["Enabled", "Disabled"], "NUMA": ["NPS4", "NPS2"]}
    dump = {"Attributes": {key: {"current_value": v[0], "AllowableValues": v} for key, v in values.items()}}
    assert judge(dump).body == {"SMT Control": "Disabled"}


@pytest.mark.parametrize(
    ("name", "key"),
    [("SR-IOV", "Sriov"), ("patrol scrub", "MemPatrolScrubbing"), ("error-handling", "PlatformRASPolicy")],
)
def test_a_loss_needs_its_own_consent(hpe, name, key):
    plain, willing = hpe(proliant()), hpe(proliant(), "--give-up", name)
    assert plain.of(key) == ("wrong", "give_up") and plain.items[key]["cost"] in willing.warnings
    assert set(willing.body) - set(plain.body) == {key}


def test_an_unknown_loss_is_refused(hpe):
    found = hpe(proliant(), "--give-up", "iomu")
    assert (found.status, found.out) == (2, "") and "Did you mean 'iommu'" in found.err


def test_a_limit_on_boost_serves_as_well_as_none_and_is_never_written(hpe):
    manual = {"ProcAMDBoost": "Enabled", "ProcAMDBoostControl": "AmdFmaxBoostManual"}
    assert hpe(proliant(**manual)).of("ProcAMDBoost") == ("wrong", "body")
    capped = proliant(**manual, ProcAmdFmax=3700)
    assert hpe(capped).of("ProcAMDBoost") == hpe(proliant()).of("ProcAMDBoostControl") == ("right", "none")
    assert hpe(capped, "--set", "boost=off").of("ProcAMDBoost") == ("wrong", "body")
    hpc = hpe(proliant(), profile="hpc")
    assert hpc.of("ProcAMDBoostControl") == hpc.of("PackagePowerLimitControlMode") == ("auto", "by_hand")


def test_the_iommu_goes_off_only_with_consent_and_low_apic_ids(hpe, live):
    assert hpe(TUNED, *EVERYTHING).of(IOMMU) == ("auto", "by_hand")
    live(SMALL)
    assert hpe(TUNED).of(IOMMU) == ("wrong", "give_up")
    assert hpe(TUNED, *EVERYTHING).body[IOMMU] == "Disabled"


@pytest.mark.parametrize(
    ("tree", "threads", "why"),
    [
        ({apic.MADT: madt([0, 255])}, 1, "APIC ids reach 255"),
        ({apic.MADT: madt([0, 383])}, 2, "Disable SMT in the firmware first"),
        ({apic.MADT: b""}, 1, "ids are not known"),
        ({"/sys/bus/pci/drivers/vfio-pci/0000:41:00.0": ""}, 1, "bound to vfio"),
        ({"/dev/vfio/12": ""}, 1, "bound to vfio"),
        ({f"{DMI}/product_serial": "ANOTHER"}, 1, "differ in the serial number"),
        ({f"{DMI}/sys_vendor": "Lenovo"}, 1, "differ in the maker"),
        ({f"{CPU_FOLDER}/modalias": MODALIAS + ",009F"}, 1, "ids are not known"),
    ],
)
def test_the_iommu_stays_on(hpe, live, tree, threads, why):
    live({**SMALL, **tree}, machine(processor=GENOA, threads=threads))
    found = hpe({**TUNED["Attributes"], "ProcSMT": ["Disabled", "Enabled"][threads - 1]}, *EVERYTHING)
    assert IOMMU not in found.body
    assert why in found.warnings and "does not turn the IOMMU off" in found.warnings


@pytest.mark.parametrize("key", [IOMMU, "ProcX2Apic"])
def test_smt_is_not_turned_on_while_high_apic_ids_cannot_work(judge, key):
    registry = proliant_registry(dependency("Sriov", "Enabled", key, "ReadOnly", True))
    found = judge(proliant(ProcSMT="Disabled", ProcX2Apic="Disabled"), registry=registry, profile="kvm-host")
    assert found.of("ProcSMT") == ("wrong", "by_hand")


def test_linux_settles_auto(judge, live):
    keys = list(SUPERMICRO)[2:]

    def statuses():
        found = judge(SUPERMICRO, profile="hpc")
        return [found.items[key]["status"] for key in keys[1:]]

    assert statuses() == ["auto"] * 5
    live({**DEEP, BOOST: 0, apic.MADT: madt([0, 300])})
    assert statuses() == ["wrong", "right", "auto", "auto", "wrong"]
    live({BOOST: 1, f"{ACPI}/IVRS": ""}, machine(processor=GENOA, nodes=4, ccxs=2))
    assert statuses() == ["right", "right", "right", "auto", "right"]


def test_nosmt_does_not_pass_for_the_firmwares_setting(judge, live):
    for tree, topology in (
        ({f"{CPU_FOLDER}/smt/control": "forceoff"}, None),
        ({f"{CPU_FOLDER}/smt/control": ""}, without(machine(), range(16, 32))),
    ):
        live(tree, topology)
        assert judge(SUPERMICRO).items["SMTControl#0037"]["status"] == "auto"


def test_a_report_stands_for_its_machine_and_an_old_one_for_its_topology(hpe, live, tmp_path):
    view = seen.to_json(seen.on_host(*live(SMALL)))
    live({apic.MADT: b""})
    found = hpe(TUNED, *EVERYTHING, *report(tmp_path, view))
    assert found.body[IOMMU] == "Disabled" and found.of("NumaMemoryDomainsPerSocket") == ("right", "none")
    assert "XGMIForceLinkWidth" not in found.items
    stale = hpe({**TUNED["Attributes"], "ProcSMT": "Enabled"}, *EVERYTHING, *report(tmp_path, view))
    assert IOMMU not in stale.body and "differ in SMT" in stale.warnings
    other = hpe(TUNED, *EVERYTHING, *report(tmp_path, view, maker="Dell Inc."))
    assert IOMMU not in other.body and "differ in the maker" in other.warnings
    assert other.items["NumaMemoryDomainsPerSocket"]["status"] == "auto" and "XGMIForceLinkWidth" in other.body
    old = hpe(TUNED, *EVERYTHING, *report(tmp_path), profile="hpc")
    assert old.of("NumaMemoryDomainsPerSocket") == ("wrong", "body")
    assert old.body["NumaMemoryDomainsPerSocket"] == NODES[1], "six dies allow no NPS4"


def test_a_description_settles_nothing(hpe):
    assert hpe(TUNED, "--topology", "pack:1 l3:4 core:2 pu:1").items["NumaMemoryDomainsPerSocket"]["status"] == "auto"


def test_the_body_stands_alone_on_standard_output(judge):
    found = judge(POWEREDGE, form="redfish")
    assert json.loads(found.out) == {"Attributes": {"SysProfile": "Custom", "LogicalProc": "Disabled"}}
    for words in ("System.Embedded.1/Bios/Settings", "needs a job", "Only with --give-up: svm", "two rounds"):
        assert words in found.err
    text = " ".join(judge(POWEREDGE, form="text").out.split())
    assert "wrong SMT: LogicalProc = Enabled; wanted Disabled A busy sibling" in text and "needs a job" in text


def test_a_users_table_adds_a_server(judge, live):
    dump = {"CpuThreading": "Two Threads", "BoardName": "XY200", "DetControl": "Auto", "DetMode": "Power", "Nodes": 4}
    page = Path(ROOT, "docs/bios.md").read_text(encoding="utf-8")
    table = page.split("```ini\n")[1].split("```")[0] + "nps = Nodes: 1=1, 4=4  # Seen on node17.\n"
    live(
        {"/etc/tuned/epyc-bios.conf": "\ufeff" + table.replace("\n", "\r\n")},
        machine(processor=GENOA._replace(name="")),
    )
    assert judge(dump).body == {"CpuThreading": "One Thread", "Nodes": 1, "DetControl": "Manual", "DetMode": "Perf"}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("smt = A: on=B", "no section headers"),
        ("[a]\nknown_by = A\nsmtt = A: on=B", "[a]: 'smtt' is no key\nDid you mean 'smt'"),
        ("[a]\nknown_by = A\nsmt = A: yes=B", "'yes' is no state of smt"),
        ("[a]\nknown_by = A\nsmt = A", "cannot read 'A'"),
        ("[a]\nlike = del\nknown_by = A", "Did you mean 'dell'"),
        ("[a]\nlike = dell", "known_by is missing"),
    ],
)
def test_a_mistake_in_a_users_table_is_named(judge, live, table, words):
    live({"/etc/tuned/epyc-bios.conf": table})
    found = judge(POWEREDGE)
    assert found.status == 2 and words in found.err and "epyc-bios.conf" in found.err
