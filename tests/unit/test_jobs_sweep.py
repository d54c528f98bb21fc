"""The verdict, and the `sweep` command. Figures come from a program's output, so a busy machine cannot sway them."""

import json
import os
import random
import re
import shutil
import signal

import pytest

from machines import M32, epyc_tune, plan_for
from tuned_epyc.cli.main import build_parser
from tuned_epyc.cli.sweep import _layouts
from tuned_epyc.jobs import layout, pool, trial, verdict
from tuned_epyc.jobs.layout import Request
from tuned_epyc.jobs.trial import Outcome, Reading, Setup
from tuned_epyc.jobs.verdict import Series

CPUS = sorted(os.sched_getaffinity(0))[:2]
LAYOUTS = [layout.make(M32, M32.online, Request(count, 1, smt)) for count in range(1, 5) for smt in (False, True)]

pytestmark = pytest.mark.xdist_group("real-cpus")


def leaders(rng, means, higher=True, noise=0.03):
    results = [Series(made, [Outcome(rng.gauss(m, m * noise)) for _ in range(5)]) for made, m in zip(LAYOUTS, means)]
    return [results.index(series) for series in verdict.leaders(results, higher)]


def test_a_clear_lead_is_found_through_noise():
    rng = random.Random(1)
    means = [100, 100, 100, 100, 125, 100, 100, 80]
    assert all(leaders(rng, means) == [4] for _ in range(30))
    assert all(leaders(rng, means, higher=False) == [7] for _ in range(30))


@pytest.mark.parametrize("layouts", [2, 8])
def test_noise_alone_seldom_makes_a_winner(layouts):
    rng = random.Random(2)
    assert sum(len(leaders(rng, [100] * layouts)) == 1 for _ in range(200)) <= 4


def test_a_plateau_is_a_tie_that_starts_with_the_fewest_threads():
    assert leaders(random.Random(3), [50, 60, 100, 100.5, 100.2, 90, 90, 90], noise=0) == [2, 4, 3]


@pytest.fixture
def sweep(tmp_path_factory):
    """Runs `sweep` on two of this machine's CPUs, and tells hwloc that they form one CCX of the given shape."""
    wrapper = tmp_path_factory.mktemp("bin") / "lstopo-no-graphics"
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which(wrapper.name)} --if synthetic --input "$MACHINE" "$@"\n')
    wrapper.chmod(0o755)

    def run(script, *options, shape="core:2 pu:1"):
        machine = f"pack:1 l3:1 {shape}(indexes={CPUS[0]},{CPUS[1]})"
        variables = {**os.environ, "MACHINE": machine, "PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
        return epyc_tune("sweep", "--runs", 2, *options, "--", "sh", "-c", script, env=variables)

    return run


def test_the_layout_that_the_program_likes_wins(sweep):
    done = sweep('echo "rate 1"; echo "rate $(env -u OMP_NUM_THREADS nproc)e3"', "--pattern", r"rate (\S+)")
    assert done.returncode == 0
    assert "Best: 2 cores per L3, ahead of 1 core per L3 by 100.0%.\n  epyc-tune pin --cores-per-l3 2" in done.stdout
    assert re.search(r"^ +1 +no +1 +2/2 +1000 +1000 +1000 +\|#{18}$", done.stdout, re.M)
    assert "[4/4] 2 cores per L3: 2000" in done.stderr


def test_siblings_are_tried_and_lower_can_be_better(sweep):
    options = ("--pattern", "[0-9]+", "--better", "lower", "--format", "json")
    data = json.loads(sweep("echo $((10 / OMP_NUM_THREADS))", *options, shape="core:1 pu:2").stdout)
    assert (data["verdict"], data["best"]) == ("best", [{"cores_per_l3": 1, "threads_per_rank": 1, "smt": True}])
    assert [entry["figures"] for entry in data["layouts"]] == [[10, 10], [5, 5]]


def test_a_tie_is_called_a_tie(sweep, tmp_path):
    done = sweep(f"echo >>{tmp_path}/runs; echo $((100 + $(wc -l <{tmp_path}/runs)))", "--pattern", "[0-9]+")
    assert "Tie: the difference between all layouts is within the noise" in done.stdout
    assert "Best" not in done.stdout


@pytest.mark.parametrize(
    ("says", "options", "rejected"),
    [
        ("residual 1.0 ...... FAILED", [], True),
        ("Failed Validation on array a[]", [], True),
        (" Verification = UNSUCCESSFUL", [], True),
        ("0 tests completed and failed residual checks", [], False),
        ("10 PASSED, 0 FAILED", [], False),
        ("FAILED: 0", [], False),
        ("0 PASSED, 10 FAILED", [], True),
        ("diverged", ["--reject", "diverged", "--reject", "NaN"], True),
        ("FAILED", ["--reject", "diverged"], False),
        ("FAILED", ["--reject", ""], False),
    ],
)
def test_a_faster_run_that_fails_its_own_check_is_not_the_best(sweep, says, options, rejected):
    script = f'echo rate $EPYC_THREADS; [ $EPYC_THREADS = 1 ] || echo "{says}"'
    done = sweep(script, "--pattern", r"rate (\S+)", *options)
    assert (done.returncode, "Best: 2 cores" in done.stdout) == ((1, False) if rejected else (0, True))
    assert (f"2 runs failed: rejected for the line '{says.strip()}'" in done.stdout) == rejected
    assert ("give --reject ''" in done.stderr) == (rejected and not options)


def test_wide_ranks_are_swept_with_and_without_smt():
    args = build_parser(["sweep"]).parse_args(["sweep", "--launcher", "mpich", "--threads-per-rank", "8"])
    plan = plan_for(M32, "hpc")
    tried = [(made.request.cores_per_l3, made.request.smt) for made in _layouts(args, plan, pool.whole(plan))]
    assert tried == [(2, False), (4, False), (4, True)]


def test_one_wrong_result_rules_out_a_layout():
    wrong = [Outcome(9), Outcome(9), Outcome(None, "rejected", is_wrong=True)]
    results = [Series(LAYOUTS[0], [Outcome(1)] * 2), Series(LAYOUTS[1], [Outcome(2)] * 2), Series(LAYOUTS[2], wrong)]
    assert verdict.leaders(results, higher=True) == [results[1]]


def test_a_failed_run_does_not_lose_the_others(sweep, tmp_path):
    script = f"mkdir {tmp_path}/once 2>/dev/null && echo out of luck && exit 3; echo $EPYC_THREADS"
    done = sweep(script, "--runs", 3, "--pattern", "[0-9]+")
    assert done.returncode == 1
    assert "1 core per L3: 1 run failed: exit status 3, after 'out of luck'" in done.stdout
    assert "Best: 2 cores per L3" in done.stdout


def test_the_program_keeps_the_callers_locale(sweep, monkeypatch):
    monkeypatch.setenv("LC_CTYPE", "POSIX")
    monkeypatch.delenv("LC_ALL", raising=False)
    done = sweep('[ "$LC_CTYPE" = POSIX ]', "--cores-per-l3", 1)
    assert done.returncode == 0, done.stdout


def test_no_verdict_when_every_run_fails(sweep):
    done = sweep("echo nothing", "--pattern", "rate (.*)")
    assert done.returncode == 1
    assert "2 runs failed: no line of the output matches" in done.stdout
    assert "No verdict" in done.stdout


def test_a_lone_layout_is_not_marked_best(sweep):
    text = sweep("true", "--cores-per-l3", 1).stdout
    assert ("No verdict" in text, "\n* " in text) == (True, False)


@pytest.mark.parametrize(
    ("words", "warning"),
    [(["--", "mpirun", "./a"], "Use --launcher"), (["--launcher", "srun", "--", "true"], "(SLURM_NTASKS)")],
)
def test_a_launcher_that_would_ignore_the_layout_is_warned_of_once(tmp_path, words, warning):
    for name in ("mpirun", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_NTASKS": "9999"}
    done = epyc_tune("sweep", "--runs", 2, *words, env=variables)
    assert (done.returncode, done.stderr.count(warning)) == (0, 1)


def test_an_interrupted_sweep_reports_what_it_has(sweep):
    done = sweep("[ $EPYC_THREADS = 1 ] || { kill $PPID; exec sleep 600; }", "--format", "json")
    assert done.returncode == 128 + signal.SIGTERM
    assert [len(entry["figures"]) for entry in json.loads(done.stdout)["layouts"]] == [1, 0]


def measure(script, pattern=None, timeout=None):
    return trial.measure(
        Setup(["sh", "-c", script], {}, frozenset(CPUS)), Reading(pattern and re.compile(pattern)), timeout
    )


def test_wall_time_timeouts_and_bad_figures():
    assert measure("sleep 0.2").figure >= 0.2
    assert measure("sleep 600", timeout=1) == Outcome(None, "stopped after 1 s")
    assert measure("kill -KILL $$") == Outcome(None, "killed by signal 9")
    assert measure("echo 1,5", r"(\S+)") == Outcome(None, "the match '1,5' is not a number")
    assert measure("echo Triad 3", "Triad").failure.endswith("put the figure in parentheses")
    assert measure("echo 1.5D+03", r"\S+").figure == 1500
    assert measure("echo nan", r"\S+").figure is None
    assert measure(r"printf '\377 7.5\r\n' >&2", r" (\S+)$").figure == 7.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cores-per-l3", "1,3"], "the limit here is 2"),
        (["--cores-per-l3", "0-2"], "from 1 up"),
        (["--runs", "1"], "--runs 2"),
        (["--pattern", ""], "--pattern is empty"),
        (["--pattern", "("], "not a regular expression"),
        (["--smt", "on"], "no SMT siblings"),
        (["--threads-per-rank", "2"], "--launcher"),
    ],
)
def test_refusals_come_before_any_run(sweep, tmp_path, options, message):
    done = sweep(f"touch {tmp_path}/ran", *options)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", [])
    assert message in done.stderr
