"""The workloads file, its placement, and the commands that show it for another machine."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from machines import EPYC_7F32, EPYC_7702, GUEST, M32, M32_TEXT, ROOT, epyc_tune, machine, plan_for, without
from planner import planned, refused
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.machine.model import Device
from tuned_epyc.units import GIB
from tuned_epyc.workloads import file, placement, record
from tuned_epyc.workloads.model import Obstacles
from workload_cases import check_random_edits, cpus, place

NIC = Device("0000:c1:00.0", "network", ("eth0",), cpulist.parse("16-31"))
# Housekeeping is 0-3 and 16-19.
TWO_NODES = plan_for(machine(sockets=2, threads=1)._replace(devices=(NIC,)))
SHARING = "".join(f"[{name}]\ncores = {cores}\nshare_l3 = true\n" for name, cores in zip("abc", (2, 1, 1)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[a]\n[b]", {"a": "4-7", "b": "8-11"}),
        ("[a]\ncores = 1\n[b]\ncores = 1", {"a": "4", "b": "8"}),
        ("[a]\ncores = 1\nshare_l3 = true\n[b]\ncores = 1", {"a": "4", "b": "8"}),
        (SHARING, {"a": "4-5", "b": "6", "c": "7"}),
        ("[a]\nnear = eth0\nthreads = x y", {"a": "20-21"}),
        ("[a]\nnode = 1\ncores = 6", {"a": "24-29"}),
        ("[a]\nthreads = x\nother_threads = workload", {"a": "4-5"}),
        # In the file's order, the first would take a CCX that the second needs.
        ("[a]\n[b]\nnode = 0\nccxs = 3", {"a": "20-23", "b": "4-15"}),
    ],
)
def test_whole_cores_in_the_fewest_ccxs_of_one_node(text, expected):
    assert cpus(place(TWO_NODES, text)) == expected


def test_siblings_threads_and_irqs():
    (a,) = place(plan_for(M32), "[a]\nthreads = x y:fifo5\nirqs = eth*").workloads
    assert (a.cpus, a.threads, a.irq_core, a.held) == ({8, 10}, {"x": 8, "y": 10}, {12, 13}, set(range(8, 16)))
    assert a.start_cpus(frozenset([0])) == {0}
    (b,) = place(
        plan_for(M32), "[b]\nsiblings = use\nirqs = ib*\nthreads = x\nccxs=1\nother_threads=workload"
    ).workloads
    assert (b.cpus, b.start_cpus(frozenset([0])), b.irq_core) == (set(range(8, 16)), set(range(10, 16)), {16, 17})


def test_a_ccx_without_housekeeping_comes_first_and_a_shared_one_is_named():
    plan = plan_for(GUEST, housekeeping="core-per-socket")
    found = place(plan, "[a]\ncores = 1\n[b]\ncores = 1\n[c]\ncores = 1")
    assert (cpus(found), found.warnings) == (
        {"a": "4", "b": "12", "c": "2"},
        ("c shares an L3 cache with housekeeping CPUs.",),
    )


def test_a_changed_workload_keeps_the_cores_of_its_remaining_threads():
    first = place(TWO_NODES, "[gone]\n[a]\nthreads = x y z")
    assert place(TWO_NODES, "[a]\nthreads = z y", first).workloads[0].threads == {"y": 9, "z": 10}
    grown = place(TWO_NODES, "[a]\nthreads = w x y z", first)
    assert (grown.workloads[0].threads, grown.warnings) == ({"w": 11, "x": 8, "y": 9, "z": 10}, ())


def test_a_workload_that_stops_sharing_is_the_one_that_moves():
    after = place(TWO_NODES, SHARING.replace("true", "false", 1), place(TWO_NODES, SHARING))
    assert cpus(after) == {"a": "8-9", "b": "6", "c": "7"}
    assert after.warnings == ("a moves from CPUs 4-5 to 8-9, because its section has changed.",)


def test_a_new_workload_avoids_the_cores_that_a_removed_one_may_still_run_on():
    assert cpus(place(TWO_NODES, "[new]", place(TWO_NODES, "[old]"))) == {"new": "8-11"}


@pytest.mark.parametrize("changed", [plan_for(M32, housekeeping="0-15"), plan_for(without(M32, range(8, 16)))])
def test_only_a_workload_whose_cpus_are_gone_moves_and_says_so(changed):
    after = place(changed, "[a]\n[b]", place(plan_for(M32), "[a]\n[b]"))
    assert cpus(after) == {"a": "24,26,28,30", "b": "16,18,20,22"}
    assert [text[:36] for text in after.warnings] == ["a moves from CPUs 8,10,12,14 to 24,2"]


def test_losing_siblings_or_a_device_moves_nothing():
    text = "[gone]\n[a]\nthreads = x y"
    assert cpus(place(plan_for(without(M32, range(1, 32, 2))), text[7:], place(plan_for(M32), text))) == {"a": "16,18"}
    lost = TWO_NODES._replace(topology=TWO_NODES.topology._replace(devices=()))
    assert cpus(place(lost, "[a]\nnear = eth0", place(TWO_NODES, "[a]\nnear = eth0"))) == {"a": "20-23"}


def test_guests_are_never_touched_and_cpus_that_await_a_reboot_come_last():
    assert cpus(
        place(TWO_NODES, "[a]\ncores = 1", obstacles=Obstacles(guests=frozenset([7]), unready=frozenset([8])))
    ) == {"a": "12"}
    assert cpus(place(TWO_NODES, "[a]\nnode = 0\nccxs = 3", obstacles=Obstacles(unready=frozenset([8])))) == {
        "a": "4-15"
    }
    with pytest.raises(UserError, match="beside guests"):
        place(TWO_NODES, "[a]\nnode = 0\nccxs = 3", obstacles=Obstacles(guests=frozenset([8])))


def test_huge_pages_send_a_workload_to_a_node_that_has_room():
    found = place(TWO_NODES, "[a]\nhugepages = 40G\n[b]\nhugepages = 40 GB").workloads
    assert [(placed.node, placed.pages) for placed in found] == [(0, 20480), (1, 20480)]


def test_salvage_drops_only_what_has_no_room():
    found = placement.salvage(plan_for(M32, housekeeping="0-15"), place(plan_for(M32), "[a]\n[b]\n[c]").workloads)
    assert (list(cpus(found)), found.warnings) == (["b", "c"], ("a has lost its CPUs, and fits nowhere else.",))


@pytest.mark.parametrize("topology", [M32, GUEST, EPYC_7702, EPYC_7F32, machine(2, 2, cores=[3, 8, 5], threads=1)])
@pytest.mark.parametrize("seed", range(4))
def test_random_edits_give_no_overlap_whole_cores_and_no_move(topology, seed):
    assert check_random_edits(plan_for(topology), seed, 60) > 0


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("cores = 1", 1, "[feed]"),
        ("[a", 1, "Write [name]"),
        ("[a b]", 1, "letters"),
        ("[$(reboot)]", 1, "letters"),
        ("[free]", 1, "reserved"),
        ("[a]\n[A]", 2, "already on line 1"),
        ("[a]\ncore = 1", 2, "Did you mean 'cores'?"),
        ("[a]\ncores = 4-7", 2, "no CPU numbers"),
        ("[a]\ncores = 0", 2, "not a count"),
        ("[a]\ncores = 1\ncores = 2", 3, "already on line 2"),
        ("[a]\ncores = 1\nccxs = 1", 3, "both cores and ccxs"),
        ("[a]\nnear = eth0\nnode = 1", 3, "both near and node"),
        ("[a]\nnear = eth1", 2, "Did you mean 'eth0'?"),
        ("[a]\nnode = 2", 2, "Choose from 0-1"),
        ("[a]\nthreads = x y\ncores = 1", 3, "cores = 2"),
        ("[a]\nthreads = x:fifo100", 2, "1 to 99"),
        ("[a]\nthreads = x:50", 2, "fifoN"),
        ("[a]\nthreads = [fh-decode]", 2, "one character"),
        ("[a]\nirqs = mlx5_comp[8-15]*", 2, "1[0-5]"),
        ("[a]\nirqs = mlx5_comp[0-15]*", 2, "1[0-5]"),
        ("[a]\nhugepages = 1G 2G", 2, "only an amount"),
        ("[a]\nthreads = x:rr5", 2, "fifoN"),
        ("[a]\nthreads = x x:fifo5", 2, "twice"),
        ("[a]\nthreads = feed-handler-receiver", 2, "'feed-handler-re*'"),
        ("[a]\nunits = x.timer", 2, "feed-handler.service"),
        ("[a]\nunits = ../x", 2, "not the name of a service"),
        ("[a]\nunits = x%n", 2, "not the name of a service"),
        ("[a]\nunits = x@.service", 2, "x@1.service"),
        ("[a]\nunits = x@", 2, "x@*.service"),
        ("[a]\nunits = x*", 2, "gateway@*.service"),
        ("[a]\nunits = x@a*.service", 2, "gateway@*.service"),
        ("[a]\nunits = x@{1,2}", 2, "gateway@*.service"),
        ("[a]\nunits = x@*.socket", 2, "not the name of a service"),
        ("[a]\nunits = getty@*", 2, "part of the system"),
        ("[a]\nunits = epyc-keeper", 2, "part of the system"),
        ("[a]\nunits = x@1\n[b]\nunits = x@*", 2, "already in b"),
        ("[a]\ncontainers = db\n[b]\ncontainers = db", 4, "already on line 2"),
        ("[a]\ncontainers = db-*", 2, "whole names"),
        ("[a]\nusers = @traders", 2, "Groups"),
        ("[a]\nthreads = w*:x4\ncores = 3", 3, "cores = 4"),
        ("[a]\nnear = a", 2, "near itself"),
        ("[a]\nnear = b\n[b]\nnear = a", 2, "in a circle"),
        ("[feed]\n[b]\nnear = fed", 3, "Did you mean 'feed'?"),
        ("[a]\nunits = sshd", 2, "part of the system"),
        ("[a]\nunits = irqbalance", 2, "part of the system"),
        ("[a]\nunits = x\n[b]\nunits = x.service", 4, "already on line 2"),
        ("[a]\nirqs = $x", 2, "not a name or pattern"),
        ("[a]\nhugepages = node1:8G", 2, "only an amount"),
        ("[a]\nhugepages = 64G", 2, "What would fit: hugepages = 62258M."),
        ("[a]\ncores = 13", 2, "What would fit: cores = 12."),
        ("[a]\nccxs = 3\nirqs = x", 2, "cores = 11 or ccxs = 2"),
        ("[a]\nnode = 0\ncores = 9\n[b]\nnode = 0\ncores = 1", 6, "another node; a count of cores, with share_l3"),
        ("[a]\nccxs = 3\n[b]\nccxs = 3\n[c]", 5, "beside a, b\nNothing fits"),
    ],
)
def test_a_refusal_names_the_line_the_cause_and_what_would_fit(text, line, words):
    with pytest.raises(UserError) as caught:
        place(TWO_NODES, text)
    assert str(caught.value).startswith(f"w.conf, line {line}: ") and words in str(caught.value)


def test_a_file_as_people_type_it_reads_like_a_clean_one(tmp_path):
    clean = "[feed]\nunits = a.service b.service\nthreads = rx:fifo50 tx\nshare_l3 = true\nnode = 1\n"
    typed = '\ufeff; mine\r\n [ feed ] # hot\r\nUnits = a, b\r\nthreads = "rx": FIFO 50,\ttx\r\n'
    typed += "share-l3=Yes\r\nnode = node1"
    (tmp_path / "typed").write_bytes(typed.encode())
    found = [*file.read(str(tmp_path / "typed")), *file.parse(clean, "clean")]
    assert len({workload._replace(place="", entries=()) for workload in found}) == 1


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "w.conf").write_text(text)
        return "--workloads", tmp_path / "w.conf"

    return write


def output(*arguments, topology=M32_TEXT):
    done = epyc_tune(*arguments[:1], "--topology", topology, *arguments[1:])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_plan_cpus_status_pin_and_vm_agree(written):
    given = written("[feed]\nthreads = rx:fifo50 tx\n")
    (feed,) = planned(*given)["workloads"]
    assert [feed[key] for key in ("name", "cpus", "threads", "node")] == ["feed", "8,10", {"rx": 8, "tx": 10}, 0]
    assert [output("cpus", name, *given) for name in ("feed", "housekeeping", "free")] == ["8,10", "0-7", "16-31"]
    assert output("cpus", "feed", "--format", "mask", *given) == "00000500"
    status = json.loads(output("status", "--format", "json", *given))
    assert [(o["name"], o["kind"], o["cpus"]) for o in status["owners"]] == [("feed", "workload", "8,10")]
    assert (status["free"], status["nodes"][0]["free_ccxs"], status["isolated_cpus"]) == ("16-31", 2, None)
    assert output("pin", "--profile", "lowlatency", "--smt", "--format", "cpulist", *given) == "16-31"
    guest = json.loads(output("vm", "--vcpus", 4, "--memory", "1G", "--format", "json", *given))["guests"][0]
    assert guest["cpus"] == "16-19"
    assert "cpu_dedicated_set = 16-31\n" in output("vm", "--format", "nova", *given)
    page = Path(ROOT, "docs/workloads.md").read_text() + Path(ROOT, "docs/planning.md").read_text()
    assert [key for key in [*feed, *status, *status["owners"][0], *status["nodes"][0]] if f"`{key}`" not in page] == []


def test_the_commands_refuse_a_bad_file_and_an_unknown_name(written):
    assert "w.conf, line 2: feed needs 99 cores" in refused(*written("[feed]\ncores = 99"))
    assert "isolates no CPU" in refused(*written("[feed]"), profile="hpc")
    assert "over the limit of 1 MB" in refused("--workloads", "/dev/zero")
    done = epyc_tune("cpus", "fed", "--topology", M32_TEXT, *written("[feed]"))
    assert (done.returncode, done.stdout, "Did you mean 'feed'?" in done.stderr) == (2, "", True)


def test_status_gives_each_guests_size_and_the_audit_sees_a_guest_on_a_workload(written, tmp_path):
    machine_text, path = "pack:1 [numa(memory=68719476736)] l3:4 core:4 pu:2", tmp_path / "db.xml"
    xml = output("vm", "--vcpus", 8, "--memory", "16G", "--format", "libvirt", topology=machine_text)
    path.write_text(xml.replace("guest-1", "&lt;db&gt; &amp; co"))
    status = json.loads(output("status", "--existing", path, "--format", "json", topology=machine_text))
    assert [(o["name"], o["cpus"], o["vcpus"], o["memory_bytes"]) for o in status["owners"]] == [
        ("<db> & co", "8-15", 8, 16 * GIB)
    ]
    assert (status["free"], status["nodes"][0]["free_memory_bytes"]) == ("16-31", 48 * GIB)
    picture = ElementTree.fromstring(output("status", "--existing", path, "--format", "svg", topology=machine_text))
    assert "<db> & co: guest of 8 vCPUs and 16 GiB on CPUs 8-15" in picture.itertext()
    audit = epyc_tune("vm", "--audit", "--topology", machine_text, "--existing", path, *written("[feed]"))
    assert (audit.returncode, "CPUs 8-15 of the workload feed" in audit.stdout) == (1, True)


@pytest.mark.parametrize("command", ["status", "plan", "vm"])
def test_forty_owners_are_named_and_told_apart_in_the_svg(written, command):
    forty = written("".join(f"[guest-{number}]\n" for number in range(1, 41)))
    options = ("--vcpus", 4, "--memory", "1G", "--count", 40) if command == "vm" else forty
    svg = ElementTree.fromstring(output(command, "--format", "svg", *options, topology="pack:2 l3:24 core:2 pu:2"))
    parts = list(svg)
    legend = [
        (parts[n - 2].get("fill"), parts[n - 1].text)
        for n, p in enumerate(parts)
        if re.match(r"(guest-\d+|host|housekeeping): ", p.text or "")
    ]
    assert len({fill for fill, _ in legend}) == len({tag for _, tag in legend}) == 41
    texts = [part.text for part in parts]
    names = re.findall(r"^(guest-\d+|host|housekeeping): ", "\n".join(filter(None, texts)), re.MULTILINE)
    assert all(name in texts or texts.count(tag) >= 2 for name, (_, tag) in zip(names, legend))


def test_the_readmes_map_is_what_its_file_gives(written):
    text, picture = re.findall(r"```(?:ini|text)\n(.*?)```", Path(ROOT, "README.md").read_text(), re.DOTALL)[:2]
    machine_text = "pack:2 [numa(memory=137438953472)] l3:2 core:4 pu:2(indexes=2*16:1*2)"
    assert picture in output("status", *written(text), topology=machine_text)


def test_status_warns_of_a_guest_on_a_workloads_cores(written, tmp_path):
    (tmp_path / "db.xml").write_text(output("vm", "--vcpus", 8, "--memory", "1G", "--format", "libvirt"))
    for text, expected in (("[a]", []), ("[a]\nccxs = 3", ["a shares its cores with the guest guest-1 on CPUs 8-15."])):
        status = json.loads(output("status", "--existing", tmp_path / "db.xml", "--format", "json", *written(text)))
        assert status["warnings"] == expected


def test_a_record_of_version_1_opens_whole_and_holds_its_placement():
    stored = """{"schema_version": 1, "workloads": [{"name": "feed", "cpus": "24,26", "threads": {"rx": 26, "tx": 24},
        "node": 0, "cores": ["24-25", "26-27"], "irq_core": "30-31", "held": "24-31", "hugepages": 4,
        "settings": {"hugepages": "8M", "irqs": "eth*", "threads": "rx:fifo50 tx", "units": "feed"}}]}"""
    kept = placement.salvage(plan_for(M32), record.parse(stored))
    assert (json.loads(record.to_text(kept.workloads)), kept.warnings) == (json.loads(stored), ())


def _of_release_1_5(name, **chosen):
    """The text of a record that 1.5.0 wrote, and the plan that it was made for."""
    nic = NIC._replace(cpus=cpulist.parse("32-63"))
    topology = machine(sockets=2, numbering="adjacent")._replace(devices=(nic,))
    return Path(ROOT, "tests/unit/data", name).read_text().strip(), plan_for(topology, **chosen)


def test_a_file_of_release_1_5_places_as_before_with_and_without_its_record():
    stored, plan = _of_release_1_5("workloads-1.5.0.json")
    workloads = file.read(str(Path(ROOT, "tests/unit/data/workloads-1.5.0.conf")))
    for earlier in ([], record.parse(stored)):
        assert record.to_text(placement.place(plan, workloads, earlier).workloads) == stored


def test_a_record_of_release_1_5_keeps_patterns_that_are_now_refused_or_are_pools():
    stored, plan = _of_release_1_5("workloads-odd-1.5.0.json", isolation="dynamic")
    kept = placement.salvage(plan, record.parse(stored)).workloads
    assert (record.to_text(kept), kept[0].workload.threads[0]) == (stored, ("pool:x4", 5, 0))
