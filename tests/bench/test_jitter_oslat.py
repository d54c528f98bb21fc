"""The sampler beside oslat, on two CPUs at once. It needs a quiet machine, so `make test` leaves it out."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tuned_epyc.jitter import sampler

CPUS = sorted(os.sched_getaffinity(0))[-2:]
ROUNDS = 6
SECONDS = 2


def side_by_side(folder, ours, theirs, stall_s):
    """Returns each tool's time per sample and longest gap, and the length of the stall, all in ns."""
    command = ["oslat", "-q", "-c", theirs, "-C", theirs, "-D", SECONDS, f"--json={folder}/oslat.json"]
    request = sampler.Request(frozenset([ours]), 60 * 10**9, 100, 0, False)
    with sampler.Sampler(sampler.locate(), request) as ours_running:
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as oslat:
            # oslat first warms up for a second.
            time.sleep(1.2)
            ours_running.start()
            time.sleep(0.5)
            stalled = stall([ours_running.pid, oslat.pid], stall_s) if stall_s else 0
        assert oslat.returncode == 0
        ours_running.stop()
        ours_running.is_done(None)
        (tally,) = ours_running.tallies()
    (thread,) = json.loads(Path(folder, "oslat.json").read_text())["thread"].values()
    per_sample = tally["duration_ns"] / tally["samples"], thread["duration"] * 1e9 / sum(thread["histogram"].values())
    return per_sample, (tally["max_ns"], thread["max"] * 1000), stalled


def stall(pids, seconds):
    began = time.monotonic()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    return (time.monotonic() - began) * 1e9


def test_a_sample_takes_no_longer_than_oslats(tmp_path):
    rounds = [side_by_side(tmp_path, *CPUS[:: (-1) ** number], 0)[0] for number in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds))
    print(f"\nbest of {ROUNDS}, ns a sample: ours {ours:.1f}, oslat {theirs:.1f}")
    assert ours <= theirs


@pytest.mark.parametrize("seconds", [0.1, 0.3, 1])
def test_both_see_a_stall_to_within_a_tenth(tmp_path, seconds):
    _, longest, stalled = side_by_side(tmp_path, *CPUS, seconds)
    print(f"\nstall {stalled / 1e6:.1f} ms: ours {longest[0] / 1e6:.1f}, oslat {longest[1] / 1e6:.1f}")
    assert longest == pytest.approx((stalled, stalled), rel=0.1)
