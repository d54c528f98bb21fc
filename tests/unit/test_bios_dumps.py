"""The forms in which clients save a BIOS, the files that are refused, and `compare` on dumps."""

import gzip
import json
import random

import pytest

from bios_files import POWEREDGE, SUPERMICRO, Judged, proliant, proliant_registry, registry_of, saved
from machines import epyc_tune
from tuned_epyc.bios import dump

TEXT = json.dumps({"Attributes": POWEREDGE}, indent=4)
ANSIBLE = {"redfish_facts": {"bios_attribute": {"ret": True, "entries": [[{"system_uri": "/1"}, POWEREDGE]]}}}
SETTINGS = {key: value for key, value in POWEREDGE.items() if key != "SystemModelName"}
XML = """<SystemConfiguration Model="PowerEdge R7625" ServiceTag="SECRET0002">
<Component FQDD="iDRAC.Embedded.1"><Attribute Name="Users.2#Password">SECRET</Attribute></Component>
<Component FQDD="BIOS.Setup.1-1">
{}
</Component>
</SystemConfiguration>
""".format("\n".join(f'<!-- <Attribute Name="{key}">{value}</Attribute> -->' for key, value in SETTINGS.items()))
COMPONENTS = [
    {"FQDD": "NIC.Slot.1", "Attributes": [{"Name": "LogicalProc", "Value": "Disabled"}]},
    {"FQDD": "BIOS.Setup.1-1", "Attributes": [{"Name": key, "Value": value} for key, value in SETTINGS.items()]},
]
FORMS = {
    "curl": json.dumps({"@odata.id": "/redfish/v1/Systems/1/Bios", "Attributes": {**POWEREDGE, "SysPassword": None}}),
    "curl -i": "HTTP/1.1 200 OK\r\nLink: </redfish/v1/Schemas/Bios>\r\n\r\n" + TEXT,
    "bare": POWEREDGE,
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "a mark of byte order": TEXT.encode("utf-8-sig"),
    "ilorest save": [
        {"Comments": {"SerialNumber": "SECRET"}},
        {"#Bios.v1_0_4.Bios": {"/b/": {"Attributes": POWEREDGE}}},
    ],
    "ilorest rawget": f"iLOrest : RESTful Tool\n-----\n[200] The operation completed.\n{TEXT}\nLogging out.\n",
    "redfish_info": {"changed": False, "failed": False, **ANSIBLE},
    "ansible": f"localhost | SUCCESS => {json.dumps(ANSIBLE, indent=4)}\n",
    "uri": {"status": 200, "json": {"Attributes": POWEREDGE}},
    "Dell's JSON": {"SystemConfiguration": {"Model": "PowerEdge R7625", "Components": COMPONENTS}},
    "Dell's XML": XML,
}
ERROR = {"error": {"code": "Base.1.8.AccessDenied", "message": "SECRET"}}
REFUSED = {
    "it is empty": "\n",
    "it is not JSON": "<html>401</html>",
    "it is compressed": gzip.compress(TEXT.encode()),
    "cut off or damaged": TEXT[:-9],
    "damaged, or is not": "[" * 100000,
    "is cut off\n": XML[:-30],
    "a Redfish error reply (AccessDenied)": ERROR,
    "a Redfish error reply,": {"failed": True, "msg": "SECRET"},
    "is a registry": proliant_registry(),
    "it has no BIOS attributes": {"@odata.id": "/redfish/v1/Systems/1", "Bios": {}},
    "is not a BIOS dump, or": {"name": "SECRET"},
    "vendor whose attributes are not known": {"Attributes": {"Fast": "Yes"}},
    "with Intel's processors": {**POWEREDGE, "Proc1Brand": "Intel(R) Xeon(R) Gold"},
    "Intel's processors\n": {"Attributes": {"ProcHyperthreading": "Enabled", "WorkloadProfile": "Custom"}},
    "2 sets of attributes": [proliant(), proliant(Sriov="Disabled")],
    "more than one reply": f"{TEXT}\n{TEXT}",
    "over the limit of 16 MB": TEXT + " " * (16 << 20),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_settings(tmp_path, form):
    path = saved(tmp_path, FORMS[form])
    assert dump.read(path).values == POWEREDGE
    done = epyc_tune("compare", path, saved(tmp_path, POWEREDGE, "other"))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_judged_gets_its_cause(tmp_path, capsys, cause):
    found = Judged(tmp_path, capsys, REFUSED[cause])
    assert (found.status, found.out) == (2, "")
    assert cause in found.err and "bios.json" in found.err and "SECRET" not in found.err


@pytest.mark.parametrize(
    ("registry", "cause"),
    [
        (proliant(), "it has no RegistryEntries"),
        ({"Location": [{"Uri": "/x"}]}, "only points to the registry"),
        (ERROR, "Redfish error reply"),
        ({"RegistryEntries": {"Attributes": [7]}}, "not in Redfish's form"),
        (registry_of({"ProcSMT": ["Enabled"]}), "lacks 18 of the 19 attributes"),
    ],
)
def test_so_does_a_registry(tmp_path, capsys, registry, cause):
    found = Judged(tmp_path, capsys, proliant(), registry=registry)
    assert found.status == 2 and cause in found.err


def test_staged_settings_and_another_registry_are_named(tmp_path, capsys):
    staged = {**proliant(), "@odata.id": "/redfish/v1/Systems/1/bios/settings/", "AttributeRegistry": "Registry.v2"}
    warnings = Judged(tmp_path, capsys, staged, registry=proliant_registry()).warnings
    assert "wait for the next boot" in warnings and "registry of another version" in warnings


def damaged(node, rng):
    """One part of the JSON is replaced by something of another type."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    if not keys or rng.random() < 0.15:
        return rng.choice([None, 7, "x", [], {}, [None], {"Name": []}, True, -1.5, "\x1b[2J"])
    key, copy = rng.choice(keys), node.copy()
    copy[key] = damaged(node[key], rng)
    return copy


def test_no_damage_gives_a_traceback_or_an_escape_sequence(tmp_path, capsys):
    rng, machine = random.Random(5), ("--topology", "pack:2 core:2 pu:1")
    for _ in range(60):
        files = rng.choice([(proliant(), damaged(proliant_registry(), rng)), (damaged(proliant(), rng), None)])
        found = Judged(
            tmp_path,
            capsys,
            json.dumps(files[0]),
            *machine,
            registry=json.dumps(files[1]) if files[1] else None,
            form="text",
        )
        assert found.status in (0, 1, 2) and "\x1b" not in found.out + found.err


@pytest.mark.parametrize("form", ["text", "json", "redfish"])
def test_nothing_that_identifies_the_server_is_printed(tmp_path, capsys, form):
    settings = {"SettingsObject": {"@odata.id": "/redfish/v1/Systems/SECRET0004/Bios/Settings"}}
    found = Judged(tmp_path, capsys, {"Attributes": POWEREDGE, "@Redfish.Settings": settings}, form=form)
    assert found.status == 1 and "SECRET" not in found.out + found.err


def server(number, base=POWEREDGE, **changed):
    own = [
        "SystemServiceTag",
        "SerialNumber",
        "AssetTag",
        "SHA256SetupPassword",
        "ServerName",
        "AdminEmail",
        "CHAPSecret",
    ]
    identity = {**dict.fromkeys(own, f"SECRET{number}"), f"Adapter_0C42A1F0000{number}__Slot1_Mode": "Enabled"}
    return {
        **base,
        **identity,
        "Boot1": f"10.9.8.{number}",
        "Port": f"0c:42:a1:f0:00:0{number}",
        "Motto": "SECRET",
        **changed,
    }


def test_compare_names_the_server_whose_bios_differs_and_nothing_private(tmp_path):
    fleet = [server(n, BootMode="Uefi", TpmSecurity="On", TpmFirmware="7.2.2.0") for n in range(6)] + [
        server(n, SUPERMICRO) for n in range(6, 9)
    ]
    fleet[2].update(DeterminismSlider="PerfDeterminism")
    fleet[4].update(BootMode="Bios", Motto="SECRET4", TpmSecurity="Off", TpmFirmware="7.2.3.0")
    fleet[8]["IOMMU_00FF"] = fleet[8].pop("IOMMU_00A4") and "Disabled"
    paths = [saved(tmp_path, each, str(number)) for number, each in enumerate(fleet)]
    done, text = epyc_tune("compare", "--format", "json", *paths), epyc_tune("compare", *paths)
    found = [(each["file"][-1], each["what"], each["value"][:12]) for each in json.loads(done.stdout)["outliers"]]
    assert done.returncode == 1
    assert sorted(found) == [
        ("2", "BIOS setting DeterminismSlider", "PerfDetermin"),
        ("4", "BIOS setting BootMode", "Bios"),
        ("4", "BIOS setting Motto", "text that is"),
        ("4", "BIOS setting TpmFirmware", "7.2.3.0"),
        ("4", "BIOS setting TpmSecurity", "Off"),
        ("8", "BIOS setting IOMMU", "Disabled"),
    ]
    assert "BIOS of PowerEdge R7625: 6 files, 2 set apart" in text.stdout
    assert "SECRET" not in done.stdout + done.stderr + text.stdout + text.stderr
