"""Small made-up BIOS dumps and registries, and a BIOS that checks a PATCH against its registry."""

import json

from planner import lstopo
from tuned_epyc.cli.main import main
from tuned_epyc.verify.report import archive

SWITCH = ["Enabled", "Disabled"]
NODES = [f"{count}PerSocket" for count in ("OneMemoryDomain", "TwoMemoryDomains", "FourMemoryDomains")]
# Each attribute's value, and then the others that it allows.
_PROLIANT = {
    "WorkloadProfile": ["LowLatency", "Custom", "MissionCritical"],
    "ProcSMT": SWITCH,
    "NumaMemoryDomainsPerSocket": [NODES[2], *NODES[:2], "Auto"],
    "ProcAMDBoost": SWITCH[::-1],
    "ProcAMDBoostControl": ["AmdFmaxBoostAuto", "AmdFmaxBoostManual"],
    "ProcAmdFmax": [0, 3700],
    "ProcX2Apic": ["Auto", "Disabled"],
    "MinProcIdlePower": ["NoCStates", "C6"],
    "DeterminismControl": ["DeterminismCtrlAuto", "DeterminismCtrlManual"],
    "PerformanceDeterminism": ["PowerDeterministic", "PerformanceDeterministic"],
    "PackagePowerLimitControlMode": ["Auto", "Manual"],
    "XGMIForceLinkWidth": ["Auto", "x8", "x16"],
    "ProcAmdIoVt": SWITCH[::-1],
    "Sriov": SWITCH,
    "MemPatrolScrubbing": SWITCH,
    "TransparentSecureMemoryEncryption": SWITCH[::-1],
    "PlatformRASPolicy": ["FirmwareFirst", "OSFirst"],
    "MicrosoftSecuredCoreSupport": SWITCH[::-1],
    "SerialNumber": ["SECRET0001"],
}
_LOCKS = {
    ("WorkloadProfile", "LowLatency"): {"NumaMemoryDomainsPerSocket": NODES[2], "ProcAmdIoVt": "Disabled"},
    ("MicrosoftSecuredCoreSupport", "Enabled"): {"TransparentSecureMemoryEncryption": "Enabled"},
}
POWEREDGE = {
    "SystemModelName": "PowerEdge R7625",
    "SystemServiceTag": "SECRET0002",
    "SHA256SetupPassword": "SECRET0003",
    "SysProfile": "PerfOptimized",
    "LogicalProc": "Enabled",
    "NumaNodesPerSocket": "1",
    "DeterminismSlider": "PowerDeterminism",
    "ProcVirtualization": "Enabled",
    "IommuSupport": "Enabled",
}
SUPERMICRO = {
    "QuietBoot_0001": True,
    "AVX512_0002": "Auto",
    "SMTControl#0037": "Auto",
    "NUMANodesPerSocket_7001": "Auto",
    "GlobalC_stateControl_00A1": "Auto",
    "CorePerformanceBoost_00A2": "Auto",
    "DeterminismControl_00A3": "Auto",
    "IOMMU_00A4": "Auto",
}


def proliant(**changed):
    return {
        "@odata.id": "/redfish/v1/Systems/1/bios/",
        "@Redfish.Settings": {"SettingsObject": {"@odata.id": "/redfish/v1/Systems/1/bios/settings/"}},
        "AttributeRegistry": "Registry.v1",
        "Attributes": {**{key: values[0] for key, values in _PROLIANT.items()}, **changed},
    }


def dependency(source, value, target, what, to):
    term = {"MapFromAttribute": source, "MapFromCondition": "EQU", "MapFromValue": value}
    return {"Dependency": {"MapFrom": [term], "MapToAttribute": target, "MapToProperty": what, "MapToValue": to}}


def registry_of(allowed, dependencies=(), labels=None):
    attributes = [
        {"AttributeName": key, "DisplayName": (labels or {}).get(key), "Value": [{"ValueName": v} for v in values]}
        for key, values in allowed.items()
    ]
    return {"Id": "Registry.v1", "RegistryEntries": {"Attributes": attributes, "Dependencies": list(dependencies)}}


def proliant_registry(*more):
    dependencies = [
        dependency(*source, target, *effect)
        for source, targets in _LOCKS.items()
        for target, value in targets.items()
        for effect in (("CurrentValue", value), ("ReadOnly", True))
    ]
    return registry_of(_PROLIANT, [*dependencies, *more])


def patched(attributes, body, registry):
    """The attributes after the PATCH. It shares no code with the product, and fails where a strict BMC would."""
    entries, after = registry["RegistryEntries"], {**attributes, **body["Attributes"]}
    listed = {each["AttributeName"]: each for each in entries["Attributes"]}
    for key, value in body["Attributes"].items():
        assert key in attributes and attributes[key] != value and not listed[key].get("ReadOnly"), key
        assert value in [each["ValueName"] for each in listed[key]["Value"]], key
    for rule in (each["Dependency"] for each in entries["Dependencies"]):
        terms, target = rule["MapFrom"], rule["MapToAttribute"]
        holds = [
            (after.get(t["MapFromAttribute"]) == t.get("MapFromValue", ())) == (t["MapFromCondition"] == "EQU")
            for t in terms
        ]
        if not (any if any(term.get("MapTerms") == "OR" for term in terms) else all)(holds):
            continue
        if rule["MapToProperty"] == "CurrentValue":
            assert body["Attributes"].get(target, rule["MapToValue"]) == rule["MapToValue"], target
        else:
            assert target not in body["Attributes"], target
    return after


def saved(folder, content, name="bios.json"):
    path = folder / name
    text = content if isinstance(content, (str, bytes)) else json.dumps(content, indent=1)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def report(folder, firmware=None, name="report.tar.gz", maker="HPE"):
    """The options that name a report of one socket with six dies. Without `firmware` it is that of an old release."""
    xml = lstopo("pack:1 [numa] l3:6 core:2 pu:1").replace(
        "<info ", f'<info name="DMISysVendor" value="{maker}"/><info ', 1
    )
    summary = {"schema_version": 1, "profile": None, "irqs": 0, "cgroup_v1": False}
    members = {archive.SUMMARY: json.dumps(summary), archive.TOPOLOGY: xml}
    members.update({archive.FIRMWARE: json.dumps(firmware)} if firmware else {})
    return "--topology", saved(folder, archive.pack(members), name)


class Judged:
    """One run of `epyc-tune firmware`, in this process."""

    def __init__(self, folder, capsys, dump, *options, registry=None, profile="lowlatency", form="json"):
        files = ["--bios", saved(folder, dump)]
        files += ["--registry", saved(folder, registry, "registry.json")] if registry is not None else []
        self.status = main(["firmware", *files, "--profile", profile, "--format", form, *options])
        self.out, self.err = capsys.readouterr()
        if form == "json" and self.status < 2:
            self.data = json.loads(self.out)
            self.items = {item["attribute"] or item["concept"]: item for item in self.data["items"]}
            self.body, self.warnings = self.data["body"]["Attributes"], " ".join(self.data["warnings"])

    def of(self, key):
        return self.items[key]["status"], self.items[key]["action"]

    def left_wrong(self):
        return {item["action"] for item in self.data["items"] if item["status"] == "wrong"}
