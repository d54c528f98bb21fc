"""The compiled sampler, plain and under the sanitizers. No test assumes that it has a CPU to itself."""

import os
import signal
import subprocess
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from machines import ROOT
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.jitter import clock, session
from tuned_epyc.jitter.sampler import Request, Sampler

CPUS = frozenset(sorted(os.sched_getaffinity(0))[-2:])
CPU = max(CPUS)
ONE = frozenset([CPU])
HOUR = 3600 * 10**9

pytestmark = pytest.mark.xdist_group("real-cpus")


def build(folder, *flags):
    sources = sorted(Path(ROOT, "scripts", "sampler").glob("*.c"))
    warnings = ["-Wall", "-Wextra", "-Wconversion", "-Werror"]
    subprocess.run(["gcc", "-O2", "-pthread", *warnings, *flags, *sources, "-o", folder / "sampler"], check=True)
    return str(folder / "sampler")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def sanitized(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    program = build(folder, f"-fsanitize={request.param}", "-fno-sanitize-recover=all")
    # GCC 12's sanitizers crash at random where the kernel randomises 32 bits of an address.
    fixed = "setarch -R" if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0 else ""
    wrapper = folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec {fixed} {program} "$@"\n')
    wrapper.chmod(0o755)
    return str(wrapper)


def sample(program, cpus=ONE, duration_ns=HOUR, threshold_ns=100, events=0, during=None):
    with Sampler(program, Request(cpus, duration_ns, threshold_ns, events, False)) as sampler:
        sampler.start()
        if during:
            wait_until_measuring(sampler)
            during(sampler)
            sampler.stop()
        assert sampler.is_done(60)
        return sampler.tallies(), sampler.errors


def stat(sampler, tid):
    return Path(f"/proc/{sampler.pid}/task/{tid}/stat").read_text().rpartition(") ")[2].split()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_until_measuring(sampler):
    """Waits until the main thread has read our byte and sleeps again, and the measuring thread has run since."""
    wait_for(lambda: stat(sampler, sampler.pid)[0] == "S")
    tid = sampler.tids[CPU]
    used = int(stat(sampler, tid)[11])
    wait_for(lambda: int(stat(sampler, tid)[11]) > used + 2)


def stall(sampler, seconds):
    """Stalls the sampler, and returns a lower and an upper bound on the stall's length."""
    earliest = time.monotonic()
    os.kill(sampler.pid, signal.SIGSTOP)
    wait_for(lambda: stat(sampler, sampler.tids[CPU])[0] == "T")
    latest = time.monotonic()
    time.sleep(seconds)
    shortest = time.monotonic() - latest
    os.kill(sampler.pid, signal.SIGCONT)
    wait_until_measuring(sampler)
    return shortest * 1e9, (time.monotonic() - earliest) * 1e9


def assert_adds_up(tally):
    assert tally["interruptions"] == sum(count for _, count in tally["histogram"])
    assert tally["interruptions"] == sum(count for _, count, _, _ in tally["timeline"])
    assert tally["max_ns"] == max(longest for _, _, longest, _ in tally["timeline"])
    assert tally["max_ns"] * 0.99 - 1 <= tally["histogram"][-1][0] <= tally["max_ns"]
    assert tally["threshold_ns"] * 0.99 - 1 <= tally["histogram"][0][0]
    assert tally["max_ns"] <= tally["total_ns"] <= tally["duration_ns"]
    assert tally["timeline"][-1][0] <= tally["duration_ns"]
    assert len(tally["timeline"]) <= 256


def test_the_sanitizers_find_nothing(sanitized):
    tallies, errors = sample(sanitized, CPUS | {16383}, events=2, during=lambda sampler: stall(sampler, 0.1))
    assert [tally["cpu"] for tally in tallies] == sorted(CPUS)
    assert list(errors) == [16383]
    assert_adds_up(tallies[-1])
    assert len(tallies[-1]["events"]) == min(2, tallies[-1]["interruptions"])


def test_stalls_are_seen_at_their_length(plain):
    stalls = []
    (tally,), _ = sample(
        plain,
        threshold_ns=10**8,
        events=1000,
        during=lambda sampler: stalls.extend(stall(sampler, s) for s in (0.15, 0.4)),
    )
    assert_adds_up(tally)
    assert sum(length for _, length in tally["events"]) == pytest.approx(tally["total_ns"], abs=1000)
    for shortest, longest in stalls:
        # The margin is for the wait for a CPU, which can come just before a stall.
        assert any(shortest * 0.99 <= length <= longest + 10**8 for _, length in tally["events"])


def test_a_gap_is_placed_at_its_time_of_day(plain):
    calendar, times = clock.Calendar(), []

    def during(sampler):
        time.sleep(0.3)
        times.append(datetime.now(timezone.utc))
        stall(sampler, 0.5)
        times.append(datetime.now(timezone.utc) - timedelta(seconds=0.5))

    (tally,), _ = sample(plain, threshold_ns=10**8, events=100, during=during)
    calendar.update()
    timeline, events = session.dated_gaps(tally, calendar, None)
    longest = max(events, key=lambda event: event.length_ns)
    assert max(timeline, key=lambda slot: slot.max_ns).time == longest.time
    # The gap may begin a little early, with a wait for the CPU.
    assert times[0] - timedelta(seconds=0.1) <= datetime.strptime(longest.time, "%Y-%m-%dT%H:%M:%S.%f%z") <= times[1]


def test_the_run_ends_by_itself_and_the_threshold_has_a_floor(plain):
    began = time.monotonic()
    (tally,), _ = sample(plain, duration_ns=3 * 10**8, threshold_ns=1)
    assert 10**7 < tally["duration_ns"] < (time.monotonic() - began) * 1e9
    assert tally["threshold_ns"] > 1
    assert tally["interruptions"] < tally["samples"] / 4


def test_the_loop_takes_no_page_fault_never_sleeps_and_does_not_grow(plain):
    def usage(sampler):
        status = Path(f"/proc/{sampler.pid}/task/{sampler.tids[CPU]}/status").read_text().splitlines()
        fields = stat(sampler, sampler.tids[CPU])
        return [fields[7], fields[9], *(line for line in status if line.startswith(("VmSize", "voluntary")))]

    def is_steady():
        with Sampler(plain, Request(ONE, HOUR, 1, 100000, False)) as sampler:
            before = usage(sampler)
            sampler.start()
            wait_until_measuring(sampler)
            time.sleep(0.2)
            return usage(sampler) == before

    # Try several times, since the kernel may migrate a page during any single try.
    assert any(is_steady() for _ in range(5))


def test_each_cpu_that_cannot_be_measured_is_named(plain):
    absent = cpulist.parse("9004-9063,9068-9127,9132-9191,9196-9255")
    tallies, errors = sample(plain, ONE | absent, duration_ns=10**6)
    assert ([tally["cpu"] for tally in tallies], set(errors)) == ([CPU], absent)


def test_the_threads_end_with_the_caller(plain):
    done = subprocess.run(
        [plain, str(CPU), str(HOUR), "100", "0", "0"], input=b".", stdout=subprocess.PIPE, timeout=60, check=True
    )
    assert b"done" in done.stdout


def test_a_killed_sampler_is_an_error_with_a_reason(plain):
    with pytest.raises(UserError, match="killed by signal 9"):
        sample(plain, during=lambda sampler: os.kill(sampler.pid, signal.SIGKILL))


@pytest.mark.parametrize("cpus", ["", "1-", "2-1", "0,", "-1", "16384", "0;1", "99999999999999999999999"])
def test_a_bad_list_is_refused(sanitized, cpus):
    done = subprocess.run([sanitized, cpus, "1", "1", "0", "0"], input=b"", stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr[:6]) == (2, b"usage:")
