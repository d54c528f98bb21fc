"""Real servers' BIOS dumps, from the folder in EPYC_BIOS_DUMPS. They are other people's files, so we ship none."""

import json
import os
from pathlib import Path

import pytest

from bios_files import Judged, patched
from planner import PROFILES
from tuned_epyc.bios import dump, vendors, wants
from tuned_epyc.bios.dump import plain_name

FOLDER = Path(os.environ["EPYC_BIOS_DUMPS"])
REGISTRIES = sorted(FOLDER.glob("*.registry.json"))
DUMPS = sorted(set(FOLDER.glob("*.json")) - set(REGISTRIES))
TABLE = vendors.load("")
OPTIONS = ("--topology", "pack:2 l3:8 core:2 pu:1")
EVERYTHING = ("--give-up", ",".join(wants.COSTS))


def held(vendor):
    """Each attribute and value in the dumps of this vendor and generation."""
    dumps = [each for each in map(dump.read, map(str, DUMPS)) if vendors.of(each, {}, TABLE) is vendor]
    labels = dict(vendor.labels)
    return {(plain_name(labels.get(key, key)), str(value)) for each in dumps for key, value in each.values.items()}


def test_each_value_that_may_be_printed_is_in_a_real_dump():
    assert REGISTRIES and {vendor.title: set(vendor.shown) - held(vendor) for vendor in TABLE} == {
        vendor.title: set() for vendor in TABLE
    }


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.name)
def test_each_dump_is_judged_and_each_value_is_understood(tmp_path, capsys, path, profile):
    found = Judged(tmp_path, capsys, path.read_bytes(), *OPTIONS, *EVERYTHING, profile=profile)
    unknown = [key for key, item in found.items.items() if "not in the table" in item["note"]]
    assert found.status == bool(found.left_wrong()) and not unknown
    assert {item["concept"] for item in found.items.values() if item["status"] != "absent"} >= {"smt", "nps"}


@pytest.mark.parametrize("given_up", [(), EVERYTHING], ids=["nothing", "everything"])
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("path", REGISTRIES, ids=lambda path: path.name)
def test_each_body_keeps_to_the_registry_and_mends_the_bios_under_every_preset(
    tmp_path, capsys, path, profile, given_up
):
    registry = json.loads(path.read_text())
    factory = json.loads(Path(str(path).replace(".registry.", ".bios.")).read_text())["Attributes"]
    for before in [factory, *under_presets(factory, registry)]:
        first = Judged(tmp_path, capsys, before, *OPTIONS, *given_up, registry=path.read_bytes(), profile=profile)
        after = patched(before, first.data["body"], registry)
        again = Judged(tmp_path, capsys, after, *OPTIONS, *given_up, registry=path.read_bytes(), profile=profile)
        assert again.body == {} and again.left_wrong() <= (set() if given_up else {"give_up"})


def under_presets(factory, registry):
    """The settings as the presets for low latency and for HPC leave them."""
    rules = [each["Dependency"] for each in registry["RegistryEntries"]["Dependencies"]]
    amd = "AMDPerformanceWorkloadProfile"
    for key, preset in (
        ("WorkloadProfile", "LowLatency"),
        ("WorkloadProfile", "HighPerformanceCompute(HPC)"),
        (amd, "HPCOptimized"),
    ):
        own = [rule for rule in rules if rule["MapFrom"][0].get("MapFromValue") == preset]
        forced = {rule["MapToAttribute"]: rule["MapToValue"] for rule in own if rule["MapToProperty"] == "CurrentValue"}
        if own:
            yield {
                **factory,
                "WorkloadProfile": "Custom",
                key: preset,
                **{k: v for k, v in forced.items() if k in factory},
            }
