"""The maps, and the JSON that other programs and later versions read."""

import json
import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from machines import GUEST, M32, M32_TEXT, ROOT, epyc_tune, machine, plan_for
from planner import planned, split
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Device, Processor
from tuned_epyc.planning import stored
from tuned_epyc.render import layout, svg, text

LARGEST = machine(sockets=2, nodes=4, ccxs=3, cores=16)
MARKUP = '</text><script>alert("&")</script>'


def on_a_terminal(**variables):
    ours, theirs = pty.openpty()
    command = [sys.executable, os.path.join(ROOT, "scripts", "epyc-tune"), "plan", "--topology", M32_TEXT]
    subprocess.check_call(command, stdout=theirs, env={"PATH": os.environ["PATH"], "TERM": "xterm", **variables})
    shown = os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    return shown


def test_colour_only_on_a_terminal():
    assert b"\033[" in on_a_terminal()
    assert b"\033" not in on_a_terminal(NO_COLOR="1")
    assert b"\033" not in on_a_terminal(TERM="dumb")
    piped = epyc_tune("plan", "--topology", M32_TEXT, "--set", "housekeeping=0")
    assert "\033" not in piped.stdout + piped.stderr
    assert "warning:" in piped.stderr
    assert "warning:" not in piped.stdout


def test_the_map_of_a_small_machine():
    assert text.plan_report(plan_for(GUEST, housekeeping="0-4"), colour=False).splitlines()[:15] == [
        "AMD EPYC 7702 64-Core Processor (Rome)",
        "2 sockets, 2 NUMA nodes, 4 CCXs, 8 cores, 16 CPUs, 16 MiB of L3 per CCX",
        "",
        "Socket 0, node 0, 2 GiB",
        "  CCX 0   [HH]  0-3    housekeeping",
        "  CCX 1   [/i]  4-7    housekeeping, isolated",
        "",
        "Socket 1, node 1, 2 GiB",
        "  CCX 2   [ii]  8-11   isolated",
        "  CCX 3   [ii]  12-15  isolated",
        "",
        "Plan for epyc-lowlatency",
        "  H  housekeeping  0-4 (5 CPUs)",
        "  i  isolated      5-15 (11 CPUs)",
        "  /  a core with a thread in each set",
    ]


def test_the_map_of_768_cpus_fits_a_tall_terminal():
    lines = text.plan_report(plan_for(LARGEST), colour=False).splitlines()
    assert len(lines) <= 64
    assert max(map(len, lines)) <= 100


def test_the_picture_has_each_cpu_once_inside_its_frame():
    root = ElementTree.fromstring(svg.cpu_map(LARGEST, layout.plan_groups(plan_for(LARGEST))))
    cells = [element for element in root if element.get("text-anchor")]
    assert sorted(int(cell.text) for cell in cells) == list(range(768))
    assert len({(cell.get("x"), cell.get("y")) for cell in cells}) == 768
    assert all(int(c.get("x")) < int(root.get("width")) and int(c.get("y")) < int(root.get("height")) for c in cells)


def test_names_stay_text():
    device = Device("0000:01:00.0", "network", (MARKUP + "\033[2J",), M32.online)
    hostile = M32._replace(processor=Processor(MARKUP + "\033[2J"), devices=(device,))
    root = ElementTree.fromstring(svg.cpu_map(hostile, [], notes=layout.device_rows(hostile)))
    assert {element.tag.partition("}")[2] for element in root} == {"rect", "text"}
    assert "".join(root.itertext()).count(MARKUP) == 2
    assert "\033" not in text.topology_report(hostile, colour=False)


def test_a_setting_stays_text_in_the_picture():
    done = epyc_tune("plan", "--topology", M32_TEXT, "--set", "nic=<b>&x</b>", "--format", "svg")
    assert "nic names <b>&x</b>," in "".join(ElementTree.fromstring(done.stdout).itertext())


def test_the_bytes_do_not_depend_on_the_hash_seed():
    arguments = ("plan", "--topology", M32_TEXT, "--format", "json", "--set", "trim_services=+b +a -c -d")
    outputs = {epyc_tune(*arguments, env={**os.environ, "PYTHONHASHSEED": seed}).stdout for seed in "123"}
    assert len(outputs) == 1
    assert json.loads(outputs.pop())["settings"]["trim_services"] == "safe +a.service +b.service -c.service -d.service"


@pytest.fixture
def schema_1():
    """Written by version 1.0.0. Never regenerate it: an upgrade must read the plan that the old version published."""
    with open(os.path.join(ROOT, "tests", "unit", "data", "plan-schema-1.json"), encoding="ascii") as stream:
        return json.load(stream)


def test_a_plan_of_schema_1_still_opens(schema_1):
    plan = stored.from_json(schema_1)
    assert (plan.profile, split(plan)) == ("epyc-kvm-host", ("0-3,8-11", "4-7,12-14"))
    assert (plan.hugepages.pages, plan.topology.offline) == (((0, 1), (1, 1)), {15})
    assert (plan.settings.guests, plan.settings.sev, plan.topology.device("eth0").kind) == (
        "dedicated",
        "snp",
        "network",
    )
    again = stored.to_json(plan)
    schema_1["topology"]["devices"][0].update(pci_class="", pci_id="", rdma="")
    for key, value in schema_1.items():
        assert ({name: again[key][name] for name in value} if isinstance(value, dict) else again[key]) == value


def test_a_plan_of_a_later_schema_is_refused(schema_1):
    with pytest.raises(UserError, match="newer"):
        stored.from_json({**schema_1, "schema_version": stored.SCHEMA_VERSION + 1})


def test_every_json_field_is_documented():
    with open(os.path.join(ROOT, "docs", "planning.md"), encoding="utf-8") as stream:
        page = stream.read()
    plan = planned()
    assert [field for field in [*plan, *plan["topology"]] if f"`{field}`" not in page] == []
