"""From the meter's figures to a verdict, its JSON and its page."""

import json
import os
import signal
from xml.etree.ElementTree import fromstring

import pytest

from fake_host import FakeHost
from fake_meter import IDLE, FakeMeter, measured, plenty
from machines import GENOA, GUEST, ROOT, epyc_tune, machine, plan_for, without
from planner import warned
from tuned_epyc.bridge import published
from tuned_epyc.errors import UserError
from tuned_epyc.measure import live, page, peers, result, schedule, summary
from tuned_epyc.measure.meter import Outcome
from tuned_epyc.measure.schedule import Job, Part

MACHINE = machine(sockets=2, nodes=2, ccxs=3, cores=2, processor=GENOA)
HOSTILE = "</h1><script>&\033[2J"


def named(found):
    return [each.figure.what for each in peers.slow(found)]


def saved(path, found):
    path.write_text(json.dumps(peers.to_json(found)))
    return path


def test_each_figure_lands_in_its_own_place():
    results = measured(MACHINE).results
    assert [(each.scope, each.triad_bytes_per_s) for each in results.bandwidth] == [
        *[("ccx", 8e9)] * 12,
        *[("node", 24e9)] * 4,
        *[("socket", 48e9)] * 2,
        ("machine", 96e9),
    ]
    assert results.bandwidth[-1][-4:] == (120e9, 108e9, 96e9, 0)
    assert [(each.to_node, each.ns) for each in results.latency if each.from_node == 2] == [
        *enumerate([200, 200, 100, 115])
    ]
    assert results.core_to_core == (25, 100, 200)
    assert (results.steady, results.interrupted, results.skipped, results.faults) == (True, False, (), ())


@pytest.mark.parametrize("noise", [0, 0.02, 0.05])
def test_noise_alone_names_nothing(noise):
    assert [name for seed in range(15) for name in named(measured(MACHINE, FakeMeter(MACHINE, noise, seed)))] == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("job", "cpus", "what"),
    [
        (Job.BANDWIDTH, MACHINE.ccxs[4], "triad bandwidth of CCX 4"),
        (Job.BANDWIDTH, MACHINE.sockets[1], "triad bandwidth of socket 1"),
        (Job.CLOCK, MACHINE.ccxs[7], "clock of CCX 7"),
        (Job.LATENCY, MACHINE.nodes[2].cpus, "memory latency of node 2"),
    ],
)
def test_a_slow_part_is_named_and_nothing_apart_from_it(job, cpus, what, seed):
    found = measured(MACHINE, FakeMeter(MACHINE, 0.02, seed, {job: cpus}))
    assert what in named(found)
    assert all(each.figure.cpus & cpus for each in peers.slow(found))


@pytest.mark.parametrize(
    ("factors", "is_named"), [([1, 0.5, 1], False), ([0.7, 0.7, 0.3], True), ([0.91] * 3, True), ([0.95] * 3, False)]
)
def test_most_passes_must_be_slow_and_by_more_than_a_little(factors, is_named):
    left = iter(factors)

    def each(step, outcome):
        factor = next(left) if step.job == Job.BANDWIDTH and step.targets[0].cpus == MACHINE.ccxs[0] else 1
        return outcome._replace(figures=[figure * factor for figure in outcome.figures])

    assert named(measured(MACHINE, FakeMeter(MACHINE, each=each))) == ["triad bandwidth of CCX 0"] * is_named


def test_only_like_parts_are_peers():
    assert named(measured(without(MACHINE, MACHINE.cores[3]))) == []
    assert named(measured(MACHINE, cpus=range(1, 20))) == []
    capped = MACHINE.ccxs[0]
    meter = FakeMeter(MACHINE, slow={Job.CLOCK: capped, Job.BANDWIDTH: capped})
    assert named(measured(MACHINE, meter)) != []
    assert named(measured(MACHINE, meter, housekeeping_apart=capped)) == []


def test_a_part_without_a_peer_is_named_as_not_judged():
    assert peers.unjudged(measured(MACHINE)) == peers.unjudged(measured(MACHINE, cpus=[0])) == []
    found = measured(without(MACHINE, MACHINE.cores[3]))
    parts = ["CCX 1", "node 0", "socket 0", "socket 1"]
    assert peers.unjudged(found) == [*(f"triad bandwidth of {part}" for part in parts), "clock of CCX 1"]
    assert warned(summary.warnings(found), "Not judged", "socket 1")


def test_nodes_with_as_many_cores_in_unlike_ccxs_are_no_peers():
    topology = machine(sockets=2, ccxs=2, cores=4, threads=1, processor=GENOA)
    assert "triad bandwidth of node 0" in peers.unjudged(measured(topology, cpus=[3, 4, 5, 6, 10, 11, 12, 13]))


def test_on_rome_two_ccxs_of_one_die_are_no_peers_of_two_on_two_dies():
    rome = machine(sockets=2, ccxs=4, cores=1, threads=1)
    assert "triad bandwidth of node 0" not in peers.unjudged(measured(rome, cpus=[0, 1, 4, 5]))
    assert "triad bandwidth of node 0" in peers.unjudged(measured(rome, cpus=[0, 1, 5, 6]))


def test_two_passes_judge_nothing():
    steps = schedule.make(MACHINE, MACHINE.online, list(Part), plenty(MACHINE))._replace(passes=2)
    assert named(measured(MACHINE, FakeMeter(MACHINE, slow=dict.fromkeys(Job, MACHINE.ccxs[0])), steps=steps)) == []


def test_a_live_run_goes_by_the_plans_ccx_map_and_boost_limits(tmp_path, monkeypatch):
    reported = GUEST._replace(ccxs=GUEST.sockets)
    host = FakeHost(tmp_path, reported)
    for path, text in {"stat": IDLE, "meminfo": "MemAvailable: 9000000 kB", "self/ns/pid": ""}.items():
        host.put(f"/proc/{path}", text)
    settings = {"ccx_map": "0-3;4-7;8-11;12-15", "boost_limit": "housekeeping:2000"}
    published.publish(host, plan_for(reported, housekeeping="0-3", **settings))
    monkeypatch.setattr(host, "set_affinity", lambda tid, cpus: None)
    monkeypatch.setattr(live, "Meter", lambda *_: FakeMeter(GUEST, slow={Job.CLOCK: GUEST.ccxs[0]}))
    found = live.Machine(host, None, False).measure(list(Part))
    assert ([each.cpus for each in found.results.clocks], named(found)) == (list(GUEST.ccxs), [])
    assert found.topology.l3_bytes == GUEST.l3_bytes


def test_wide_passes_or_other_work_make_the_figures_unsteady(tmp_path):
    assert warned(summary.warnings(measured(MACHINE, FakeMeter(MACHINE, 0.1))), "unsteady")
    host = FakeHost(tmp_path)
    host.put("/proc/stat", IDLE)

    def each(step, outcome):
        host.put("/proc/stat", IDLE.replace("100", "9100", 1))
        return outcome

    assert warned(summary.warnings(measured(GUEST, FakeMeter(GUEST, each=each), host=host)), "unsteady")


def test_ctrl_c_gives_the_results_so_far(tmp_path):
    def each(step, outcome):
        if step.job == Job.PAIRS and len(step.places) == 6:
            os.kill(os.getpid(), signal.SIGINT)
            return Outcome([], fault="killed by signal 2")
        return outcome

    found = measured(MACHINE, FakeMeter(MACHINE, slow={Job.BANDWIDTH: MACHINE.ccxs[0]}, each=each))
    assert (len(found.results.bandwidth), found.matrix.cpus, found.results.clocks) == (19, [0, 1, 2, 3, 4], [])
    assert found.results.faults == ()
    done = epyc_tune("measure", "--load", saved(tmp_path / "m.json", found))
    assert (done.returncode, "stopped early" in done.stderr, "Nothing was judged" in done.stdout) == (130, True, True)
    with pytest.raises(UserError, match="not every pair"):
        summary.ccx_map(found.matrix, found.topology)


def test_a_wrong_result_fails_and_a_step_that_hangs_ends_the_run(tmp_path):
    outcomes = {Job.LATENCY: Outcome([], fault="wrong"), Job.PAIRS: Outcome([], fault="hangs", is_stuck=True)}
    found = measured(GUEST, FakeMeter(GUEST, each=lambda step, outcome: outcomes.get(step.job, outcome)))
    assert (found.results.faults, found.results.clocks) == (("wrong", "hangs"), [])
    done = epyc_tune("measure", "--load", saved(tmp_path / "m.json", found), "--format", "json")
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False)


def test_a_guest_that_misreports_its_caches_gets_the_map_of_whole_cores():
    reported = MACHINE._replace(ccxs=MACHINE.sockets)
    found = measured(reported, FakeMeter(MACHINE, 0.05), steps=schedule.for_map(reported), virtual=True)
    assert summary.ccx_map(found.matrix, reported) == MACHINE.ccxs
    assert warned(summary.warnings(found), "--format ccx-map")
    assert summary.warnings(found._replace(about=found.about._replace(virtual=False))) == ()
    assert summary.warnings(measured(MACHINE, virtual=True)) == ()


def test_groups_that_move_in_one_pass_give_no_map():
    pair = machine(ccxs=2, cores=1)
    times = iter([125] * 30 + [30] + [125] * 9)
    meter = FakeMeter(pair, each=lambda step, outcome: Outcome([next(times)]))
    with pytest.raises(UserError, match="did not hold still"):
        summary.ccx_map(measured(pair, meter, steps=schedule.for_map(pair)).matrix, pair)


def test_the_share_of_the_peak_is_shown_for_the_whole_machine_and_fails_nothing():
    said = summary.of(measured(MACHINE, peak_bytes_per_s=960 * 10**9))
    assert ("Triad reaches 10% of the DIMMs' peak of 960.0 GB/s." in said.notes, said.failures) == (True, [])
    assert not warned(summary.of(measured(MACHINE, cpus=range(8), peak_bytes_per_s=10**9)).notes, "peak")


def test_a_saved_measurement_opens_whole_and_is_judged_again(tmp_path):
    found = measured(MACHINE, FakeMeter(MACHINE, 0.01, slow={Job.BANDWIDTH: MACHINE.ccxs[4]}), hostname=HOSTILE)
    path = saved(tmp_path / "m.json", found)
    assert result.load(path.read_bytes(), "") == found
    text, data, html = (epyc_tune("measure", "--load", path, "--format", form) for form in ("text", "json", "html"))
    assert (text.returncode, data.returncode, html.returncode) == (1, 1, 1)
    assert "FAILED: CCX 4 (CPUs 8-9,32-33) is slower than its peers" in text.stdout
    assert json.loads(data.stdout) == json.loads(path.read_text())
    assert "\033" not in text.stdout + html.stdout and "<script" not in html.stdout
    body = fromstring(html.stdout[html.stdout.index("<body") : html.stdout.index("</html>")])
    assert "slower than its peers: 8-9,32-33" in "".join(body.itertext())
    assert len(body.find("svg[@class='heat']").findall("rect")) == 24 * 23


def test_a_measurement_of_format_1_opens_whole():
    path = f"{ROOT}/tests/unit/data/measurement-schema-1.json"
    with open(path, encoding="utf-8") as stream:
        stored = json.load(stream)
    shown = json.loads(epyc_tune("measure", "--load", path, "--format", "json").stdout)
    assert {name: shown[name] for name in stored} == stored
    assert epyc_tune("compare", path, path).returncode == 0


def test_a_large_heat_map_has_a_cell_for_each_two_ccxs(tmp_path):
    large = machine(sockets=2, ccxs=6, cores=4)
    steps = schedule.make(large, large.online, [Part.CORES], plenty(large))
    html = epyc_tune("measure", "--load", saved(tmp_path / "m.json", measured(large, steps=steps)), "--format", "html")
    assert html.stdout.count(" ns between CPUs ") == 12 * 12
    assert "200.0 ns between CPUs 0-3 and 44-47" in html.stdout


@pytest.mark.parametrize(
    "matrix", [{"cpus": [], "ns": []}, {"cpus": [0], "ns": [[]]}, {"cpus": [0, 0, 2], "ns": [[], [9]]}]
)
def test_a_matrix_without_a_pair_is_damage(matrix):
    data = {**peers.to_json(measured(GUEST)), "matrix": {**matrix, "moved": False}}
    with pytest.raises(UserError, match="'matrix' does not have"):
        result.load(json.dumps(data).encode(), "m.json")


def damages(data, path=()):
    """Each field of the first entry at each depth, with values that it cannot hold."""
    items = data.items() if isinstance(data, dict) else enumerate(data[:2]) if isinstance(data, list) else ()
    for key, value in items:
        yield from (((*path, key), bad) for bad in (None, -1, 0, "x", "9999", [], {}, 1e999, 99999))
        yield from damages(value, (*path, key))


def test_any_damage_is_refused_or_harmless():
    text = json.dumps(peers.to_json(measured(GUEST)))
    refusals = 0
    for (*way, last), bad in damages(json.loads(text)):
        data = inner = json.loads(text)
        for key in way:
            inner = inner[key]
        inner[last] = bad
        try:
            found = result.load(json.dumps(data).encode(), "m.json")
        except UserError as error:
            refusals += "m.json" in error.problem
        else:
            assert page.render(found) and summary.to_terminal(summary.of(found), False)
    assert refusals > 500
