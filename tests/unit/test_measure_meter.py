"""The compiled meter, and the whole command, on this machine's real CPUs. No test here depends on their speed."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from machines import ROOT, SCRIPT, epyc_tune
from tuned_epyc import process
from tuned_epyc.host.system import Host
from tuned_epyc.measure import meter
from tuned_epyc.measure.meter import Meter
from tuned_epyc.measure.result import Scope
from tuned_epyc.measure.schedule import Job, Place, Step, Target
from tuned_epyc.units import MIB

CPUS = sorted(os.sched_getaffinity(0))[-2:]
FLAGS = Path("/proc/cpuinfo").read_text().split()
VECTORS = [name for name, flag in (("avx512", "avx512f"), ("avx2", "avx2"), ("sse2", "sse2")) if flag in FLAGS]
TARGETS = (Target(Scope.CCX, 3, frozenset(CPUS)),)

pytestmark = pytest.mark.xdist_group("real-cpus")


@pytest.fixture(scope="module", autouse=True)
def compiled():
    subprocess.run(["make", "-s", "-C", ROOT, "build/epyc-meter"], check=True)


def step(job, cpus=CPUS, node=0, size=8 * MIB, seconds=0.005):
    return Step(job, tuple(Place(cpu, node, size) for cpu in cpus), TARGETS, seconds)


def test_the_widest_vectors_are_chosen_and_each_width_passes_its_own_check():
    assert Meter(Host(), False).run(step(Job.BANDWIDTH)).vectors == VECTORS[0]
    for name in ("avx512", "avx2", "sse2"):
        done = process.run([process.compiled("meter"), f"bandwidth:{name}", "20000000", f"{CPUS[0]}:-1:{4 * MIB}"])
        assert (done.status, done.out.split()[:1]) == ((0, [name]) if name in VECTORS else (1, []))


@pytest.mark.parametrize(
    ("job", "count", "least", "most"),
    [(Job.BANDWIDTH, 3, 1e6, 2e12), (Job.LATENCY, 2, 25, 1e5), (Job.PAIRS, 1, 2, 1e8), (Job.CLOCK, 2, 3e8, 7e9)],
)
def test_each_job_gives_figures_that_a_real_processor_can_have(job, count, least, most):
    figures = Meter(Host(), False).run(step(job)).figures
    assert len(figures) == count and all(least < figure < most for figure in figures), figures


def test_a_second_walk_finds_the_chain_in_memory_and_not_in_a_cache():
    """A chain of 4 MiB fits in any L3, which is several times as quick as memory."""
    walks = Meter(Host(), False).run(step(Job.LATENCY, [CPUS[0]] * 2, size=4 * MIB, seconds=0.1)).figures
    assert walks[1] > max(0.35 * walks[0], 40)


@pytest.mark.parametrize(
    ("job", "file", "right", "wrong", "said"),
    [
        (Job.BANDWIDTH, "kernels.c", "w += x + y + z", "w += x + y", "read gave a wrong result"),
        (
            Job.BANDWIDTH,
            "kernels.c",
            "prefix, prefix##_load_pd(b + i));",
            "prefix, prefix##_load_pd(c + i));",
            "copy gave",
        ),
        (Job.BANDWIDTH, "kernels.c", "+ TRIAD_FACTOR *", "+", "triad gave a wrong result"),
        (Job.LATENCY, "latency.c", "i < BATCH", "i < BATCH / 2", "the chain of pointers was damaged"),
    ],
)
def test_a_kernel_that_skips_work_is_caught(tmp_path, monkeypatch, job, file, right, wrong, said):
    source = Path(shutil.copytree(f"{ROOT}/scripts/meter", tmp_path / "meter"), file)
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    subprocess.run(["cc", "-pthread", "-o", tmp_path / "broken", *source.parent.glob("*.c")], check=True)
    monkeypatch.setattr(process, "compiled", lambda name: str(tmp_path / "broken"))
    outcome = Meter(Host(), False).run(step(job))
    assert (outcome.figures, said in outcome.fault, "may be faulty" in outcome.fault) == ([], True, True)


def test_a_step_that_cannot_run_is_named():
    skipped = Meter(Host(), False).run(step(Job.CLOCK, [16000])).skipped
    assert skipped.startswith("Skipped the clock of CCX 3: cannot start a thread on CPU 16000")
    assert "cannot bind memory to node 1000" in Meter(Host(), True).run(step(Job.LATENCY, node=1000)).skipped


def test_a_step_that_hangs_is_ended(monkeypatch):
    moved = []
    monkeypatch.setattr(meter, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(Host, "set_affinity", lambda host, tid, cpus: moved.append(tid))
    outcome = Meter(Host(), False).run(step(Job.CLOCK, seconds=50))
    assert outcome.is_stuck and "did not end in 0.2 s" in outcome.fault and moved


@pytest.mark.parametrize(
    "words", [[], ["clock", "1"], ["clock", "0", "0:0:0"], ["clock", "1", "0:0"], ["x", "1", "0:0:0"]]
)
def test_the_meter_by_itself_points_to_the_command(words):
    done = process.run([process.compiled("meter"), *words])
    assert (done.status, "epyc-tune measure" in done.err) == (2, True)


def test_the_command_names_the_machine_and_each_scope(tmp_path):
    done = epyc_tune("measure", "--force", "--cpus", CPUS[0], "--format", "json", "--output", tmp_path / "m.json")
    data = json.loads((tmp_path / "m.json").read_text())
    assert (done.returncode, done.stdout) == (0, "")
    assert (data["hostname"], data["kernel"]) == (os.uname().nodename, os.uname().release)
    assert data["processor"] == Host().topology().processor.name
    assert [(each["scope"], each["cpus"]) for each in data["bandwidth"]] == [(scope, str(CPUS[0])) for scope in Scope]
    assert data["latency"] and data["clocks"]
    assert epyc_tune("compare", tmp_path / "m.json", tmp_path / "m.json").returncode == 0


def test_a_terminal_shows_a_bar_and_ctrl_c_still_gives_a_report():
    ours, theirs = pty.openpty()
    command = [sys.executable, SCRIPT, "measure", "--force", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, start_new_session=True) as running:
        os.close(theirs)
        shown = b""
        while b"[#" not in shown:
            shown += os.read(ours, 1000)
        os.killpg(running.pid, signal.SIGINT)
        data = json.loads(running.stdout.read())
    os.close(ours)
    assert (data["interrupted"], data["passed"], data["faults"], bool(data["bandwidth"])) == (True, False, [], True)
    assert running.returncode == (1 if data["slow"] else 130)


def test_it_refuses_beside_a_guest_and_report_does_too(tmp_path):
    shutil.copy(shutil.which("sleep"), tmp_path / "qemu-kvm")
    with subprocess.Popen([tmp_path / "qemu-kvm", "60"]) as guest:
        refusals = [epyc_tune("measure"), epyc_tune("report", "--measure", tmp_path / "r.tar.gz")]
        guest.kill()
    for done in refusals:
        assert (done.returncode, f"qemu-kvm (pid {guest.pid})" in done.stderr, "--force" in done.stderr) == (
            2,
            True,
            True,
        )
    assert not (tmp_path / "r.tar.gz").exists()


def test_with_no_memory_to_be_had_it_says_so():
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (150 * MIB, 150 * MIB))

    done = epyc_tune("measure", "--force", "--only", "bandwidth", "--cpus", CPUS[0], preexec_fn=limit)
    assert (done.returncode, done.stdout) == (2, "")
    assert "nothing could be measured. Skipped the bandwidth of CCX" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["measure", "--cpus", "16000"], "offline, or not in this machine"),
        (["measure", "--cpus", ""], "names no CPU"),
        (["measure", "--format", "ccx-map", "--cpus", "0"], "must hold every core"),
        (["measure", "--format", "ccx-map", "--only", "latency"], "Leave out --only"),
        (["measure", "--load", "x", "--only", "cores"], "--only has no effect"),
        (["measure", "--load", f"{ROOT}/tests/unit/data/jitter-1.3.0.json"], "not a saved measurement"),
        (["measure", "--load", f"{ROOT}/tests/unit/data/report-1.3.0.tar.gz"], "report --measure"),
        (["report", "--force", "/nowhere/r"], "--force has no effect"),
        (["report", "--measure", "/nowhere/r"], "cannot write /nowhere/r"),
    ],
)
def test_a_mistake_is_refused_before_any_measuring(words, cause):
    done = epyc_tune(*words)
    assert (done.returncode, cause in done.stderr, len(done.stderr.splitlines())) == (2, True, 2), done.stderr
