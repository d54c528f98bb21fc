"""`epyc-tune jitter` as a user runs it: on this machine, and on saved runs."""

import json
import os
import random
import signal
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from machines import ROOT, epyc_tune
from tuned_epyc.jitter import result, summary
from tuned_epyc.jitter.result import Bin, Cause, CpuResult, Run, Slot

CPU = max(os.sched_getaffinity(0))
# Forced, since anything may be pinned on a test machine.
LIVE = ("jitter", "--cpus", CPU, "--force")
OF_1_3 = f"{ROOT}/tests/unit/data/jitter-1.3.0.json"
HOSTILE = "</td><script>&\033[2J"

pytestmark = pytest.mark.xdist_group("real-cpus")


@pytest.fixture(scope="module", autouse=True)
def sampler():
    subprocess.run(["make", "-s", "-C", ROOT, "build/epyc-sampler"], check=True)


def saved(path, count=10, longest=77000, seconds=10, threshold=100):
    causes = [Cause("task", HOSTILE, "task " + HOSTILE, count, 900, HOSTILE)] if count else []
    histogram, timeline = ([Bin(1000, count)], [Slot(5, count, longest)]) if count else ([], [])
    lengths = (1000, 2000, 3000, longest, 10**6) if count else (0,) * 5
    cpu = CpuResult(8, seconds * 10**9, 10**9, threshold, count, *lengths, 0, causes, histogram, timeline, [])
    run = Run("2026-01-01T00:00:00Z", HOSTILE, "6.12", None, False, False, [cpu], [], [HOSTILE])
    path.write_text(json.dumps(result.to_json(run, None, True)))
    return path


def test_a_live_run_is_saved_and_reads_back_the_same(tmp_path):
    done = epyc_tune(*LIVE, "--duration", 0.3, "--events", 2, "--format", "json")
    assert done.returncode == 0, done.stderr
    (cpu,) = json.loads(done.stdout)["cpus"]
    assert cpu["cpu"] == CPU
    assert cpu["threshold_ns"] >= 100
    assert cpu["median_ns"] <= cpu["p99_ns"] <= cpu["p999_ns"] <= cpu["max_ns"] <= cpu["total_ns"]
    assert sum(item["interruptions"] for item in cpu["histogram"]) == cpu["interruptions"]
    assert len(cpu["events"]) == min(2, cpu["interruptions"])
    (tmp_path / "run.json").write_text(done.stdout)
    assert epyc_tune("jitter", "--load", tmp_path / "run.json", "--format", "json").stdout == done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_during_the_progress_display_still_gives_a_report(number):
    terminal, stderr = os.openpty()
    command = [sys.executable, f"{ROOT}/scripts/epyc-tune", *map(str, LIVE), "--duration", "120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True) as process:
        os.close(stderr)
        shown = b""
        while b" of 120 s" not in shown:
            shown += os.read(terminal, 1000)
        os.killpg(process.pid, number)
        assert b"stopped early" in process.stdout.read()
    os.close(terminal)
    assert process.returncode == 0


def test_a_pinned_task_is_named_and_not_disturbed():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as workload:
        os.sched_setaffinity(workload.pid, [CPU])
        done = epyc_tune("jitter", "--cpus", CPU, "--duration", 0.01)
    assert (done.returncode, done.stdout) == (2, "")
    assert "would disturb" in done.stderr


def test_a_rival_is_named_or_the_report_says_why_not(tmp_path):
    (tmp_path / "rival").symlink_to("/bin/sh")
    with subprocess.Popen([tmp_path / "rival", "-c", "while :; do :; done"]) as rival:
        os.sched_setaffinity(rival.pid, [CPU])
        done = epyc_tune(*LIVE, "--duration", 1, "--format", "json")
        rival.kill()
    assert done.returncode == 0, done
    assert '"task rival"' in done.stdout or "counted but not named" in done.stderr, done


@pytest.mark.parametrize(("limit", "status"), [("77", 0), ("76.999", 1), ("0", 1)])
def test_the_longest_gap_decides_the_status(tmp_path, limit, status):
    done = epyc_tune("jitter", "--load", saved(tmp_path / "run"), "--max-us", limit)
    assert (done.returncode, "FAILED" in done.stdout) == (status, bool(status))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cpus", ""], "names no CPU"),
        (["--cpus", "9000"], "CPU 9000: offline, or not in this machine"),
        (["--cpus", "16384"], "above the limit"),
        (["--cpus", "most"], "--cpus: 'most' is not a CPU list"),
        *((["--duration", word], "is not a number from") for word in ("0", "nan", "inf", "10s", "")),
        (["--threshold", "0"], "is not a number from"),
        (["--max-us", "-1"], "is not a number from"),
        (["--events", "1000001"], "is not a number from"),
        (["--compare", "a", "b", "c"], "only two runs"),
        (["--load", "a", "--duration", "5"], "--duration has no effect"),
        (["--load", "a", "--watch"], "--watch has no effect"),
        (["--watch", "--max-us", "5"], "--max-us has no effect on a watch"),
        (["--watch", "--max-us", "0"], "--max-us has no effect on a watch"),
        (["--watch", "--fifo"], "--fifo has no effect on a watch"),
        (["--watch", "--cpus", "0", "--workload", "feed"], "not allowed with"),
        (["--watch", "--workload", "no-such"], "no workload 'no-such' is placed"),
        (["--watch", "--compare", OF_1_3], "do not compare"),
        (["--format", "prometheus"], "Add --watch"),
        (["--output", "/dev/null"], "not a plain file"),
        (["--compare", "/no/such/run"], "cannot read the saved run"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(arguments, message):
    done = epyc_tune("jitter", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"cpu": 8', '"cpu": "8"'),
        ('"cpu": 8', '"cpu": -8'),
        ('"cpus"', '"x"'),
        ("}", ""),
        ('"events": []', '"events": [1]'),
    ],
)
def test_a_damaged_run_is_refused(tmp_path, old, new):
    path = saved(tmp_path / "run")
    path.write_text(path.read_text().replace(old, new))
    done = epyc_tune("jitter", "--load", path)
    assert done.returncode == 2
    assert "is not a saved jitter run" in done.stderr


def test_a_comparison_is_in_rates_and_warns_of_another_threshold(tmp_path):
    before, after = saved(tmp_path / "a", count=1000), saved(tmp_path / "b", count=200, seconds=20, threshold=500)
    done = epyc_tune("jitter", "--compare", before, after)
    assert "Interruptions a second on a CPU 100 10 -90.0 %" in " ".join(done.stdout.split())
    assert "different thresholds" in done.stderr
    assert "\033" not in done.stdout + done.stderr
    both = json.loads(epyc_tune("jitter", "--compare", before, after, "--format", "json").stdout)
    assert [run["cpus"][0]["interruptions"] for run in (both["before"], both)] == [1000, 200]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(("count", "bars"), [(0, 2), (10, 4)])
def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path, count, bars):
    runs = saved(tmp_path / "a"), saved(tmp_path / "b", count=count)
    page = Page(epyc_tune("jitter", "--compare", *runs, "--format", "html").stdout)
    assert (page.tags.count("svg"), page.tags.count("rect"), page.tags.count("script")) == (3, bars, 0)
    assert not page.attributes & {"src", "href"}
    assert "  task </td><script>&?[2J" in page.texts
    assert "77 µs on CPU 8" in page.texts


def test_the_page_is_green_only_within_a_limit_and_sets_commands_as_code(tmp_path):
    path = saved(tmp_path / "run")
    path.write_text(path.read_text().replace('"remedy": "', '"remedy": "Run `epyc-tune apply`. '))
    plain, judged = (epyc_tune("jitter", "--load", path, "--format", "html", *o).stdout for o in ((), ("--max-us", 99)))
    assert ['class="passed"' in page for page in (plain, judged)] == [False, True]
    assert "<code>epyc-tune apply</code>" in plain and "`" not in plain


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], old[key]) for key in old)
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_run_saved_by_1_3_loads_whole_and_compares():
    with open(OF_1_3) as stream:
        assert holds(json.loads(epyc_tune("jitter", "--load", OF_1_3, "--format", "json").stdout), json.load(stream))
    for form in ("text", "html"):
        done = epyc_tune(*LIVE, "--duration", 0.05, "--events", "--compare", OF_1_3, "--format", form)
        assert (done.returncode, "Time lost" in done.stdout) == (0, True), done.stderr
    assert "Length (ns)\n" in epyc_tune("jitter", "--load", OF_1_3).stdout


def test_a_time_has_its_date_unless_the_run_started_that_day():
    times = [summary.time_of_day(f"2026-01-0{day}T09:30:00.000001Z", "2026-01-01T08:00:00Z") for day in (1, 2)]
    assert times == ["09:30:00", "2026-01-02 09:30:00"]


def test_a_refused_run_makes_no_folder(tmp_path):
    assert epyc_tune("jitter", "--watch", "--fifo", "--output", tmp_path / "a" / "b").returncode == 2
    assert list(tmp_path.iterdir()) == []


def test_percentiles_and_bins_agree_with_the_raw_lengths():
    chance = random.Random(5)
    for size in (1, 2, 999, 1000, 1001):
        lengths = sorted(int(10 ** chance.uniform(0, 10)) for _ in range(size))
        buckets = [(length, 1) for length in lengths]
        for per_mille in (500, 990, 999):
            expected = next(length for rank, length in enumerate(lengths, 1) if rank * 1000 >= size * per_mille)
            assert result.percentile(buckets, per_mille) == expected
        assert result.binned(result.binned(buckets)) == result.binned(buckets)
        for length in lengths:
            assert (
                result.bin_start(result.bin_number(length)) <= length < result.bin_start(result.bin_number(length) + 1)
            )


@pytest.mark.parametrize(
    ("ns", "shown"), [(0, "0 ns"), (999, "999 ns"), (999999, "1 ms"), (77049, "77 µs"), (61 * 10**10, "610 s")]
)
def test_a_length_has_three_digits_and_a_unit(ns, shown):
    assert summary.duration(ns) == shown
