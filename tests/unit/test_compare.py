"""`epyc-tune compare`, on made-up fleets."""

import gzip
import json
import os

import pytest

import fleets
from fleets import FAULTS, GPU, NIC, node, save
from machines import ROOT, epyc_tune
from test_measure_judging import damages
from tuned_epyc.compare import comparison, sources
from tuned_epyc.compare.facts import MEMORY, Fact, Kind, Machine, Topic
from tuned_epyc.compare.fleet import Group
from tuned_epyc.errors import UserError
from tuned_epyc.measure.figures import TRIAD
from tuned_epyc.units import GIB
from tuned_epyc.verify.report import archive


@pytest.fixture(scope="module")
def healthy():
    return fleets.members(fleets.capture())


def compare(*paths):
    done = epyc_tune("compare", "--format", "json", *paths)
    data = json.loads(done.stdout)
    return done.returncode, [(os.path.basename(each["file"]), each["what"]) for each in data["outliers"]], data


def written(folder, **texts):
    for name, text in texts.items():
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return [folder / name for name in texts]


def test_among_200_nodes_each_fault_is_found_and_no_healthy_node_is_named(tmp_path, healthy):
    nodes = {f"n{number}": node(healthy, number) for number in range(200)}
    planted = [(f"n{7 * number}", what) for number, what in enumerate(FAULTS)]
    for name, what in planted:
        FAULTS[what](nodes[name])
    nodes["n198"] = node(fleets.members(fleets.capture(nps=1)), 198)
    nodes["n199"] = node(fleets.members(fleets.capture(threads=1)), 199)
    planted += [("n198", "NUMA nodes per socket (NPS)"), ("n199", "SMT")]
    status, found, data = compare(*(save(tmp_path / name, each) for name, each in nodes.items()))
    assert (status, sorted(found)) == (1, sorted([*planted, ("n0", "memory")]))
    link = next(each for each in data["outliers"] if each["what"] == f"PCIe link of {NIC}")
    assert (link["kind"], link["value"], link["usual"]) == ("link", "7.9 GB/s", "63.0 GB/s")


@pytest.mark.parametrize(("count", "noise"), [(3, 0.01), (5, 0.02), (12, 0.02), (30, 0.05)])
def test_a_small_or_noisy_fleet_is_not_blamed_for_its_noise(tmp_path, healthy, count, noise):
    paths = [str(save(tmp_path / f"n{n}", node(healthy, n, noise))) for n in range(count)]
    assert comparison.run(paths).outliers == []
    slow = node(healthy, 99, noise)
    slow[archive.MEASUREMENT]["bandwidth"][-1]["triad_bytes_per_s"] /= 2
    slow[archive.MEASUREMENT]["bandwidth"][0]["triad_bytes_per_s"] *= 2
    (odd,) = comparison.run([*paths, str(save(tmp_path / "slow", slow))]).outliers
    assert (odd.file, odd.topic.what) == (count, "triad bandwidth of the machine")


@pytest.mark.parametrize("count", [4, 6, 20])
def test_half_of_a_fleet_can_be_slow(tmp_path, healthy, count):
    nodes = [node(healthy, number) for number in range(count)]
    for each in nodes[::2]:
        each[archive.MEASUREMENT]["bandwidth"][-1]["triad_bytes_per_s"] *= 0.6
    found = comparison.run([str(save(tmp_path / f"n{number}", each)) for number, each in enumerate(nodes)])
    assert [each.file for each in found.outliers] == list(range(0, count, 2))


def odd_ones(topics, rows):
    """The rows that stand out, where each row is a machine's values for the topics."""
    group = Group()
    for number, row in enumerate(rows):
        group.add(number, Machine("", "", list(map(Fact, topics, row))))
    return sorted({each.file for each in group.outliers()})


@pytest.mark.parametrize(
    ("gib", "odd"),
    [([96, 96, 96, 128], [3]), ([2, 2, 2, 1.8], []), ([2, 2, 2, 1.4], [3]), ([768, 704, 767, 703], [1, 3])],
)
def test_memory_stands_out_either_way_and_in_half_of_a_fleet_but_not_by_a_kernels_size(gib, odd):
    assert odd_ones([Topic(Kind.MEMORY, "memory", None, MEMORY)], [[size * GIB] for size in gib]) == odd


def test_one_figure_that_happens_to_be_steady_has_the_noise_of_its_like():
    topics = [Topic(Kind.BANDWIDTH, f"CCX {number}", None, TRIAD) for number in range(3)]
    rows = [[100, 96, 104], [100, 100, 100], [100, 104, 96], [100, 98, 102], [92, 102, 98]]
    assert (odd_ones(topics, rows), odd_ones(topics[:1], rows)) == ([], [4])


def test_a_file_that_lacks_what_the_others_have_is_named_and_so_is_a_fault_that_all_share(tmp_path, healthy):
    faulty = node(healthy, 0, 0)
    FAULTS["measurement"](faulty)
    bare = {name: data for name, data in faulty.items() if name not in (archive.MEASUREMENT, archive.VERIFY)}
    done = epyc_tune("compare", *(save(tmp_path / name, faulty) for name in "ab"), save(tmp_path / "bare", bare))
    assert f"{tmp_path}/bare (check measurement bandwidth latency clock)" in done.stderr
    assert f"{tmp_path}/a: In measuring CCX 3, read gave a wrong result." in done.stderr


def test_a_report_that_has_lost_every_card_is_named(tmp_path, healthy):
    bare = {**healthy, archive.TOPOLOGY: healthy[archive.TOPOLOGY].replace(fleets.DEVICES, "")}
    paths = [save(tmp_path / name, each) for name, each in (("a", healthy), ("b", healthy), ("bare", bare))]
    assert compare(*paths)[1] == [("bare", f"device at {NIC}"), ("bare", f"device at {GPU}")]


def test_the_three_kinds_of_file_compare_with_each_other(tmp_path, healthy):
    xml, measurement = healthy[archive.TOPOLOGY], healthy[archive.MEASUREMENT]
    paths = [save(tmp_path / "report", healthy), *written(tmp_path, capture=xml, measurement=measurement)]
    status, found, data = compare(*paths)
    assert (status, found, [len(group["files"]) for group in data["groups"]]) == (0, [], [3])
    narrow = written(tmp_path, narrow=xml.replace("63.015385", "7.876923"))
    assert compare(*paths, *narrow)[:2] == (1, [("narrow", f"PCIe link of {NIC}")])


def test_a_captures_dimms_and_kernel_compare_with_a_reports(tmp_path, healthy):
    def capture(rank, count=24):
        about = f'<info name="Size" value="{32 << 20}"/><info name="Rank" value="{rank}"/>'
        modules = f'<object type="Misc" subtype="MemoryModule">{about}</object>' * count
        modules += '<object type="Misc" subtype="MemoryModule"><info name="Size" value="0"/></object>'
        head, _, tail = healthy[archive.TOPOLOGY].rpartition("</object>")
        return f"{head}{modules}</object>{tail}".replace("<info ", '<info name="OSRelease" value="6.12.0"/><info ', 1)

    paths = written(tmp_path, dual=capture(2), single=capture(1, 23).replace("6.12.0", "6.1.0"))
    assert compare(save(tmp_path / "report", healthy), *paths)[1] == [
        ("single", w) for w in ("DIMMs", "DIMM rank", "kernel")
    ]


def test_an_idle_gpus_slow_link_is_no_fault_but_a_nics_is(tmp_path, healthy):
    xml = healthy[archive.TOPOLOGY]
    idle = xml.replace("31.507692", "4.000000").replace("31.507693", "4.000000")
    paths = written(tmp_path, a=xml, b=xml, idle=idle, nic=xml.replace("63.015385", "4.000000"))
    assert GPU in xml and compare(*paths)[1] == [("nic", f"PCIe link of {NIC}")]


def test_models_are_judged_apart_and_a_lone_one_is_named(tmp_path, healthy):
    xml = healthy[archive.TOPOLOGY]
    other = xml.replace("R7625", "DL385").replace("1.14.1", "A55")
    paths = written(tmp_path, a=xml, b=xml, c=xml, d=other, e=other, lone=xml.replace("9654", "9554"))
    done = epyc_tune("compare", *paths)
    assert (done.returncode, done.stdout.count("none set apart")) == (0, 2)
    assert f"only {paths[-1]}, which was not compared" in done.stdout
    assert "same model: " + str(paths[-1]) in done.stderr
    assert epyc_tune("compare", paths[0], paths[3], paths[5]).returncode == 2


def test_two_files_are_a_before_and_an_after(tmp_path, healthy):
    before = healthy[archive.MEASUREMENT]
    after = {
        **node(fleets.members(fleets.capture(nps=1, threads=1)), 1, 0.005)[archive.MEASUREMENT],
        "profile": "epyc-hpc",
    }
    after["bandwidth"][-1]["triad_bytes_per_s"] = before["bandwidth"][-1]["triad_bytes_per_s"] * 1.25
    paths = written(tmp_path, before=before, after=after)
    status, found, _ = compare(*paths)
    changes = ["SMT", "NUMA nodes per socket (NPS)", "TuneD's profile", "triad bandwidth of the machine"]
    assert (status, found) == (1, [("after", what) for what in changes])
    lines = [" ".join(line.split()) for line in epyc_tune("compare", *paths).stdout.splitlines()]
    assert "triad bandwidth of the machine 128.0 GB/s 160.0 GB/s +25.0%" in lines
    assert any(line.startswith("memory latency within a node 100.0 ns") for line in lines)


def test_a_change_within_the_runs_own_spread_is_no_change(tmp_path, healthy):
    after = node(healthy, 0, 0)[archive.MEASUREMENT]
    after["bandwidth"][-1].update(triad_bytes_per_s=110e9, spread=0.2)
    paths = written(tmp_path, before=healthy[archive.MEASUREMENT], after={**after, "steady": False})
    done = epyc_tune("compare", *paths)
    assert (done.returncode, f"unsteady machine: {paths[1]}" in done.stderr) == (0, True)


def test_damaged_files_are_named_and_the_rest_are_compared(tmp_path, healthy):
    good = [save(tmp_path / name, healthy) for name in "ab"]
    (tmp_path / "cut").write_bytes(good[0].read_bytes()[:900])
    (tmp_path / "zip").write_bytes(gzip.compress(b"text"))
    bad = written(
        tmp_path, empty="", words="hello", json={"a": 1}, xml=healthy[archive.TOPOLOGY][:2000], page="<html/>"
    )
    bad += [tmp_path / "cut", tmp_path / "zip", tmp_path / "absent", tmp_path]
    bad += [save(tmp_path / "inner", {**healthy, archive.TOPOLOGY: "<topology/>"})]
    status, found, data = compare(*bad, *good)
    assert (status, found, data["groups"][0]["files"]) == (2, [], list(map(str, good)))
    assert [each["file"] for each in data["unread"] if each["file"] in each["problem"]] == list(map(str, bad))
    odd = dict(healthy)
    FAULTS["BIOS"](odd)
    assert compare(*bad, *good, save(tmp_path / "odd", odd))[:2] == (1, [("odd", "BIOS")])


def test_any_damage_to_a_member_is_refused_or_harmless():
    small = fleets.members(fleets.capture(ccxs=1, nps=1, cores=1))
    small[archive.PLAN] = {"profile": "epyc-hpc", "settings": {"boost": "on"}}
    texts = {name: (data if isinstance(data, str) else json.dumps(data)).encode() for name, data in small.items()}
    refusals = 0
    for (name, *way, last), bad in (each for each in damages(small) if len(each[0]) > 1):
        data = inner = json.loads(texts[name])
        for key in way:
            inner = inner[key]
        inner[last] = bad
        try:
            sources._report(archive.Contents({**texts, name: json.dumps(data).encode()}, None, {}), "r")
        except UserError:
            refusals += 1
    assert refusals > 500


def test_names_stay_text(tmp_path, healthy):
    xml, name = healthy[archive.TOPOLOGY], os.fsdecode(b"n\x1b[2J\n\xff")
    paths = written(tmp_path, a=xml, b=xml, **{name + "x": ""})
    paths.append(save(tmp_path / name, {**healthy, archive.TOPOLOGY: xml.replace("1.14.1", "&#155;2J")}))
    done = epyc_tune("compare", *paths)
    assert "n?[2J??\n    BIOS: ?2J; usually 1.14.1" in done.stdout and "\033" not in done.stdout + done.stderr
    assert compare(*paths)[1] == [(name, "BIOS")]


def test_a_report_of_release_1_3_compares(tmp_path):
    old = f"{ROOT}/tests/unit/data/report-1.3.0.tar.gz"
    assert {"SMT", "profile", "setting housekeeping"} <= {fact.topic.what for fact in sources.read(old).facts}
    assert compare(old, old, old)[:2] == (0, [])
